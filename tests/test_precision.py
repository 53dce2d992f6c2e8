"""Half precision, where small updates would round to nothing."""

import pytest
import torch
from torch import nn

import ttahooks

from helpers import adapted, noisy_batches, predict, trained, weights


class Push(ttahooks.Piece):
    """Stands in for an optimiser whose result does not depend on the precision."""

    provides = ("optimizer", "loss")

    def loss(self, step):
        return step.logits.mean()

    def update(self, update):
        torch._foreach_add_(list(self.context.weights.trained.values()), 1.0)


def pushed(dtype, piece, steps):
    model = nn.Linear(500, 400).to(dtype)
    torch.nn.init.ones_(model.weight)
    adapted(
        model,
        [ttahooks.ParamSelector("all"), Push(), piece],
        [torch.ones(1, 500, dtype=dtype)] * steps,
        keep=True,
        guard=False,
    )
    return model.weight.float()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_the_teacher_moves_at_decay_0_999(dtype):
    expected = 1.0
    for step in range(1, 21):
        expected += 0.001 * (1 + step - expected)
    assert pushed(dtype, ttahooks.EMATeacher(0.999), 20).mean().item() == pytest.approx(expected, abs=0.005)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("p", [0, 0.001, 0.01, 0.15, 0.5, 1])
def test_restore_fires_at_its_rate(dtype, p):
    restored = pushed(dtype, ttahooks.StochasticRestore(p), 1) == 1
    assert abs(restored.float().mean() - p) <= 4 * (p * (1 - p) / restored.numel()) ** 0.5


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_tiny_updates_add_up(dtype):
    model, batches = trained().to(dtype), [batch.to(dtype) for batch in noisy_batches(20)]
    source, full = weights(model).float(), trained()
    adapted(model, "tent", batches, keep=True, guard=False)
    adapted(full, "tent", noisy_batches(20), keep=True, guard=False)
    assert torch.cosine_similarity(weights(model).float() - source, weights(full) - weights(trained()), 0) > 0.9


def test_autocast_does_not_serve_stale_weights():
    model, batch = trained(), noisy_batches()[0]
    with torch.autocast("cpu"):
        source = model(batch)
        with ttahooks.adapt(model, "tent", params="last_layer", lr=0.1, guard=False):
            first, second = predict(model, [batch] * 2).split(40)
        assert not torch.equal(first, second)
        assert torch.equal(model(batch), source)
