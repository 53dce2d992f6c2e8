"""The calls into CUDA: capture, memory pools and streams."""

import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cache
from typing import Any

import torch

from ttahooks.replay.audit import CaptureError

MIN_FREE_MEMORY_FRACTION = 0.25
"""Graphs keep their memory, so none is kept that leaves the caller less than this fraction of the device's."""


@cache  # cuBLAS allocates a workspace for each stream that it sees, and never frees it.
def _get_stream(device: torch.device, purpose: Hashable) -> torch.cuda.Stream:
    return torch.cuda.Stream(device, priority=-1 if purpose == "side" else 0)


class CudaBackend:
    """Captures graphs on one device. Those with the same `pool_key` share memory, and must not run concurrently."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._pools: dict[Hashable, tuple[Any, torch.cuda.CUDAGraph]] = {}

    def get_stream_id(self) -> int:
        """Identify the current stream. Graphs are not shared between streams, which may overlap in time."""
        return torch._C._cuda_getCurrentRawStream(self.device.index)

    def can_replay(self) -> bool:
        """False while the caller captures a graph of their own, or has made another device current."""
        return torch.cuda.current_device() == self.device.index and not torch.cuda.is_current_stream_capturing()

    def can_capture(self) -> bool:
        """False while other threads run: during a capture, their random draws and device-wide waits would fail.

        Daemon threads do not count, since progress bars, loggers and `pin_memory` loaders all have some.
        """
        return all(thread.daemon or thread is threading.current_thread() for thread in threading.enumerate())

    def has_free_memory(self) -> bool:
        """Whether `MIN_FREE_MEMORY_FRACTION` of the memory that this process may use is not reserved."""
        free_bytes, total_bytes = torch.cuda.mem_get_info(self.device)
        limit = total_bytes * torch.cuda.get_per_process_memory_fraction(self.device)
        return min(free_bytes, limit - torch.cuda.memory_reserved(self.device)) >= MIN_FREE_MEMORY_FRACTION * limit

    @contextmanager
    def use_capture_stream(self) -> Iterator[None]:
        """Run on a stream that can be captured, in order with the current one."""
        current = torch.cuda.current_stream(self.device)
        stream = _get_stream(self.device, current.cuda_stream)
        stream.wait_stream(current)
        try:
            with torch.cuda.stream(stream):
                yield
        finally:
            current.wait_stream(stream)

    def capture(self, function: Callable[[], Any], pool_key: Hashable) -> tuple[Callable[[], None], Any]:
        """Return a function that replays `function`, and the output that each replay overwrites."""
        graph, pool = torch.cuda.CUDAGraph(), self._pools.get(pool_key, [torch.cuda.graph_pool_handle()])[0]
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            output = function()
        finally:
            self._end_capture(graph, pool)
        self._pools.setdefault(pool_key, (pool, graph))  # A pool cannot be used again once its last graph is gone.
        return graph.replay, output

    def _end_capture(self, graph: torch.cuda.CUDAGraph, pool: Any) -> None:
        try:
            graph.capture_end()
        except RuntimeError as error:
            # torch leaves the allocator and the default generator in capture mode. A capture that succeeds ends it.
            with suppress(RuntimeError):
                torch._C._cuda_endAllocateToPool(self.device.index, pool)
            self.capture(lambda: torch.zeros(1, device=self.device), "recovery")
            raise CaptureError("CUDA rejected an operation during the capture") from error

    def release_memory(self) -> None:
        """Return the pools to the device. No graph of this backend may be alive."""
        if self._pools:
            self._pools = {}
            torch.cuda.empty_cache()

    def fork_stream(self) -> AbstractContextManager[Any]:
        """Return a context for work that follows what is queued now, and runs beside what is queued next."""
        stream = _get_stream(self.device, "side")
        stream.wait_stream(torch.cuda.current_stream(self.device))
        return torch.cuda.stream(stream)


def create_backend(device: torch.device) -> CudaBackend | None:
    """Return the backend for `device`, if it has graphs."""
    return CudaBackend(device) if device.type == "cuda" else None
