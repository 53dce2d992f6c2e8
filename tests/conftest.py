import os

import pytest
import torch
from hypothesis import settings

# The models are small and the tests run side by side, so more threads would only get in each other's way.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)
settings.register_profile("seeded", derandomize=True, max_examples=25, deadline=None, database=None)
settings.load_profile("seeded")
# MONAI 1.6 decorates two classes with this on import, and torch 2.16 no longer has it.
vars(torch.jit).setdefault("interface", lambda interface: interface)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def corrupted(fixtures):
    return fixtures.cifar10c()


@pytest.fixture
def resnet(fixtures):
    return fixtures.CifarResNet(20)


@pytest.fixture
def offline_wandb(tmp_path, monkeypatch):
    """Keeps wandb off the network and out of the home folder."""
    import wandb

    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for variable in ("WANDB_CACHE_DIR", "WANDB_DATA_DIR", "WANDB_CONFIG_DIR"):
        monkeypatch.setenv(variable, str(tmp_path))
    yield
    wandb.teardown()
