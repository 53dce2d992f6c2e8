"""Datasets that read each sample from disk when it is asked for."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset

from ttahooks.errors import AdaptationError
from ttahooks.evaluation.images import Transform, read_image
from ttahooks.evaluation.masks import MaskEncoding, read_mask


@dataclass
class ArrayRows(Dataset[tuple[Tensor, int]]):
    """Consecutive images of a `.npy` file."""

    path: Path
    start: int
    targets: list[int]
    transform: Transform

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        label = self.targets[index]
        # Mapped anew each time, so that pages already read do not pile up.
        pixels = np.memmap(self.path, np.uint8, "r", *self._layout)[self.start + index % len(self)]
        return self.transform(Image.fromarray(pixels)), label

    @cached_property
    def _layout(self) -> tuple[int, tuple[int, ...], Literal["C", "F"]]:
        """Parsing the file's header takes longer than reading a small image."""
        array = np.load(self.path, mmap_mode="r")
        return array.offset, array.shape, "C" if array.flags.c_contiguous else "F"


@dataclass
class LabelledFiles(Dataset[tuple[Tensor, int]]):
    """Image files with a class each. `guessed` has the class folders' names, unless the caller gave their order."""

    paths: list[Path]
    targets: list[int]
    transform: Transform
    guessed: list[str] | None = None

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return read_image(self.paths[index], self.transform)[0], self.targets[index]


@dataclass
class MaskedFiles(Dataset[tuple[Tensor, Tensor]]):
    """Image files with a mask each. Masks keep their size when the images are resized."""

    pairs: list[tuple[Path, Path]]
    size: tuple[int, int] | None
    transform: Transform
    encoding: MaskEncoding = "indices"

    def __len__(self) -> int:
        return len(self.pairs)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        image_path, mask_path = self.pairs[index]
        (image, size), mask = read_image(image_path, self.transform, self.size), read_mask(mask_path, self.encoding)
        if mask.shape != size:
            raise AdaptationError(
                f"{mask_path} has shape {mask.shape}: expected one class index per pixel, {size} like its image. "
                "Convert colour masks to indices."
            )
        return image, torch.from_numpy(mask)
