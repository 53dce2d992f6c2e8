"""Relying on the running statistics while they are as good as the batch's."""

from dataclasses import dataclass
from typing import Any

from ttahooks.control.monitor import StreamMonitor
from ttahooks.policy.thresholds import REDUCED_LR_SCALE
from ttahooks.protocol import Capability, Site, Step, repeatable, replayable


@dataclass(eq=False)
class MildShiftGuard(StreamMonitor):
    """Limits the blend weight of the batch's statistics to what the `Controller` has found, and then slows learning.

    The limit is ½ or 0 where the running statistics are as informative as the batch's, as on clean data and under
    shifts that batch statistics make worse. It is 0 for a model that shows signs of having been fine-tuned with frozen
    statistics. Where the recipe has `BalancedStats`, that piece applies the same decision instead.
    """

    requires = (Capability.STREAM_SIGNALS,)

    def initial_state(self) -> dict[str, Any]:
        return {"share": 1.0}

    def begin(self, step: Step) -> None:
        decision = step.plan.decision
        if not self.uses_batch_statistics:
            return
        if Capability.BALANCED_STATISTICS in self.context.provided:
            self.state["share"] = float(not decision.has_frozen_statistics)
        elif decision.batch_blend_weight is not None:
            self.state["share"] = decision.batch_blend_weight
        step.call.metrics["guard/mild_shift"] = float(self.state["share"] < 1)

    @replayable(lambda piece, step, label: [piece.state["share"]])
    @repeatable
    def normalize(self, step: Step, site: Site) -> None:
        site.share = min(site.share, self.state["share"])

    def weigh(self, step: Step) -> None:
        if self.state["share"] < 1:
            step.pace *= REDUCED_LR_SCALE
