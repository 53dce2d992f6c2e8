"""Turning the trials of a round into the policy's evidence."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ttahooks.control.trials import Trial
from ttahooks.estimators import scores
from ttahooks.estimators.reference import Reference
from ttahooks.estimators.running import update_mean
from ttahooks.policy.records import NO_FILTER, SOURCE, Candidate, ProxyEvidence, ScoreEvidence, SearchSpace
from ttahooks.policy.thresholds import (
    ATYPICALITY_WEIGHT,
    CONFIDENCE_WEIGHT,
    CONSENSUS_WEIGHT,
    DISAGREEMENT_WEIGHT,
    PEAK_WEIGHT,
)
from ttahooks.protocol import Kind

Trials = Mapping[Candidate, Trial]


def finish_round(trials: Trials, space: SearchSpace, reference: Reference | None = None) -> dict[Candidate, Trial]:
    """Fold the current round into each trial's means. All must have run on the whole window."""
    if space.output != "classes":
        return {candidate: trial | {"window_count": 0} for candidate, trial in trials.items()}
    logits, mean_logits = (torch.stack([trial[key] for trial in trials.values()]) for key in ("logits", "mean_logits"))
    source_index, finished = list(trials).index(SOURCE), {}
    terms = scores.compute_score_terms(logits, mean_logits, space.centerings, source_index)
    weights = CONFIDENCE_WEIGHT, PEAK_WEIGHT, CONSENSUS_WEIGHT, DISAGREEMENT_WEIGHT
    sample_scores = torch.stack([weight * term for weight, term in zip(weights, terms, strict=True)]).sum(0)
    gains = sample_scores - sample_scores[source_index, 0]
    if reference and all(len(trial.get("features", ())) == logits.shape[1] for trial in trials.values()):
        atypicality = _compute_atypicality(trials, logits, mean_logits, space, reference)
        gains += ATYPICALITY_WEIGHT * (atypicality - atypicality[source_index, 0]).nan_to_num(0)
    moments = torch.stack([gains.mean(2), gains.square().mean(2)], 2)
    for (candidate, trial), moment in zip(trials.items(), moments, strict=True):
        finished[candidate] = trial | {
            "window_count": 0,
            "logits": logits.new_zeros(0),
            "features": logits.new_zeros(0),
            "spread": scores.compute_spread(trial["logits"]),
            "gains": update_mean(trial.get("gains"), moment, trial["window_count"] / trial["image_count"]),
        }
    return finished


def _compute_atypicality(
    trials: Trials, logits: Tensor, mean_logits: Tensor, space: SearchSpace, reference: Reference
) -> Tensor:
    classes = torch.stack([(logits - centering * mean_logits[:, None]).argmax(2) for centering in space.centerings], 1)
    return reference.compute_atypicality(
        torch.stack([trial["features"] for trial in trials.values()])[:, None], classes
    )


def compute_score_evidence(trials: Trials, space: SearchSpace) -> dict[Candidate, ScoreEvidence]:
    """Return the evidence of class scores whose rounds are finished, with one read from the device."""
    spreads, distances, mean_logits, summaries, gains = (
        torch.stack([trial[key] for trial in trials.values()])
        for key in ("spread", "distance", "mean_logits", "summary", "gains")
    )
    biases = mean_logits.flatten(1).square().mean(1).sqrt()
    information = torch.special.entr(summaries[:, 1:]).sum(1) - summaries[:, 0]
    table, evidence = torch.cat([torch.stack([spreads, distances, biases, information], 1), gains.flatten(1)], 1), {}
    for (candidate, trial), row in zip(trials.items(), table.tolist(), strict=True):
        for centering, mean, mean_square in zip(space.centerings, row[4::2], row[5::2], strict=True):
            standard_error = scores.compute_standard_error(mean, mean_square, trial["image_count"])
            evidence[candidate._replace(centering=centering)] = ScoreEvidence(
                trial["image_count"], mean, standard_error, *row[:4]
            )
    return evidence


def compute_proxy_evidence(trials: Trials, kind: Kind) -> dict[Candidate, ProxyEvidence]:
    """Return the evidence of any other output, likewise."""
    rows = []
    for candidate, trial in trials.items():
        (distance, fragmentation), tally = trial["summary"][:2], trial["summary"][2:]
        # A filter is compared with no filter under the same statistics, and statistics with the running ones.
        unfiltered = trials.get(candidate._replace(input_filter=NO_FILTER), trial)["summary"]
        unblended = trials.get(Candidate(candidate.input_filter), trial)["summary"]
        is_fragmented = kind.garbled(fragmentation, torch.minimum(unfiltered[1], unblended[1]))
        has_missing_class = kind.erases(tally, unfiltered[2:], trial["image_count"] * kind.worth)
        rows.append(torch.stack([kind.merit(tally), distance, fragmentation, is_fragmented, has_missing_class]))
    return {
        candidate: ProxyEvidence(trial["image_count"], row[0], row[1], row[2], bool(row[3]), bool(row[4]))
        for (candidate, trial), row in zip(trials.items(), torch.stack(rows).tolist(), strict=True)
    }
