"""Decoding image files, whatever their mode and bit depth."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps
from torch import Tensor

from ttahooks.errors import AdaptationError

Transform = Callable[[Image.Image], Tensor]

MIN_GREY_LEVELS = 64
"""Reducing an image to 8 bits is an error if that leaves fewer levels than this, and under a quarter of its own."""

_ORIENTATIONS: dict[int, Callable[[np.ndarray], np.ndarray]] = {
    2: np.fliplr,
    3: lambda values: np.rot90(values, 2),
    4: np.flipud,
    5: lambda values: values.swapaxes(0, 1),
    6: lambda values: np.rot90(values, -1),
    7: lambda values: np.rot90(values, 2).swapaxes(0, 1),
    8: np.rot90,
}


def to_tensor(image: Image.Image) -> Tensor:
    """(3, H, W) in [0, 1]."""
    return torch.from_numpy(np.array(image)).permute(2, 0, 1).contiguous() / 255


def open_image(path: Path) -> Image.Image:
    """Decode a file and apply its EXIF orientation. `info["is_truncated"]` tells whether Pillow dropped low bytes."""
    try:
        with Image.open(path) as file:
            is_truncated = file.mode in ("RGB", "RGBA") and any(";16" in str(tile.args) for tile in file.tile)
            orientation = file.getexif().get(ExifTags.Base.Orientation) if is_truncated else None
            image = ImageOps.exif_transpose(file)
            image.info["orientation"] = orientation
            image.info |= {"is_truncated": is_truncated and file.format in ("PNG", "TIFF"), "format": file.format}
            return image
    except (OSError, SyntaxError) as error:
        raise AdaptationError(f"{path} is not a readable image ({error}): convert, replace or remove it.") from error


def read_image(path: Path, transform: Transform, size: tuple[int, int] | None = None) -> tuple[Tensor, tuple[int, int]]:
    """Return the model's input, resized to `size` if there is one, and the file's own height and width."""
    image = open_image(path)
    pixels = _read_deep_pixels(path, image)
    if pixels is not None and transform is to_tensor:
        resized = (
            torch.nn.functional.interpolate(pixels[None], size, mode="bilinear", antialias=True)[0] if size else pixels
        )
        return resized.contiguous(), (pixels.shape[1], pixels.shape[2])
    image = _convert_to_rgb(image) if pixels is None else _reduce_to_bytes(path, pixels)
    return transform(image.resize(size[::-1], Image.Resampling.BILINEAR) if size else image), image.size[::-1]


def _convert_to_rgb(image: Image.Image) -> Image.Image:
    return (image.convert("RGBA") if image.mode == "P" else image).convert("RGB")


def _read_deep_pixels(path: Path, image: Image.Image) -> Tensor | None:
    """Return (3, H, W) in [0, 1] for an image with more than 8 bits per channel, and otherwise None."""
    if image.info["is_truncated"]:
        values = _decode_16_bit_color(path, image)
    elif image.mode[0] in "IF":
        values = np.array(image)[..., None]
    else:
        return None
    white = 1 if image.mode == "F" else 65535
    if not (values.min() >= 0 and values.max() <= white):
        raise AdaptationError(
            f"{path} has values from {values.min():g} to {values.max():g}, so its white is unknown: save it with "
            "8 or 16 bits, or as floats in [0, 1]."
        )
    channels = torch.from_numpy(values.astype(np.float32)).permute(2, 0, 1) / white
    return channels[:3] if len(channels) >= 3 else channels[:1].expand(3, -1, -1)


def _decode_16_bit_color(path: Path, image: Image.Image) -> np.ndarray:
    from kornia_rs import io

    try:
        read = io.read_image_png_u16 if image.info["format"] == "PNG" else io.read_image_tiff_u16
        values = np.asarray(read(str(path), image.mode.lower()))
    except Exception as error:  # Its decoders raise several unrelated types.
        raise AdaptationError(f"{path} cannot be decoded with 16 bits ({error}): save it as an RGB PNG.") from error
    return _ORIENTATIONS.get(image.info["orientation"], np.asarray)(values)


def _reduce_to_bytes(path: Path, pixels: Tensor) -> Image.Image:
    reduced = (255 * pixels).round().byte()
    level_count = int(reduced.flatten().bincount().count_nonzero())
    if level_count < MIN_GREY_LEVELS and 4 * level_count < len(pixels.unique()):
        raise AdaptationError(
            f"transform= takes 8-bit images, in which {path} would have only {level_count} grey levels. Omit "
            "transform= to get every level as a float in [0, 1], and scale the values in a dataset around this one."
        )
    return Image.fromarray(reduced.permute(1, 2, 0).contiguous().numpy())
