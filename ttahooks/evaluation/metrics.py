"""torchmetrics metrics and collections: private copies, merging across ranks, and their values as numbers."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ttahooks.errors import AdaptationError


def is_torchmetric(metric: object) -> bool:
    """Whether this is a torchmetrics metric or collection."""
    from torchmetrics import Metric, MetricCollection  # Takes seconds, and loads whichever optional packages it finds.

    return isinstance(metric, Metric | MetricCollection)


def _list_parts(metric: Any) -> Iterator[Any]:
    """Yield the metrics within a collection, a wrapper or an arithmetic composition, and the metric itself."""
    from torchmetrics import Metric

    # A wrapper may expose the states of the metric within it as its own.
    return iter({id(part._reductions): part for part in metric.modules() if isinstance(part, Metric)}.values())


def copy_metric(metric: Any) -> Any:
    """Return an empty copy on the CPU that never synchronizes by itself."""
    from torchmetrics import Metric, MetricCollection

    metric = copy.deepcopy(metric).cpu()
    if isinstance(metric, MetricCollection):  # Compute groups share their states, which merging would count twice.
        metric = MetricCollection(dict(metric.items(copy_state=True)), compute_groups=False)
    metric.reset()
    for part in (part for part in metric.modules() if isinstance(part, Metric)):
        part.sync_on_compute = part._to_sync = False
    return metric


def merge_metrics(metrics: Sequence[Any]) -> Any:
    """Reduce the states into the first metric as torchmetrics does across ranks. `merge_state` joins only two."""
    for parts in zip(*map(_list_parts, metrics), strict=True) if len(metrics) > 1 else ():
        for name, reduce in parts[0]._reductions.items():
            states = [getattr(part, name) for part in parts]
            merged = torch.stack(states) if isinstance(states[0], Tensor) else [x for state in states for x in state]
            setattr(parts[0], name, reduce(merged) if reduce and len(merged) else merged)
    return metrics[0]


def convert_to_numbers(name: str, value: Any) -> dict[str, float]:
    """Return what a metric computed by name: its one number, or the single numbers among its named results."""
    entries = value if isinstance(value, Mapping) else {name: value}
    numbers = {
        str(key): float(entry)
        for key, entry in entries.items()
        if isinstance(entry, int | float) or (isinstance(entry, Tensor) and entry.numel() == 1)
    }
    if not numbers:
        raise AdaptationError(
            f"metric= must give one number, or a dict of them, and {name} gave {value!r}: wrap it or average it."
        )
    return numbers
