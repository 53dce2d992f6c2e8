"""The forms in which callers give data, as batches."""

from collections.abc import Iterable, Mapping, Sized
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, StackDataset, default_collate

from ttahooks import trees
from ttahooks.errors import AdaptationError

_VALUES = 50 * 3 * 224 * 224


def pair_columns(description: str, data: Any) -> Any:
    """Return `(images, labels)` as a dataset, and anything else as it is. `description` names it in an error."""
    if not (isinstance(data, tuple | list) and len(data) == 2 and _are_columns(*data)):
        return data
    if len(data[0]) != len(data[1]):
        raise AdaptationError(
            f"The {description} has {len(data[0])} images and {len(data[1])} labels: pass one label each."
        )
    return StackDataset(*data)


def _are_columns(images: Any, labels: Any) -> bool:
    """Whether these are all the images and all the labels, and not two batches."""
    boxes = isinstance(labels, list) and all(isinstance(label, Mapping) and "boxes" in label for label in labels)
    return (isinstance(images, Tensor) and isinstance(labels, Tensor | list | np.ndarray)) or (boxes and bool(labels))


def batches_of(data: Any, batch_size: int | None) -> Iterable[Any]:
    """Datasets are batched in order; anything else must give batches already."""
    if not isinstance(data, Dataset):
        return data
    if batch_size is None:
        sample = next(iter(data), None)
        values = max((tensor.numel() for _, tensor in trees.tensors(sample)), default=1)
        batch_size = min(50, max(1, _VALUES // values))
    # A loader draws a seed even when it does not shuffle, so it gets a generator of its own.
    return DataLoader(data, batch_size, collate_fn=_collate, generator=torch.Generator())


def count_batches(batches: Iterable[Any]) -> int:
    """Return how many batches there are, or 0 if that is not known."""
    is_streamed = isinstance(getattr(batches, "dataset", None), IterableDataset)
    return len(batches) if isinstance(batches, Sized) and not is_streamed else 0


def _collate(samples: list[Any]) -> Any:
    if isinstance(samples[0], tuple | list) and isinstance(samples[0][-1], Mapping) and "boxes" in samples[0][-1]:
        images, targets = ([sample[place] for sample in samples] for place in (0, -1))
        return torch.stack(images) if len({image.shape for image in images}) == 1 else images, targets
    try:
        return default_collate(samples)
    except RuntimeError as error:
        raise AdaptationError("The samples differ in size: resize them in a transform, or use batch_size=1.") from error
