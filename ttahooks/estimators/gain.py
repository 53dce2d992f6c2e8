"""Estimates of the accuracy that adaptation gains, in points, each with a 90% interval."""

import math
from collections.abc import Sequence
from statistics import fmean, pvariance

import torch
from torch import Tensor

Estimate = tuple[float, tuple[float, float]]
Z_SCORE = 1.645

GAIN_CALIBRATION_FACTOR, CHANGE_PENALTY, MODEL_ERROR = 0.7, 0.1, 0.5
"""Models are more confident than accurate. The estimate is this fraction of the gain that they expect, less the penalty
times the fraction of changed predictions. On those it may be off by `MODEL_ERROR`, at 90%.

`python -m benchmarks.suite` reports how often the interval holds.
"""

SOURCE_CONFIDENCE_DECAY_DISTANCE = 0.06
"""The distance of the first half of the layers at which the source's own confidence counts for 1/e."""


def estimate_labelled_gain(differences: Sequence[float]) -> Estimate:
    """From each sample's adapted accuracy less the source's. Half a win and half a loss are added to the variance."""
    count, mean = len(differences), fmean(differences)
    resolution = max(map(abs, differences)) or 1.0
    error = Z_SCORE * math.sqrt((count * pvariance(differences) + resolution**2) / count**2)
    return 100 * mean, (100 * max(-1.0, mean - error), 100 * min(1.0, mean + error))


def estimate_unlabelled_gain(adapted: Tensor, source: Tensor, source_credit: float, sample_count: int) -> Estimate:
    """From each side's own account of how much likelier its class is than the other's. Logits are (N, K).

    The interval covers the sampling error of `sample_count` samples, and the models' miscalibration.
    """
    margins = _compute_margins(adapted, source) - source_credit * _compute_margins(source, adapted)
    gain, changed = torch.stack([margins.mean(), (adapted.argmax(1) != source.argmax(1)).to(margins).mean()]).tolist()
    gain = GAIN_CALIBRATION_FACTOR * gain - CHANGE_PENALTY * changed
    error = math.hypot(MODEL_ERROR * changed, Z_SCORE * math.sqrt((changed + 3 / sample_count) / sample_count))
    return 100 * gain, (100 * max(-1.0, gain - error), 100 * min(1.0, gain + error))


def _compute_margins(logits: Tensor, other: Tensor) -> Tensor:
    """Among the five likeliest classes, since label smoothing spreads most of the mass over a long tail."""
    best = logits.topk(min(5, logits.shape[1]), 1).values
    probabilities = (logits - best.logsumexp(1, keepdim=True)).exp()
    return probabilities.amax(1) - probabilities.gather(1, other.argmax(1, keepdim=True))[:, 0]
