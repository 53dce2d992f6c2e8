"""Streams of synthetic corruptions, made from clean labelled data."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset, Subset

from ttahooks.errors import AdaptationError, check_choice, check_count
from ttahooks.evaluation.image_corruption import Corruption
from ttahooks.evaluation.readers import CORRUPTIONS
from ttahooks.evaluation.streams import count_samples, domains_of, label_in, labels_of
from ttahooks.protocol.context import Normalization
from ttahooks.runtime.randomness import borrowed_generators, derive_seed

_MOVING = ("zoom_blur", "elastic_transform")


def corrupted(
    data: Any, severity: int = 5, corruptions: Sequence[str] | None = None, *, normalize: Normalization | None = None
) -> dict[str, Any]:
    """A stream for `evaluate`: the data under each corruption in turn. Needs the `corruptions` extra.

    From 224 pixels on the corruptions are ImageNet-C's. They weaken towards CIFAR-10-C's at 32 pixels. Each image is
    made when it is needed, and is the same whenever it is asked for.

    Example:
        ```python
        stream = ttahooks.corrupted((images, labels), corruptions=["fog", "gaussian_noise"])
        print(ttahooks.evaluate(model, ["source", "lite"], stream, seeds=2))
        ```

    Args:
        data: `(images, labels)`, a dataset or a loader. Images are grey or RGB: floats in [0, 1], bytes or PIL images.
        severity: From 1 to 5.
        corruptions: Which, in order. By default the standard 15, less the two that move pixels if the labels are
            masks or boxes.
        normalize: The `(mean, std)` that the images have been normalised with. It is undone, and applied again.
    """
    ((_, data),) = domains_of({"clean": data})
    names, is_spatial = _resolve_corruptions(data, severity, corruptions)
    indexed = isinstance(data, Dataset) and not isinstance(data, IterableDataset)
    kind = _Samples if indexed else _StreamedSamples if isinstance(data, Dataset) else _Batches
    return {name: kind(data, Corruption(name, severity, normalize, is_spatial)) for name in names}


def blended(
    data: Any,
    corruptions: Sequence[str] | None = None,
    severity: int = 5,
    *,
    seed: int = 0,
    normalize: Normalization | None = None,
) -> dict[str, Any]:
    """A stream without boundaries: each corruption fades into the next, as in CCC. Needs the `corruptions` extra.

    A domain such as `"fog to snow"` has all the data in random order. From its first image to its last, the first
    corruption's strength falls from 1 to 0, and that of the second, which is applied on top, rises from 0 to 1.

    Example:
        ```python
        stream = ttahooks.blended((images, labels), ["fog", "contrast", "gaussian_noise"])
        ```

    Args:
        data: `(images, labels)` or a dataset, as for `corrupted`.
        corruptions: At least two, in order. By default those of `corrupted`.
        severity: From 1 to 5.
        seed: Decides the order and the corruptions' draws. Images with masks or boxes keep their order.
        normalize: As for `corrupted`.
    """
    check_count("seed", seed, 0)
    ((_, data),) = domains_of({"clean": data})
    count, stream = count_samples("clean", data), dict[str, Any]()
    names, is_spatial = _resolve_corruptions(data, severity, corruptions)
    if len(names) < 2:
        raise AdaptationError(f"blended() got the corruptions {list(names)}: pass at least two, or use corrupted().")
    for index, pair in enumerate(pairwise(names)):
        domain_seed, name = derive_seed(seed, "blended", index), " to ".join(pair)
        order = list(range(count)) if is_spatial else np.random.default_rng(domain_seed).permutation(count).tolist()
        first, second = (Corruption(each, severity, normalize, is_spatial, domain_seed) for each in pair)
        stream[f"{name} ({index + 1})" if name in stream else name] = _BlendedSamples(
            Subset(data, order), first, second
        )
    return stream


def _resolve_corruptions(data: Any, severity: int, corruptions: Sequence[str] | None) -> tuple[Sequence[str], bool]:
    """Return the corruptions' names, and whether the labels are masks or boxes."""
    check_choice("severity", severity, range(1, 6))
    names = [corruptions] if isinstance(corruptions, str) else list(corruptions or ())
    for name in names:
        check_choice("corruption", name, CORRUPTIONS)
    if isinstance(data, Iterator) or not isinstance(data, Dataset | Iterable):
        raise AdaptationError(
            "corrupted() reads its data once for each corruption: pass tensors, a dataset or a loader."
        )
    with borrowed_generators(0, torch.device("cpu")):
        sample = next(iter(data), None)
    if sample is None:
        raise AdaptationError("corrupted() got no images: check the dataset or the loader.")
    is_spatial = _has_spatial_labels(sample, batched=not isinstance(data, Dataset))
    excluded = _MOVING if is_spatial else ()
    for name in set(names).intersection(excluded):
        raise AdaptationError(f"{name} moves pixels away from their masks or boxes: leave it out.")
    return names or [name for name in CORRUPTIONS if name not in excluded], is_spatial


def _has_spatial_labels(sample: Any, *, batched: bool) -> bool:
    """Whether the labels say where things are."""
    label = label_in(sample)
    label = label[0] if batched and isinstance(label, Tensor | list | tuple) else label
    return isinstance(label, Mapping | Image.Image) or np.ndim(label) >= 2


@dataclass
class _Corrupted:
    dataset: Any
    corruption: Corruption

    def seeded(self, seed: int) -> Any:
        """The same with other draws."""
        return replace(self, corruption=replace(self.corruption, seed=seed))


class _Samples(_Corrupted, Dataset[Any]):
    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Any:
        return self.corruption.of_sample(self.dataset[index], int(index) % len(self))

    def labels_at(self, indices: Iterable[int]) -> list[Any]:
        """Without corrupting any image."""
        return labels_of(self.dataset, indices)


@dataclass
class _BlendedSamples(_Samples):
    second: Corruption
    has_fixed_order = True

    def __getitem__(self, index: int) -> Any:
        sample, index = self.dataset[index], int(index) % len(self)
        fraction = index / max(1, len(self) - 1)
        sample = replace(self.corruption, strength=1 - fraction).of_sample(sample, index)
        return replace(self.second, strength=fraction).of_sample(sample, index)

    def seeded(self, seed: int) -> Any:
        first, second = (replace(each, seed=derive_seed(each.seed, seed)) for each in (self.corruption, self.second))
        return replace(self, corruption=first, second=second)


class _StreamedSamples(_Corrupted, IterableDataset[Any]):
    def __iter__(self) -> Iterator[Any]:
        return (self.corruption.of_sample(sample, index) for index, sample in enumerate(self.dataset))


class _Batches(_Corrupted):
    def __iter__(self) -> Iterator[Any]:
        return (self.corruption.of_sample(batch, index, batched=True) for index, batch in enumerate(self.dataset))
