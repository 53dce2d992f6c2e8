"""Evidence from class scores that a few classes, or one scene, fill the stream."""

import torch
from torch import Tensor

from ttahooks.estimators.scores import center_logits, compute_spread
from ttahooks.outputs.classification import confidence
from ttahooks.runtime.batchnorm import FixedBlend

IMBALANCE_WARNING_THRESHOLD, IMBALANCE_EXIT_THRESHOLD, IMBALANCE_ENTER_THRESHOLD, IMBALANCE_RECHECK_THRESHOLD = (
    0.05,
    0.06,
    0.09,
    0.12,
)
WINDOW, MIN_SEPARATION_RATIO = 32, 0.92


early_layers_only = FixedBlend(1.0, max_depth=1 / 2)
"""A probe's statistics, which remove most of a shift and keep what tells the classes apart."""


def flatten_scores(logits: Tensor) -> Tensor:
    """(N, classes). Independent labels are mostly all absent, so they are compared with each other."""
    return (2 * logits[:, 1] if logits.ndim > 2 else logits).detach().clamp(min=-1e3)


def compute_imbalance_score(logits: Tensor) -> Tensor:
    """0 for samples drawn evenly from the classes and 1 for a single class, whatever their numbers."""
    shares, (size, classes) = logits.softmax(1), logits.shape
    agreement = (shares.sum(0).square().sum() - shares.square().sum()) / max(1, size * (size - 1))
    return (agreement - 1 / classes) / (1 - 1 / classes) * (size >= 8)


def compute_imbalance_signals(earlier: Tensor, latest: Tensor) -> Tensor:
    """Skew; how much more often neighbours agree than any two samples; and the scores' bias against their spread."""
    both = torch.cat([earlier, latest])
    recent, shares, classes = both[-max(WINDOW, len(latest)) :], both.softmax(1), both.shape[1]
    if len(recent) < 8:
        return latest.new_zeros(3)
    neighbours = (shares[1:] * shares[:-1]).sum() / (len(both) - 1)
    runs = (neighbours - 1 / classes) / (1 - 1 / classes) - compute_imbalance_score(both)
    scores = center_logits(recent)
    bias = scores.mean(0)
    # For shuffled samples `runs` has a deviation of at most 0.7/√n at two classes, and under half that at ten.
    noise = (0.25 + 0.9 / classes) / len(both) ** 0.5
    return torch.stack(
        [compute_imbalance_score(recent), runs / noise, bias.square().mean() / (scores - bias).square().mean()]
    )


def has_lost_class_separation(source: Tensor, probe: Tensor) -> Tensor:
    """Whether the source's predictions concentrate, and the probe lowers the product of their spread and confidence.

    Had a shift concentrated them, it would raise that. So there are few classes, and the probe merges them.
    """
    ratio = compute_spread(probe) / compute_spread(source) * confidence(probe).mean() / confidence(source).mean()
    return (compute_imbalance_score(flatten_scores(source)) > IMBALANCE_ENTER_THRESHOLD) & (
        ratio < MIN_SEPARATION_RATIO
    )


def is_covariate_shift(source: Tensor, probe: Tensor) -> bool:
    """Whether predictions crowd because the images have a new style, given that the early layers are shifted.

    Then both passes favour the same class, the probe less so, and with that bias taken off the samples still fall
    into clusters, which the samples of one class do not.
    """
    scores = center_logits(probe - probe.mean(0))
    clusters = ((scores**3).mean(1) / scores.square().mean(1).clamp(min=1e-12) ** 1.5).mean()
    same = source.softmax(1).mean(0).argmax() == probe.softmax(1).mean(0).argmax()
    return len(probe) >= 16 and bool(
        same & (compute_imbalance_score(source) > 1.2 * compute_imbalance_score(probe)) & (clusters > 0.25)
    )
