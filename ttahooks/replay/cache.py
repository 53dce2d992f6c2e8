"""Which functions have graphs, and when a graph stands in for its function."""

from __future__ import annotations

import logging
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from ttahooks import trees
from ttahooks.replay.audit import CaptureError
from ttahooks.replay.autograd import ReplayedPass
from ttahooks.replay.backend import CudaBackend
from ttahooks.replay.graph import DifferentiableGraph, Graph
from ttahooks.replay.prefetch import Prefetcher, describe_tensors

WARMUP_CALLS = 3
"""A function is captured once so many calls have run it with the same key and shapes."""

VERIFICATION_INTERVAL = 256
"""In calls. A graph is compared with its function in the first call after its capture, and then at this interval."""

VERIFICATION_TOLERANCE = 1e-4
MAX_GRAPH_COUNT = 64
MAX_KEY_COUNT = 1024

_logger = logging.getLogger("ttahooks.replay")
T = TypeVar("T")


class GraphCache:
    """Runs functions of tensors, from a CUDA graph once they recur and a check shows that it gives the eager result.

    Outside `begin_call` and `end_call`, and on other devices, every function just runs.

    Attributes:
        backend: None if graphs are off.
        is_active: Whether graphs may be captured and replayed just now.
        replay_count: How many times a graph has stood in for its function.
    """

    def __init__(self, backend: CudaBackend | None = None) -> None:
        self.backend, self.is_active, self.replay_count = backend, False, 0
        self._call_index = 0
        self._graphs: dict[Hashable, Graph] = {}
        self._sightings: dict[Hashable, tuple[int, int]] = {}
        self._rejected: set[Hashable] = set()
        self._passes: list[ReplayedPass] = []
        self._prefetcher = Prefetcher()
        self._side_stream: AbstractContextManager[Any] | None = None

    def __len__(self) -> int:
        return len(self._graphs)

    def begin_call(self, tensors: Sequence[Tensor], owner: Hashable) -> None:
        """Start a call on `tensors`. If the last call had the same `owner`, launch what it replayed on its own."""
        backend = self.backend
        self.is_active = backend is not None and not torch._C._len_torch_dispatch_stack() and backend.can_replay()
        if backend and self.is_active:
            self._call_index += 1
            if self._prefetcher.begin_call(tensors, (owner, backend.get_stream_id())):
                self._side_stream = backend.fork_stream()
                self._prefetcher.launch()

    def end_call(self) -> None:
        """Let go of the call's tensors."""
        self.is_active, self._passes, self._side_stream = False, [], None
        self._prefetcher.end_call()

    def cancel_prefetch(self) -> None:
        """Launch nothing ahead in the next call, which is known to differ from this one."""
        self._prefetcher.cancel()

    def overlap_prefetch(self) -> AbstractContextManager[Any]:
        """Return a context for work that need not wait for the prefetched graphs. It must end with a host read."""
        stream, self._side_stream = self._side_stream, None
        return stream or nullcontext()

    def clear(self) -> None:
        """Free every graph."""
        self._graphs, self._sightings, self._rejected, self._prefetcher = {}, {}, set(), Prefetcher()
        if self.backend:
            self.backend.release_memory()

    def disable(self, cause: str) -> None:
        """Free every graph, and capture no other."""
        _logger.info("CUDA graphs are off: %s.", cause)
        self.clear()
        self.backend, self.is_active = None, False

    def call(self, function: Callable[..., T], *args: Any, may_prefetch: bool = False) -> T:
        """Return `function(*args)`, a pure function of tensors and of hashable values that seldom vary."""
        if not self.is_active:
            return function(*args)
        key = function, *(Tensor if isinstance(arg, Tensor) else arg for arg in args)

        def call_with(*tensors: Tensor) -> T:
            remaining = iter(tensors)
            return function(*(next(remaining) if isinstance(arg, Tensor) else arg for arg in args))

        return self.run(key, call_with, [arg for arg in args if isinstance(arg, Tensor)], may_prefetch=may_prefetch)

    def run(
        self,
        key: Hashable,
        function: Callable[..., T],
        inputs: Sequence[Tensor],
        state: Sequence[Tensor] = (),
        parameters: Sequence[Tensor] = (),
        *,
        may_prefetch: bool = False,
    ) -> T:
        """Return `function(*inputs)`, or `function(parameters, *inputs)` if there are `parameters`.

        Args:
            key: Equal for functions that run the same kernels on the same memory, apart from `inputs` and `state`.
            function: It has no side effects, and returns nested tensors, numbers and strings.
            inputs: Tensors that are new in each call.
            state: Tensors that `function` reads from elsewhere, and that are replaced from time to time.
            parameters: Leaves by which the output is differentiable.
            may_prefetch: Whether nothing else that it reads changes during a call, so that it may be launched ahead.
        """
        run_eagerly = partial(self._run_eagerly, function, *([parameters] if parameters else []), *inputs)
        backend, specs = self.backend, describe_tensors(inputs) if self.is_active else None
        # Graphs with gradients share their memory, so only one can wait for its backward pass.
        if not backend or specs is None or (parameters and any(each.has_activations for each in self._passes)):
            return run_eagerly()
        key = key, specs, backend.get_stream_id()
        graph = self._graphs.get(key)
        if graph is None:
            output = run_eagerly()
            if self._is_due_for_capture(key) and backend.can_capture():
                self._capture(key, function, inputs, state, parameters, backend)
            return output
        return self._replay(key, graph, inputs, state, parameters, run_eagerly, may_prefetch)

    def _replay(
        self,
        key: tuple[Hashable, ...],
        graph: Graph,
        inputs: Sequence[Tensor],
        state: Sequence[Tensor],
        parameters: Sequence[Tensor],
        run_eagerly: Callable[[], T],
        may_prefetch: bool,
    ) -> T:
        has_state = graph.has_state(state)
        if graph.used_at == self._call_index and graph.verified_at is None:
            return run_eagerly()  # The next call's inputs show what this call's cannot: a value that was baked in.
        if not has_state:
            self._prefetcher.discard(graph)
            if not graph.load_state(state):
                return run_eagerly()
        graph.used_at = self._call_index
        if graph.verified_at is None or self._call_index - graph.verified_at >= VERIFICATION_INTERVAL:
            return self._verify(key, graph, inputs, run_eagerly())
        self.replay_count += 1
        if isinstance(graph, DifferentiableGraph):
            self._passes.append(ReplayedPass(graph, parameters, run_eagerly))
            return graph.build_output(self._passes[-1].attach(graph.replay(inputs)))
        is_stable = may_prefetch and has_state
        return graph.build_output(self._prefetcher.replay(graph, inputs, key[2]) if is_stable else graph.replay(inputs))

    def _run_eagerly(self, function: Callable[..., T], *args: Any) -> T:
        with self._suspend():
            return function(*args)

    @contextmanager
    def _suspend(self) -> Iterator[None]:
        """What a function runs through this cache is part of its own graph."""
        was_active, self.is_active = self.is_active, False
        try:
            yield
        finally:
            self.is_active = was_active and self.backend is not None

    def _is_due_for_capture(self, key: Hashable) -> bool:
        if key in self._rejected:
            return False
        if len(self._sightings) + len(self._rejected) >= MAX_KEY_COUNT:
            self._sightings, self._rejected = {}, set()
        call_count, last_index = self._sightings.get(key, (0, 0))
        call_count += last_index != self._call_index
        self._sightings[key] = call_count, self._call_index
        if call_count >= WARMUP_CALLS and len(self._graphs) >= MAX_GRAPH_COUNT:
            oldest_index = self._call_index - VERIFICATION_INTERVAL
            self._graphs = {key: graph for key, graph in self._graphs.items() if graph.used_at > oldest_index}
        return call_count >= WARMUP_CALLS and len(self._graphs) < MAX_GRAPH_COUNT

    def _capture(
        self,
        key: Any,
        function: Callable[..., Any],
        inputs: Sequence[Tensor],
        state: Sequence[Tensor],
        parameters: Sequence[Tensor],
        backend: CudaBackend,
    ) -> None:
        del self._sightings[key]
        has_memory = backend.has_free_memory()
        try:
            if has_memory:
                graph = DifferentiableGraph(inputs, state, parameters) if parameters else Graph(inputs, state)
                with self._suspend():
                    graph.capture(function, backend, (key[2], bool(parameters)))
                graph.used_at, self._graphs[key] = self._call_index, graph
                del graph
        except torch.OutOfMemoryError:
            has_memory = False
        except (CaptureError, RuntimeError) as error:  # The function has just run, so the capture is the cause.
            self._reject(key, str(error))
        if not (has_memory and backend.has_free_memory()):
            self.disable("the device is short of memory")

    def _verify(self, key: Hashable, graph: Graph, inputs: Sequence[Tensor], expected: T) -> T:
        if trees.are_close(graph.build_output(graph.replay(inputs)), expected, VERIFICATION_TOLERANCE):
            graph.verified_at = self._call_index
        else:
            self._reject(key, "its graph gave another result")
        return expected

    def _reject(self, key: Any, cause: str) -> None:
        _logger.info("A function runs without a CUDA graph: %s.", cause)
        self._graphs.pop(key, None)
        self._rejected.add(key)
