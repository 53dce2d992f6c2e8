"""The modes in which the stages run."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from ttahooks.runtime.runner import Runner


@contextmanager
def outside_inference() -> Iterator[None]:
    """Make ordinary tensors, whatever mode the caller is in."""
    with torch.inference_mode(False), torch.no_grad():
        yield


@contextmanager
def call_scope(runner: Runner) -> Iterator[None]:
    """Gradients for the stages; the caller's autocast for the passes, and for nothing else."""
    device = runner.device.type
    with ExitStack() as stack:
        runner.autocast = (device, torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else None
        if runner.autocast:
            stack.enter_context(torch.autocast(device, enabled=False))
        runner.has_eager_gradients = False
        with torch.inference_mode(False), torch.enable_grad(), runner.source.calling():
            try:
                yield
            finally:
                runner.patches.undo()
