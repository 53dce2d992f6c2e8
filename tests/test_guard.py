"""The guard on real streams, cut short. `benchmarks.accuracy` measures them whole."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ttahooks

from helpers import adapted, by_class, digits, error, fit, group_norm, iou, noisy_batches, predict, shifted, trained
from support.stand_ins import digit_task

RECIPES = {"auto": "auto", "lite": "lite", "tent": "tent", "roid": "roid", "cotta": ttahooks.Recipe("cotta", views=4)}


def measured(model, recipe, images, labels, size=50, **options):
    """The error, and each metric over time."""
    with ttahooks.adapt(model, recipe, **options) as tta:
        logits, rows = zip(*((model(batch), tta.metrics) for batch in images.split(size)), strict=True)
    return error(torch.cat(logits), labels), {
        key: torch.tensor([row.get(key, 0.0) for row in rows]) for key in rows[-1]
    }


def source_error(model, images, labels):
    with torch.no_grad():
        return error(model(images), labels)


@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.parametrize("sort", [False, True], ids=["shuffled", "sorted"])
def test_clean_data(fixtures, resnet, name, sort):
    data = [part[:800] for part in fixtures.cifar10_clean()]
    ours, metrics = measured(resnet, RECIPES[name], *(by_class(*data) if sort else data))
    assert ours <= source_error(resnet, *data) + (1 if name in ("auto", "lite") else 5)
    assert metrics["guard/skewed"].mean() == sort


@pytest.mark.parametrize("name", RECIPES)
def test_corrupted_and_sorted(resnet, corrupted, name):
    data = by_class(*(part[:600] for part in corrupted["motion_blur"]))
    assert measured(resnet, RECIPES[name], *data)[0] < source_error(resnet, *data) - 10


def test_without_the_guard_a_sorted_stream_is_ruined(fixtures, resnet):
    assert measured(resnet, "bn", *by_class(*(part[:800] for part in fixtures.cifar10_clean())), guard=False)[0] > 50


@pytest.mark.parametrize("name", RECIPES)
def test_one_corrupted_image_at_a_time(resnet, corrupted, name):
    data = [part[:120] for part in corrupted["gaussian_noise"]]
    ours, metrics = measured(resnet, RECIPES[name], *data, size=1)
    assert ours < source_error(resnet, *data) - 10
    assert metrics["guard/small_batch"].all()


def test_lame_acts_only_where_labels_are_correlated(fixtures, resnet, corrupted):
    noisy, ordered = (
        [part[:300] for part in corrupted["gaussian_noise"]],
        by_class(*(part[:400] for part in fixtures.cifar10_clean())),
    )
    assert (
        measured(resnet, "lame", *noisy)[0]
        <= source_error(resnet, *noisy) + 1
        < measured(resnet, "lame", *noisy, guard=False)[0]
    )
    assert measured(resnet, "lame", *ordered)[0] < source_error(resnet, *ordered) - 2


def test_lame_does_not_take_a_change_of_domain_for_correlated_labels(resnet, corrupted):
    stream = [
        torch.cat([first[:500], second[:300]])
        for first, second in zip(corrupted["impulse_noise"], corrupted["defocus_blur"], strict=True)
    ]
    assert measured(resnet, "lame", *stream)[0] <= source_error(resnet, *stream) + 1


def test_it_stays_out_of_the_way_of_a_sound_method(resnet, corrupted):
    batches = corrupted["gaussian_noise"][0][:500].split(50)
    assert torch.equal(adapted(resnet, "tent", batches), adapted(resnet, "tent", batches, guard=False))


@pytest.mark.parametrize("norm", [torch.nn.BatchNorm2d, group_norm])
def test_it_recovers_from_collapse(norm):
    images, labels = torch.cat(noisy_batches(60)), digits()[1][1000:][torch.arange(2400) % 797]
    model, recipe = trained(norm=norm), ttahooks.Recipe("tent", params="all", lr=0.3)
    bare, (guarded, metrics) = (
        measured(model, recipe, images, labels, guard=False)[0],
        measured(model, recipe, images, labels),
    )
    assert metrics["guard/restarts"][-1] >= 1
    assert guarded < bare - 20


@pytest.mark.parametrize("norm", [torch.nn.BatchNorm2d, group_norm])
@pytest.mark.parametrize("recipe", ["auto", ttahooks.Recipe("cotta-fast", threshold=1)])
def test_mirrors_are_set_aside_on_digits(norm, recipe):
    model, data = trained(norm=norm), (torch.cat(noisy_batches(15)), digits()[1][1000:1600])
    ours, metrics = measured(model, recipe, *data, output="logits")
    assert metrics["guard/mirrors_aside"].mean() > 0.8
    assert ours <= source_error(model, *data) + 1


def test_mirrors_are_kept_on_photographs(resnet, corrupted):
    _, metrics = measured(resnet, "auto", *(part[:400] for part in corrupted["snow"]))
    assert not metrics["guard/mirrors_aside"].any()


def test_what_auto_learned_under_a_shift_does_not_harm_clean_data_after_it():
    model, stream = digit_task()
    report = ttahooks.evaluate(model, ["source", "auto"], stream, progress=False)
    source, auto = (result.value for result in report.results if result.domain == "clean again")
    assert auto <= source + 1


@pytest.mark.parametrize("recipe", ["auto", "lite", ttahooks.Recipe("cotta", views=4)])
def test_without_reference_data_they_help_under_a_shift_and_do_no_harm_when_sorted(recipe):
    model, (images, labels) = trained(), shifted(600)
    assert measured(model, recipe, images, labels)[0] < source_error(model, images, labels) / 2
    for data in (by_class(images, labels), by_class(*(part[1000:1600] for part in digits()))):
        assert measured(model, recipe, *data)[0] <= source_error(model, *data) + 1


@pytest.mark.parametrize("recipe", ["auto", ttahooks.Recipe("cotta", views=4, threshold=1)])
def test_a_few_classes_that_mirror_each_other_survive(recipe):
    signs = F.interpolate(torch.rand(16, 3, 3, 3), size=12)
    signs[2:], signs[1] = (signs[2:] + signs[2:].flip(-1)) / 2, signs[0].flip(-1)

    def draw(count=64):
        labels = torch.randint(16, (count,))
        return signs[labels] + 0.1 * torch.randn(count, 3, 12, 12), labels

    model = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(288, 16))
    model, (images, labels) = fit(model, draw, F.cross_entropy), draw(1280)
    logits = adapted(model, recipe, (0.35 + 0.3 * images).split(64))
    assert error(logits[labels < 2], labels[labels < 2]) <= 3


@pytest.mark.parametrize("recipe", ["auto", "lite"])
def test_a_label_that_is_the_images_sharpness_survives(recipe):
    def draw(count=64):
        images, labels = torch.rand(count, 3, 16, 16), torch.randint(2, (count,))
        return torch.where(labels.view(-1, 1, 1, 1) > 0, images, F.avg_pool2d(images, 3, 1, 1, False, False)), labels

    layers = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 2)]
    model, (images, labels) = fit(nn.Sequential(*layers), draw, F.cross_entropy), draw(640)
    for stream in (images, 0.25 + 0.5 * images, images + 0.1 * torch.randn_like(images)):
        assert error(adapted(model, recipe, stream.split(32)), labels) <= source_error(model, stream, labels) + 1


@pytest.mark.parametrize("recipe", ["auto", "lite", "tent", "bn"])
def test_the_empty_windows_of_a_scan_stay_empty(recipe):
    def draw(count=8, filled=8):
        masks = torch.zeros(count, 20, 20, dtype=torch.long)
        for mask, (row, column) in zip(masks[:filled], torch.randint(10, (filled, 2)), strict=True):
            mask[row : row + 10, column : column + 9] = 1
        return 0.1 + 0.5 * masks[:, None] + 0.05 * torch.randn(count, 1, 20, 20), masks

    model = nn.Sequential(nn.Conv2d(1, 8, 3, 1, 1), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 2, 3, 1, 1))
    model, order = fit(model, draw, F.cross_entropy), torch.randperm(80)
    windows, masks = (part[order] for part in draw(80, 8))
    assert iou(adapted(model, recipe, windows.split(4)).argmax(1) == 1, masks == 1) > 0.9


@pytest.mark.parametrize("recipe", ["lite", "tent"])
@pytest.mark.parametrize("size", [1, 32])
def test_an_absurd_image_costs_its_own_row_and_a_real_jump_is_followed(recipe, size):
    model, (images, labels) = trained(), shifted(192)
    spoiled, others = images.clone(), torch.arange(192) != 64
    spoiled[64] *= 1e4
    ours, usual = (error(adapted(model, recipe, x.split(size))[others], labels[others]) for x in (spoiled, images))
    assert ours <= usual + 2
    with ttahooks.adapt(model, recipe) as tta:
        predict(model, [*images[:64].split(size), *(255 * images[64:]).split(size)])
    assert tta.steps == 192 // size - 2 and tta.metrics["invalid"] == 0


def test_it_covers_a_users_own_statistics_piece():
    class Mine(ttahooks.Piece):
        def normalize(self, step, site):
            site.share = 1.0

    model, data = trained(), by_class(*(part[1000:] for part in digits()))
    assert (
        measured(model, [Mine()], *data)[0]
        <= source_error(model, *data) + 3
        < measured(model, [Mine()], *data, guard=False)[0]
    )


@pytest.mark.parametrize("recipe", ["lite", "auto"])
def test_clean_digits_in_class_order_are_not_harmed(recipe):
    """A filter that raises the contrast also raises this model's confidence in any one class."""
    model, (images, labels) = trained(), by_class(*(part[1000:] for part in digits()))
    assert measured(model, recipe, images, labels, 32)[0] <= source_error(model, images, labels)


def test_a_new_style_is_not_taken_for_a_few_classes(fixtures):
    model, (images, labels) = fixtures.pacs_model(), fixtures.pacs("cartoon", 32)
    images = fixtures.as_input(model, F.interpolate(images, 128, mode="area"))
    (ours, metrics), source = measured(model, "bn", images, labels), source_error(model, images, labels)
    assert not metrics["guard/skewed"].any() and ours < source - 5
    assert measured(model, "lite", images, labels)[0] <= source
