"""The rules for class scores of whole samples, where each sample's score compares a candidate with the source."""

import math
from collections.abc import Iterator

from ttahooks.policy import batch_statistics
from ttahooks.policy.batch_statistics import EARLY_STATISTICS, FULL_STATISTICS, HALF_STATISTICS, has_frozen_statistics
from ttahooks.policy.records import NO_FILTER, SOURCE, Candidate, Decision, ScoreEvidence, SearchSpace, Signals
from ttahooks.policy.thresholds import (
    CLASS_MIX_DISTANCE,
    COLLAPSE_DISTANCE,
    COLLAPSE_SPREAD_RATIO,
    EARLY_DEPTH,
    EXPANDED_FILTER_COUNT,
    FEW_SAMPLES,
    MARGIN_STANDARD_ERRORS,
    MAX_DISTANCE_RATIO,
    MIN_ALIGNED_SCORE_GAIN,
    MIN_DECISION_SAMPLES,
    MIN_SCORE_GAIN,
    MIN_SEARCH_DISTANCE,
    MIN_SEARCH_EARLY_DISTANCE,
    PRIOR_BLEND_WEIGHT,
    PROVISIONAL_STANDARD_ERRORS,
    SHIFT_DISTANCE,
    SPREAD_WEIGHT,
)

EARLY_ALIGNMENT = Candidate(NO_FILTER, 1.0, EARLY_DEPTH, target="prior")
"""It removes most of a shift and keeps the classes, so its predictions give the class mix to match."""

FULL_ALIGNMENT = Candidate(NO_FILTER, 1.0, target="prior")


def _is_unshifted(signals: Signals[ScoreEvidence]) -> bool:
    """A few classes move the later layers too, so the first half must agree."""
    shift = signals.shift
    return shift is not None and (
        shift.all_layers + shift.noise < MIN_SEARCH_DISTANCE
        or shift.first_half < MIN_SEARCH_EARLY_DISTANCE
        or shift.is_confined_to_later_layers(signals.space)
    )


def _is_far(signals: Signals[ScoreEvidence]) -> bool:
    shift = signals.shift
    return shift is not None and min(shift.first_half, shift.all_layers) > SHIFT_DISTANCE + 3 * shift.noise


def _get_min_gain(signals: Signals[ScoreEvidence]) -> float:
    return MIN_ALIGNED_SCORE_GAIN if signals.space.has_reference else MIN_SCORE_GAIN


def _compute_margin(evidence: ScoreEvidence) -> float:
    return MARGIN_STANDARD_ERRORS * (1 + (FEW_SAMPLES / max(1, evidence.sample_count)) ** 2) * evidence.standard_error


def _compute_decision_margin(signals: Signals[ScoreEvidence], evidence: ScoreEvidence) -> float:
    """An early decision is soon revised, and under a clear shift waiting costs more than a mistake."""
    is_clear_shift = signals.shift is not None and signals.shift.first_half > CLASS_MIX_DISTANCE
    is_provisional = is_clear_shift and evidence.sample_count < MIN_DECISION_SAMPLES
    return PROVISIONAL_STANDARD_ERRORS * evidence.standard_error if is_provisional else _compute_margin(evidence)


def _compute_gain(signals: Signals[ScoreEvidence], candidate: Candidate) -> float:
    evidence, source = signals.evidence[candidate], signals.evidence[SOURCE]
    min_spread = COLLAPSE_SPREAD_RATIO * source.spread
    is_drastic = signals.shift is not None and signals.shift.first_half > COLLAPSE_DISTANCE
    has_undone_collapse = is_drastic and min(evidence.spread, source.bias) > min_spread > 0
    return evidence.score_gain + (SPREAD_WEIGHT * math.log(evidence.spread / min_spread) if has_undone_collapse else 0)


def _is_eligible(signals: Signals[ScoreEvidence], candidate: Candidate) -> bool:
    """Full statistics would erase a dominant class, which only labels or a reference's class features show."""
    evidence, source = signals.evidence[candidate], signals.evidence[SOURCE]
    if candidate.blend_weight:
        space, is_full = signals.space, candidate.blend_weight == candidate.max_depth == 1
        if candidate.target == "running" and (
            is_full or space.has_reference or not space.blend_weight or has_frozen_statistics(signals)
        ):
            return False
        if candidate.target == "prior" and is_full and not space.has_class_features:
            return False
    # A filter that takes the images further from the training data can still raise the confidence.
    is_near = candidate.input_filter == NO_FILTER or evidence.distance <= MAX_DISTANCE_RATIO * source.distance
    return is_near and math.isfinite(evidence.score_gain)


def rank_candidates(signals: Signals[ScoreEvidence]) -> list[Candidate]:
    """Return the corrections from best to worst."""
    eligible = [each for each in signals.evidence if each != SOURCE and _is_eligible(signals, each)]
    return sorted(eligible, key=lambda each: _compute_gain(signals, each), reverse=True)


def estimate_gains(signals: Signals[ScoreEvidence]) -> dict[Candidate, float]:
    """Return each candidate's gain in score. One that cannot be chosen without labels has none."""
    gains = {each: _compute_gain(signals, each) for each in signals.evidence}
    return {
        each: gain if _is_eligible(signals, each) else min(0.0, gain)
        for each, gain in gains.items()
        if math.isfinite(gain)
    }


def _list_statistics(space: SearchSpace) -> list[Candidate]:
    """Return the choices of statistics, the default first."""
    if space.has_reference:
        return [Candidate(NO_FILTER, 1.0, target="matched"), Candidate(NO_FILTER, PRIOR_BLEND_WEIGHT, target="prior")]
    return [Candidate(NO_FILTER, space.blend_weight), EARLY_STATISTICS] if space.blend_weight else []


def _list_probes(space: SearchSpace) -> list[Candidate]:
    """Return the candidates whose results the rules need about the model or the stream."""
    if space.batch_blend_weight:
        return [HALF_STATISTICS, EARLY_STATISTICS, FULL_STATISTICS]
    return (
        [EARLY_ALIGNMENT, FULL_ALIGNMENT]
        if space.has_reference
        else [EARLY_STATISTICS, FULL_STATISTICS] * bool(space.blend_weight)
    )


def list_candidate_groups(signals: Signals[ScoreEvidence]) -> Iterator[list[Candidate]]:
    """Yield the statistics without a filter, the filters with the default statistics, then the best combinations."""
    space, is_first_round = signals.space, not signals.sample_count
    if _is_unshifted(signals) or signals.sample_count >= MIN_DECISION_SAMPLES:
        return
    statistics = _list_statistics(space)
    if is_first_round:
        yield [EARLY_ALIGNMENT] * space.has_reference + [signals.previous.candidate.uncentered]
        yield statistics + _list_probes(space)
    statistics = [SOURCE] if has_frozen_statistics(signals) and not space.has_reference else [*statistics, SOURCE]
    yield [statistics[0]._replace(input_filter=name) for name in space.input_filters if is_first_round]
    filters = dict.fromkeys(each.input_filter for each in rank_candidates(signals) if each.input_filter != NO_FILTER)
    yield [each._replace(input_filter=name) for name in list(filters)[:EXPANDED_FILTER_COUNT] for each in statistics]


def _may_keep_previous(signals: Signals[ScoreEvidence]) -> bool:
    """Whether the evidence is too little to reject the previous correction."""
    previous, evidence = signals.previous.candidate, signals.evidence
    if evidence[SOURCE].sample_count >= MIN_DECISION_SAMPLES or (
        previous.blend_weight and has_frozen_statistics(signals)
    ):
        return False
    if previous not in evidence:
        return True
    return _is_eligible(signals, previous) and _compute_gain(signals, previous) >= (
        0.0 if signals.sample_count else -_compute_margin(evidence[previous])
    )


def _select_second_best_filter(signals: Signals[ScoreEvidence], best: Candidate) -> str | None:
    filters: list[str | None] = [each.input_filter for each in rank_candidates(signals)]
    if signals.sample_count >= MIN_DECISION_SAMPLES:  # The second best may have dropped out of the search.
        filters.append(signals.previous.second_best_filter)
    return next((name for name in filters if name != best.input_filter), None)


def decide(signals: Signals[ScoreEvidence]) -> Decision:
    """The source stays unless a candidate beats it by the margin."""
    if _is_unshifted(signals):
        return Decision(batch_blend_weight=0.0 if signals.space.batch_blend_weight else None)
    evidence = signals.evidence
    winners = [
        each
        for each in rank_candidates(signals)
        if _compute_gain(signals, each) > max(_get_min_gain(signals), _compute_decision_margin(signals, evidence[each]))
    ]
    best = winners[0] if winners else signals.previous.candidate if _may_keep_previous(signals) else SOURCE
    if best not in evidence:
        return signals.previous
    second_best, is_shifted = _select_second_best_filter(signals, best), best != SOURCE or _is_far(signals)
    weight = batch_statistics.decide_weight(signals) if signals.space.batch_blend_weight else None
    return Decision(best, second_best, is_shifted, False, has_frozen_statistics(signals), weight)


def select_survivors(signals: Signals[ScoreEvidence], decision: Decision, count: int) -> list[Candidate]:
    """Return the candidates that further samples should be spent on."""
    if not count or _is_unshifted(signals):
        return []
    survivors = _select_contenders(signals, decision, count) if rank_candidates(signals) else []
    if signals.space.batch_blend_weight:
        survivors += batch_statistics.select_survivors(signals)
    has_matched = any(each.target == "matched" for each in survivors)
    return list(dict.fromkeys([SOURCE] * bool(survivors) + [EARLY_ALIGNMENT] * has_matched + survivors))


def _select_contenders(signals: Signals[ScoreEvidence], decision: Decision, count: int) -> list[Candidate]:
    """Keep the best `count` among those that chance could still make the winner."""
    evidence = signals.evidence
    target = max(
        _get_min_gain(signals), _compute_gain(signals, decision.candidate) if decision.candidate in evidence else 0
    )
    contenders = [
        each
        for each in rank_candidates(signals)
        if _compute_gain(signals, each) + _compute_margin(evidence[each]) >= target
    ]
    rivals = list(dict.fromkeys(each.uncentered for each in contenders))[:count]
    is_settled = not {*contenders} - {decision.candidate} and signals.sample_count >= MIN_DECISION_SAMPLES
    # Samples of one run of labels may all favour a candidate that the next run does not.
    is_settled &= decision.candidate == SOURCE or signals.sample_count >= 2 * MIN_DECISION_SAMPLES
    return [] if is_settled else list(dict.fromkeys([SOURCE, decision.candidate.uncentered, *rivals]))
