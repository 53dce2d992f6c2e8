"""Agreement with the outputs of the authors' own code."""

import numpy as np
import pytest
import torch

import ttahooks

from helpers import adapted

COTTA = {
    "optimizer": lambda parameters: torch.optim.SGD(parameters, 0.02),
    "decay": 0.8,
    "threshold": 0.9,
    "views": 1,  # Every view is the same mirror image, so one stands for 32.
    "augment": lambda pixels: pixels.flip(-1),
}


@pytest.fixture(scope="module")
def batches(corrupted):
    return torch.cat([corrupted[name][0][:150] for name in ("gaussian_noise", "brightness", "fog", "contrast")]).split(
        50
    )


@pytest.mark.parametrize(
    ("key", "recipe", "options"),
    [
        ("bn", "bn", {}),
        ("tent", "tent", {}),
        ("eta", "eta", {}),
        ("cotta_restore0", "cotta", COTTA | {"restore": 0}),
        ("cotta_restore1", "cotta", COTTA | {"restore": 1}),
    ],
)
def test_reference_logits(fixtures, resnet, batches, key, recipe, options):
    expected = torch.from_numpy(np.load(fixtures.located("reference_logits.npz"))[key]).flatten(0, 1)
    assert (adapted(resnet, recipe, batches, guard=False, **options) - expected).abs().mean() < 0.01


def test_cotta_is_its_list_of_pieces(resnet, batches):
    pieces = [
        ttahooks.ParamSelector("all"),
        ttahooks.BatchStats(),
        ttahooks.EMATeacher(decay=0.999),
        ttahooks.AugmentedPseudoLabel(views=32, threshold=0.92),
        ttahooks.Consistency(),
        ttahooks.Optimize(lr=1e-3),
        ttahooks.StochasticRestore(p=0.01),
    ]
    assert torch.equal(adapted(resnet, pieces, batches[:2]), adapted(resnet, "cotta", batches[:2]))
