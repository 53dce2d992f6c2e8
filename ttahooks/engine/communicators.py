"""How the ranks of a process group agree on every update."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ttahooks.errors import AdaptationError


@dataclass
class Proposal:
    """What one rank would do to the weights, or what all of them will.

    Attributes:
        gradients: By name; empty for no update.
        samples: Their weight among the ranks.
        pace: A factor on the learning rate.
        restart: Whether to return to the source afterwards.
        working: Whether there may be further batches.
    """

    gradients: dict[str, Tensor] = field(default_factory=dict)
    samples: int = 0
    pace: float = 1.0
    restart: bool = False
    working: bool = True


def gathered(value: Any, device: torch.device) -> list[Any]:
    """Every rank's `value`. NCCL sends objects through the current GPU, which the caller may not have set."""
    values: list[Any] = [None] * dist.get_world_size()
    with torch.accelerator.device_index(None if device.type == "cpu" else device.index):
        dist.all_gather_object(values, value)
    return values


class LocalCommunicator:
    """A process that adapts alone."""

    rank = 0
    is_initialized = True
    broken = False

    def exchange_handshake(self, handshake: Any) -> list[Any]:
        """Swap descriptions of the model and the task."""
        return [handshake]

    def exchange(self, proposal: Proposal, like: dict[str, Tensor]) -> Proposal:
        """Turn each rank's proposal into one decision."""
        return proposal

    def abort(self, like: dict[str, Tensor]) -> None:
        """Tell the others that this rank has failed."""


class ProcessGroupCommunicator(LocalCommunicator):
    """The default process group.

    Every exchange is the same all-reduce, so ranks need not be at the same batch. A rank that has run out keeps
    exchanging with no weight, and applies the others' updates.
    """

    def __init__(self, device: Callable[[], torch.device]) -> None:
        self.rank, self.device, self.is_initialized = dist.get_rank(), device, False

    def exchange_handshake(self, handshake: Any) -> list[Any]:
        greetings = self._collective(gathered, handshake, self.device())
        if None in greetings:
            self._fail()
        return greetings

    def exchange(self, proposal: Proposal, like: dict[str, Tensor]) -> Proposal:
        header, sums = self._reduce(proposal, like, failed=False)
        failed, working, restart, samples, pace, *present = header
        if failed:
            self._fail()
        gradients = {
            name: torch.empty_like(tensor).copy_(total.view(tensor.shape) / samples)
            for (name, tensor), total, found in zip(like.items(), sums, present, strict=True)
            if found
        }
        return Proposal(gradients, int(samples), pace / max(samples, 1), bool(restart), bool(working))

    def abort(self, like: dict[str, Tensor]) -> None:
        if self.broken:
            return
        try:
            if self.is_initialized:
                self._reduce(Proposal(), like, failed=True)
            else:
                self.exchange_handshake(None)
        except AdaptationError:
            pass  # The caller is about to see its own exception, which says more.
        self.broken = True

    def _reduce(self, proposal: Proposal, like: dict[str, Tensor], *, failed: bool) -> tuple[list[float], list[Tensor]]:
        gradients, samples = proposal.gradients, proposal.samples if proposal.gradients else 0
        header = [failed, proposal.working, proposal.restart, samples, samples * proposal.pace]
        header += [name in gradients for name in like]
        parts = [(samples * gradients[n] if n in gradients else torch.zeros_like(t)).flatten() for n, t in like.items()]
        flat = torch.cat([torch.tensor(header, dtype=torch.float32, device=self.device()), *parts])
        self._collective(dist.all_reduce, flat)
        first, *sums = flat.split([len(header), *(len(part) for part in parts)])
        return first.tolist(), sums

    def _collective(self, operation: Callable[..., Any], *args: Any) -> Any:
        if self.broken:
            self._fail()
        try:
            return operation(*args)
        except RuntimeError as error:
            self._fail(error)

    def _fail(self, cause: Exception | None = None) -> None:
        self.broken = True
        raise AdaptationError(
            "Another rank failed or cannot be reached, so adaptation has stopped: see that rank's error. Leaving the "
            "block restores this rank's model."
        ) from cause
