"""The candidates that stay available after the search, so that labels can score them."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, TypedDict

import torch
from torch import Tensor, nn

from ttahooks.control.search import Search
from ttahooks.control.trials import extract_correction
from ttahooks.estimators.labels import compute_label_scores
from ttahooks.policy.records import NO_FILTER, SOURCE, Candidate, LabelEvidence
from ttahooks.policy.thresholds import FINALIST_COUNT, MAX_SELECTION_LABELS, MIN_SCORE_GAIN
from ttahooks.protocol import Correction, Routing, Step

MAX_LABELS_PER_FRAME = 8


class Finalist(TypedDict):
    """One filter and choice of statistics. It is replaced, never changed.

    Attributes:
        correction: What applies it.
        expected_gains: By centering, the gain in score without labels.
        label_count: The effective number of labels that it has been scored on.
        label_gains: By centering, the sum of its log-likelihood on those less the source's.
    """

    correction: Correction
    expected_gains: dict[float, float]
    label_count: float
    label_gains: dict[float, float]


Finalists = dict[Any, Finalist]
"""By candidate, as a plain tuple."""


def update_finalists(finalists: Finalists, search: Search, current: Candidate) -> Finalists:
    """Return `finalists` with the results of the search's latest rounds. What labels have shown stays."""
    updated, centerings = dict(finalists), search.space.centerings
    for candidate, trial in search.finished_trials.items():
        gains = {each: search.gains.get(candidate._replace(centering=each), -1.0) for each in centerings}
        if len(centerings) > 1:  # Only labels can show that the classes are balanced enough for the whole mean.
            gains[1.0] = min(0.0, gains[centerings[-1]])
        earlier = finalists.get(tuple(candidate), {"label_count": 0.0, "label_gains": {}})
        updated[tuple(candidate)] = {**earlier, "correction": extract_correction(trial), "expected_gains": gains}  # type: ignore[typeddict-item]
    gains = {key: max(each["expected_gains"].values()) for key, each in updated.items()}
    # A filter that merely lowers the confidence would raise the likelihood of labels that the source gets wrong.
    ranked = sorted((key for key in gains if gains[key] > MIN_SCORE_GAIN), key=gains.__getitem__, reverse=True)
    kept = {*ranked[:FINALIST_COUNT], tuple(search.decision.candidate.uncentered), tuple(current.uncentered)}
    return {key: each for key, each in updated.items() if key in kept or key[0] == NO_FILTER}


def drop_statistics(finalists: Finalists, kept: Candidate) -> Finalists:
    """Return `finalists` with the statistics of `kept` alone. Without labels the others' would only take up memory."""
    return {
        key: each if key == tuple(kept.uncentered) else each | {"correction": {}} for key, each in finalists.items()
    }


def create_sole_finalist(candidate: Candidate, correction: Correction) -> Finalists:
    """Return the finalists of a domain whose decision was reused without a search."""
    finalist = Finalist(
        correction=correction, expected_gains={candidate.centering: 0.0}, label_count=0.0, label_gains={}
    )
    return {tuple(candidate.uncentered): finalist}


def discount_labels(finalists: Finalists) -> Finalists:
    """Return `finalists` with half the weight on their labels so far, so that further labels are scored."""
    return {
        key: each
        | {"label_count": each["label_count"] / 2, "label_gains": {c: g / 2 for c, g in each["label_gains"].items()}}
        for key, each in finalists.items()
    }


class LabelScorer:
    """Runs corrections on the labelled samples of `step`, and compares their log-likelihood with the source's."""

    def __init__(self, step: Step, labels: Tensor, get_filter: Callable[[str], nn.Module | None]) -> None:
        self.step, self.labels, self.get_filter = step, labels, get_filter
        is_counted = (labels >= 0) if step.weight is None else (labels >= 0) & (step.weight > 0)
        self.weights = is_counted.reshape(len(labels), -1).any(1) * min(step.context.kind.worth, MAX_LABELS_PER_FRAME)
        self.label_count = float(self.weights.sum())

    @cached_property
    def _source_scores(self) -> Tensor:
        return compute_label_scores(self.step.bare(self.step.raw), self.labels)

    def compute_gains(self, candidate: Candidate, correction: Correction, centerings: list[float]) -> Tensor:
        """Return each sample's weighted gain under each centering, (centerings, N)."""
        step, input_filter = self.step, self.get_filter(candidate.input_filter)
        inputs = step.raw.filtered(input_filter) if input_filter else step.raw
        logits = step.bare(inputs, step.context.blend_statistics(candidate, correction))
        scores = [
            compute_label_scores(logits - each * correction.get("mean_logits", 0), self.labels) for each in centerings
        ]
        return (torch.stack(scores) - self._source_scores).nan_to_num(0) * self.weights

    def score_finalists(self, finalists: Finalists) -> Finalists:
        """Return `finalists` with these labels added, unless they have had enough."""
        source, scored = finalists.get(tuple(SOURCE)), {}
        if source is None or source["label_count"] >= MAX_SELECTION_LABELS or not self.label_count:
            return finalists
        for key, finalist in finalists.items():
            centerings, earlier = list(finalist["expected_gains"]), finalist["label_gains"]
            gains = self.compute_gains(Candidate(*key), finalist["correction"], centerings).sum(1).tolist()
            label_gains = {each: earlier.get(each, 0.0) + gain for each, gain in zip(centerings, gains, strict=True)}
            scored[key] = finalist | {
                "label_count": finalist["label_count"] + self.label_count,
                "label_gains": label_gains,
            }
        return scored

    def score_routing(self, routing: Routing, alternative: tuple[Candidate, Correction]) -> float:
        """Return the summed gain of each sample's own correction over one `alternative` for all."""
        *by_domain, single = (
            self.compute_gains(each, correction, [each.centering])[0]
            for each, correction in (*routing.domains, alternative)
        )
        return float((torch.stack(by_domain)[routing.indices, range(len(routing.indices))] - single).sum())


def compute_label_evidence(finalists: Finalists) -> dict[Candidate, LabelEvidence]:
    """Return the evidence for each finalist and centering."""
    return {
        Candidate(*key)._replace(centering=centering): LabelEvidence(
            gain, each["label_count"], each["label_gains"].get(centering, 0.0)
        )
        for key, each in finalists.items()
        for centering, gain in each["expected_gains"].items()
    }
