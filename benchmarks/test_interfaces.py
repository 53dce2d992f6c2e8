"""Every interface on a small and a large input, against the plain code that it replaces or a plain forward pass."""

import copy
import io
import math
from functools import cache, partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torchvision.datasets import ImageFolder
from torchvision.transforms.functional import to_pil_image, to_tensor

import ttahooks

from benchmarks import plain, reference
from benchmarks.streams import noisy
from benchmarks.workloads import forward

SETTLED = {}


@cache
def shot_noise():
    return reference.cifar10c()["shot_noise"]


class Input:
    """ResNet-32 on 32 images of 32 pixels, or ResNet-18 on 8 of 224."""

    def __init__(self, size):
        self.size, self.rounds = size, 16 if size == "small" else 4
        if size == "small":
            self.model, (self.pixels, self.labels) = reference.CifarResNet(32), shot_noise()
            self.batches = self.pixels[:1984].split(32)
        else:
            self.model, (self.pixels, self.labels) = reference.hub_model("resnet18.a1_in1k"), reference.imagenet(256)
            self.batches = reference.normalize(noisy(self.pixels, 0.18).clamp(0, 1)).split(8)
        self.forward = forward(self.model)

    def settle(self, tta, recipe):
        """Bring an adaptation past its trials, once for each recipe."""
        images = {"lite": 192, "auto": 192, "memo": 0, "cotta": 1}.get(recipe, 32)
        if (self.size, recipe) in SETTLED:
            tta.load_state_dict(SETTLED[self.size, recipe])
            images = 1
        for batch in self.batches[: math.ceil(images / len(self.batches[0]))]:
            self.model(batch)
        if recipe in ("lite", "auto"):
            SETTLED[self.size, recipe] = tta.state_dict()


@pytest.fixture(params=["small", "large"])
def given(request):
    return Input(request.param)


@pytest.fixture
def timed(given, benchmark_interleaved, record_result):
    def run(label, ours, plain=None, rounds=None, skipped=0):
        mine, theirs = benchmark_interleaved(
            ours, plain or given.forward, given.batches[::-1], rounds or given.rounds, skipped
        )
        unit = "times the plain code's" if plain else "passes of"
        record_result(
            f"{given.size:5} {label:26} {1000 * mine:8.1f} ms | {mine / theirs:5.2f} {unit} {1000 * theirs:.1f} ms"
        )

    return run


@pytest.mark.parametrize("recipe", ttahooks.Recipe.names())
def test_step(given, timed, recipe):
    if recipe == "memo":  # It takes each image alone.
        given.batches = [batch[:1] for batch in given.batches]
    options = {"clean": given.batches[0]} if recipe == "eata" else {}
    if recipe in ("rmt", "petta"):
        options["reference"] = ttahooks.fit_reference(given.model, given.batches * 2, progress=False)
    with ttahooks.adapt(given.model, recipe, **options) as tta:
        given.settle(tta, recipe)
        timed(recipe, given.model, rounds=given.rounds // 4 if recipe in ("cotta", "memo") else None)


@pytest.mark.parametrize("recipe", ["lite", "auto", "tent"])
def test_first_call(given, timed, recipe):
    def first_call(batch):
        with ttahooks.adapt(given.model, recipe):
            given.model(batch)

    timed(f"first call, {recipe}", first_call, rounds=1)


@pytest.mark.parametrize("recipe", ["lite", "auto", "tent"])
def test_paused(given, timed, recipe):
    with ttahooks.adapt(given.model, recipe) as tta:
        given.settle(tta, recipe)
        with tta.paused():
            timed(f"paused, {recipe}", given.model)


@pytest.mark.parametrize("recipe", ["lite", "cotta"])
@pytest.mark.parametrize("action", ["save", "load", "snapshot", "snapshot's pass", "health"])
def test_readout(given, timed, recipe, action):
    with ttahooks.adapt(given.model, recipe, **({"views": 1} if recipe == "cotta" else {})) as tta:
        given.settle(tta, recipe)
        torch.save(tta.state_dict(), file := io.BytesIO())
        actions = {
            "save": lambda _: torch.save(tta.state_dict(), io.BytesIO()),
            "load": lambda _: tta.load_state_dict(torch.load(io.BytesIO(file.getvalue()))),
            "snapshot": lambda _: tta.snapshot(),
            "snapshot's pass": torch.no_grad()(tta.snapshot()),
            "health": lambda _: tta.health(),
        }
        timed(f"{action}, {recipe}", actions[action], rounds=2)


def test_attach(given, timed):
    """A training step with a mean teacher."""
    twin, teacher = copy.deepcopy(given.model), copy.deepcopy(given.model)
    ours, theirs = (torch.optim.SGD(model.parameters(), 1e-4) for model in (given.model, twin))

    def plain_step(batch):
        with torch.no_grad():
            targets = teacher(batch)
        plain.descend(theirs, F.cross_entropy(twin(batch), targets.softmax(1)))
        plain.sync_with_model(teacher, twin, 0.999)

    def step(batch):
        targets = tta.pseudo_labels(batch)
        plain.descend(ours, F.cross_entropy(given.model(batch), targets.softmax(1)))

    with ttahooks.attach(given.model, ours, [ttahooks.EMATeacher()]) as tta:
        timed("attach", step, plain_step, skipped=1)


def test_evaluate(given, timed):
    images = torch.cat(given.batches[:16])
    labels, size = given.labels[: len(images)], len(given.batches[0])

    def plain_loop(_):
        pairs = zip(images.split(size), labels.split(size), strict=True)
        return sum((given.forward(batch).argmax(1) == truth).sum() for batch, truth in pairs)

    evaluate = partial(ttahooks.evaluate, given.model, "source", batch_size=size, progress=False)
    evaluate({"first": (images[:2], labels[:2])})  # It imports torchmetrics.
    timed("evaluate", lambda _: evaluate({"all": (images, labels)}), plain_loop, 1)


def test_read_folders(given, timed, tmp_path):
    for index, image in enumerate(given.pixels[:256]):
        (folder := tmp_path / "domain" / f"class_{index % 8}").mkdir(parents=True, exist_ok=True)
        to_pil_image(image).save(folder / f"{index}.jpg")

    def read(_):
        return [list(data) for data in dict(ttahooks.read_folders(tmp_path)).values()]

    timed("read_folders", read, lambda _: list(ImageFolder(tmp_path / "domain", to_tensor)), 3, 1)


def test_read_cifar_c(given, timed, tmp_path):
    images = (given.pixels[:250].permute(0, 2, 3, 1) * 255).byte().contiguous().numpy()
    np.save(tmp_path / "fog.npy", images)
    np.save(tmp_path / "labels.npy", given.labels[:250].numpy())

    def read(_):
        return [list(data) for data in dict(ttahooks.read_cifar_c(tmp_path, corruptions=["fog"])).values()]

    timed("read_cifar_c", read, lambda _: [*map(to_tensor, np.load(tmp_path / "fog.npy")[200:])], 3, 1)


def test_corrupted(given, timed):
    """One batch under all 15 corruptions."""
    size = len(given.batches[0])
    stream = dict(ttahooks.corrupted((given.pixels[:size], given.labels[:size])))
    [data[0] for data in stream.values()]  # The library compiles some of them.
    timed("corrupted", lambda _: [list(data) for data in stream.values()], rounds=1)
