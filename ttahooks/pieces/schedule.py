"""How often the model is updated and for how long it remembers."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

from torch import nn

from ttahooks.protocol import AdaptationError, Capability, Piece, Step
from ttahooks.tools import check_count


@dataclass(eq=False)
class Episodic(Piece):
    """Resets before each batch and predicts after the update, so that no batch affects another. List it first."""

    requires = ("optimizer",)
    provides = ("episodes",)

    def validate(self, model: nn.Module, provided: Collection[str]) -> None:
        super().validate(model, provided)
        if Capability.RANKS in provided:
            raise AdaptationError("Episodes share nothing between batches or ranks: drop distributed=True.")

    def begin(self, step: Step) -> None:
        if not step.call.paused:
            self.context.reset()
        step.call.seed = self.context.seed

    def output(self, step: Step) -> None:
        if not step.call.paused:
            step.prediction = step.again().prediction


@dataclass(eq=False)
class Repeat(Piece):
    """Updates several times on each batch, predicting it anew each time. List it last.

    Args:
        updates: How many times.
    """

    updates: int = 2

    requires = ("optimizer",)

    def __post_init__(self) -> None:
        check_count("updates", self.updates)

    def batches(self, step: Step, batches: Iterable[Step]) -> Iterator[Step]:
        for batch in batches:
            yield batch
            for _ in range(self.updates - 1):
                yield batch.again()
