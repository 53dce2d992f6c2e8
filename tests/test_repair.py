"""The filters, and when `lite` uses them or the stream's statistics."""

import numpy as np
import pytest
import torch
from scipy import ndimage
from torch import nn

import ttahooks
from ttahooks.tools import Repair

from helpers import adapted, digits, error, group_norm, noisy_batches, pictures, predict, shifted, trained


@pytest.mark.parametrize("shape", [(2, 3, 32, 40), (2, 1, 6, 32, 32)])
def test_the_blur_is_a_gaussian(shape):
    images, axes = torch.rand(shape), range(2, len(shape))
    expected = ndimage.gaussian_filter(images.numpy(), 0.55, mode="nearest", radius=2, axes=axes)
    np.testing.assert_allclose(Repair("blur")(images), expected, atol=1e-5)


@pytest.mark.parametrize("name", Repair.names)
def test_a_filter_ignores_normalisation_and_the_rest_of_the_batch(name):
    images, mean, std = pictures(5, size=(224, 224)), torch.rand(3, 1, 1), 0.2 + torch.rand(3, 1, 1)
    alone = torch.cat([Repair(name)(image) for image in images.split(1)])
    torch.testing.assert_close(Repair(name)((images - mean) / std) * std + mean, alone, atol=1e-4, rtol=0)


def test_a_shift_that_the_statistics_barely_show_is_still_met():
    model, batches, labels = trained(), noisy_batches(15), digits()[1][1000:1600]
    assert error(adapted(model, "lite", batches), labels) < error(predict(model, batches), labels) / 2


@torch.no_grad()
def test_a_fixed_scene_costs_a_model_without_statistics_no_trials():
    model, passes = trained(norm=group_norm), []
    forward = model[0].forward
    model[0].forward = lambda x, note=passes.append: note(None) or forward(x)
    scenes = [scene + 0.001 * torch.randn(16, 3, 12, 12) for scene in digits()[0][1000:1004] for _ in range(2)]
    with ttahooks.adapt(model, "lite", output="logits"):
        logits = [model(scenes[0])]
        passes.clear()
        logits += [model(scene) for scene in scenes[1:]]
    assert len(passes) <= 14
    assert torch.equal(torch.cat(logits).argmax(1), predict(model, scenes).argmax(1))


@pytest.mark.parametrize(("norm", "piece"), [(nn.BatchNorm2d, ttahooks.InputRepair), (group_norm, ttahooks.Centring)])
def test_repair_and_centring_combine_with_a_published_recipe(norm, piece):
    model, (images, labels), tent = trained(norm=norm), shifted(), ttahooks.Recipe("tent")
    batches = noisy_batches(8) if piece is ttahooks.InputRepair else (0.3 + 1.8 * (images - 0.3)).split(40)
    plain, helped = (error(adapted(model, recipe, batches), labels) for recipe in (tent, tent.plus(piece())))
    assert helped < plain


@torch.no_grad()
def test_statistics_are_kept_under_noise_and_dropped_on_grey_images(fixtures):
    """A quarter share costs MobileNet several points on grey images."""
    model, (images, labels) = fixtures.hub_model(fixtures.MOBILENET), fixtures.imagenet(128)
    noisy = fixtures.as_input(model, (images + 0.18 * torch.randn_like(images)).clamp(0, 1))[:64]
    with ttahooks.adapt(model, "lite") as tta:
        logits = predict(model, noisy.split(32))
    assert tta.metrics["share"] == 0.25
    assert error(logits, labels[:64]) < error(model(noisy), labels[:64]) - 10
    grey = fixtures.as_input(model, images.mean(1, keepdim=True).expand_as(images)).split(32)
    torch.testing.assert_close(adapted(model, "lite", grey)[96:], model(grey[-1]), atol=1e-3, rtol=0)


@torch.no_grad()
def test_a_filter_that_overdrives_the_layers_does_not_win_by_its_confidence(fixtures):
    """Under a sixfold gain EfficientNet's scores explode: sure, varied and wrong."""
    model, (images, labels) = fixtures.hub_model("efficientnet_b0.ra_in1k"), fixtures.imagenet(288)
    images, labels = fixtures.as_input(model, fixtures.corrupted(images[256:], "jpeg_compression", 5)), labels[256:]
    assert error(adapted(model, "lite", [images]), labels) <= error(model(images), labels) + 10
