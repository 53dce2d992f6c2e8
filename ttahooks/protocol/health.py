"""Evidence of whether adapting helps, over a window of samples."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby

import torch
from torch import Tensor

from ttahooks.estimators import gain as gains
from ttahooks.estimators.shift import compute_window_distances
from ttahooks.outputs.classification import confidence
from ttahooks.protocol.context import Context
from ttahooks.protocol.step import Step
from ttahooks.protocol.window import WindowEntry, subsample_maps
from ttahooks.runtime.batchnorm import Site
from ttahooks.runtime.moments import Moments

MERGED_PASS_SAMPLES = 32


@dataclass(frozen=True)
class Health:
    """A record about the latest 256 samples of the current domain, or 8 dense frames. What has no basis is None.

    The window is shorter where its inputs would exceed 8 million values.

    Attributes:
        drift: How far the samples are from what the model was trained on, from 0 upwards: the distance of the
            normalization layers' statistics from the running ones or a reference's, less the sampling noise. Without
            such layers it is minus the log of the source's confidence.
        changed: The fraction of predictions that differ from the source's.
        gain: The points of accuracy gained, which may be negative: measured on labels if there are any, and
            otherwise estimated from the confidences.
        gain_interval: Its 90% interval, `(low, high)`.
        label_count: How many labelled samples those two rest on.
        is_serving_source: Whether labels have shown harm, so that calls return the source's output. The other fields
            still describe the adapted predictions.
    """

    drift: float | None = None
    changed: float | None = None
    gain: float | None = None
    gain_interval: tuple[float, float] | None = None
    label_count: int = 0
    is_serving_source: bool = False

    @classmethod
    def of(cls, step: Step) -> Health:
        """Run the source on those samples of the window that it has not seen yet, and compare."""
        context, entries = step.context, list(step.context.window.entries)
        with torch.no_grad():
            for group in _group_pending_entries(context, entries):
                _run_source(step, group)
            health = _summarize_window(context, entries) if entries else cls()
        return health.add_labels(context)

    def add_labels(self, context: Context) -> Health:
        """Return it with what the stream's labels say in place of the estimates."""
        monitor, gain = context.label_monitor, (self.gain, self.gain_interval)
        gain = gains.estimate_labelled_gain(monitor.accuracy_gains) if monitor.accuracy_gains else gain
        return Health(self.drift, self.changed, *gain, len(monitor.accuracy_gains), monitor.is_serving_source)

    def list_metrics(self) -> dict[str, float]:
        """Return the fields that have a basis as numbers, with the interval as `gain_low` and `gain_high`."""
        values = vars(self) | dict(zip(("gain_low", "gain_high"), self.gain_interval or (), strict=False))
        return {name: float(value) for name, value in values.items() if isinstance(value, int | float)}

    def __repr__(self) -> str:
        values = {name: round(value, 3) if isinstance(value, float) else value for name, value in vars(self).items()}
        values["gain_interval"] = self.gain_interval and tuple(round(end, 3) for end in self.gain_interval)
        return f"Health({', '.join(f'{name}={value}' for name, value in values.items())})"


def _group_pending_entries(context: Context, entries: list[WindowEntry]) -> Iterator[list[WindowEntry]]:
    """Small calls whose arguments are nothing but rows of one shape share a pass."""

    def describe_rows(entry: WindowEntry) -> object:
        inputs = entry.inputs
        is_plain = inputs.size < MERGED_PASS_SAMPLES and context.kind.worth == 1 and len(inputs.tensors) == 1
        is_mergeable = is_plain and inputs.rows and len(inputs.tree[0]) + len(inputs.tree[1]) == 1
        return (inputs.path, inputs.size, inputs.rows[0].shape, inputs.rows[0].dtype) if is_mergeable else entry

    for _, similar in groupby((entry for entry in entries if entry.source is None), describe_rows):
        group = list(similar)
        count = max(1, MERGED_PASS_SAMPLES // group[0].inputs.size)
        yield from (group[start : start + count] for start in range(0, len(group), count))


def _run_source(step: Step, group: list[WindowEntry]) -> None:
    context, inputs, moments = step.context, group[0].inputs, dict[str, Moments]()
    if len(group) > 1:
        inputs = inputs.with_rows([torch.cat([entry.inputs.rows[0] for entry in group])])

    def measure_site(site: Site) -> None:
        if len(site.input) == inputs.size and (site.input.ndim > 2 or context.kind.worth == 1):
            moments[site.name] = Moments.compute_per_sample(site.input)

    logits = step.bare(inputs, measure_site if context.has_sites else None)
    logits = subsample_maps(logits) if context.task.scores and context.task.dense else logits
    means, variances = (
        (torch.cat(each, 1).chunk(len(group)) for each in zip(*moments.values(), strict=True)) if moments else ((), ())
    )
    for index, entry in enumerate(group):
        entry.source = logits.chunk(len(group))[index] if context.task.scores else logits
        entry.moments, entry.sites = Moments(means[index], variances[index]) if moments else None, tuple(moments)


def _summarize_window(context: Context, entries: list[WindowEntry]) -> Health:
    excess = max(0, sum(entry.inputs.size for entry in entries) - context.window.sample_limit)
    early_distance, drift = _compute_distances(context, entries)
    if not context.task.scores:
        return Health(drift)
    pairs = [(entry.prediction, entry.source) for entry in entries]
    adapted, source = (_concatenate_predictions(list(side), excess) for side in zip(*pairs, strict=True))
    if drift is None:
        drift = -float(confidence(source).mean().log())
        credit = math.exp(-4 * drift)
    else:  # A few classes move the later layers too, so only the early ones discredit the source.
        credit = math.exp(-early_distance / gains.SOURCE_CONFIDENCE_DECAY_DISTANCE)
    sample_count = (sum(entry.inputs.size for entry in entries) - excess) * context.kind.worth
    changed = float((adapted.argmax(1) != source.argmax(1)).float().mean())
    return Health(drift, changed, *gains.estimate_unlabelled_gain(adapted, source, credit, sample_count))


def _concatenate_predictions(batches: list[Tensor], excess: int) -> Tensor:
    """Return one row of logits for each prediction, without the first `excess` samples."""
    batches[0] = batches[0][min(excess, len(batches[0]) - 1) :]
    return torch.cat([batch.movedim(1, -1).flatten(0, -2) for batch in batches]).nan_to_num()


def _compute_distances(context: Context, entries: list[WindowEntry]) -> tuple[float, float | None]:
    """Return the distance of the first half of the layers, and that of all layers, or None if none were measured."""
    sites = entries[-1].sites
    measured = [entry.moments for entry in entries if entry.moments and entry.sites == sites]
    if not measured:
        return 0.0, None
    samples = Moments(*(torch.cat(each)[-context.window.sample_limit :] for each in zip(*measured, strict=True)))
    depths = [context.runner.sites.depths.get(name, 0.0) for name in sites]
    return compute_window_distances(samples, [context.get_expected_moments(name) for name in sites], depths)
