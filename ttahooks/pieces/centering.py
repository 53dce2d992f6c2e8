"""The piece that applies the decision's centering of the logits."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ttahooks.estimators.running import advance_window, update_mean
from ttahooks.policy.thresholds import SIGNAL_INTERVAL_CALLS
from ttahooks.protocol import Capability, Piece, Plan, Routing, Step
from ttahooks.tools import center_logits

MIN_SAMPLES, CONVERGED_SAMPLES, WINDOW_SAMPLES = 8, 128, 512
MAX_NORM_RATIO = 10
PRIOR_SAMPLE_COUNT = 4
"""The weight of the belief that there is no bias."""


@dataclass(eq=False)
class Centring(Piece):
    """Subtracts a fraction of the stream's mean from the logits, since a shift favours the same classes in every image.

    It acts only on a softmax for whole images, and only where the `Controller` finds that it helps. After the first 128
    samples, batches in which a few classes or one scene dominate are left out of the mean.
    """

    requires = (Capability.STREAM_SIGNALS,)
    provides = (Capability.CENTERING,)
    needs_scores = False

    def setup(self) -> None:
        self._offset: tuple[Tensor | None, float, Tensor | None] = None, 0.0, None

    def initial_state(self) -> dict[str, Any]:
        return {"sample_count": 0}

    def standing(self, plan: Plan) -> None:
        mean, strength = self.state.get("mean"), self._get_strength(plan)
        if self._offset[0] is not mean or self._offset[1] != strength:
            self._offset = mean, strength, mean * strength if strength else None
        plan.offset = _compute_routed_offsets(plan.routing) if plan.routing else self._offset[2]

    def feedback(self, step: Step, labels: Tensor) -> None:
        if (correction := step.plan.correction) and "mean_logits" in correction:
            self.state = {"sample_count": correction["image_count"], "mean": correction["mean_logits"]}

    def output(self, step: Step) -> None:
        plan, state = step.plan, self.state
        if not step.call.paused and (not plan.decision.candidate.centering or plan.correction is not None):
            state["sample_count"] = 0
        # Right after a measurement of imbalance, so that `varied` is up to date.
        is_learning = state["sample_count"] < CONVERGED_SAMPLES or (
            plan.varied and not self.context.steps % SIGNAL_INTERVAL_CALLS
        )
        if plan.decision.candidate.centering and is_learning and not (step.call.paused or plan.routing):
            state["sample_count"], weight = advance_window(state["sample_count"], len(step.prediction), WINDOW_SAMPLES)
            state["mean"] = update_mean(state.get("mean"), _compute_robust_mean(step.prediction.detach()), weight)
        self.standing(plan)
        if plan.offset is not None:
            step.prediction = step.prediction - plan.offset

    def _get_strength(self, plan: Plan) -> float:
        count = self.state["sample_count"]
        return plan.decision.candidate.centering * count / (count + PRIOR_SAMPLE_COUNT) if count >= MIN_SAMPLES else 0.0


def _compute_robust_mean(logits: Tensor) -> Tensor:
    """Return the mean of the centered logits. A sample over `MAX_NORM_RATIO` times the median norm counts as zero."""
    centered = center_logits(logits)
    norms = centered.norm(dim=1, keepdim=True)
    return centered.masked_fill(norms > MAX_NORM_RATIO * norms.median(0).values, 0).mean(0)


def _compute_routed_offsets(routing: Routing) -> Tensor | None:
    """Return each image's offset, (N, K)."""
    offsets = {
        index: each.centering * correction["mean_logits"]
        for index, (each, correction) in enumerate(routing.domains)
        if each.centering and "mean_logits" in correction
    }
    if not offsets:
        return None
    zero = torch.zeros_like(next(iter(offsets.values())))
    return torch.stack([offsets.get(index, zero) for index in routing.indices])
