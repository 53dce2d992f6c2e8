"""Fixed filters that undo common damage. None moves a pixel, and each commutes with a per-channel normalisation."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import has_static_value

from ttahooks.runtime.weights import full_precision

_CACHED = 2**19
"""About as many values as a CPU keeps in its cache. Filtering so many at a time is three times as fast."""

_MAX_MATRIX_SIDE = 64
"""Up to this side, matrix products are the faster way to blur on a CPU too."""

_MAX_RADIUS = 64
"""In pixels. The widest blur reaches it at a side of 28,000."""


def _neighbours(images: Tensor, axis: int, radius: int) -> list[Tensor]:
    """The images moved by -radius to radius along an axis, with their edges repeated."""
    padding = [radius * (other == axis) for other in range(images.ndim - 1, 1, -1) for _ in range(2)]
    padded = F.pad(images, padding, mode="replicate")
    return [padded.narrow(axis, start, images.shape[axis]) for start in range(2 * radius + 1)]


def _compute_sigma(side: Any, strength: float) -> Any:
    return strength * 0.55 * (side / 32) ** 0.45


def _blur_with_matrices(images: Tensor, strength: float) -> Tensor:
    """The same blur as one matrix product for each axis, which reads the images once and suits symbolic sizes."""
    is_eager = not (torch.compiler.is_compiling() or torch.jit.is_tracing()) and type(images) is Tensor
    if is_eager:
        matrices = _get_blur_matrices(images.shape[2:], strength, images.dtype, images.device)
    else:
        matrices = _build_blur_matrices(images.shape[2:], strength, images)
    for axis, matrix in enumerate(matrices, 2):
        if axis >= images.ndim - 2:
            images = images @ matrix.T if axis == images.ndim - 1 else matrix @ images
        else:
            images = (matrix @ images.movedim(axis, -2)).movedim(-2, axis)
    return images


@lru_cache(32)
def _get_blur_matrices(sizes: torch.Size, strength: float, dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    with torch.inference_mode(False):
        return _build_blur_matrices(sizes, strength, torch.empty(0, dtype=dtype, device=device))


def _build_blur_matrices(sizes: torch.Size, strength: float, like: Tensor) -> list[Tensor]:
    height, width = (like.new_ones(size).sum() for size in sizes[-2:])
    sigma = _compute_sigma(torch.minimum(height, width), strength)
    offsets = torch.arange(-_MAX_RADIUS, _MAX_RADIUS + 1, device=like.device)
    weights = torch.exp(-((offsets / sigma) ** 2) / 2) * (offsets.abs() <= (2 * sigma).ceil())
    weights, matrices = weights / weights.sum(), []
    for size in sizes:
        positions = torch.arange(size, device=like.device)
        sources = (positions[:, None] + offsets).clamp(min=0).minimum(positions[-1])
        matrices.append(like.new_zeros(size, size).scatter_add(1, sources, weights.expand_as(sources)))
    return matrices


def _blur(images: Tensor, strength: float) -> Tensor:
    """A Gaussian of 0.55 pixels times `strength` at 32 pixels. Damage is coarser in larger images, but not as much."""
    height, width = images.shape[-2:]
    if (
        images.is_cuda
        or not (has_static_value(height) and has_static_value(width))
        or max(height, width) <= _MAX_MATRIX_SIDE
    ):
        return _blur_with_matrices(images, strength)
    sigma = _compute_sigma(min(height, width), strength)
    radius = math.ceil(2 * sigma)
    weights = [math.exp(-((place / sigma) ** 2) / 2) for place in range(-radius, radius + 1)]
    for axis in range(2, images.ndim):
        first, *others = _neighbours(images, axis, radius)
        images = first * (weights[0] / sum(weights))
        for weight, neighbour in zip(weights[1:], others, strict=True):
            images.add_(neighbour, alpha=weight / sum(weights))
    return images


def _median(images: Tensor) -> Tensor:
    """Of three, along each axis in turn."""
    for axis in range(2, images.ndim):
        before, own, after = _neighbours(images, axis, 1)
        images = before.minimum(own).maximum(before.maximum(own).minimum(after))
    return images


def _gain(images: Tensor, factor: float) -> Tensor:
    mean = images.mean(list(range(2, images.ndim)), keepdim=True)
    return torch.add(mean * (1 - factor), images, alpha=factor)


def _sharpen(images: Tensor, factor: float, strength: float = 2) -> Tensor:
    return _blur(images, strength).mul_(1 - factor).add_(images, alpha=factor)


_FILTERS: dict[str, Callable[[Tensor], Tensor]] = {
    "gain": lambda images: _gain(images, 2),
    "strong gain": lambda images: _gain(images, 6),
    "blur": lambda images: _blur(images, 1),
    "strong blur": lambda images: _gain(_blur(images, 1.6), 1.3),
    "median": lambda images: _gain(_blur(_median(images), 0.8), 1.2),
    "sharpen": lambda images: _sharpen(images, 2),
    "strong sharpen": lambda images: _sharpen(images, 4),
    "band": lambda images: _sharpen(_blur(images, 1.2), 2.2, 2.75),
}


class Repair(nn.Module):
    """One of the filters that `InputRepair` chooses from, for (N, C, H, W) or (N, C, D, H, W).

    Args:
        name: One of `Repair.names`.
        low: The least value of the result, if there is one.
        high: Its greatest.
    """

    names = tuple(_FILTERS)
    is_pure = True

    def __init__(self, name: str, low: float | None = None, high: float | None = None) -> None:
        super().__init__()
        self.name, self.low, self.high = name, low, high

    def forward(self, images: Tensor) -> Tensor:
        """The filtered images, in the same precision."""
        if torch.compiler.is_compiling() or torch.jit.is_tracing() or not images.is_cpu or images.numel() <= _CACHED:
            return self._filtered(images)
        result, rows = torch.empty_like(images), max(1, _CACHED // images[0].numel())
        for start in range(0, len(images), rows):
            result[start : start + rows] = self._filtered(images[start : start + rows])
        return result

    def _filtered(self, images: Tensor) -> Tensor:
        result = _FILTERS[self.name](full_precision(images))
        if not images.is_floating_point():
            result = result.round_().clamp_(torch.iinfo(images.dtype).min, torch.iinfo(images.dtype).max)
        if self.low is not None or self.high is not None:
            result = result.clamp_(self.low, self.high)
        return result.to(images.dtype)

    def extra_repr(self) -> str:
        """The filter's name."""
        return repr(self.name)


@lru_cache(64)
def get_repair(name: str, *value_range: float) -> Repair | None:
    """Return a shared instance of the filter `name`, clamping to a `value_range` if given, or None for `"none"`."""
    return None if name == "none" else Repair(name, *value_range)
