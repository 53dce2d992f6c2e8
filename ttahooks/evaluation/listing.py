"""The images in a folder, as people really keep them."""

import os
import re
import unicodedata
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from PIL import Image, UnidentifiedImageError

_NO_PICTURES = {"BUFR", "GRIB", "HDF5", "MPEG", "EPS", "WMF", "ICO", "ICNS", "CUR", "IPTC"}
_NEED_CONVERTING = {".heic", ".heif", ".jxl", ".dcm", ".exr", ".dng", ".cr2", ".nef", ".arw"}
"""These are listed so that reading them fails by name, where skipping them would silently change the score."""


def normalize_unicode(name: str) -> str:
    """The one spelling of a name whose accents may have two."""
    return unicodedata.normalize("NFC", name)


def get_natural_sort_key(name: str) -> list[tuple[str, int, str]]:
    """A sort key under which `f2` comes before `f10`."""
    return [(text, int(digits or -1), digits) for text, digits in re.findall(r"(\D*)(\d*)", normalize_unicode(name))]


def entries(folder: Path) -> dict[str, Path]:
    """What a folder holds, by name and in natural order, without what editors and archivers leave."""
    paths = (path for path in folder.iterdir() if not path.name.startswith((".", "__MACOSX", "__pycache__", "@eaDir")))
    return {
        normalize_unicode(path.name): path for path in sorted(paths, key=lambda path: get_natural_sort_key(path.name))
    }


def images_in(folder: Path, above: frozenset[str] = frozenset()) -> Iterator[Path]:
    """The image files in a folder and below it, through links too."""
    real = os.path.realpath(folder)
    for path in entries(folder).values() if real not in above else ():
        if path.is_dir():
            yield from images_in(path, above | {real})
        elif path.suffix.lower() in _suffixes() or (not path.suffix and _is_image(path)):
            yield path


@cache
def _suffixes() -> set[str]:
    known = Image.registered_extensions().items()
    return {suffix for suffix, kind in known if kind in {*Image.OPEN, "MPO"} - _NO_PICTURES} | _NEED_CONVERTING


def _is_image(path: Path) -> bool:
    """A broken link counts, so that reading it fails by name."""
    try:
        with Image.open(path):
            return True
    except (UnidentifiedImageError, FileNotFoundError):
        return not path.exists()
