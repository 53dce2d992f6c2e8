"""The weight for a recipe that normalizes each batch of a classifier with its own statistics.

Such a recipe presumes balanced classes, and the guard watches for others, so mutual information can be the measure.
"""

from ttahooks.policy.records import NO_FILTER, SOURCE, Candidate, ScoreEvidence, Signals
from ttahooks.policy.thresholds import (
    EARLY_DEPTH,
    FULL_INFORMATION_RATIO,
    INFORMATION_TOLERANCE,
    MAX_SPREAD_RATIO,
    MIN_BATCH_SIZE_FOR_STATISTICS,
    RUNNING_INFORMATION_RATIO,
)

HALF_STATISTICS, FULL_STATISTICS = Candidate(NO_FILTER, 0.5), Candidate(NO_FILTER, 1.0)
EARLY_STATISTICS = Candidate(NO_FILTER, 1.0, EARLY_DEPTH)


def has_frozen_statistics(signals: Signals[ScoreEvidence]) -> bool:
    """Weights that were trained against frozen statistics rely on the mismatch. Removing it raises every confidence."""
    early, full = signals.evidence.get(EARLY_STATISTICS), signals.evidence.get(FULL_STATISTICS)
    if signals.sample_count or not (early and full):
        return signals.previous.has_frozen_statistics
    return signals.space.may_be_frozen and full.spread > MAX_SPREAD_RATIO * early.spread


def _select_weight(signals: Signals[ScoreEvidence], running_factor: float = 1.0) -> float:
    running, half, full = (
        signals.evidence[each].mutual_information for each in (SOURCE, HALF_STATISTICS, FULL_STATISTICS)
    )
    running *= running_factor
    if signals.space.batch_blend_weight == 1:
        return 1.0 if running < RUNNING_INFORMATION_RATIO * full else 0.0 if running >= half else 0.5
    if full > FULL_INFORMATION_RATIO * max(running, half):
        return 1.0
    return 0.0 if running >= RUNNING_INFORMATION_RATIO * half else 0.5


def decide_weight(signals: Signals[ScoreEvidence]) -> float | None:
    """Return the recipe's own weight unless less, or for an even blend more, is clearly better."""
    if has_frozen_statistics(signals):
        return 0.0
    if (
        FULL_STATISTICS in signals.evidence
        and 2 * signals.evidence[SOURCE].sample_count >= MIN_BATCH_SIZE_FOR_STATISTICS
    ):
        return _select_weight(signals)
    return signals.previous.batch_blend_weight


def select_survivors(signals: Signals[ScoreEvidence]) -> list[Candidate]:
    """Go on to a full batch of samples, and to three if the result is close."""
    if has_frozen_statistics(signals) or FULL_STATISTICS not in signals.evidence:
        return []
    low, high = (_select_weight(signals, 1 + sign * INFORMATION_TOLERANCE) for sign in (-1, 1))
    is_decided = signals.sample_count >= MIN_BATCH_SIZE_FOR_STATISTICS * (1 if low == high else 3)
    return [] if is_decided else [SOURCE, HALF_STATISTICS, FULL_STATISTICS]
