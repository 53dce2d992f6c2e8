"""The shift suite's models and real domains. Each model normalizes its own input."""

from collections.abc import Callable
from functools import cache, partial
from itertools import pairwise

import numpy as np
import timm
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor, nn

from benchmarks.reference.classifiers import MOBILENET, VIT_TINY, CifarResNet, as_input
from benchmarks.reference.data import Labelled, MissingData, decoded, floats, located, normalize

TRANSFER_IMAGE_SIZE = 128


@cache
def load_domain(name: str, image_size: int) -> Labelled:
    """Return the data set whose file has the stem `name`, as RGB images of `image_size` pixels."""
    try:
        path = located(f"{name}.npz")
    except MissingData:
        path = located(f"suite/{name}.npz")
    with np.load(path) as file:
        pixels = decoded(path, "images", None, "RGB") if "images_end" in file else file["images"]
        labels = torch.from_numpy(file["labels"]).long()
    images = floats(pixels if pixels.ndim == 4 else np.stack([pixels] * 3, -1))
    if images.shape[-1] != image_size:
        images = F.interpolate(images, image_size, mode="bilinear", antialias=True).clamp(0, 1)
    return images, labels


class _ProjectionBlock(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, stride: int = 1) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(in_channels, out_channels, 3, stride, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(out_channels)
        self.conv2 = nn.Conv2d(out_channels, out_channels, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(out_channels)
        self.shortcut = nn.Sequential()
        if in_channels != out_channels:
            self.shortcut.append(nn.Conv2d(in_channels, out_channels, 1, stride, bias=False))
            self.shortcut.append(nn.BatchNorm2d(out_channels))

    def forward(self, x: Tensor) -> Tensor:
        return self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x))))) + self.shortcut(x)


class _Cifar100ResNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 64, 3, 1, 1, bias=False), nn.BatchNorm2d(64)
        self.layer1, self.layer2, self.layer3 = (
            nn.Sequential(_ProjectionBlock(*shape), *(_ProjectionBlock(shape[1], shape[1]) for _ in range(4)))
            for shape in ((64, 16, 1), (16, 32, 2), (32, 64, 2))
        )
        self.linear = nn.Linear(256, 100)

    def forward(self, x: Tensor) -> Tensor:
        x = (x - x.new_tensor([0.507, 0.487, 0.441]).view(3, 1, 1)) / x.new_tensor([0.267, 0.256, 0.276]).view(3, 1, 1)
        features = F.relu(self.bn1(self.conv1(x)))
        for stage in (self.layer1, self.layer2, self.layer3):
            features = F.relu(stage(features))
        return self.linear(F.avg_pool2d(features, 4).flatten(1))


def _build_block(
    in_channels: int, out_channels: int, stride: int, build_norm: Callable[[int], nn.Module] = nn.BatchNorm2d
) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(in_channels, out_channels, 3, stride, 1, bias=False), build_norm(out_channels), nn.ReLU()
    )


def _build_digit_model(build_norm: Callable[[int], nn.Module] = nn.BatchNorm2d, grid_size: int = 1) -> nn.Module:
    channels, strides = pairwise((3, 16, 32, 32, 64, 64)), (1, 2, 1, 2, 2)
    blocks = [_build_block(*each, stride, build_norm) for each, stride in zip(channels, strides, strict=True)]
    return nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(grid_size), nn.Flatten(), nn.Linear(64 * grid_size**2, 10))


class _TransferModel(nn.Module):
    def __init__(self, name: str, class_count: int, **options: int) -> None:
        super().__init__()
        self.backbone = timm.create_model(name, pretrained=True, num_classes=0, **options)
        self.head = nn.Linear(self.backbone.head_hidden_size, class_count)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.backbone(as_input(self.backbone, x)))


class _VesselNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.near, self.far, self.up = (
            nn.Sequential(_build_block(first, second, stride), _build_block(second, second, 1))
            for first, second, stride in ((3, 8, 1), (8, 16, 2), (24, 8, 1))
        )
        self.head = nn.Conv2d(8, 2, 1)

    def forward(self, x: Tensor) -> Tensor:
        near = self.near(normalize(x))
        return self.head(self.up(torch.cat([near, F.interpolate(self.far(near), near.shape[-2:])], 1)))


_BUILDERS: dict[str, Callable[[], nn.Module]] = {
    "cifar100_resnet32": _Cifar100ResNet,
    "svhn_batchnorm": _build_digit_model,
    "svhn_groupnorm": partial(_build_digit_model, partial(nn.GroupNorm, 4), 4),
    "drive_unet": _VesselNet,
    "mnist_batchnorm": _build_digit_model,
    "pacs_tuned_mobilenet": partial(_TransferModel, MOBILENET, 7),
    "pacs_frozen_vit": partial(_TransferModel, VIT_TINY, 7, img_size=TRANSFER_IMAGE_SIZE),
    "office_frozen_mobilenet": partial(_TransferModel, MOBILENET, 10),
}


@cache
def load_model(name: str) -> nn.Module:
    """Return a model in eval mode. The file of one with a frozen backbone holds its head alone."""
    if name == "cifar10_resnet20":
        return CifarResNet(20)
    model = _BUILDERS[name]()
    (model.head if "frozen" in name else model).load_state_dict(load_file(located(f"suite/{name}.safetensors")))
    return model.eval()
