"""The loss from which `auto` learns."""

from dataclasses import KW_ONLY, dataclass

from torch import Tensor

from ttahooks.protocol import Piece, Step
from ttahooks.tools import entropy

LEARNING_COST = 3.0
"""In forward passes: the backward pass, and the guard's check for a collapse."""


@dataclass(eq=False)
class Information(Piece):
    """A loss: the mean entropy of the surer half of the batch, less the entropy of the mean prediction.

    Logits for whole images are centred on the batch's mean first, so that a shift's bias is not reinforced. Where a
    few classes fill the stream, the first term alone counts.

    Args:
        sparing: Whether to learn only where that pays: on a varied stream, with a softmax for whole images, in a
            model without BatchNorm. In other models a stream that has learned already, such as a loaded one, goes on
            at a quarter of the pace.
    """

    _: KW_ONLY
    sparing: bool = False

    requires = ("optimizer",)
    provides = ("loss",)

    def setup(self) -> None:
        task = self.context.task
        self.centres = task.exclusive and not (task.dense or task.sigmoids)
        self.is_learning_disabled = self.sparing and (bool(self.context.student.layers) or not self.centres)

    def begin(self, step: Step) -> None:
        step.plan.learn &= not self.sparing or (
            self.context.updates > 0 if self.is_learning_disabled else step.plan.varied
        )
        step.plan.learn = step.plan.learn and step.call.spend(LEARNING_COST)

    def weigh(self, step: Step) -> None:
        step.pace *= 0.25 if self.is_learning_disabled else 1

    def loss(self, step: Step) -> Tensor:
        centres = self.centres and step.plan.varied and step.size > 1
        logits = step.logits - step.logits.detach().mean(0) if centres else step.logits
        entropies = entropy(logits)
        surer = entropies.detach() <= entropies.detach().median()
        mean = logits.softmax(1).mean(0)
        variety = -(mean * mean.clamp(min=1e-12).log()).sum() if centres else 0
        return step.mean(entropies * surer) / surer.float().mean() - variety
