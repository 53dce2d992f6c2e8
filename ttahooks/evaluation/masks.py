"""Decoding segmentation masks. How a file's values map to classes is decided once for all masks of a dataset."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import numpy as np
from PIL import Image

from ttahooks.errors import AdaptationError
from ttahooks.evaluation.images import open_image

MaskEncoding = Literal["indices", "binary", "palette greys"]

MAX_LABEL_GREY = 64
"""A palette of greys under this value shows nothing to the eye, so the greys are labels that an optimizer remapped."""


def detect_mask_encoding(paths: Sequence[Path]) -> MaskEncoding:
    """Tell whether the masks hold class indices, white objects on black, or labels as the greys of a palette."""
    if all(_find_white_pixels(open_image(path)) is not None for path in paths):
        return "binary"
    palettes = {path: palette for path in paths if (palette := _read_used_palette(path))}
    entries = sorted({entry for palette in palettes.values() for entry in palette.items()})
    is_consistent = len(dict(entries)) == len(entries)
    if greys := _list_greys([color for _, color in entries]):
        return "indices" if is_consistent and _is_display_palette(greys) else "palette greys"
    if not is_consistent and len({color for _, color in entries}) < len(entries):
        raise AdaptationError(
            f"The palettes of the masks, such as {next(iter(palettes))}, give one colour different indices, so the "
            "indices are not classes. Save every mask with the same palette, or as class indices in mode 'L'."
        )
    return "indices"


def _list_greys(colors: Sequence[Sequence[int]]) -> list[int]:
    """Return the levels of the colours if all of them are grey, and otherwise none."""
    return [color[0] for color in colors] if all(len(set(color)) == 1 for color in colors) else []


def _is_display_palette(greys: list[int]) -> bool:
    """Whether ascending greys only make the indices visible, and are not labels themselves."""
    return greys == sorted(greys) and (
        any(MAX_LABEL_GREY <= grey < 255 for grey in greys) or len(set(greys)) < len(greys)
    )


def read_mask(path: Path, encoding: MaskEncoding) -> np.ndarray:
    """Return one class index per pixel, or the colours of a mask that has no indices."""
    image = open_image(path)
    white_pixels = _find_white_pixels(image) if encoding == "binary" else None
    if white_pixels is not None:
        return white_pixels.astype(np.int64)
    if encoding == "palette greys" and image.mode == "P":
        image = image.convert("RGBA").getchannel("R")
    elif image.mode == "LA" or (image.mode in ("RGB", "RGBA") and _find_white_pixels(image) is not None):
        image = image.getchannel(0)
    return np.array(image).astype(np.int64)


def _find_white_pixels(image: Image.Image) -> np.ndarray | None:
    """Return a boolean mask if the image shows only black and white, and otherwise None."""
    values = np.atleast_3d(np.array(image.convert("RGBA") if image.mode == "P" else image))
    values = values[..., : 1 if values.shape[-1] == 2 else 3]
    brightest = values.max()
    is_white = (values == brightest).all(-1) & (brightest > 0)
    has_full_scale = image.mode == "1" or brightest in (0, 255, 65535)
    if image.mode == "P" and len(np.unique(np.array(image)[~is_white])) > 1:
        return None  # A palette that leaves several classes black says nothing about them.
    return is_white if has_full_scale and (is_white | (values == 0).all(-1)).all() else None


def _read_used_palette(path: Path) -> dict[int, tuple[int, ...]]:
    """Return the colour of each index that occurs in a palette image."""
    image = open_image(path)
    if image.mode != "P":
        return {}
    colors = [*(image.getpalette() or []), *[0] * 768]
    return {int(index): tuple(colors[3 * int(index) :][:3]) for index in np.unique(np.array(image))}
