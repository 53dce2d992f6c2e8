"""`lite` and `auto` in plain forward passes of the same batches."""

import copy

import pytest
import torch
from torch import nn

import ttahooks

from benchmarks import reference
from benchmarks.streams import noisy
from benchmarks.workloads import forward


def cifar(domains, size):
    images = [images for images, _ in reference.cifar10c().values()][:domains] or [reference.cifar10_clean()[0]]
    return reference.CifarResNet(20), torch.cat(images).split(size)


def noisy_imagenet(name):
    model = reference.hub_model(name)
    return model, reference.as_input(model, reference.imagenet_stream()["gaussian_noise"][0]).split(32)


def detector():
    return reference.CocoFastestDet(), reference.corrupted(reference.coco(64)[0], "gaussian_noise", 3).split(16)


# The model and its batches, how many calls are left out, and how many are timed.
STREAMS = {
    "six domains": (lambda: cifar(6, 50), 0, 240),
    "clean": (lambda: cifar(0, 50), 10, 50),
    "batch of 1": (lambda: cifar(1, 1), 200, 512),
    "mobilenet": (lambda: noisy_imagenet(reference.MOBILENET), 6, 16),
    "vit-tiny": (lambda: noisy_imagenet(reference.VIT_TINY), 6, 8),
    "espnet": (lambda: (reference.CityscapesESPNet(), reference.camvid("dusk", 32)[0].split(1)), 8, 16),
    "fastestdet": (detector, 8, 16),
    "volumes": (lambda: (reference.VolumeNet(), noisy(reference.hippocampus()[0][40:], 0.5).split(1)), 10, 96),
}


@pytest.mark.parametrize("recipe", ["lite", "auto"])
@pytest.mark.parametrize("name", STREAMS)
def test_stream(benchmark_interleaved, record_result, name, recipe, device):
    load, skipped, rounds = STREAMS[name]
    model, batches = load()
    plain = forward(model.to(device))
    with ttahooks.adapt(model, recipe):
        mine, theirs = benchmark_interleaved(model, plain, [batch.to(device) for batch in batches], rounds, skipped)
    record_result(f"{device} {name:12} {recipe:5} {mine / theirs:5.2f} passes of {1000 * theirs:.1f} ms")


@pytest.mark.parametrize("name", ["resnet20", "mobilenet", "vit-tiny"])
def test_change_of_domain(benchmark_interleaved, record_result, name):
    """The first 192 images of a new domain, over which the trials end."""
    if name == "resnet20":
        model, domains = reference.CifarResNet(20), reference.cifar10c()
    else:
        model = reference.hub_model(reference.MOBILENET if name == "mobilenet" else reference.VIT_TINY)
        domains = {key: (reference.as_input(model, x), y) for key, (x, y) in reference.imagenet_stream().items()}
    before, after = (domains[key][0][:192].split(32) for key in ("fog", "gaussian_noise"))
    plain = forward(model)
    with ttahooks.adapt(model, "lite"):
        for batch in before:
            model(batch)
        mine, theirs = benchmark_interleaved(model, plain, after, 6)
    record_result(f"cpu {name:12} lite: a change of domain adds {6 * (mine / theirs - 1):.0f} passes of 32 images")


@pytest.mark.parametrize("name", ["resnet20", "resnet18"])
def test_compiled(benchmark_interleaved, record_result, name, device):
    model, batches = cifar(1, 50) if name == "resnet20" else noisy_imagenet("resnet18.a1_in1k")
    plain, compiled = (torch.compile(each.to(device)) for each in (copy.deepcopy(model), model))
    with ttahooks.adapt(compiled, "lite"):
        mine, theirs = benchmark_interleaved(
            compiled, torch.no_grad()(plain), [batch.to(device) for batch in batches], 32, 8
        )
    record_result(f"{device} {name:12} lite, compiled: {mine / theirs:.2f} compiled passes of {1000 * theirs:.1f} ms")


@pytest.mark.parametrize("recipe", ["lite", "auto", "cotta"])
def test_step_late_in_a_long_stream(benchmark_interleaved, record_result, recipe):
    """Steps 6,000 on take turns with the early steps of a twin."""

    def small():
        torch.manual_seed(0)
        layers = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
        return nn.Sequential(*layers, nn.Linear(8, 10))

    old, young, batches = small(), small(), torch.rand(64, 32, 3, 8, 8)
    options = {"output": "logits"} | ({} if recipe == "lite" else {"views": 2})
    with ttahooks.adapt(old, recipe, **options), ttahooks.adapt(young, recipe, **options):
        for _ in range(6000):
            old(torch.rand_like(batches[0]))
        late, early = benchmark_interleaved(old, young, batches, 512, 32)
    record_result(
        f"cpu {recipe}: a step after 6,000 batches takes {late / early:.2f} times as long as one near the start"
    )
