"""Shadow mode, and `tta.health()` over a window of samples."""

import pytest
import torch
from torch import nn

import ttahooks
from ttahooks import AdaptationError

from helpers import (
    ForwardWrapper,
    digits,
    error,
    group_norm,
    predict,
    recipe_named,
    segmenter,
    shifted,
    trained,
)


@pytest.mark.parametrize("name", ["lite", "auto", "tent", "cotta", "roid"])
@torch.no_grad()
def test_shadow_mode_adapts_as_usual_and_returns_the_sources_output(name):
    model, batches, seen = trained(), shifted(160)[0].split(40), []
    expected = predict(model, batches)
    with ttahooks.adapt(model, recipe_named(name)) as live:
        assert not torch.equal(predict(model, batches), expected)
    with ttahooks.adapt(model, recipe_named(name), shadow=True) as shadow:
        assert torch.equal(predict(model, batches), expected)
    assert shadow.health().changed > 0.3 and shadow.metrics == pytest.approx(live.metrics, abs=1e-3)
    assert shadow.health().list_metrics() == pytest.approx(live.health().list_metrics(), abs=1e-2)
    model[-1].register_forward_hook(lambda module, args, output: seen.append(output))
    with ttahooks.adapt(model, recipe_named(name), shadow=True):
        predict(model, batches)
    assert torch.equal(torch.cat(seen), expected)


def build_model_with_shared_layer():
    norm = nn.BatchNorm2d(8)
    return nn.Sequential(nn.Conv2d(3, 8, 3), norm, nn.Conv2d(8, 8, 3), norm, nn.Flatten(), nn.Linear(512, 10)).eval()


@pytest.mark.parametrize(
    "build",
    [
        segmenter,
        build_model_with_shared_layer,
        lambda: ForwardWrapper(lambda net, images: {"logits": (z := net(images)), "classes": z.argmax(1)}),
        lambda: ForwardWrapper(lambda net, images: net(images) + torch.randn(10)),
    ],
    ids=["maps", "shared layer", "derived fields", "random draws"],
)
@torch.no_grad()
def test_shadow_mode_is_bit_exact_for_any_output_and_invalid_rows(build):
    model, images = build(), shifted(120)[0]
    images[45] = torch.nan
    torch.manual_seed(1)
    expected = [model(batch) for batch in images.split(40)]
    torch.manual_seed(1)
    with ttahooks.adapt(model, output="logits", shadow=True):
        torch.testing.assert_close(
            [model(batch) for batch in images.split(40)], expected, atol=0, rtol=0, equal_nan=True
        )


def test_shadow_mode_cannot_keep():
    with pytest.raises(AdaptationError, match="keep=True"):
        ttahooks.adapt(trained(), shadow=True, keep=True)


class FixedGain(ttahooks.Piece):
    def decide(self, step):
        step.plan.repair = nn.Identity()
        step.plan.repair.forward = lambda images: (images - 0.3) / 0.3


@pytest.mark.parametrize("norm", [nn.BatchNorm2d, group_norm])
@torch.no_grad()
def test_health_does_not_depend_on_the_batch_size(norm):
    model, (images, labels), readings = trained(norm=norm), shifted(400), []
    for batch_size in (1, 25, 400):
        with ttahooks.adapt(model, [FixedGain()], output="logits", guard=False) as tta:
            logits = predict(model, images.split(batch_size))
        readings.append(tta.health().list_metrics())
    assert readings[0] == pytest.approx(readings[1], abs=1e-3) and readings[0] == pytest.approx(readings[2], abs=1e-3)
    source = model(images[-256:])
    assert readings[0]["changed"] == pytest.approx(error(logits[-256:], source.argmax(1)) / 100, abs=1e-6)
    true_gain = error(source, labels[-256:]) - error(logits[-256:], labels[-256:])
    assert readings[0]["gain_low"] < true_gain < readings[0]["gain_high"]


@torch.no_grad()
def test_labels_replace_the_estimate_with_what_was_served():
    model, (images, labels) = trained(), shifted(200)
    with ttahooks.adapt(model, "bn", guard=False, output="logits") as tta:
        logits = predict(model, images.split(10))
        order = torch.randperm(200)
        tta.feedback(images[order], labels[order])
        health = tta.health()
    assert health.label_count == 200
    assert health.gain == pytest.approx(error(model(images), labels) - error(logits, labels), abs=1e-3)
    assert 5 < health.gain_interval[1] - health.gain_interval[0] < 20


def test_the_window_starts_anew_with_each_domain():
    with ttahooks.adapt(model := trained(), "lite") as tta:
        predict(model, shifted()[0].split(40))
        shifted_drift = tta.health().drift
        model(digits()[0][1000:1040])
        assert tta.health().drift < shifted_drift / 10
