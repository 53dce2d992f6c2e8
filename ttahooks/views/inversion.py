"""The caller's kornia pipelines on dense outputs: each view's logits are mapped back to the frame."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ttahooks.errors import AdaptationError
from ttahooks.protocol import Network, Step, View
from ttahooks.views.augmentation import Augment, Photometric
from ttahooks.views.dense import resized
from ttahooks.views.pixels import Pixels
from ttahooks.views.sampling import altered_pixels, as_view

MAX_MATRIX_ERROR = 1.0
"""In pixels: how far from where it moves a pixel an operation's own matrix may put it."""

_REMEDY = "Wrap it in ttahooks.Photometric if it moves none, or use kornia's colour and affine augmentations."


def copy_invertible(augment: Augment) -> Augment:
    """Return a private copy of `augment`, if `augmented_views` can map its views back."""
    if isinstance(augment, Photometric):
        return augment
    from kornia import augmentation  # Only a caller who passes its pipelines pays for the import.

    def is_invertible(module: object) -> bool:
        if type(module) in (nn.Sequential, augmentation.ImageSequential, augmentation.AugmentationSequential):
            return all(map(is_invertible, module.children()))  # type: ignore[attr-defined]
        return isinstance(module, augmentation.IntensityAugmentationBase2D | augmentation.GeometricAugmentationBase2D)

    if not is_invertible(augment):
        raise AdaptationError(
            f"On dense outputs every view is mapped back to the frame, and augment= does not say how it moves pixels. "
            f"{_REMEDY}"
        )
    return copy.deepcopy(augment)


@dataclass
class _Warp:
    """One geometric operation as it was applied.

    Attributes:
        matrix: From (x, y) in its input to (x, y) in its output.
        coverage: For each pixel of its output, the fraction that comes from the frame and not from padding.
    """

    matrix: Tensor
    coverage: Tensor


def _create_coordinates(images: Tensor) -> Tensor:
    """Return (N, 3, H, W), with x, y and 1 at each pixel of `images`."""
    rows, columns = torch.meshgrid(*(torch.arange(size).to(images) for size in images.shape[-2:]), indexing="ij")
    return torch.stack([columns, rows, torch.ones_like(rows)]).expand(len(images), -1, -1, -1)


def _transform_coordinates(matrix: Tensor, coordinates: Tensor) -> Tensor:
    moved = torch.einsum("nij,njhw->nihw", matrix, coordinates)
    return moved / moved[:, 2:]


def _measure_warp(operation: Any, images: Tensor, output: Tensor, earlier: list[_Warp]) -> _Warp:
    """Repeat the operation on an image of coordinates, to check its matrix against what it really did."""
    coordinates = _create_coordinates(images)
    matrix = operation.transform_matrix.to(images)
    coverage = earlier[-1].coverage if earlier else coordinates[:, 2:]
    sources = operation.forward(torch.cat([coordinates[:, :2], coverage], 1), params=operation._params)
    targets = _create_coordinates(output)
    expected = _transform_coordinates(torch.linalg.inv_ex(matrix).inverse, targets)
    limits = images.new_tensor([images.shape[-1] - 2, images.shape[-2] - 2]).view(2, 1, 1)
    is_interior = ((expected[:, :2] >= 1) & (expected[:, :2] <= limits)).all(1)
    errors = (sources - expected)[:, :2].abs().amax(1)[is_interior]
    if len(errors) and errors.median() > MAX_MATRIX_ERROR:
        raise AdaptationError(
            f"The matrix of {type(operation).__name__} in augment= does not say where it moves pixels, so its views "
            "cannot be mapped back to the frame. Use another operation, such as RandomAffine."
        )
    return _Warp(matrix, sources[:, 2:])


def _draw_view(step: Step, pixels: Pixels, augment: Augment) -> tuple[Tensor, list[_Warp]]:
    """Return the images, and the warps in the order applied. A container's own matrix omits some, and every crop."""
    from kornia.augmentation import GeometricAugmentationBase2D

    warps: list[_Warp] = []

    def record_warp(operation: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> None:
        warps.append(_measure_warp(operation, args[0], output, warps))

    with ExitStack() as hooks:
        for module in augment.modules() if isinstance(augment, nn.Module) else ():
            if isinstance(module, GeometricAugmentationBase2D):
                hooks.enter_context(module.register_forward_hook(record_warp))
        return altered_pixels(step, pixels, augment)[0], warps


def augmented_views(step: Step, network: Network, count: int, augment: Augment) -> Iterator[View]:
    """Views from what `copy_invertible` gave. A pixel that any operation moved out of the picture gets no weight."""
    pixels = Pixels(step.inputs.images, step.context.normalize)
    size = step.logits_of(network).shape[2 - pixels.values.ndim :]
    for _ in range(count):
        images, warps = _draw_view(step, pixels, augment)
        logits = step.run(network, step.inputs.with_images(images), label="view")
        if not warps:
            yield as_view(resized(logits, size), False)
            continue
        positions = _create_coordinates(pixels.values)
        is_visible = torch.ones_like(positions[:, :1], dtype=torch.bool)
        is_mirrored = is_visible.new_zeros(len(images))
        for warp in warps:
            positions = _transform_coordinates(warp.matrix, positions)
            last = positions.new_tensor(warp.coverage.shape[:1:-1]).view(2, 1, 1) - 1
            is_visible &= ((positions[:, :2] >= -1e-3) & (positions[:, :2] <= last + 1e-3)).all(1, keepdim=True)
            is_mirrored = is_mirrored ^ (torch.linalg.det(warp.matrix) < 0)
        # The positions are in pixels, so logits at a lower stride are brought to the view's size first.
        maps = resized(logits, images.shape[-2:]).flatten(1, -3)
        grid = (2 * positions[:, :2] / last.clamp(min=1) - 1).movedim(1, -1).clamp(-1, 1).to(maps)
        maps = resized(F.grid_sample(maps, grid, align_corners=True), size)
        view = as_view(maps.unflatten(1, logits.shape[1:-2]), is_mirrored)
        coverage = resized(is_visible * F.grid_sample(warps[-1].coverage.to(grid), grid, align_corners=True), size)
        view.weight = (coverage > 0.999).to(maps).view(len(maps), *[1] * (logits.ndim - 3), *size)
        yield view
