"""When the stream counts as changed, and how much work `lite` and `auto` then spend."""

import pytest
import torch

import ttahooks

from helpers import adapted, error, noisy_batches, predict, trained


def counted(model):
    """The sizes of all the passes from now on."""
    sizes, forward = [], model.conv1.forward
    model.conv1.forward = lambda x, note=sizes.append: note(len(x)) or forward(x)
    return sizes


def changes(model, batches):
    rows = []
    adapted(model, ttahooks.Recipe("bn").plus(ttahooks.Log(rows.append)), batches, output="logits")
    return [place for place, row in enumerate(rows) if row["guard/changed"]]


def test_a_grey_photograph_is_no_change_and_noise_is_one(fixtures, resnet, corrupted):
    images = fixtures.cifar10_clean()[0][:128]
    images = images[images.std(1).mean((1, 2)) > 0.03][:64]
    images[50] = images[50].mean(0)
    first, second = changes(resnet, torch.cat([images, corrupted["gaussian_noise"][0][:8]]).split(1))
    assert first == 0
    assert 64 <= second < 70


def test_published_recipes_take_up_batch_statistics_on_the_first_shifted_batch(fixtures, resnet, corrupted):
    shifted = corrupted["gaussian_noise"][0][:50]
    logits = adapted(resnet, "bn", [*fixtures.cifar10_clean()[0][:200].split(50), shifted])
    assert not torch.allclose(logits[:50], adapted(resnet, "bn", [fixtures.cifar10_clean()[0][:50]], guard=False))
    torch.testing.assert_close(logits[200:], adapted(resnet, "bn", [shifted], guard=False))


def test_the_search_does_not_grow_with_the_batch(resnet, corrupted):
    sizes, trial_image_counts = counted(resnet), []
    for batch_size in (200, 600):
        images, labels = (part[:batch_size] for part in corrupted["impulse_noise"])
        assert error(adapted(resnet, "lite", [images]), labels) < 25
        trial_image_counts.append(sum(size for size in sizes if size <= 32))
        sizes.clear()
    assert trial_image_counts[1] < 1.5 * trial_image_counts[0]


def test_a_settled_stream_spares_its_surest_images_their_views(resnet, corrupted):
    images = corrupted["motion_blur"][0][:800]
    sizes = counted(resnet)
    with ttahooks.adapt(resnet, "auto"):
        predict(resnet, images[:400].split(50))
        sizes.clear()
        predict(resnet, images[400:].split(50))
    assert 3 * 400 < sum(sizes) < 3.5 * 400


@pytest.mark.parametrize("size", [1, 3])
def test_views_that_share_a_pass_give_what_separate_passes_do(size):
    class Separately(ttahooks.Piece):
        def normalize(self, step, site):
            pass

    model, batches, recipe = trained(), noisy_batches(6, size), ttahooks.Recipe([ttahooks.ViewEnsemble()])
    shared, separate = (adapted(model, each, batches, guard=False) for each in (recipe, recipe.plus(Separately())))
    torch.testing.assert_close(shared, separate, atol=1e-4, rtol=0)
    assert not torch.allclose(shared, predict(model, batches), atol=1e-2)


@pytest.mark.parametrize("size", [4, 8, 20])
def test_a_mild_shift_that_crowds_the_first_predictions_is_not_put_down_to_skew(resnet, corrupted, size):
    images, labels = (part[:200] for part in corrupted["pixelate"])
    assert error(adapted(resnet, "lite", images.split(size)), labels) < error(predict(resnet, [images]), labels) - 20
