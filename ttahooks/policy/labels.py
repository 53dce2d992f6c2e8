"""The choice among the search's finalists, once labels have scored them."""

from collections.abc import Mapping
from dataclasses import replace

from ttahooks.policy.records import SOURCE, Candidate, Decision, LabelEvidence
from ttahooks.policy.thresholds import LABEL_SCORE_SCALE, MIN_SCORE_GAIN, UNLABELLED_SCORE_LABELS


def _compute_gain(evidence: LabelEvidence) -> float:
    total = UNLABELLED_SCORE_LABELS * evidence.expected_gain + LABEL_SCORE_SCALE * evidence.log_likelihood_gain
    return total / (UNLABELLED_SCORE_LABELS + evidence.label_count)


def decide(evidence: Mapping[Candidate, LabelEvidence], previous: Decision) -> Decision:
    """Return the candidate with the best mean of its scores with and without labels. Any change needs a margin."""
    gains = {
        each: _compute_gain(found) for each, found in evidence.items() if found.label_count >= UNLABELLED_SCORE_LABELS
    }
    if previous.candidate not in gains:
        return previous
    gains[SOURCE] = MIN_SCORE_GAIN / 2
    gains[previous.candidate] += MIN_SCORE_GAIN / 2
    best = max(gains, key=gains.__getitem__)
    if best == previous.candidate:
        return previous
    return replace(previous, candidate=best, second_best_filter=None, is_shifted=previous.is_shifted or best != SOURCE)


def prefers_routing(label_count: float, log_likelihood_gain: float) -> bool:
    """Whether interleaved domains keep their own corrections, given their gain over the whole stream's."""
    return _compute_gain(LabelEvidence(MIN_SCORE_GAIN, label_count, log_likelihood_gain)) > 0
