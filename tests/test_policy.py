"""The policy and the estimators, on hand-made signals: no model and no data."""

import math
import random
from dataclasses import FrozenInstanceError, replace

import numpy as np
import pytest
import torch

from ttahooks import GraphCache, Inputs
from ttahooks.estimators import change, scores
from ttahooks.policy import labels, rules, thresholds
from ttahooks.policy.records import (
    SOURCE,
    Candidate,
    Decision,
    LabelEvidence,
    ProxyEvidence,
    ScoreEvidence,
    SearchSpace,
    Shift,
    Signals,
)

FILTERS = ("blur", "median", "gain")
CLASSES = SearchSpace("classes", FILTERS, 0.25, (0.0, 0.5))
BLUR, MEDIAN, BLEND = Candidate("blur"), Candidate("median"), Candidate(blend_weight=0.25)
STRONG_SHIFT, NO_SHIFT = Shift(0.5, 0.5, 0.5, 0.01, 32), Shift(0.002, 0.002, 0.002, 0.005, 32)


def build_signals(gains, sample_count=32, standard_error=0.01, **fields):
    evidence = {each: ScoreEvidence(sample_count, gain, standard_error) for each, gain in gains.items()}
    return Signals(CLASSES, {SOURCE: ScoreEvidence(sample_count), **evidence}, sample_count=sample_count, **fields)


def build_empty_evidence(output):
    return ScoreEvidence(32) if output == "classes" else ProxyEvidence(32)


def run_first_round(space, get_evidence, shift=STRONG_SHIFT):
    signals = Signals(space, {}, shift)
    while proposed := rules.propose_candidates(signals):
        signals = replace(signals, evidence={**signals.evidence, **{each: get_evidence(each) for each in proposed}})
    return signals


@pytest.mark.parametrize(
    ("gain", "standard_error", "expected"),
    [(0.1, 0.01, BLUR), (0.1, 0.05, SOURCE), (0.015, 0.001, SOURCE), (-0.1, 0.01, SOURCE), (math.nan, 0.01, SOURCE)],
)
def test_the_source_stays_unless_a_candidate_beats_it_by_the_margin(gain, standard_error, expected):
    decision = rules.decide(build_signals({BLUR: gain}, standard_error=standard_error))
    assert (decision.candidate, decision.is_shifted) == (expected, expected != SOURCE)


def test_the_margin_is_wider_for_few_samples():
    few, many = (rules.decide(build_signals({BLUR: 0.05}, count, 0.02)) for count in (8, 128))
    assert (few.candidate, many.candidate) == (SOURCE, BLUR)


@pytest.mark.parametrize(
    ("sample_count", "shift", "expected"), [(12, STRONG_SHIFT, BLUR), (12, None, SOURCE), (32, STRONG_SHIFT, SOURCE)]
)
def test_a_clear_shift_lowers_the_margin_until_there_are_enough_samples(sample_count, shift, expected):
    assert rules.decide(build_signals({BLUR: 0.09}, sample_count, 0.05, shift=shift)).candidate == expected


def test_the_decision_is_the_best_significant_candidate_in_any_order():
    generator = random.Random(0)
    for _ in range(200):
        gains = {Candidate(name, weight): generator.gauss(0, 0.05) for name in FILTERS for weight in (0.0, 0.25)}
        best = max(gains, key=gains.get)
        shuffled = dict(generator.sample(list(gains.items()), len(gains)))
        decision = rules.decide(build_signals(gains, standard_error=0.001))
        assert decision == rules.decide(build_signals(shuffled, standard_error=0.001))
        assert decision.candidate == (best if gains[best] > thresholds.MIN_SCORE_GAIN else SOURCE)
        assert decision.second_best_filter != decision.candidate.input_filter


@pytest.mark.parametrize(("sample_count", "gain", "expected"), [(8, 0.01, BLUR), (8, -0.01, SOURCE), (32, 0.0, SOURCE)])
def test_a_suspected_change_keeps_the_correction_until_there_is_evidence(sample_count, gain, expected):
    signals = build_signals({BLUR: gain}, sample_count, previous=Decision(BLUR, is_shifted=True))
    assert rules.decide(signals).candidate == expected
    assert rules.decide(replace(signals, evidence={})) == signals.previous


@pytest.mark.parametrize("output", ["classes", "maps", "detections", "dense", "vectors"])
def test_an_unshifted_stream_runs_only_the_source(output):
    signals = run_first_round(replace(CLASSES, output=output), lambda _: build_empty_evidence(output), NO_SHIFT)
    decision = rules.decide(signals)
    assert (list(signals.evidence), decision.candidate) == ([SOURCE], SOURCE)
    assert not rules.select_survivors(replace(signals, sample_count=32), decision)


def test_only_the_best_filters_are_combined_with_other_statistics():
    gains = {"none": 0.0, "blur": 0.2, "median": 0.1, "gain": -0.1}
    signals = run_first_round(CLASSES, lambda each: ScoreEvidence(32, gains[each.input_filter], 0.01))
    counts = {name: sum(each.input_filter == name for each in signals.evidence) for name in FILTERS}
    assert counts == {"blur": 3, "median": 3, "gain": 1}


def test_a_model_without_batchnorm_is_offered_no_statistics():
    signals = run_first_round(replace(CLASSES, blend_weight=0.0), lambda _: ScoreEvidence(32), None)
    assert set(signals.evidence) == {SOURCE, *map(Candidate, FILTERS)}


def test_the_search_drops_hopeless_candidates_and_ends():
    signals = build_signals({BLUR: 0.1, MEDIAN: 0.09, BLEND: -0.1})
    decision = rules.decide(signals)
    assert rules.select_survivors(signals, decision) == [SOURCE, BLUR, MEDIAN]
    assert not rules.select_survivors(replace(signals, sample_count=thresholds.MAX_SEARCH_SAMPLES), decision)


@pytest.mark.parametrize(
    ("flaw", "expected"), [(None, "blur"), ("is_fragmented", "none"), ("has_missing_class", "none")]
)
def test_a_filter_that_fragments_maps_or_removes_a_class_is_rejected(flaw, expected):
    def get_evidence(candidate):
        if candidate.input_filter != "blur":
            return ProxyEvidence(8, proxy_score=1.0, distance=0.2)
        return ProxyEvidence(8, proxy_score=1.5, distance=0.05, **({flaw: True} if flaw else {}))

    decision = rules.decide(run_first_round(replace(CLASSES, output="maps"), get_evidence))
    assert decision.candidate == Candidate(expected, 0.25)


@pytest.mark.parametrize("output", ["classes", "maps", "dense"])
def test_a_shift_of_the_later_layers_alone_is_attributed_to_frozen_batchnorm(output):
    signals = run_first_round(
        replace(CLASSES, output=output), lambda _: build_empty_evidence(output), Shift(0.02, 0.1, 0.4, 0.0, 8)
    )
    assert list(signals.evidence) == [SOURCE]
    assert rules.decide(signals) == Decision()


@pytest.mark.parametrize(("full_spread", "expected"), [(1.5, BLEND), (2.5, SOURCE)])
def test_statistics_that_inflate_the_logits_are_rejected_for_the_whole_search(full_spread, expected):
    def get_evidence(candidate):
        is_full = candidate == Candidate(blend_weight=1.0)
        return ScoreEvidence(
            16, 0.2 * is_full + 0.1 * bool(candidate.blend_weight), 0.01, full_spread if is_full else 1.0
        )

    decision = rules.decide(run_first_round(CLASSES, get_evidence))
    assert decision.candidate == expected
    later = rules.decide(build_signals({BLEND: 0.2}, previous=decision))
    assert later.candidate == expected


@pytest.mark.parametrize(("distance", "expected"), [(0.15, SOURCE), (0.5, BLEND)])
def test_a_vector_output_without_a_score_is_corrected_only_under_a_strong_shift(distance, expected):
    space, shift = replace(CLASSES, output="vectors"), Shift(distance, distance, distance, 0.001, 32)
    decision = rules.decide(run_first_round(space, lambda _: ProxyEvidence(32, distance=distance), shift))
    assert (decision.candidate, decision.is_shifted) == (expected, True)


@pytest.mark.parametrize(("distance", "expected"), [(0.15, BLUR), (0.25, SOURCE)])
def test_a_filter_that_doubles_the_distance_is_rejected(distance, expected):
    evidence = {SOURCE: ScoreEvidence(32, distance=0.1), BLUR: ScoreEvidence(32, 0.2, 0.01, distance=distance)}
    assert rules.decide(Signals(CLASSES, evidence)).candidate == expected


@pytest.mark.parametrize(
    ("spread", "shift", "expected"), [(8, STRONG_SHIFT, BLUR), (2, STRONG_SHIFT, SOURCE), (8, None, SOURCE)]
)
def test_a_candidate_that_undoes_a_collapse_wins_despite_the_sources_confidence(spread, shift, expected):
    evidence = {SOURCE: ScoreEvidence(32, spread=1.0, bias=5.0), BLUR: ScoreEvidence(32, -0.1, 0.01, spread)}
    assert rules.decide(Signals(CLASSES, evidence, shift)).candidate == expected
    evidence[SOURCE] = ScoreEvidence(32, spread=1.0, bias=0.5)
    assert rules.decide(Signals(CLASSES, evidence, shift)).candidate == SOURCE


@pytest.mark.parametrize(
    ("default_weight", "informations", "expected"),
    [
        (1.0, (1.0, 1.5, 1.4), 1.0),
        (1.0, (1.5, 1.6, 1.4), 0.5),
        (1.0, (1.7, 1.6, 1.4), 0.0),
        (0.5, (1.0, 1.5, 1.52), 0.5),
        (0.5, (1.0, 1.5, 1.6), 1.0),
        (0.5, (1.5, 1.5, 1.5), 0.0),
    ],
)
def test_batch_statistics_get_the_recipes_weight_unless_another_is_more_informative(
    default_weight, informations, expected
):
    by_weight, space = (
        dict(zip((0.0, 0.5, 1.0), informations, strict=True)),
        SearchSpace("classes", batch_blend_weight=default_weight),
    )
    signals = run_first_round(
        space, lambda each: ScoreEvidence(32, 0.5, 0.01, 1.0, mutual_information=by_weight[each.blend_weight])
    )
    decision = rules.decide(signals)
    assert (decision.candidate, decision.batch_blend_weight) == (SOURCE, expected)


def test_a_reference_replaces_the_running_statistics_as_a_classifiers_target():
    signals = run_first_round(
        replace(CLASSES, has_reference=True), lambda each: ScoreEvidence(32, 0.1 * (each.target == "matched"), 0.01)
    )
    assert {each.target for each in signals.evidence if each.blend_weight} == {"prior", "matched"}
    decision = rules.decide(signals)
    assert decision.candidate == Candidate(blend_weight=1.0, target="matched")
    survivors = rules.select_survivors(replace(signals, sample_count=32), decision)
    assert survivors[1].max_depth < 1 and decision.candidate in survivors[2:]  # The class mix is estimated first.


@pytest.mark.parametrize(
    ("label_count", "gain_per_label", "expected"), [(4, -1.0, BLUR), (20, 0.0, BLUR), (20, -0.2, SOURCE)]
)
def test_enough_labels_overrule_the_score(label_count, gain_per_label, expected):
    evidence = {
        SOURCE: LabelEvidence(0.0, label_count),
        BLUR: LabelEvidence(0.1, label_count, label_count * gain_per_label),
    }
    assert labels.decide(evidence, Decision(BLUR)).candidate == expected


@pytest.mark.parametrize(("label_count", "gain", "expected"), [(0, 0.0, True), (20, 1.0, True), (20, -2.0, False)])
def test_labels_can_turn_off_the_routing_of_interleaved_domains(label_count, gain, expected):
    assert labels.prefers_routing(label_count, gain) == expected


def test_a_decision_cannot_be_amended():
    with pytest.raises(FrozenInstanceError):
        Decision().candidate = BLUR


def compute_terms(logits):
    return scores.compute_score_terms(logits[None], torch.zeros_like(logits[:1]), [0.0], 0)[:, 0, 0]


@pytest.mark.parametrize("class_count", [3, 10, 1000])
def test_score_terms_match_their_definitions(class_count):
    logits = torch.randn(16, class_count, generator=torch.Generator().manual_seed(0)) * 3
    confidence = logits.softmax(1).amax(1)
    peak = (logits.amax(1) - logits.mean(1)) / logits.std(1) / math.sqrt(2 * math.log(class_count))
    scaled = confidence / max(1, math.log10(class_count))
    expected = torch.stack([scaled, peak, scaled, 0 * scaled])
    torch.testing.assert_close(compute_terms(logits), expected)


def test_consensus_and_disagreement_compare_the_passes():
    probabilities = torch.tensor([[[0.7, 0.2, 0.1]], [[0.1, 0.6, 0.3]]])
    terms = scores.compute_score_terms(probabilities.log(), torch.zeros(2, 3), [0.0], 0)[:, :, 0, 0]
    torch.testing.assert_close(terms[2:], torch.tensor([[0.4, 0.4], [0.0, 0.7]]))


def test_the_score_does_not_depend_on_the_label_distribution():
    balanced = torch.eye(10) * 5
    torch.testing.assert_close(compute_terms(balanced), compute_terms(balanced[:1].expand(10, -1)))


@pytest.mark.parametrize("mask_value", [-math.inf, -1e4, torch.finfo().min])
def test_masked_classes_do_not_change_the_score(mask_value):
    logits = torch.randn(16, 5, generator=torch.Generator().manual_seed(0))
    masked = torch.cat([logits, torch.full((16, 20), mask_value)], 1)
    torch.testing.assert_close(compute_terms(masked), compute_terms(logits))


def test_pixel_features_match_their_definitions_at_any_batch_size():
    images = torch.rand(200, 3, 24, 24).cumsum(3) / 24
    many, few = (
        change.compute_image_features(Inputs(((each,), {}), (0, 0)), GraphCache()).view(-1, 8)
        for each in (images, images[:2])
    )
    torch.testing.assert_close(many[:2], few)
    grey = images[0].mean(0)
    expected = torch.stack(
        [grey.mean(), grey[:, 1:-2].diff().square().mean().sqrt(), grey[:, 1:-2].diff().abs().mean()]
    )
    torch.testing.assert_close(few[0, [0, 3, 6]], expected)


def list_changes(batches):
    state, changes = {}, []
    for batch in batches:
        has_changed, state = change.detect_change(state, batch, False, False)
        changes.append(has_changed)
    return np.flatnonzero(changes).tolist()


def test_an_outlier_in_a_batch_does_not_hide_a_later_change():
    batches = np.exp(np.random.default_rng(0).normal(0, 0.1, (10, 32, change.FEATURES)))
    batches[2, 0] *= 1e4
    batches[7:, :, 0] += 0.5
    assert list_changes(batches) == [7]
