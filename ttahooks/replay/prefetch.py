"""Launching the last call's graphs on a new call's tensors before the host has decided that it needs them.

The device then works while the host validates the model and reads the stream's signals. A result is used only if the
call goes on to ask for the same graph on the same tensors, so prefetching changes no output.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from operator import is_

from torch import Tensor

from ttahooks.replay.graph import Graph

Origin = tuple[Graph | None, int]
"""The graph that produced a tensor, or None for the call's own tensors, and the tensor's index there."""


def describe_tensors(tensors: Sequence[Tensor]) -> Hashable | None:
    """Return what a graph assumes of its inputs, or None if one of them cannot be a graph's input."""
    if any(type(tensor) is not Tensor or tensor.requires_grad or tensor.is_sparse for tensor in tensors):
        return None
    return tuple([(tensor.shape, tensor.stride(), tensor.dtype, tensor.device) for tensor in tensors])


class Prefetcher:
    """Notes which graphs a call replays on its own tensors and on their results, and repeats them in the next call."""

    def __init__(self) -> None:
        self._signature: tuple[Hashable, Hashable] | None = None
        self._schedule: dict[Graph, list[Origin]] = {}
        self._next_schedule: dict[Graph, list[Origin]] = {}
        self._stream_id: Hashable = None
        self.end_call()

    def begin_call(self, tensors: Sequence[Tensor], owner: tuple[Hashable, int]) -> bool:
        """Start a call, and tell whether there is anything to launch. `owner` ends with the CUDA stream's id."""
        signature = owner, describe_tensors(tensors)
        self._schedule = self._next_schedule if signature == self._signature else {}
        self._signature, self._next_schedule, self._stream_id = signature, {}, owner[1]
        self._remember(None, tensors)
        return bool(self._schedule)

    def launch(self) -> None:
        """Queue the last call's graphs."""
        for graph, origins in self._schedule.items():
            inputs = [self._results[source][index] for source, index in origins]
            self._remember(graph, graph.replay(inputs))
            self._launched[graph] = inputs

    def replay(self, graph: Graph, inputs: Sequence[Tensor], stream_id: Hashable) -> Sequence[Tensor]:
        """Return the graph's outputs for `inputs`, without replaying it if it was launched on them."""
        known = [self._origins.get(id(tensor)) for tensor in inputs]
        origins = [entry[0] for entry in known if entry and entry[1]._version == entry[2]]
        launched_inputs = self._launched.pop(graph, None)
        if len(origins) < len(inputs) or stream_id != self._stream_id or graph in self._next_schedule:
            return graph.replay(inputs)
        if launched_inputs is None or not all(map(is_, launched_inputs, inputs)):
            self._remember(graph, graph.replay(inputs))
        self._next_schedule[graph] = origins
        return self._results[graph]

    def discard(self, graph: Graph) -> None:
        """Forget the result of a graph whose state has changed since its launch."""
        self._launched.pop(graph, None)

    def cancel(self) -> None:
        """Launch nothing in the next call."""
        self._signature = None

    def end_call(self) -> None:
        """Let go of the call's tensors."""
        self._results: dict[Graph | None, Sequence[Tensor]] = {}
        self._origins: dict[int, tuple[Origin, Tensor, int]] = {}
        self._launched: dict[Graph, list[Tensor]] = {}

    def _remember(self, source: Graph | None, tensors: Sequence[Tensor]) -> None:
        self._results[source] = tensors
        self._origins |= {id(t): ((source, index), t, t._version) for index, t in enumerate(tensors)}
