"""Running one candidate on some samples."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from ttahooks.estimators import scores
from ttahooks.estimators.running import update_mean, update_moments
from ttahooks.estimators.shift import compute_distance, measure_moments
from ttahooks.policy.records import Candidate
from ttahooks.protocol import Context, Correction, Inputs, Moments, Site, Step
from ttahooks.runtime.features import FeatureRecorder

MIN_VALUES_PER_CHANNEL = 8
"""A layer that has seen fewer, as one after global pooling may have, keeps its running statistics."""


class Trial(Correction, total=False):
    """What has been measured for one filter and choice of statistics. It is replaced, never changed.

    Attributes:
        window_count: How many of its images belong to the current round.
        logits: For class scores, those of the current round.
        features: With a reference, the head's inputs in that round.
        spread: That of the logits, in the last finished round.
        distance: The mean distance of the first stage from its expected statistics.
        gains: For each centering, the mean and the mean square of the score's gain over the finished rounds.
        summary: For class scores, the mean of the output's tally. For other outputs, the means of the distance, the
            fragmentation and that tally.
    """

    window_count: int
    logits: Tensor
    features: Tensor
    spread: Tensor
    distance: Tensor
    gains: Tensor
    summary: Tensor


def extract_correction(trial: Trial) -> Correction:
    """Return the part of `trial` that is needed to apply its candidate."""
    return {key: value for key, value in trial.items() if key in Correction.__annotations__}  # type: ignore[return-value]


@dataclass
class _SiteChooser:
    """Measures the sites of one pass, and gives them the candidate's statistics. `weight` is that of this pass."""

    context: Context
    candidate: Candidate
    trial: Trial
    weight: float
    observe: Callable[[Site], None] | None
    sites: dict[str, list[Tensor]] = field(default_factory=dict)
    measured: list[tuple[Moments, Moments, float]] = field(default_factory=list)

    def __call__(self, site: Site) -> None:
        if self.observe:
            self.observe(site)
        context, candidate = self.context, self.candidate
        has_class_scores = context.task.scores and not context.task.dense
        is_blended = candidate.blend_weight and site.depth < candidate.max_depth
        is_measured = site.in_front or not has_class_scores
        if not (is_blended or is_measured):
            return
        moments = measure_moments(site)
        if is_measured and site.values > 1:
            # Any gain restores the first layers' variance. The later ones show whether the image is restored.
            importance = 1.0 if has_class_scores else 0.1 + site.depth**2
            self.measured.append((moments, context.get_expected_moments(site.name), importance))
        if is_blended:
            pooled = update_moments(self.trial.get("sites", {}).get(site.name), moments, self.weight)
            self.sites[site.name] = list(pooled)
            if site.values / self.weight >= MIN_VALUES_PER_CHANNEL:
                site.moments, site.share = context.blend_site(site.name, candidate, pooled, self.trial), 1.0


def run_trial(
    step: Step,
    inputs: Inputs,
    candidate: Candidate,
    trial: Trial,
    input_filter: nn.Module | None,
    observe: Callable[[Site], None] | None = None,
    class_mix: Tensor | None = None,
) -> Trial:
    """Run the source weights on `inputs` with the candidate's filter and statistics, and add the result to `trial`.

    A matched candidate needs the `class_mix` of `inputs`.
    """
    context, count = step.context, trial.get("image_count", 0) + inputs.size
    has_class_scores, weight = context.task.scores and not context.task.dense, inputs.size / count
    result = trial | {"image_count": count, "window_count": trial.get("window_count", 0) + inputs.size}
    if class_mix is not None:
        result["class_mix"] = update_mean(trial.get("class_mix"), class_mix, weight)
    chooser = _SiteChooser(context, candidate, result.copy(), weight, observe)
    has_features = has_class_scores and context.reference and context.reference.features
    recorder = FeatureRecorder(context.runner, [None], context.task.classes) if has_features else None
    inputs = inputs.filtered(input_filter) if input_filter else inputs
    values = step.bare(inputs, chooser if context.has_sites else None, within=recorder)
    summary, result["sites"] = context.kind.tally(values), chooser.sites
    distance = compute_distance(chooser.measured).to(summary) if chooser.measured else summary.new_zeros(())
    if has_class_scores:
        _add_class_scores(
            result, trial, values, recorder.find_features(None, len(values)) if recorder else None, weight
        )
        result["distance"] = update_mean(trial.get("distance"), distance, weight)
    else:
        summary = torch.cat([distance[None], context.kind.speckle(values)[None], summary])
    result["summary"] = update_mean(trial.get("summary"), summary, weight)
    return result


def _add_class_scores(result: Trial, earlier: Trial, logits: Tensor, features: Tensor | None, weight: float) -> None:
    is_continued = earlier.get("window_count")
    result["logits"] = torch.cat([earlier["logits"].to(logits), logits]) if is_continued else logits
    result["mean_logits"] = update_mean(earlier.get("mean_logits"), scores.center_logits(logits).mean(0), weight)
    if features is not None:
        result["features"] = (
            torch.cat([earlier["features"].to(features), features])
            if is_continued and "features" in earlier
            else features
        )
