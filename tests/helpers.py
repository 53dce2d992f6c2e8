"""Small models and comparisons that the tests share."""

import copy
import random
import sys
from dataclasses import replace
from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

import ttahooks

TWO_RANKS = [
    sys.executable,
    "-m",
    "torch.distributed.run",
    "--standalone",
    "--local-addr=127.0.0.1",
    "--nproc-per-node=2",
]
# The recipes that keep what they learn. `memo` forgets after each image.
_OTHERS = ("source", "bn", "bn-alpha", "lite", "neo", "lame", "t3a", "memo")
LEARNERS = [name for name in ttahooks.Recipe.names() if name not in _OTHERS]
DISTRIBUTED_LEARNERS = [name for name in LEARNERS if name != "petta"]


def sgd(parameters):
    """For comparisons between implementations, where Adam would amplify rounding."""
    return torch.optim.SGD(parameters, 0.05)


def classifier(classes=10, channels=3, norm=nn.BatchNorm2d):
    """Untrained, with the same weights on every call."""
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        blocks = [
            nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), norm(outputs), nn.ReLU())
            for inputs, outputs, stride in ((channels, 12, 1), (12, 16, 2), (16, 32, 2))
        ]
        head = [nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Dropout(0.2), nn.Linear(128, classes)]
        return nn.Sequential(*blocks, *head).eval()


def group_norm(channels):
    return nn.GroupNorm(4, channels)


def segmenter(classes=5, stride=1):
    """Untrained, with a head that is sure of some pixels and unsure of others."""
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        body = [nn.Conv2d(3, 8, 3, stride, 1, bias=False), nn.BatchNorm2d(8), nn.ReLU()]
        model = nn.Sequential(*body, nn.Conv2d(8, classes, 3, padding=1)).eval()
    model[-1].weight.data *= 30
    return model


def pictures(count=40, channels=3, size=(12, 12), seed=0):
    """Smooth random images in [0, 1]."""
    generator = torch.Generator().manual_seed(seed)
    return F.interpolate(torch.rand(count, channels, 4, 4, generator=generator), size, mode="bilinear")


@cache
def digits():
    """Handwritten digits as 12×12 RGB: the first 1,000 train `trained`, and the rest are for testing."""
    images, labels = load_digits(return_X_y=True)
    images = F.interpolate(torch.tensor(images).float().view(-1, 1, 8, 8) / 16, 12, mode="bilinear")
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    return images[order].repeat(1, 3, 1, 1), torch.tensor(labels)[order]


@cache
def _trained(classes, norm):
    model, (images, labels) = classifier(classes, norm=norm).train(), digits()
    optimizer = torch.optim.Adam(model.parameters(), 5e-3)
    with torch.random.fork_rng([]), torch.enable_grad():
        torch.manual_seed(0)
        for _ in range(6):
            for rows in torch.randperm(1000).split(50):
                F.cross_entropy(model(images[rows]), labels[rows] % classes).backward()
                optimizer.step()
                optimizer.zero_grad()
    return model.eval()


def trained(classes=10, norm=nn.BatchNorm2d):
    """A digit classifier, sure enough of itself for the entropy filters."""
    return copy.deepcopy(_trained(classes, norm))


class ForwardWrapper(nn.Module):
    """The digit classifier behind a forward of the test's choosing."""

    def __init__(self, function):
        super().__init__()
        self.net, self.function = trained(), function

    def forward(self, *args, **kwargs):
        return self.function(self.net, *args, **kwargs)


def noisy_batches(count=4, size=40, seed=0):
    """Unseen digits under noise."""
    generator = torch.Generator().manual_seed(seed)
    images = digits()[0][1000:][torch.arange(count * size) % 797]
    return (images + 0.2 * torch.randn(images.shape, generator=generator)).clamp(0, 1).split(size)


def recipe_named(name, **options):
    """With what it needs to run, and few views."""
    needs = {
        "eata": {"clean": digits()[0][:64]},
        "cotta": {"views": 2, "threshold": 0.999},
        "memo": {"views": 2, "augment": torch.sqrt},
    }
    recipe = ttahooks.Recipe(name, **needs.get(name, {}) | options)
    return recipe.plus(DigitReference()) if name in ("rmt", "petta") else recipe


@cache
def fit_digit_reference(classes=10, norm=nn.BatchNorm2d):
    """Return the reference of `trained(classes, norm)`."""
    images, labels = (part[:500] for part in digits())
    return ttahooks.fit_reference(trained(classes, norm), (images, labels % classes), output="logits", progress=False)


class DigitReference(ttahooks.Piece):
    """Stands in for `reference=`, so that tests of every recipe can cast or wrap the digit classifier."""

    provides = (ttahooks.Capability.REFERENCE,)

    def __init__(self):
        self.references = {classes: replace(fit_digit_reference(classes), sites={}) for classes in (2, 10)}

    def setup(self):
        self.context.reference = self.references[self.context.task.classes].to(self.context.device, torch.float32)


def build_learner(name, classes=10):
    """Return a digit classifier on which the recipe learns by default: for `auto`, one without running statistics."""
    return trained(classes, group_norm if name == "auto" else nn.BatchNorm2d)


class ForceLearning(ttahooks.Piece):
    def begin(self, step):
        step.plan.learn = step.plan.views = True


def force_learning(recipe):
    """Return a recipe that learns and draws views on any stream, where `auto` would wait for signs of a shift."""
    return ttahooks.Recipe(recipe).plus(ForceLearning())


def predict(model, batches):
    return torch.cat([model(batch) for batch in batches])


def adapted(model, recipe, batches, **options):
    """The logits of a whole stream."""
    with ttahooks.adapt(model, recipe, **options):
        return predict(model, batches)


def error(logits, labels):
    return 100 * (logits.argmax(1) != labels).float().mean().item()


def weights(model):
    """Every parameter, as one vector."""
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


def student(tta):
    """Every parameter of the student, as one vector. The model itself holds the source."""
    network = tta.pieces[0].context.student
    return torch.cat([network.weights.get(n, own).detach().flatten() for n, own in network.module.named_parameters()])


def fit(model, draw, loss, steps=200, lr=1e-2):
    optimizer = torch.optim.Adam(model.train().parameters(), lr)
    for _ in range(steps):
        inputs, targets = draw()
        loss(model(inputs), targets).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.eval()


def squares(count):
    """A bright square on noise, and its position."""
    places, images = torch.randint(2, 14, (count, 2)), 0.2 * torch.rand(count, 3, 16, 16)
    for image, (x, y) in zip(images, places, strict=True):
        image[:, y - 2 : y + 2, x - 2 : x + 2] += 0.7
    return images, places - 7.5


def shifted(count=320):
    """Unseen digits, faded and under noise, with their labels."""
    images, labels = (part[1000 : 1000 + count] for part in digits())
    return 0.3 + 0.3 * images + 0.03 * torch.randn(images.shape, generator=torch.Generator().manual_seed(0)), labels


def by_class(images, labels):
    order = labels.argsort(stable=True)
    return images[order], labels[order]


def iou(one, other):
    return ((one & other).sum() / (one | other).sum()).item()


def fingerprint(model):
    """Everything about a model and the process that adaptation must put back."""

    def described(tensor):
        grad = tensor.grad if tensor.is_leaf else None
        values = tensor.detach().double().cpu().numpy().tobytes()
        return id(tensor), values, tensor.stride(), tensor.dtype, tensor.requires_grad, grad is None or described(grad)

    def attributes(module):
        return {key: list(value) if isinstance(value, dict) else None for key, value in vars(module).items()}

    return {
        "tensors": {name: described(tensor) for name, tensor in [*model.named_parameters(), *model.named_buffers()]},
        "modules": {name: (type(m), m.training, attributes(m)) for name, m in model.named_modules()},
        "grad mode": (torch.is_grad_enabled(), torch.is_inference_mode_enabled()),
        "generators": (torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()),
    }


def state_of(tta):
    """Equal for equal states."""
    return tta.state_dict()["checksum"]


class FaultInjector(ttahooks.Piece):
    """Raises in one stage while `armed` holds anything."""

    def __init__(self, error):
        self.error, self.is_enabled = error, []

    @classmethod
    def at(cls, stage, error):
        def strike(self, *records):
            if self.is_enabled:
                raise self.error
            return getattr(ttahooks.Piece, stage)(self, *records)

        return type("FaultInjector", (cls,), {stage: strike})(error)
