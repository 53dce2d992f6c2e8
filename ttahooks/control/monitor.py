"""What the controller and the guard's pieces have in common."""

from functools import cached_property
from typing import Any

from ttahooks.protocol import Capability, Piece


class StreamMonitor(Piece):
    """Watches the stream, so it remembers what it saw when the method restarts."""

    needs_scores = False

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.state = self.initial_state() | state

    def forget(self) -> None:
        """Keep the state."""

    @cached_property
    def uses_batch_statistics(self) -> bool:
        """Whether the samples of a batch affect each other's predictions."""
        others = (piece for piece in self.context.pieces if not (isinstance(piece, StreamMonitor) or piece.optional))
        # A piece of the user's may choose statistics without saying so.
        chosen = any(
            piece.takes_part("normalize") and Capability.RUNNING_STATISTICS not in piece.provides for piece in others
        )
        return chosen and bool(self.context.student.layers)

    def takes_part(self, stage: str) -> bool:
        return super().takes_part(stage) and (stage != "normalize" or self.uses_batch_statistics)
