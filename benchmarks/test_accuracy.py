"""Accuracy figures that hold for today's tuning. A change of the defaults may move them, unlike those in tests/."""

import torch

import ttahooks

from benchmarks import reference


def compute_error(model, images, labels, batch_size=50):
    with torch.no_grad():
        predicted = torch.cat([model(batch).argmax(1) for batch in images.split(batch_size)])
    return 100 * (predicted != labels).float().mean().item()


def test_auto_is_a_point_ahead_of_lite_under_motion_blur():
    stream = ttahooks.first({"motion_blur": reference.cifar10c()["motion_blur"]}, 1200)
    report = ttahooks.evaluate(reference.CifarResNet(20), ["lite", "auto"], stream, progress=False)
    assert report.mean("auto") < report.mean("lite") - 1


def test_a_class_that_vanishes_by_chance_does_not_rule_out_the_best_filter():
    """The median is far the best against impulses. In this order it seems at first to remove a class."""
    stream = {"impulses": reference.cifar10c()["impulse_noise"]}
    report = ttahooks.evaluate(reference.CifarResNet(20), "lite", stream, seeds=[0], progress=False)
    assert report.mean("lite") < 23


def test_keep_under_auto_leaves_statistics_for_unfiltered_noise():
    model, (images, labels) = reference.CifarResNet(20), reference.cifar10c()["gaussian_noise"]
    with ttahooks.adapt(model, keep=True):
        compute_error(model, images[:500], labels[:500])
    assert compute_error(model, images[500:], labels[500:]) <= 40.5


def test_bare_cotta_beats_the_source_at_dusk():
    model, (images, labels), scores = reference.CityscapesESPNet(), reference.camvid("dusk", 20), []
    for recipe in ("source", "cotta"):
        with ttahooks.adapt(model, recipe, guard=False):
            scores.append(reference.camvid_miou(torch.cat([model(x).argmax(1) for x in images.split(1)]), labels))
    assert scores[1] >= scores[0] + 0.1
