"""The default augmentation: one colour matrix and one warp per image."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import torch
import torch.nn.functional as F
from einops import rearrange, repeat
from torch import Tensor

from ttahooks.errors import AdaptationError

Augment = Callable[[Tensor], Tensor]
_RGB_TO_YUV = ((0.299, 0.587, 0.114), (-0.147, -0.289, 0.436), (0.615, -0.515, -0.100))  # ITU-R BT.470.


@dataclass(frozen=True)
class Photometric:
    """Declares that a function of a batch leaves every pixel in its place, as dense outputs need.

    Example:
        ```python
        augment = ttahooks.Photometric(lambda pixels: pixels + 0.02 * torch.randn_like(pixels))
        ```
    """

    function: Augment

    def __call__(self, pixels: Tensor) -> Tensor:
        return self.function(pixels)


def check_augment(augment: object) -> None:
    """Require None or something that can be called on a batch."""
    if augment is not None and not callable(augment):
        raise AdaptationError(f"augment={augment!r} cannot be called: pass a kornia pipeline or a function of a batch.")


def default_view(
    pixels: Tensor, generator: torch.Generator, padding: str = "border", copies: int = 1, *, moves: bool = True
) -> tuple[Tensor, Tensor]:
    """Alter each image of a batch in [0, 1] by its own draw, and tell which were mirrored. Copies follow each other.

    Unless it `moves` them, pixels only change their colour. Every slice of a volume gets the same warp.
    """
    return apply_draws(pixels, draw_parameters(pixels, generator, copies), padding, moves)


def draw_parameters(pixels: Tensor, generator: torch.Generator, copies: int) -> Tensor:
    """Draw ten uniform numbers in [0, 1) for each image of each copy."""
    draw = partial(torch.rand, 10, len(pixels), generator=generator, device=pixels.device, dtype=pixels.dtype)
    return torch.cat([draw() for _ in range(copies)], 1)


def apply_draws(pixels: Tensor, draws: Tensor, padding: str, moves: bool) -> tuple[Tensor, Tensor]:
    """The part of `default_view` that is a pure function."""
    pixels, draws = repeat(pixels, "n ... -> (copies n) ...", copies=draws.shape[1] // len(pixels)), 2 * draws - 1
    brightness, contrast, saturation, hue, gamma, angle, scale, across, down, side = draws
    pixels = _recolored(pixels, 1 + 0.4 * brightness, 1 + 0.3 * contrast, 1 + 0.5 * saturation, 0.06 * 360 * hue)
    pixels = pixels.pow_((1 + 0.3 * gamma).view(-1, *[1] * (pixels.ndim - 1)))
    mirrored = (side > 0) & moves
    if not moves:
        return pixels, mirrored
    height, width = pixels.shape[-2:]
    linear = _build_rotations(15 * angle) * rearrange(1 + 0.1 * scale, "n -> n 1 1")
    linear[:, :, 0] *= rearrange(1 - 2 * mirrored.to(linear), "n -> n 1")
    centre = torch.stack([torch.full_like(side, (width - 1) / 2), torch.full_like(side, (height - 1) / 2)], 1)
    shift = centre + torch.stack([across * width, down * height], 1) / 16 - torch.einsum("nij,nj->ni", linear, centre)
    return _warped(pixels.flatten(1, -3), linear, shift, padding).view(pixels.shape), mirrored


def _build_rotations(degrees: Tensor) -> Tensor:
    cosine, sine = degrees.deg2rad().cos(), degrees.deg2rad().sin()
    return torch.stack([cosine, sine, -sine, cosine], 1).view(-1, 2, 2)


def _warped(pixels: Tensor, linear: Tensor, shift: Tensor, padding: str) -> Tensor:
    """Move each pixel from (x, y) to `linear @ (x, y) + shift`."""
    height, width = pixels.shape[-2:]
    rows, columns = (torch.arange(size, device=pixels.device, dtype=pixels.dtype) for size in (height, width))
    a, b, c, d = linear.flatten(1).unbind(1)  # torch.linalg's solvers cannot all be captured in a CUDA graph.
    inverse = (torch.stack([d, -b, -c, a], 1) / (a * d - b * c)[:, None]).view(-1, 2, 2, 1, 1)
    across, down = columns - shift[:, 0, None, None], rows[:, None] - shift[:, 1, None, None]
    sources = [inverse[:, axis, 0] * across + inverse[:, axis, 1] * down for axis in (0, 1)]
    grid = torch.stack([sources[0] * (2 / max(1, width - 1)) - 1, sources[1] * (2 / max(1, height - 1)) - 1], -1)
    # Edges are repeated by clamping the grid, since MPS has no such padding in older versions of torch.
    if padding == "border":
        return F.grid_sample(pixels, grid.clamp_(-1, 1), align_corners=True)
    return F.grid_sample(pixels, grid, padding_mode=padding, align_corners=True)


@cache  # Sending them to a GPU for every view would make the host wait.
def _yuv_matrices(device: torch.device, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    to_yuv = torch.tensor(_RGB_TO_YUV, dtype=dtype)
    return to_yuv.to(device), torch.linalg.inv(to_yuv).to(device)


def _recolored(pixels: Tensor, brightness: Tensor, contrast: Tensor, saturation: Tensor, hue: Tensor) -> Tensor:
    channels = pixels.shape[1]
    matrix = torch.eye(channels, device=pixels.device, dtype=pixels.dtype).repeat(len(pixels), 1, 1)
    grey = pixels.flatten(2).mean(2)
    if channels == 3:
        # In YUV, hue is a turn of the chroma plane and saturation is its scale.
        to_yuv, from_yuv = _yuv_matrices(pixels.device, pixels.dtype)
        matrix[:, 1:, 1:] = _build_rotations(hue) * rearrange(saturation, "n -> n 1 1")
        matrix = from_yuv @ matrix @ to_yuv
        grey = grey @ to_yuv[:1].T
    matrix = matrix * rearrange(brightness * contrast, "n -> n 1 1")
    offset = rearrange(grey * (brightness * (1 - contrast)).unsqueeze(1), "n c -> n c 1")
    return torch.baddbmm(offset, matrix, pixels.flatten(2)).view(pixels.shape).clamp_(0, 1)
