"""The rules for maps, detections and outputs of unknown meaning. Their samples have no score that can be compared.

The BatchNorm statistics tell whether there is a shift, and together with the output's proxy score which filter helps.
"""

import math
from collections.abc import Iterator

from ttahooks.policy.records import NO_FILTER, SOURCE, Candidate, Decision, ProxyEvidence, SearchSpace, Signals
from ttahooks.policy.thresholds import (
    BLEND_MARGIN,
    CLASS_MIX_DISTANCE,
    DISTANCE_COST,
    FILTER_MARGIN,
    FULL_BLEND_MARGIN,
    MAPS_DISTANCE_MARGIN,
    MIN_DECISION_SAMPLES,
    MIN_ROUND_SAMPLES,
    MIN_SCORE_GAIN,
    MIN_VECTOR_DISTANCE,
    SHIFT_DISTANCE,
    SINGLE_IMAGE_DISTANCE,
)


def _has_proxy_score(signals: Signals[ProxyEvidence]) -> bool:
    return signals.space.output in ("maps", "detections")


def _may_be_imbalanced(signals: Signals[ProxyEvidence]) -> bool:
    """Nothing would show a few classes in an embedding, so only a strong shift rules them out."""
    shift = signals.shift
    return (
        signals.space.output == "vectors" and shift is not None and shift.first_half < CLASS_MIX_DISTANCE + shift.noise
    )


def _is_shifted(signals: Signals[ProxyEvidence]) -> bool:
    """Without running statistics, a proxy score alone may still find a filter."""
    shift, has_proxy_score = signals.shift, _has_proxy_score(signals)
    if shift is None:
        return has_proxy_score
    if shift.image_count == 1 and not signals.space.has_reference:
        return shift.first_half > SINGLE_IMAGE_DISTANCE or signals.previous.is_shifted
    is_far = shift.all_layers > SHIFT_DISTANCE * (1 if has_proxy_score else 2) + 3 * shift.noise
    if _may_be_imbalanced(signals):  # The later layers differ from their statistics on any stream of a few classes.
        return shift.first_half > 2 * SHIFT_DISTANCE and (is_far or shift.image_count >= MIN_DECISION_SAMPLES)
    return is_far and not shift.is_confined_to_later_layers(signals.space)


def _needs_correction(signals: Signals[ProxyEvidence]) -> bool:
    """Under a mild shift, statistics would erase what a few classes have in common, and no score would show that."""
    shift = signals.shift
    if signals.space.output == "vectors" and shift and shift.first_half < MIN_VECTOR_DISTANCE + shift.noise:
        return False
    return _is_shifted(signals)


def _build_blend(space: SearchSpace, name: str, weight: float) -> Candidate:
    """A reference is the target, except for maps, whose score compares it with the running statistics."""
    is_aligned = weight and space.has_reference and not (space.output == "maps" and space.has_running_statistics)
    return Candidate(name, weight, target="prior" if is_aligned else "running")


def _get_default_weight(space: SearchSpace) -> float:
    return space.blend_weight or (space.batch_blend_weight if space.output == "maps" else 0.0)


def get_filter_trial(signals: Signals[ProxyEvidence], name: str) -> Candidate:
    """Maps are scored beside the statistics that they will get. Distances are clearer under the running ones."""
    return _build_blend(signals.space, name, _get_default_weight(signals.space) * (signals.space.output == "maps"))


def _rank_filters(signals: Signals[ProxyEvidence]) -> list[str]:
    names = NO_FILTER, *signals.space.input_filters
    evidence = {
        name: signals.evidence[trial]
        for name in names
        if (trial := get_filter_trial(signals, name)) in signals.evidence
    }
    utilities = {}
    for name, each in evidence.items():
        score, cost = each.proxy_score * max(0, 1 - each.fragmentation), DISTANCE_COST * each.distance
        if name == NO_FILTER:
            score_margin, cost_margin = {"maps": (FILTER_MARGIN, MAPS_DISTANCE_MARGIN), "detections": (0, 0)}.get(
                signals.space.output, (0, FILTER_MARGIN)
            )
            score_margin = max(score_margin, 0.02 * (signals.shift is None))
            utilities[name] = score + score_margin * abs(score) - (1 - cost_margin) * cost + 1e-6
        elif math.isfinite(score - cost) and not (each.is_fragmented or each.has_missing_class):
            utilities[name] = score - cost
    return sorted(utilities, key=utilities.__getitem__, reverse=True) or [NO_FILTER]


def _list_blends(signals: Signals[ProxyEvidence], name: str) -> list[Candidate]:
    """Return the default statistics for this filter, followed by those that the proxy score compares them with."""
    space, default_weight = signals.space, _get_default_weight(signals.space)
    if not default_weight:
        return [Candidate(name)]
    others = {"maps": [0.0, 1.0], "detections": [0.0]}.get(space.output, [])
    blends = [_build_blend(space, name, weight) for weight in (default_weight, *others)]
    if space.has_reference and blends[0].target == "running":
        blends += [each._replace(target="prior") for each in blends if each.blend_weight]
    return blends


def list_candidate_groups(signals: Signals[ProxyEvidence]) -> Iterator[list[Candidate]]:
    """Yield every filter, and then the statistics for the best one."""
    if _needs_correction(signals):
        if not signals.sample_count:
            yield [get_filter_trial(signals, name) for name in (NO_FILTER, *signals.space.input_filters)]
        yield _list_blends(signals, _rank_filters(signals)[0])


def _select_blend(signals: Signals[ProxyEvidence], name: str) -> Candidate | None:
    blends = _list_blends(signals, name)
    if any(candidate not in signals.evidence for candidate in blends):
        return None
    best = _select_blend_weight(signals, *blends[:3])
    aligned = [each for each in blends[3:] if not signals.evidence[each].is_fragmented]
    challenger = max(aligned, key=lambda each: signals.evidence[each].proxy_score, default=best)
    margin = (
        FULL_BLEND_MARGIN if challenger.blend_weight > max(best.blend_weight, blends[0].blend_weight) else BLEND_MARGIN
    )
    return (
        challenger
        if signals.evidence[challenger].proxy_score > (1 + margin) * signals.evidence[best].proxy_score
        else best
    )


def _select_blend_weight(signals: Signals[ProxyEvidence], default: Candidate, *others: Candidate) -> Candidate:
    """`others` are the running statistics, if the output has a score, and the test-time ones alone, for maps."""
    if not others:
        return default
    mixed, running, *full = (signals.evidence[candidate] for candidate in (default, *others))
    best_score = max(running.proxy_score, mixed.proxy_score)
    if full and full[0].proxy_score > (1 + FULL_BLEND_MARGIN) * best_score and not full[0].is_fragmented:
        return others[1]
    margin = max(BLEND_MARGIN, BLEND_MARGIN * (1 + len(full)) * mixed.proxy_score)
    return others[0] if mixed.is_fragmented or running.proxy_score > mixed.proxy_score + margin else default


def decide(signals: Signals[ProxyEvidence]) -> Decision:
    """An unshifted stream keeps the source. While measurements are missing, the previous decision stays."""
    space, candidate, second_best, is_shifted = signals.space, SOURCE, None, _is_shifted(signals)
    if _needs_correction(signals):
        best, *others = _rank_filters(signals)
        if (selected := _select_blend(signals, best)) is None:
            return signals.previous
        candidate, second_best = selected, next(iter(others), None)
        is_shifted = signals.shift is not None or candidate != SOURCE
    weight = candidate.blend_weight if space.output == "maps" else space.batch_blend_weight * is_shifted
    return Decision(
        candidate,
        second_best,
        is_shifted,
        _may_be_imbalanced(signals),
        False,
        weight if space.batch_blend_weight else None,
    )


def estimate_gains(signals: Signals[ProxyEvidence]) -> dict[Candidate, float]:
    """The proxy scores are not on the scale of the labels', so only the decision's candidate has a gain."""
    return dict.fromkeys(signals.evidence, 0.0) | {decide(signals).candidate: MIN_SCORE_GAIN}


def select_survivors(signals: Signals[ProxyEvidence], decision: Decision, count: int) -> list[Candidate]:
    """Keep the best `count` filters, and the source for as long as the shift is being estimated."""
    min_image_count = MIN_DECISION_SAMPLES if signals.space.output == "vectors" else MIN_ROUND_SAMPLES
    is_estimating = signals.shift is not None and signals.shift.image_count < min_image_count
    if not (count and _needs_correction(signals) and len(signals.evidence) > 1):
        return [SOURCE] * is_estimating
    filters = dict.fromkeys([NO_FILTER, *_rank_filters(signals)[: count - 1]])
    blends = _list_blends(signals, decision.candidate.input_filter)
    return list(dict.fromkeys([SOURCE, *(get_filter_trial(signals, name) for name in filters), *blends]))
