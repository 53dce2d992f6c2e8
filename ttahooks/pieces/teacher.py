"""The mean teacher."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ttahooks.protocol import Piece, Update
from ttahooks.tools import check_range


@dataclass(eq=False)
class EMATeacher(Piece):
    """Weights that follow the student, `θ′ ← αθ′ + (1 − α)θ`, and give the targets and predictions.

    The average is kept in fp32 whatever the model's precision, and has no warm-up.

    Args:
        decay: α.
    """

    decay: float = 0.999

    requires = ("parameters", "optimizer")
    provides = ("teacher", "target")

    def __post_init__(self) -> None:
        check_range("decay", self.decay, 0, 1)

    def setup(self) -> None:
        context = self.context
        self.average = {name: tensor.clone() for name, tensor in context.weights.source.items()}
        context.predictor = context.student.copy("teacher", self.average)

    def reset(self) -> None:
        super().reset()
        self.load_state_dict(self.context.weights.source)

    def after_update(self, update: Update) -> None:
        trained = self.context.weights.trained
        torch._foreach_lerp_(list(self.average.values()), [trained[name] for name in self.average], self.get_rate())

    def get_rate(self) -> float:
        """Return the student's weight in the next update of the average."""
        return 1 - self.decay

    def state_dict(self) -> dict[str, Any]:
        return self.average

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, tensor in state.items():
            self.average[name].copy_(tensor)

    def kept(self) -> dict[str, Tensor]:
        return self.average
