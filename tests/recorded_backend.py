"""A CPU stand-in for CUDA graphs: it records a function's operators, and repeats them on the same memory.

Like a CUDA graph it runs no Python at replay, so a value that was wrongly baked in gives a wrong result here too.
"""

from contextlib import contextmanager, nullcontext

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from ttahooks.replay.backend import CudaBackend


def alias_tensors(tree):
    """Return tensors on the same memory, which stay on it if `.data` or the shape of the originals changes."""
    return tree_map_only(torch.Tensor, torch.Tensor.detach, tree)


class OperatorRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        arguments = alias_tensors((args, kwargs or {}))
        result = operator(*args, **kwargs or {})
        if not operator.is_view:
            self.operations.append((operator, arguments, alias_tensors(tree_leaves(result))))
        return result

    @torch.no_grad()
    def replay(self):
        for operator, arguments, outputs in self.operations:
            args, kwargs = alias_tensors(arguments)
            for output, result in zip(outputs, tree_leaves(operator(*args, **kwargs)), strict=True):
                if isinstance(output, torch.Tensor) and output.data_ptr() != result.data_ptr():
                    output.data.copy_(result)


class RecordedBackend(CudaBackend):
    stream_id = 0

    def get_stream_id(self):
        return self.stream_id

    def can_replay(self):
        return True

    def has_free_memory(self):
        return True

    def use_capture_stream(self):
        return nullcontext()

    def capture(self, function, pool_key):
        with OperatorRecorder() as recorder:
            return recorder.replay, function()

    @contextmanager
    def fork_stream(self):
        self.stream_id = 1
        try:
            yield
        finally:
            self.stream_id = 0
