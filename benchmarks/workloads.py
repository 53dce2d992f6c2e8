"""The models, batches and contenders that speed and memory are measured on."""

import copy
from contextlib import contextmanager
from functools import partial

import torch
import torchvision

import ttahooks

from benchmarks import plain, reference
from examples.support.authors import authors_augmentation

# Not 1 and 0, at which ttahooks would skip the anchor's pass.
THRESHOLDS = {"open": 0.99999, "closed": 0.00001}


def workload(name, device="cpu"):
    """A model and its batches."""
    torch.manual_seed(0)
    if name == "resnet50-b4":
        model, batches = torchvision.models.resnet50().eval(), reference.imagenet(16)[0].split(4)
    elif name == "pretrained50-b4":
        model = reference.hub_model("resnet50.a1_in1k")
        batches = reference.as_input(model, reference.imagenet(128)[0]).split(4)
    elif name == "espnet-b1":
        model, batches = reference.CityscapesESPNet(), reference.camvid("dusk", 4)[0].split(1)
    else:
        images = reference.cifar10c()["gaussian_noise"][0]
        model, batches = reference.CifarResNet(20), images.split({"resnet20-b50": 50, "resnet20-b1": 1}[name])
    return model.to(device), [batch.to(device) for batch in batches]


def forward(model):
    """A plain pass of a copy."""
    return torch.no_grad()(copy.deepcopy(model))


def baseline(model, name, method):
    """The plain loop: "tent", or CoTTA with the gate "open" or "closed"."""
    if method == "tent":
        return plain.Tent(model)
    if name == "espnet-b1":
        return plain.DenseCotta(model, multiple=8, optimizer=partial(torch.optim.Adam, lr=7.5e-6))
    imagenet = {"optimizer": partial(torch.optim.SGD, lr=0.01, momentum=0.9, nesterov=True), "restore": 0.001}
    options = imagenet if name.endswith("50-b4") else {}
    return plain.Cotta(model, authors_augmentation, threshold=THRESHOLDS[method], **options)


@contextmanager
def ours(model, name, method, recipe, **options):
    """The model under adaptation, with CoTTA's gate held as the baseline's is."""
    if recipe == "cotta" and method in THRESHOLDS and name != "espnet-b1":
        options["threshold"] = THRESHOLDS[method]
    with ttahooks.adapt(model, recipe, **options):
        yield model
