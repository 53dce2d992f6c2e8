"""What a recipe did to each prediction of the source, and what its calls cost."""

from __future__ import annotations

import math
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ttahooks.estimators.gain import Z_SCORE

CALIBRATION_BIN_COUNT, LATENCY_PERCENTILES = 15, (50, 95, 99)


@dataclass
class Trace:
    """One recipe on one domain, in a few bytes for each sample.

    Attributes:
        positions: Each sample's index in the whole run.
        accuracies: Its fraction of correct predictions, or NaN if it has no label. Empty without class scores.
        label_sums: The sum of its labels, which shows whether two runs had the same order.
        latencies: Each call's time in milliseconds.
        class_counts: For each class, the numbers of correct predictions and of labels, (2, classes).
        calibration: For each bin of confidence, the sum of correctness less confidence.
    """

    positions: array[int] = field(default_factory=lambda: array("q"))
    accuracies: array[float] = field(default_factory=lambda: array("f"))
    label_sums: array[int] = field(default_factory=lambda: array("q"))
    latencies: array[float] = field(default_factory=lambda: array("f"))
    class_counts: np.ndarray | None = None
    calibration: np.ndarray = field(default_factory=partial(np.zeros, CALIBRATION_BIN_COUNT))
    seed: int = 0
    round: int = 1
    domain: str = ""

    def add_predictions(
        self, predicted: Tensor, confidences: Tensor, labels: Tensor, is_kept: Tensor, shape: tuple[int, int]
    ) -> None:
        """Add flat predictions. `shape` has the numbers of samples and of classes."""
        (size, class_count), is_correct = shape, (predicted == labels) & is_kept
        size = size if len(labels) % size == 0 else len(labels)
        self.accuracies.extend((is_correct.view(size, -1).sum(1) / is_kept.view(size, -1).sum(1)).tolist())
        self.label_sums.extend(labels.view(size, -1).sum(1).tolist())
        counts = torch.stack([labels[mask].bincount(minlength=class_count) for mask in (is_correct, is_kept)]).numpy()
        self.class_counts = counts if self.class_counts is None else self.class_counts + counts
        confidences = confidences[is_kept].nan_to_num(0).double()
        bins = (confidences * CALIBRATION_BIN_COUNT).long().clamp(max=CALIBRATION_BIN_COUNT - 1)
        self.calibration += bins.bincount(is_correct[is_kept].double() - confidences, CALIBRATION_BIN_COUNT).numpy()

    @classmethod
    def concatenate(cls, traces: Sequence[Trace]) -> Trace:
        """Return one trace with the samples of all."""
        result, counts = cls(), [trace.class_counts for trace in traces if trace.class_counts is not None]
        for trace in traces:
            for name in ("positions", "accuracies", "label_sums", "latencies"):
                getattr(result, name).extend(getattr(trace, name))
            result.calibration += trace.calibration
        if counts:
            width = max(each.shape[1] for each in counts)
            result.class_counts = np.sum([np.pad(each, ((0, 0), (0, width - each.shape[1]))) for each in counts], 0)
        return result


@dataclass(frozen=True)
class Comparison:
    """One recipe against the source, over all domains, rounds and seeds. What has no basis is None.

    For maps, a sample is a frame, and its accuracy that of its pixels.

    Attributes:
        recipe: The recipe's label.
        latency_ms: The 50th, 95th and 99th percentiles of the time of a call.
        calibration_error: The expected calibration error over 15 bins, in points.
        fixed: How many samples it got right, or more right, where the source did not.
        broken: The same the other way round. Both are None if the runs had the samples in different orders.
        gain: Its accuracy less the source's, in points.
        gain_interval: The 90% interval of that, from the paired differences. Repeated samples count once.
        worst_class: The class whose recall gained least.
        worst_class_gain: That gain, in points.
    """

    recipe: str
    latency_ms: tuple[float, ...]
    calibration_error: float | None = None
    fixed: int | None = None
    broken: int | None = None
    gain: float | None = None
    gain_interval: tuple[float, float] | None = None
    worst_class: int | None = None
    worst_class_gain: float | None = None


def pair_traces(traces: list[Trace], baseline: list[Trace]) -> tuple[Trace, Trace] | None:
    """Return the samples of the domains that both runs finished, or None if they have no class scores."""
    pairs = [
        (one, other)
        for one, other in zip(traces, baseline, strict=False)
        if len(one.accuracies) == len(other.accuracies) > 0
    ]
    return (
        (Trace.concatenate([one for one, _ in pairs]), Trace.concatenate([other for _, other in pairs]))
        if pairs
        else None
    )


def compute_class_gains(adapted: Trace, source: Trace) -> dict[int, float]:
    """Return the gain in recall of each class that has labels, in points."""
    assert adapted.class_counts is not None and source.class_counts is not None
    rows = zip(*adapted.class_counts.tolist(), *source.class_counts.tolist(), strict=True)
    return {
        label: 100 * (a / a_count - s / s_count)
        for label, (a, a_count, s, s_count) in enumerate(rows)
        if a_count and s_count
    }


def compare_traces(recipe: str, traces: list[Trace], baseline: list[Trace]) -> Comparison:
    """Return the comparison of a recipe's traces with the source's, of which there may be none."""
    total = Trace.concatenate(traces)
    latencies = tuple(np.percentile(total.latencies, LATENCY_PERCENTILES).tolist())
    label_count = 0 if total.class_counts is None else int(total.class_counts[1].sum())
    error = 100 * float(np.abs(total.calibration).sum()) / label_count if label_count else None
    if not (label_count and (pair := pair_traces(traces, baseline)) and (class_gains := compute_class_gains(*pair))):
        return Comparison(recipe, latencies, error)
    adapted, source = (np.array(trace.accuracies, float) for trace in pair)
    is_paired, differences = pair[0].label_sums == pair[1].label_sums, adapted - source
    variance = np.nanvar(differences) if is_paired else np.nanvar(adapted) + np.nanvar(source)
    count = np.isfinite(adapted).sum() / len({(trace.seed, trace.round) for trace in traces})
    gain, margin = (
        100 * float(np.nanmean(adapted) - np.nanmean(source)),
        100 * Z_SCORE * math.sqrt(variance / max(1, count - 1)),
    )
    fixed, broken = (int((sign * differences > 0).sum()) if is_paired else None for sign in (1, -1))
    worst = min(class_gains, key=class_gains.__getitem__)
    return Comparison(
        recipe, latencies, error, fixed, broken, gain, (gain - margin, gain + margin), worst, class_gains[worst]
    )
