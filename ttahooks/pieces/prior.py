"""ROID's correction of the output."""

from dataclasses import dataclass

from ttahooks.protocol import Piece, Plan, Step


@dataclass(eq=False)
class PriorCorrection(Piece):
    """Multiplies the logits by the batch's smoothed class frequencies, so their scale is no longer calibrated."""

    def setup(self) -> None:
        self.refuse_dense("the classes of a frame are always skewed, so it would erase the small ones")

    def standing(self, plan: Plan) -> None:
        plan.scale = self.state.get("factor")

    def output(self, step: Step) -> None:
        logits = step.prediction
        size, classes = logits.shape[:2]
        prior = logits.detach().softmax(1).mean(0)
        smoothing = max(1 / size, 1 / classes) / prior.amax(0)
        self.state["factor"] = (prior + smoothing) / (1 + smoothing * classes)
        step.prediction = logits * self.state["factor"]
