"""What lasts for one call of the model."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, SupportsFloat

import torch
from torch import Tensor

from ttahooks.protocol.records import Plan
from ttahooks.runtime.randomness import derive_seed

MEASURING_PASS_COST = 1.5
"""What a pass that measures BatchNorm statistics takes from a budget, in plain passes."""


@dataclass(frozen=True)
class LazyMetric:
    """A metric that is computed only if `float` is called on it."""

    compute: Callable[[], Tensor | float]

    def __float__(self) -> float:
        return float(self.compute())


@dataclass(eq=False)
class Call:
    """What the steps of one call to the model have in common.

    Attributes:
        seed: The seed of this call's draws.
        device: Where they are made.
        paused: Whether the call must leave no state behind.
        metrics: Numbers to report, by name. A tensor is read only when somebody asks for it.
        notes: Scratch space that lasts for this call, keyed by piece.
        readings: What each piece's `measure` stage returned, as a flat list.
        plan: How the call is to be served.
        restart: Set it to send the method back to the source after this call's update.
        sound: False once a pass, loss or gradient was not finite.
        budget: How many more forward passes of its batch the call may spend, under `max_passes=`.
        budget_applies_later: Whether this is the first call of a stream whose later calls have a budget.
        is_routable: Whether each of its images may get a correction of its own.
        feature_layers: The layers whose features every pass records. None is the head's input.
        patient: Whether `sound` is found out at the next call instead, so that the host need not wait for the device.
    """

    seed: int
    device: torch.device
    paused: bool = False
    metrics: dict[str, SupportsFloat] = field(default_factory=dict)
    notes: dict[Any, Any] = field(default_factory=dict)
    readings: dict[Any, list[float]] = field(default_factory=dict)
    plan: Plan = field(default_factory=Plan)
    restart: bool = False
    sound: bool = True
    patient: bool = False
    budget: float = math.inf
    budget_applies_later: bool = False
    is_routable: bool = True
    feature_layers: set[str | None] = field(default_factory=set)
    _pending_checksums: list[Tensor] = field(default_factory=list)

    @cached_property
    def generator(self) -> torch.Generator:
        """For draws about inputs, on the model's device."""
        return torch.Generator(self.device).manual_seed(self.next_seed())

    def next_seed(self) -> int:
        """A fresh seed, for code that cannot take a generator."""
        self.seed = derive_seed(self.seed)
        return self.seed

    def spend(self, passes: float) -> bool:
        """Take `passes` from the budget and return True, or return False if it has fewer left."""
        is_affordable = passes <= self.budget + 1e-9
        self.budget -= passes * is_affordable
        return is_affordable

    def watch(self, *tensors: Tensor) -> None:
        """Have the update skipped unless these are finite."""
        self._pending_checksums += [(t.detach() if t.requires_grad else t).sum(dtype=torch.float32) for t in tensors]

    def check(self) -> bool:
        """Update `sound`, waiting for the device once for everything watched."""
        if self._pending_checksums and not self.patient:
            self.sound &= math.isfinite(self._reduce_pending_checksums())
        return self.sound

    def _reduce_pending_checksums(self) -> Tensor:
        checksums, self._pending_checksums = self._pending_checksums, []
        return sum(checksums[1:], checksums[0]) if checksums else torch.zeros((), device=self.device)
