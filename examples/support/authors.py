"""The augmentation of CoTTA's authors, for `augment=`: one draw for the whole batch, on torchvision."""

import torch
from torch import Tensor
from torchvision.transforms import InterpolationMode, v2
from torchvision.transforms.v2 import functional as TF


def authors_augmentation(pixels: Tensor) -> Tensor:
    height, width = pixels.shape[-2:]
    colours = [
        v2.ColorJitter(brightness=0.4),
        v2.ColorJitter(contrast=0.3),
        v2.ColorJitter(saturation=0.5),
        v2.ColorJitter(hue=0.06),
        lambda x: TF.adjust_gamma(x.clamp(min=1e-8), float(torch.empty(()).uniform_(0.7, 1.3))),
    ]
    pixels = pixels.clamp(0, 1)
    for index in torch.randperm(len(colours)):
        pixels = colours[index](pixels)
    geometry = [
        v2.Pad([width // 2, height // 2], padding_mode="edge"),
        v2.RandomAffine(15, (1 / 16, 1 / 16), (0.9, 1.1), interpolation=InterpolationMode.BILINEAR),
        v2.GaussianBlur(5, (0.001, 0.5)),
        v2.CenterCrop([height, width]),
        v2.RandomHorizontalFlip(),
    ]
    pixels = v2.Compose(geometry)(pixels)
    return (pixels + 0.005 * torch.randn_like(pixels)).clamp(0, 1)
