"""Streams of named domains, and the protocols that rearrange them."""

import math
import random
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset, Subset

from ttahooks.errors import AdaptationError
from ttahooks.runtime.batches import LABEL_KEYS
from ttahooks.runtime.datasets import pair_columns

Stream = Mapping[str, Any] | Iterable[tuple[str, Any]]


def domains_of(stream: Stream) -> list[tuple[str, Any]]:
    """The `(name, data)` pairs, with each pair of tensors made a dataset."""
    domains = []
    for entry in stream.items() if isinstance(stream, Mapping) else stream:
        if not (isinstance(entry, tuple | list) and len(entry) == 2 and isinstance(entry[0], str)):
            raise AdaptationError('A stream is made of named domains: pass {"fog": data, ...} or (name, data) pairs.')
        name, data = entry
        domains.append((name, pair_columns(f"domain {name!r}", data)))
    if not domains:
        raise AdaptationError("The stream is empty: pass at least one named domain.")
    return domains


def seeded(data: Any, seed: int) -> tuple[Any, bool]:
    """Return the domain with this seed's draws and order, and whether it was shuffled.

    Frames, loaders and `blended` domains keep their order. With temporally correlated labels, samples move
    only within their run.
    """
    data = redraw_samples(data, seed)
    if _has_fixed_order(data):
        return data, False
    if not isinstance(data, Dataset) or isinstance(data, IterableDataset) or not len(data):  # type: ignore[arg-type]
        return data, False
    if isinstance(label := labels_of(data, [0])[0], Mapping) or np.ndim(label) >= 2:
        return data, False
    order = list(range(len(data)))  # type: ignore[arg-type]
    labels = [tuple(np.ravel(label).tolist()) for label in labels_of(data, order)]
    runs = list(accumulate((one != other for one, other in pairwise(labels)), initial=0))
    random.Random(seed).shuffle(order)
    return Subset(data, sorted(order, key=runs.__getitem__) if _has_runs(labels, runs[-1]) else order), True


def _has_fixed_order(data: Any) -> bool:
    return _has_fixed_order(data.dataset) if isinstance(data, Subset) else getattr(data, "has_fixed_order", False)


def _has_runs(labels: list[tuple[Any, ...]], change_count: int) -> bool:
    """Whether the labels are sorted, or neighbours share one by three standard deviations more often than by chance."""
    pair_count, counts = len(labels) - 1, Counter(labels).values()
    # Each class is one run also where hardly any class occurs twice.
    if change_count + 1 == len(counts) and (2 * change_count < len(labels) or labels == sorted(labels)):
        return True
    chance = sum(count * (count - 1) for count in counts) / (pair_count * len(labels))
    deviation = math.sqrt(pair_count * chance * (1 - chance))
    return pair_count - change_count > pair_count * chance + 3 * deviation + 1


def redraw_samples(data: Any, seed: int) -> Any:
    """Return the domain with the random corruptions of this seed."""
    if isinstance(data, Subset):
        return Subset(redraw_samples(data.dataset, seed), data.indices)
    return data.seeded(seed) if hasattr(data, "seeded") else data


def first(stream: Stream, count: int | None) -> list[tuple[str, Any]]:
    """The first `count` samples of each domain, or all of them for None."""
    domains = domains_of(stream)
    if count is None:
        return domains
    return [(name, Subset(data, range(min(count, count_samples(name, data))))) for name, data in domains]


def class_sorted(stream: Stream) -> list[tuple[str, Any]]:
    """The same stream with each domain sorted by class, as an unshuffled `ImageFolder` is."""
    domains = []
    for name, data in domains_of(stream):
        labels = list_classes(name, data)
        domains.append((name, Subset(data, sorted(range(len(labels)), key=labels.__getitem__))))
    return domains


def list_classes(name: str, data: Any) -> list[int]:
    """Return the class of each sample of the domain `name`."""
    labels = labels_of(data, range(count_samples(name, data)))
    if any(isinstance(label, Mapping) or torch.as_tensor(label).numel() != 1 for label in labels):
        raise AdaptationError(
            f"The domain {name!r} cannot be sorted by class: its samples have more than one label each."
        )
    return list(map(int, labels))


def gradual(read: Callable[[int], Stream]) -> list[tuple[str, Any]]:
    """CoTTA's gradual protocol: each corruption rises from severity 1 to 5 and falls back; the first only falls.

    Args:
        read: Gives the stream at a severity, such as `lambda severity: read_cifar_c(folder, severity)`.
    """
    levels = {severity: dict(domains_of(read(severity))) for severity in range(1, 6)}
    wave = (1, 2, 3, 4, 5, 4, 3, 2, 1)
    return [
        (f"{name}/{severity}", levels[severity][name])
        for place, name in enumerate(levels[5])
        for severity in (wave if place else wave[4:])
    ]


def count_samples(name: str, data: Any) -> int:
    """Return the length of the domain `name`, which must be indexable."""
    if not isinstance(data, Dataset) or isinstance(data, IterableDataset):
        raise AdaptationError(f"The domain {name!r} cannot be rearranged: pass a dataset or (images, labels) tensors.")
    return len(data)  # type: ignore[arg-type]


def labels_of(data: Any, indices: Iterable[int]) -> list[Any]:
    """Without decoding images, where the dataset lists its `targets` as torchvision's do."""
    if isinstance(data, Subset):
        return labels_of(data.dataset, [data.indices[index] for index in indices])
    if hasattr(data, "labels_at"):
        return data.labels_at(indices)
    return [data.targets[index] if hasattr(data, "targets") else label_in(data[index]) for index in indices]


def label_in(sample: Any) -> Any:
    """The label of a sample or a batch, or 0 if it has none."""
    if isinstance(sample, Mapping):
        return next((sample[key] for key in LABEL_KEYS if key in sample), 0)
    return sample[1] if isinstance(sample, tuple | list) and len(sample) > 1 else 0
