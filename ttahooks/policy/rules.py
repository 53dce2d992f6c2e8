"""The policy's questions: what to measure next, what to do, and what to keep measuring."""

from types import ModuleType
from typing import Any

from ttahooks.policy import class_scores, other_outputs
from ttahooks.policy.records import SOURCE, Candidate, Decision, Signals
from ttahooks.policy.thresholds import DEFAULT_BLEND_WEIGHT, FEW_LAYERS, SURVIVOR_COUNTS


def get_default_blend_weight(layer_count: int, *, is_dense: bool) -> float:
    """Return the stream's weight in the statistics. They reflect content as well as shift, most for a scene."""
    return DEFAULT_BLEND_WEIGHT * (2 if layer_count < FEW_LAYERS and not is_dense else 1)


def _select_rules(signals: Signals[Any]) -> ModuleType:
    return class_scores if signals.space.output == "classes" else other_outputs


def propose_candidates(signals: Signals[Any]) -> list[Candidate]:
    """Return new candidates to run on the current samples. The round ends when there are none."""
    if SOURCE not in signals.evidence:
        return [SOURCE]
    for group in _select_rules(signals).list_candidate_groups(signals):
        if missing := [candidate for candidate in dict.fromkeys(group) if candidate not in signals.evidence]:
            return missing
    return []


def decide(signals: Signals[Any]) -> Decision:
    """Return the best correction that the signals support."""
    return _select_rules(signals).decide(signals) if SOURCE in signals.evidence else signals.previous


def estimate_gains(signals: Signals[Any]) -> dict[Candidate, float]:
    """Return each candidate's gain in score, which labels may later correct."""
    return _select_rules(signals).estimate_gains(signals)


def select_survivors(signals: Signals[Any], decision: Decision) -> list[Candidate]:
    """Return the candidates, without centering, that run on further samples. None end the search."""
    count = next((count for limit, count in SURVIVOR_COUNTS.items() if signals.sample_count < limit), 0)
    return _select_rules(signals).select_survivors(signals, decision, count)
