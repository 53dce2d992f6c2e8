"""Streams with temporally correlated labels, long-tailed labels or interleaved domains. None reads an image."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Subset

from ttahooks.errors import check_count, check_range
from ttahooks.evaluation.streams import Stream, count_samples, domains_of, labels_of, list_classes, redraw_samples
from ttahooks.runtime.randomness import derive_seed

MAX_TIME_SLOTS = 100


def _create_generator(seed: int, *keys: object) -> np.random.Generator:
    check_count("seed", seed, 0)
    return np.random.default_rng(derive_seed(seed, *keys))


def _group_by_class(name: str, data: Any) -> dict[int, np.ndarray]:
    labels = np.array(list_classes(name, data), dtype=int)
    return {label: np.flatnonzero(labels == label) for label in np.unique(labels).tolist()}


def dirichlet(stream: Stream, concentration: float = 0.1, seed: int = 0) -> list[tuple[str, Any]]:
    """The same samples with temporally correlated labels within each domain, as in RoTTA's protocol.

    Each class is spread over as many time slots as there are classes, up to 100, in proportions drawn from a Dirichlet
    distribution. Within a slot the classes follow each other in random order.

    Example:
        ```python
        stream = ttahooks.dirichlet({"clean": (images, labels)}, concentration=0.1)
        ```

    Args:
        stream: Named datasets or `(images, labels)` tensors.
        concentration: Lower values give longer runs of one class.
        seed: Decides the order.
    """
    check_range("concentration", concentration, 1e-6)
    domains = []
    for index, (name, data) in enumerate(domains_of(stream)):
        generator, classes = _create_generator(seed, "dirichlet", index), _group_by_class(name, data)
        slots: list[list[np.ndarray]] = [[] for _ in range(min(len(classes), MAX_TIME_SLOTS))]
        for rows in classes.values():
            ends = (generator.dirichlet([concentration] * len(slots)).cumsum()[:-1] * len(rows)).round().astype(int)
            for slot, block in zip(slots, np.split(generator.permutation(rows), ends), strict=True):
                slot.append(block)
        order = [row for slot in slots for block in generator.permutation(len(slot)) for row in slot[block].tolist()]
        domains.append((name, Subset(data, order)))
    return domains


def long_tailed(stream: Stream, imbalance_ratio: float = 100, seed: int = 0) -> list[tuple[str, Any]]:
    """A subset of each domain whose class frequencies decay exponentially. The samples keep their order.

    The classes have the same random ranks in all domains. As many samples are kept as that allows without repeating
    any, and at least one of each class.

    Args:
        stream: Named datasets or `(images, labels)` tensors.
        imbalance_ratio: The size of the largest class over that of the smallest.
        seed: Decides the ranks and the samples.
    """
    check_range("imbalance_ratio", imbalance_ratio, 1)
    grouped = [(name, data, _group_by_class(name, data)) for name, data in domains_of(stream)]
    ranked = _create_generator(seed, "ranks").permutation(
        sorted({label for *_, classes in grouped for label in classes})
    )
    frequencies = dict(zip(ranked.tolist(), np.geomspace(1, 1 / imbalance_ratio, len(ranked)), strict=True))
    domains = []
    for index, (name, data, classes) in enumerate(grouped):
        generator = _create_generator(seed, "long_tailed", index)
        scale = min((len(rows) / frequencies[label] for label, rows in classes.items()), default=0)
        kept = [
            generator.permutation(rows)[: max(1, round(scale * frequencies[label]))] for label, rows in classes.items()
        ]
        domains.append((name, Subset(data, sorted(row for rows in kept for row in rows.tolist()))))
    return domains


class _JoinedDomains(ConcatDataset[Any]):
    """Several domains in a row, which knows each sample's."""

    def __init__(self, domains: list[tuple[str, Any]]) -> None:
        super().__init__([data for _, data in domains])
        self.domains = domains

    def _locate(self, index: int) -> tuple[int, int]:
        domain = int(np.searchsorted(self.cumulative_sizes, index, "right"))
        return domain, index - (self.cumulative_sizes[domain - 1] if domain else 0)

    def labels_at(self, indices: Iterable[int]) -> list[Any]:
        """Return the labels without reading the images, where the domains allow that."""
        return [labels_of(self.datasets[domain], [row])[0] for domain, row in map(self._locate, indices)]

    def list_domains(self) -> list[str]:
        """Return each sample's domain."""
        return [each for name, data in self.domains for each in list_sample_domains(data) or [name] * len(data)]

    def seeded(self, seed: int) -> "_JoinedDomains":
        """Return the same with other draws."""
        return _JoinedDomains([(name, redraw_samples(data, seed)) for name, data in self.domains])


def mixed(stream: Stream, seed: int = 0) -> list[tuple[str, Any]]:
    """One domain, `"mixed"`, with all domains' samples shuffled together. `evaluate` still scores each domain.

    Args:
        stream: Named datasets or `(images, labels)` tensors.
        seed: Decides the order.
    """
    domains = domains_of(stream)
    total = sum(count_samples(name, data) for name, data in domains)
    return [("mixed", Subset(_JoinedDomains(domains), _create_generator(seed, "mixed").permutation(total).tolist()))]


def list_sample_domains(data: Any, *, in_stream_order: bool = True) -> list[str] | None:
    """Return each sample's domain if `data` is, or was made from, a `mixed` stream. Otherwise return None."""
    if isinstance(data, _JoinedDomains):
        return data.list_domains()
    is_wrapper = isinstance(data, Subset) or (hasattr(data, "labels_at") and hasattr(data, "dataset"))
    names = list_sample_domains(data.dataset, in_stream_order=in_stream_order) if is_wrapper else None
    return [names[index] for index in data.indices] if names and in_stream_order and isinstance(data, Subset) else names
