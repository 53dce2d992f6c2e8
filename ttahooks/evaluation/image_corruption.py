"""One corruption of one image, at any size."""

from __future__ import annotations

import io
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import FunctionType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ttahooks.errors import AdaptationError
from ttahooks.evaluation.images import to_tensor
from ttahooks.protocol.context import Normalization
from ttahooks.runtime.batches import IMAGE_KEYS
from ttahooks.runtime.randomness import derive_seed

_SIDE = 224
_AT_32 = {"gaussian_noise": 0.27, "shot_noise": 0.27, "impulse_noise": 0.27, "contrast": 0.9, "brightness": 0.6}
_AT_32 |= {"frost": 0.6, "fog": 0.75, "snow": 0.8}
"""The share of ImageNet-C's strength that comes near CIFAR-10-C's."""

_JPEG = ((80, 25), (65, 18), (58, 15), (50, 10), (40, 7))
_PIXELATE = ((0.95, 0.6), (0.9, 0.5), (0.85, 0.4), (0.75, 0.3), (0.65, 0.25))
"""For each severity, CIFAR-10-C's constant and ImageNet-C's."""


@dataclass(frozen=True)
class Corruption:
    """One of the 15, at a `strength` from 0 to 1. `in_place` keeps every object where its label says it is."""

    name: str
    severity: int
    normalize: Normalization | None
    in_place: bool
    seed: int = 0
    strength: float = 1.0

    def of_sample(self, sample: Any, index: int, *, batched: bool = False) -> Any:
        """The sample, or the batch, with its images corrupted."""

        def changed(images: Any) -> Any:
            if not batched:
                return self.of_image(images, index)
            results = [self.of_image(image, (index, row)) for row, image in enumerate(images)]
            return torch.stack(results) if isinstance(images, Tensor) else results

        if isinstance(sample, Mapping):
            return {key: changed(value) if key in IMAGE_KEYS else value for key, value in sample.items()}
        return (changed(sample[0]), *sample[1:]) if isinstance(sample, tuple | list) else changed(sample)

    def of_image(self, image: Any, index: object) -> Tensor:
        image = to_tensor(image.convert("RGB")) if isinstance(image, Image.Image) else torch.as_tensor(image)
        if image.ndim != 3 or len(image) not in (1, 3):
            raise AdaptationError(f"corrupted() needs images of shape (1 or 3, H, W), and got {tuple(image.shape)}.")
        usual = (0, 1) if image.is_floating_point() else (0, 1 / 255)
        mean, std = (torch.as_tensor(each).float().view(-1, 1, 1) for each in self.normalize or usual)
        pixels = image.detach().cpu().float() * std + mean
        if not (pixels.min() > -0.02 and pixels.max() < 1.02):
            raise AdaptationError(
                f"corrupted() needs pixels in [0, 1], and got {pixels.min():.2f} to {pixels.max():.2f}. If the images "
                "are normalised, pass normalize=(mean, std) with the values that you used."
            )
        clean = (pixels.clamp(0, 1) * 255).round().byte().expand(3, -1, -1).permute(1, 2, 0).contiguous().numpy()
        altered = self._applied(clean, derive_seed(self.seed, self.name, index) % 2**31) if self.strength else clean
        result = (
            torch.from_numpy(clean).float().lerp(torch.from_numpy(altered).float(), self.strength).permute(2, 0, 1)
            / 255
        )
        result = ((result if len(image) == 3 else result.mean(0, keepdim=True)) - mean) / std
        return (result if image.is_floating_point() else result.round()).to(image).contiguous()

    def _applied(self, clean: np.ndarray, seed: int) -> np.ndarray:
        name, picture = self.name, Image.fromarray(clean)
        smallness = min(1.0, max(0.0, math.log(_SIDE / min(picture.size), _SIDE / 32)))
        if name in ("jpeg_compression", "pixelate"):
            small, large = (_JPEG if name == "jpeg_compression" else _PIXELATE)[self.severity - 1]
            return _coarsened(picture, name, large + smallness * (small - large))
        if name.endswith("noise") or name == "brightness":
            result = self._from_library(
                np.pad(clean, ((0, 32 * (len(clean) < 32)), (0, 32 * (clean.shape[1] < 32)), (0, 0))), seed
            )
            result = result[: len(clean), : clean.shape[1]]
        else:  # Most others are measured in pixels, so a small image is corrupted at 224 and brought back.
            least = 32 if name in ("zoom_blur", "contrast") else _SIDE
            size = [round(side * max(1, least / min(picture.size))) for side in picture.size]
            enlarged = self._from_library(np.array(picture.resize((size[0], size[1]), Image.Resampling.BICUBIC)), seed)
            result = np.array(Image.fromarray(enlarged).resize(picture.size, Image.Resampling.BOX))
        share: Any = _AT_32.get(name, 1.0) ** smallness
        if name == "impulse_noise":  # Fewer pixels are hit, and as hard.
            share = np.random.default_rng(seed + 1).random(clean.shape) < share
        return (clean + share * (result.astype(np.float32) - clean)).round().astype(np.uint8)

    def _from_library(self, image: np.ndarray, seed: int) -> np.ndarray:
        def run(pixels: np.ndarray) -> np.ndarray:
            options = {"seed": seed} if self.name in ("impulse_noise", "glass_blur") else {}
            corrupt = _bind_corruption(self.name, np.random.RandomState(seed))
            return np.asarray(corrupt(Image.fromarray(pixels), self.severity, **options)).astype(np.uint8)

        if not (self.in_place and self.name == "motion_blur"):
            return run(image)
        # The streak lies to one side of each pixel. The same streak on a dot shows how far to move it back.
        dot = np.zeros((129, 129, 3), np.uint8)
        dot[60:69, 60:69] = 255
        streak = run(dot)[..., 0].astype(float)
        down, across = (round(np.average(np.arange(129), weights=streak.sum(axis)) - 64) for axis in (1, 0))
        padded = np.pad(run(image), ((64, 64), (64, 64), (0, 0)), "edge")
        return padded[64 + down : 64 + down + len(image), 64 + across : 64 + across + image.shape[1]]


def _bind_corruption(name: str, generator: np.random.RandomState) -> Callable[..., Any]:
    """Return a copy of the library's function whose `np.random` is `generator`, and not the global one."""
    try:
        from imagecorruptions import corruptions
    except ImportError as error:
        raise AdaptationError("corrupted() needs an extra: pip install 'ttahooks[corruptions]'.") from error
    namespace = vars(corruptions) | {"np": SimpleNamespace(**vars(np) | {"random": generator})}
    for key, function in vars(corruptions).items():
        if isinstance(function, FunctionType) and function.__globals__ is vars(corruptions):
            namespace[key] = FunctionType(function.__code__, namespace, argdefs=function.__defaults__)
    return namespace[name]


def _coarsened(picture: Image.Image, name: str, constant: float) -> np.ndarray:
    if name == "pixelate":
        size = max(1, int(picture.width * constant)), max(1, int(picture.height * constant))
        return np.array(picture.resize(size, Image.Resampling.BOX).resize(picture.size, Image.Resampling.NEAREST))
    file = io.BytesIO()
    picture.save(file, "JPEG", quality=round(constant))
    return np.array(Image.open(file))
