"""Ways back towards the source weights."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ttahooks.protocol import Piece, Step, Update
from ttahooks.tools import check_count, check_range


@dataclass(eq=False)
class StochasticRestore(Piece):
    """After each update, every trained element returns to its source value with probability p, independently.

    Args:
        p: The probability.
    """

    p: float = 0.01

    requires = ("parameters", "optimizer")

    def __post_init__(self) -> None:
        check_range("restore probability p", self.p, 0, 1)

    def setup(self) -> None:
        self._masks: list[Tensor] = []

    def after_update(self, update: Update) -> None:
        weights, generator = self.context.weights, update.generator
        if self.p == 0 or not weights.trained:
            return
        if generator.device.type != "cpu" and len({tensor.dtype for tensor in weights.trained.values()}) == 1:
            self._restore_all(list(weights.trained.values()), list(weights.source.values()), generator)
            return
        counts = np.random.default_rng(generator.initial_seed())
        for name, tensor in weights.trained.items():
            source = weights.source[name]
            if self.p > 0.2 or not tensor.is_contiguous():
                mask = torch.rand(tensor.shape, generator=generator, device=tensor.device, dtype=torch.float32) < self.p
                tensor.copy_(torch.where(mask, source, tensor))
            # A Poisson number of uniform hits leaves each element alone with probability 1 - p, and needs no mask.
            elif hits := int(counts.poisson(-math.log1p(-self.p) * tensor.numel())):
                index = torch.randint(tensor.numel(), (hits,), generator=generator, device=tensor.device)
                tensor.view(-1)[index] = source.view(-1)[index]

    def _restore_all(self, trained: list[Tensor], source: list[Tensor], generator: torch.Generator) -> None:
        """On a GPU the number of kernels is the cost, so all masks share a buffer. At 0 and 1, lerp is exact."""
        if not self._masks:
            self._mask_buffer = trained[0].new_empty(sum(tensor.numel() for tensor in trained))
            parts = self._mask_buffer.split([tensor.numel() for tensor in trained])
            self._masks = [part.as_strided(t.shape, t.stride()) for part, t in zip(parts, trained, strict=True)]
        self._mask_buffer.bernoulli_(self.p, generator=generator)
        torch._foreach_lerp_(trained, source, self._masks)


@dataclass(eq=False)
class PullToSource(Piece):
    """After each update, `θ ← (1 − rate) θ + rate θ₀`.

    Args:
        rate: The source's weight.
    """

    rate: float = 0.01

    requires = ("parameters", "optimizer")

    def __post_init__(self) -> None:
        check_range("rate", self.rate, 0, 1)

    def after_update(self, update: Update) -> None:
        weights = self.context.weights
        torch._foreach_lerp_(list(weights.trained.values()), list(weights.source.values()), self.rate)


@dataclass(eq=False)
class KalmanPull(Piece):
    """CMF's blend: after each update the weights move 1% towards a hidden model, which a Kalman filter tracks.

    The hidden model drifts back to the source by 1% a step, and follows the student by at most 11%.

    Args:
        noise: The filter's process noise for every 38,400 trained numbers.
    """

    noise: float = 0.005

    requires = ("parameters", "optimizer")

    def __post_init__(self) -> None:
        check_range("noise", self.noise)

    def initial_state(self) -> dict[str, Any]:
        return {"hidden": [tensor.clone() for tensor in self.context.weights.source.values()], "variance": 0.0}

    def after_update(self, update: Update) -> None:
        weights, hidden = self.context.weights, self.state["hidden"]
        trained = list(weights.trained.values())
        noise = self.noise * sum(tensor.numel() for tensor in trained) / 38400
        variance = 0.99**2 * self.state["variance"] + noise
        kept = max(0.89, (1 - noise) / (variance + 1 - noise))
        kept = 1.0 if kept >= 0.9999 else kept
        torch._foreach_lerp_(hidden, list(weights.source.values()), 0.01)
        torch._foreach_lerp_(hidden, trained, 1 - kept)
        torch._foreach_lerp_(trained, hidden, 0.01)
        self.state["variance"] = kept * variance


@dataclass(eq=False)
class PeriodicReset(Piece):
    """RDumb's reset: the method restarts from the source at fixed intervals.

    Args:
        every: The interval in batches, counting those that were not learned from.
    """

    every: int = 1000

    requires = ("optimizer",)

    def __post_init__(self) -> None:
        check_count("every", self.every)

    def initial_state(self) -> dict[str, Any]:
        return {"batches": 0}

    def begin(self, step: Step) -> None:
        step.call.restart |= self.state["batches"] + 1 >= self.every

    def finish(self, step: Step) -> None:
        self.state["batches"] += not step.call.metrics["restarted"]


@dataclass(eq=False)
class LowLossReset(Piece):
    """SAR's recovery: the method restarts when the running loss is so low that the model has probably collapsed.

    Args:
        floor: By default 0.2 at 1,000 classes, and in proportion to `ln K`.
    """

    floor: float | None = None

    requires = ("loss",)

    def __post_init__(self) -> None:
        check_range("floor", self.floor, optional=True)

    def setup(self) -> None:
        if self.floor is None:
            self.floor = 0.2 * math.log(self.context.task.classes) / math.log(1000)

    def gradients(self, step: Step) -> None:
        if step.loss is not None:
            loss = float(step.loss)
            self.state["loss"] = 0.9 * self.state.get("loss", loss) + 0.1 * loss
            step.call.restart |= self.state["loss"] < self.floor
