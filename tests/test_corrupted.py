"""A rehearsal from clean data."""

import numpy as np
import pytest
import torch
from imagecorruptions import corrupt
from skimage import data
from torch.utils.data import DataLoader, TensorDataset
from torchvision.transforms.functional import resize, to_tensor

import ttahooks
from ttahooks import AdaptationError
from ttahooks.evaluation.readers import CORRUPTIONS

from helpers import digits, trained


def photo(side):
    return (resize(to_tensor(data.astronaut()), [side]) * 255).round()[None] / 255, torch.zeros(1).long()


@pytest.mark.parametrize(
    "name", ["defocus_blur", "zoom_blur", "brightness", "contrast", "pixelate", "jpeg_compression"]
)
def test_at_224_pixels_they_are_the_librarys(name):
    images, labels = photo(224)
    expected = corrupt((images[0] * 255).round().byte().permute(1, 2, 0).numpy(), corruption_name=name, severity=3)
    torch.testing.assert_close(ttahooks.corrupted((images, labels), 3, [name])[name][0][0], to_tensor(expected))


def test_each_is_seeded_and_leaves_the_callers_generators_alone():
    (images, labels), before = photo(24), np.random.get_state()[1].copy()
    stream = ttahooks.corrupted((images.repeat(2, 1, 1, 1), labels.repeat(2)))
    assert list(stream) == list(CORRUPTIONS)
    for name, domain in stream.items():
        first = domain[0][0]
        assert torch.equal(first, domain[0][0]) and 0.005 < (first - images[0]).abs().mean() < 0.3, name
    noise = stream["impulse_noise"]
    assert not noise[0][0].equal(noise[1][0]) and not noise[0][0].equal(noise.seeded(1)[0][0])
    assert (np.random.get_state()[1] == before).all()


def test_at_32_pixels_they_are_about_as_harsh_as_cifar_10_c(fixtures, resnet, corrupted):
    names = ["gaussian_noise", "impulse_noise", "defocus_blur", "zoom_blur", "contrast", "pixelate", "jpeg_compression"]
    ours = ttahooks.corrupted(tuple(part[:150] for part in fixtures.cifar10_clean()), corruptions=names)
    theirs = ttahooks.first({name: corrupted[name] for name in names}, 150)
    ours, theirs = ([r.value for r in ttahooks.evaluate(resnet, "source", stream).results] for stream in (ours, theirs))
    assert ours == pytest.approx(theirs, abs=20)


def test_masks_and_boxes_stay_on_their_objects():
    frame = torch.zeros(1, 3, 224, 224)
    frame[..., 40:70, 150:180] = 1
    stream = ttahooks.corrupted((frame, frame[:, 0].long()))
    assert set(CORRUPTIONS) - set(stream) == {"zoom_blur", "elastic_transform"}
    for name in ("motion_blur", "glass_blur"):
        image = stream[name][0][0][0]
        centre = [float((image.sum(axis) * torch.arange(224)).sum() / image.sum()) for axis in (1, 0)]
        assert centre == pytest.approx([54.5, 164.5], abs=2.5)
    with pytest.raises(AdaptationError, match="moves pixels"):
        ttahooks.corrupted((frame, [{"boxes": torch.ones(1, 4)}]), corruptions=["zoom_blur"])


def test_every_form_of_data_gives_the_same_images():
    images, labels = photo(32)

    def first(clean, **options):
        return next(iter(ttahooks.corrupted(clean, corruptions=["contrast"], **options)["contrast"]))[0]

    expected = first((images, labels))
    assert torch.equal(first(DataLoader(TensorDataset(images, labels)))[0], expected)
    assert torch.equal(first(((images * 255).round().byte(), labels)) / 255, expected)
    torch.testing.assert_close(first((4 * images - 2, labels), normalize=(0.5, 0.25)), 4 * expected - 2)
    assert first((images[:, :1], labels)).shape == (1, 32, 32)
    with pytest.raises(AdaptationError, match="normalize="):
        first((4 * images - 2, labels))


def test_one_row_for_each_recipe_corruption_and_seed():
    stream = ttahooks.corrupted(tuple(part[1000:1064] for part in digits()), corruptions=["contrast", "gaussian_noise"])
    report = ttahooks.evaluate(trained(), ["source", "lite"], stream, seeds=2)
    assert len({(r.recipe, r.domain, r.seed) for r in report.results}) == len(report.results) == 8
    assert report.mean("lite") < report.mean("source") - 10
