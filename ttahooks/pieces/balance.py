"""Batch statistics with the blend weight that the controller has chosen."""

from dataclasses import dataclass
from typing import Any

from ttahooks.protocol import Capability, Piece, Site, Step, repeatable, replayable

MIN_UPDATES_FOR_RESTART = 16


@dataclass(eq=False)
class BalancedStats(Piece):
    """Blends the batch's statistics evenly with the running ones, unless the `Controller` finds that an end is better.

    It takes the running ones alone if they are about as informative, as on clean data, and the batch's alone if they
    are clearly more so, as under a drastic shift. When the weight falls, the method restarts from the source, since
    batch statistics hide a drift of the weights that running ones would expose. Without BatchNorm it does nothing.
    """

    requires = (Capability.STREAM_SIGNALS,)
    provides = ("batch statistics", Capability.BALANCED_STATISTICS)
    needs_scores = True

    def initial_state(self) -> dict[str, Any]:
        return {"share": 0.5}

    def forget(self) -> None:
        """The weight describes the stream, which a restart does not change."""

    def begin(self, step: Step) -> None:
        if (weight := step.plan.decision.batch_blend_weight) is not None:
            step.call.restart |= weight < self.state["share"] and self.context.updates >= MIN_UPDATES_FOR_RESTART
            self.state["share"] = weight

    @replayable(lambda piece, step, label: [piece.state["share"]])
    @repeatable
    def normalize(self, step: Step, site: Site) -> None:
        site.share = step.call.metrics["share"] = self.state["share"]
