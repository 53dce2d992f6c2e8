"""Forward passes for a step, replayed from CUDA graphs where everything that they depend on is known."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from ttahooks import trees
from ttahooks.protocol.call import Call
from ttahooks.runtime.batchnorm import FixedBlend
from ttahooks.runtime.inputs import Inputs
from ttahooks.runtime.network import Network
from ttahooks.runtime.runner import Runner, Statistics


@dataclass
class Dependencies:
    """What a pass's choice of statistics depends on.

    Attributes:
        key: The plain values.
        state: The tensors.
    """

    key: list[Hashable]
    state: list[Tensor]

    @classmethod
    def from_statistics(cls, *choices: Statistics) -> Dependencies | None:
        """Return those of fixed moments and of `FixedBlend`, or None if there is any other function."""
        dependencies = cls([], [])
        for choice in choices:
            if isinstance(choice, Mapping):
                dependencies.key.append(tuple(choice))
                dependencies.state += chain.from_iterable(choice.values())
            elif choice is None or isinstance(choice, FixedBlend):
                dependencies.key.append(choice)
            else:
                return None
        return dependencies

    def add(self, values: Iterable[Any]) -> None:
        """Add tensors and hashable values."""
        for value in values:
            (self.state if type(value) is Tensor else self.key).append(value)


@dataclass
class Pass:
    """The arguments of `Runner.run`, and the call whose notes and metrics `statistics` may write."""

    runner: Runner
    call: Call
    network: Network
    inputs: Inputs
    statistics: Statistics
    label: str
    grad: bool = False
    own: bool = False
    within: AbstractContextManager[Any] | None = None

    def run(self, dependencies: Dependencies | None) -> Any:
        """Return the model's output. Without `dependencies`, the pass is eager."""
        runner, weights, inputs = self.runner, self.network.weights, self.inputs
        is_replayable = dependencies and not self.within and not (self.own and runner.compiled)
        arguments = _describe_arguments(inputs) if is_replayable and (weights or not self.grad) else None
        if dependencies is None or arguments is None:
            return self._run_eagerly(self.network, inputs)
        addresses = tuple(map(Tensor.data_ptr, weights.values()))
        mode = self.network.name, self.label, self.grad, self.own, runner.autocast, runner.channels_last
        output, notes, metrics = runner.graphs.run(
            (*mode, arguments, addresses, *dependencies.key),
            self._run_with_parameters if self.grad else self._run_with_tensors,
            list(inputs.tensors.values()),
            dependencies.state,
            list(weights.values()) if self.grad else (),
            may_prefetch=not weights,
        )
        self.call.notes |= notes
        self.call.metrics |= metrics
        return output

    def _run_eagerly(self, network: Network, inputs: Inputs) -> Any:
        options: dict[str, Any] = {"label": self.label, "grad": self.grad, "own": self.own, "within": self.within}
        return self.runner.run(network, inputs, self.statistics, **options)

    def _run_with_parameters(self, parameters: Sequence[Tensor], *tensors: Tensor) -> Any:
        weights = dict(zip(self.network.weights, parameters, strict=True))
        return self._run_with_tensors(*tensors, network=self.network.copy(self.network.name, weights))

    def _run_with_tensors(self, *tensors: Tensor, network: Network | None = None) -> Any:
        """Return the notes and metrics beside the output, since a replay would not write them."""
        call, inputs = self.call, self.inputs.with_tensors(dict(zip(self.inputs.tensors, tensors, strict=True)))
        notes, metrics = call.notes, call.metrics
        try:
            call.notes, call.metrics = {}, {}
            return self._run_eagerly(network or self.network, inputs), call.notes, call.metrics
        finally:
            call.notes, call.metrics = notes, metrics


def _describe_arguments(inputs: Inputs) -> Hashable | None:
    """Return the arguments' structure and plain values, or None if they hold an object that could change unseen."""
    args, kwargs = inputs.tree
    if len(args) == 1 and not kwargs and isinstance(args[0], Tensor):
        return ()
    leaves = list(trees.leaves(inputs.tree))
    if not all(isinstance(leaf, Tensor | int | float | str | torch.dtype) for _, leaf in leaves):
        return None
    return (
        len(args),
        *kwargs,
        *((path, type(leaf), None if isinstance(leaf, Tensor) else leaf) for path, leaf in leaves),
    )


def replayable(list_dependencies: Callable[[Any, Any, str], Iterable[Any]]) -> Callable[[Any], Any]:
    """Declare all that a piece's `normalize` method depends on, so that its passes can be replayed from CUDA graphs.

    A replay does not call the method. It must therefore read nothing else than the site, settings that never change,
    and what `list_dependencies` gives. It may assign entries of `step.call.notes` and `step.call.metrics`, but
    finds both empty, and it must have no other side effect. Passes through an unmarked `normalize` are eager.

    Example:
        ```python
        class HalfBatchStats(ttahooks.Piece):
            @ttahooks.replayable(lambda piece, step, label: [step.plan.skewed])
            def normalize(self, step, site):
                site.share = 0.0 if step.plan.skewed else 0.5
        ```

    Args:
        list_dependencies: A function of the piece, the step and the pass's label. It gives tensors, and hashable values
            that seldom vary: each combination of those gets a graph of its own.
    """

    def mark(normalize: Any) -> Any:
        vars(normalize)["list_dependencies"] = list_dependencies
        return normalize

    return mark
