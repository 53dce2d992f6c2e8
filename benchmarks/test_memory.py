"""Peak memory, each measurement in a process of its own."""

import multiprocessing
import re
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import torchvision

import ttahooks

from benchmarks import reference
from benchmarks.workloads import baseline, ours, workload

pytestmark = pytest.mark.skipif(not Path("/proc/self/clear_refs").exists(), reason="needs Linux's /proc")


def megabytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def peak_of_steps(name, views, plain):
    """What three CoTTA steps with the gate open add to the resident memory of the loaded model and data."""
    model, batches = workload(name)
    Path("/proc/self/clear_refs").write_text("5")
    before = megabytes("VmRSS")
    with (
        nullcontext(baseline(model, name, "open")) if plain else ours(model, name, "open", "cotta", views=views) as step
    ):
        if plain:
            del model  # A plain script trains the model that it loaded, and holds no fourth copy.
        for batch in batches[:3]:
            step(batch)
    return megabytes("VmHWM") - before


def peak_of_evaluate(batches):
    """The whole process's peak while evaluating `auto` on a stream that is never in memory at once."""
    images, labels = reference.cifar10_source()
    stream = ((images[rows], labels[rows]) for rows in (torch.randint(1000, (50,)) for _ in range(batches)))
    ttahooks.evaluate(reference.CifarResNet(20), "auto", {"clean": stream}, progress=False)
    return megabytes("VmHWM")


def peak_on_a_large_frame(recipe, calls):
    """What ESPNet's passes over dusk frames of 1024 x 2048 add."""
    model, frames = reference.CityscapesESPNet(), reference.camvid("dusk", calls)[0].split(1)
    Path("/proc/self/clear_refs").write_text("5")
    before = megabytes("VmRSS")
    with torch.no_grad(), ttahooks.adapt(model, recipe) if recipe else nullcontext():
        for frame in frames:
            model(F.interpolate(frame, (1024, 2048), mode="bilinear"))
    return megabytes("VmHWM") - before


def memory_of_streams(count):
    """What further streams of `lite` add on ResNet-50 beside their latest batches, and the model's size."""
    model, images = torchvision.models.resnet50().eval(), torch.rand(8, 3, 64, 64)
    with ttahooks.adapt(model, "lite", output="logits") as tta:
        model(images)
        before = megabytes("VmRSS")
        for key in range(count):
            with tta.stream(key):
                for _ in range(4):
                    model(images)
        return megabytes("VmRSS") - before, sum(parameter.nbytes for parameter in model.parameters()) / 2**20


@pytest.fixture
def isolated(monkeypatch):
    # Otherwise glibc keeps freed tensors, and the peak reflects its heap more than the program.
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", "65536")

    def run(function, *args):
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            return pool.apply(function, args)

    return run


@pytest.mark.parametrize("name", ["resnet20-b50", "resnet20-b1", "resnet50-b4", "espnet-b1"])
def test_peak_of_cotta(isolated, record_result, name):
    many = 14 if name == "espnet-b1" else 32
    plain, full, few = (isolated(peak_of_steps, name, *case) for case in ((many, True), (many, False), (4, False)))
    record_result(
        f"cpu {name:13} cotta peaks at {full:.0f} MB with {many} views and {few:.0f} with 4 | plain loop {plain:.0f}"
    )
    if name == "resnet50-b4":
        assert full <= plain
        assert full <= 1.05 * few


def test_peak_of_evaluate(isolated, record_result):
    short, long = isolated(peak_of_evaluate, 20), isolated(peak_of_evaluate, 200)
    record_result(f"cpu evaluate peaks at {short:.0f} MB on 1,000 images and {long:.0f} MB on 10,000")
    assert long <= 1.1 * short


@pytest.mark.parametrize(("recipe", "most"), [("lite", 1.5), ("auto", 3)])
def test_peak_on_a_large_frame(isolated, record_result, recipe, most):
    plain, short, long = (isolated(peak_on_a_large_frame, *case) for case in ((None, 2), (recipe, 3), (recipe, 30)))
    record_result(
        f"cpu {recipe} peaks at {short:.0f} MB over 3 large frames and {long:.0f} over 30 | plain pass {plain:.0f}"
    )
    assert long <= min(most * plain, 1.1 * short)


def test_memory_of_streams(isolated, record_result):
    added, model = isolated(memory_of_streams, 100)
    record_result(f"cpu 100 streams of lite on ResNet-50 add {added:.0f} MB | the model {model:.0f}")
    assert added < model
