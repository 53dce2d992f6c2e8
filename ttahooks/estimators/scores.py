"""The score by which corrections of a classifier are compared. No term of it rewards uniform predictions."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

MASKED_BELOW = -1e3
"""A logit under this value belongs to a class that the model has masked."""


def center_logits(logits: Tensor, class_axis: int = 1) -> Tensor:
    """Return each sample's logits less their mean, with 0 for the masked classes."""
    is_active = logits > MASKED_BELOW
    active = torch.where(is_active, logits, 0)
    return (active - active.sum(class_axis, keepdim=True) / is_active.sum(class_axis, keepdim=True)) * is_active


def compute_score_terms(logits: Tensor, mean_logits: Tensor, centerings: Sequence[float], source_index: int) -> Tensor:
    """Return each sample's confidence, peak, consensus and disagreement, for each pass and centering.

    The confidence is the top probability, and the peak the z-score of the top logit among a sample's logits. The
    consensus is the mean probability that all passes, uncentered and fully centered, give the predicted class. The
    disagreement is the source's confidence where it predicts another class.

    Above ten classes, where probabilities are more often inflated, all
    terms but the peak are divided by log10 of the class count.

    Args:
        logits: (passes, N, K) or, for independent labels, (passes, N, 2, L).
        mean_logits: The stream's mean of `center_logits`, (passes, K, ...).
        centerings: The fractions of it to subtract, 0 first.
        source_index: That of the source's pass.

    Returns:
        (4, passes, centerings, N).
    """
    shifted = torch.stack([logits - centering * mean_logits[:, None] for centering in centerings], 1)
    centered, probabilities = center_logits(shifted, 3), shifted.softmax(3)
    confidence, classes = probabilities.max(3)
    class_count = (shifted > MASKED_BELOW).sum(3).clamp(min=2)
    deviation = (centered.square().sum(3) / (class_count - 1)).sqrt()
    peak = centered.amax(3) / (deviation * (2 * class_count.log()).sqrt()).clamp(min=1e-12)
    mixture = (probabilities[:, 0] + (logits - mean_logits[:, None]).softmax(2)).mean(0) / 2
    consensus = mixture.expand_as(shifted).gather(3, classes.unsqueeze(3)).squeeze(3)
    disagreement = confidence[source_index, 0] * (classes != classes[source_index, 0])
    divisor = class_count.log10().clamp(min=1)
    terms = torch.stack([confidence / divisor, peak, consensus / divisor, disagreement / divisor])
    return terms.mean(4) if terms.ndim > 4 else terms


def compute_spread(logits: Tensor) -> Tensor:
    """Return the root mean square distance of the samples' centered logits from their mean."""
    centered = center_logits(logits)
    return (centered - centered.mean(0)).square().mean().sqrt()


def compute_standard_error(mean: float, mean_square: float, count: int) -> float:
    """Return the standard error of a mean. One sample has an infinite one."""
    return math.sqrt(max(0.0, mean_square - mean**2) / (count - 1)) if count > 1 else math.inf
