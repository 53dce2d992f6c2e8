"""One captured function, with the buffers that it reads and writes."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from operator import attrgetter, is_
from typing import Any

import torch
from torch import Tensor

from ttahooks import trees
from ttahooks.replay.audit import CaptureError, ConstantCache, audit_function
from ttahooks.replay.backend import CudaBackend

GRADIENT_TOLERANCE = 1e-2
"""Relative error of the whole gradient. Backward kernels add in no fixed order."""

_get_version = attrgetter("_version")
_get_spec = attrgetter("shape", "dtype", "device")


def copy_tensors(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """Return copies with the same strides. Many floating-point tensors take one kernel."""
    if len(tensors) > 4 and all(map(Tensor.is_floating_point, tensors)):
        return torch._foreach_mul(list(tensors), 1)
    return [tensor.clone() for tensor in tensors]


@contextmanager
def _swap_storage(tensors: Sequence[Tensor], buffers: Sequence[Tensor]) -> Iterator[None]:
    """Have each tensor use its buffer's memory, so that code that holds the tensor reads the buffer."""
    originals = [tensor.data for tensor in tensors]
    try:
        for tensor, buffer in zip(tensors, buffers, strict=True):
            tensor.data = buffer
        yield
    finally:
        for tensor, original in zip(tensors, originals, strict=True):
            tensor.data = original


class Graph:
    """A capture of `function(*inputs)`.

    `state` lists the tensors that the function reads from elsewhere and that are replaced from time to time. Any other
    tensor that it reads, such as a weight, must be updated in place.

    Attributes:
        verified_at: The index of the call in which it last gave the eager result.
        used_at: The index of the call that last replayed it.
    """

    def __init__(self, inputs: Sequence[Tensor], state: Sequence[Tensor]) -> None:
        self._input_buffers, self._state_buffers = list(copy_tensors(inputs)), list(copy_tensors(state))
        self._state, self._versions = state, list(map(_get_version, state))
        self.verified_at: int | None = None
        self.used_at = 0

    def capture(self, function: Callable[..., Any], backend: CudaBackend, pool_key: Hashable) -> None:
        """Capture `function`, or raise `CaptureError`."""
        if len(set(map(id, self._state))) < len(self._state):
            raise CaptureError("its state lists a tensor twice")
        self._constants = ConstantCache()
        with _swap_storage(self._state, self._state_buffers), backend.use_capture_stream():
            self._capture(lambda *more: self._call(function, *more), backend, pool_key)

    def _call(self, function: Callable[..., Any], *more: Any) -> Any:
        with self._constants:
            return function(*more, *self._input_buffers)

    def _capture(self, run: Callable[..., Any], backend: CudaBackend, pool_key: Hashable) -> None:
        if any(tensor.requires_grad for tensor in self._flatten(run(), backend)):
            raise CaptureError("its output requires gradients")
        self._storages = audit_function(run, backend.device)
        self._replay, output = backend.capture(run, pool_key)
        self._outputs = [tensor.detach() for tensor in self._flatten(output, backend)]

    def _flatten(self, output: Any, backend: CudaBackend) -> list[Tensor]:
        for _, leaf in trees.leaves(output):
            is_plain_tensor = type(leaf) is Tensor and leaf.device == backend.device
            if not (is_plain_tensor or isinstance(leaf, int | float | str)):
                raise CaptureError(f"its output holds a {type(leaf).__name__} that a graph cannot produce")
        tensors, self.build_output = trees.flatten(output)
        return tensors

    def has_state(self, state: Sequence[Tensor]) -> bool:
        """Whether the buffers hold `state` already."""
        is_same = len(state) == len(self._state) and all(map(is_, state, self._state))
        return is_same and self._versions == list(map(_get_version, state))

    def load_state(self, state: Sequence[Tensor]) -> bool:
        """Copy `state` into the buffers. Return False if it does not fit them."""
        if list(map(_get_spec, state)) != list(map(_get_spec, self._state_buffers)):
            return False
        with torch.no_grad():
            torch._foreach_copy_(self._state_buffers, list(state))
        self._state, self._versions = state, list(map(_get_version, state))
        return True

    def replay(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """Return copies of the output's tensors for `inputs`. `build_output` turns them into the output."""
        for buffer, tensor in zip(self._input_buffers, inputs, strict=True):
            buffer.copy_(tensor)
        self._replay()
        return copy_tensors(self._outputs)


class DifferentiableGraph(Graph):
    """Captures of `function(parameters, *inputs)` and of its backward pass. One output may require gradients.

    Attributes:
        output_index: That output's index among the output's tensors.
    """

    def __init__(self, inputs: Sequence[Tensor], state: Sequence[Tensor], parameters: Sequence[Tensor]) -> None:
        super().__init__(inputs, state)
        # New leaves, since the parameters' own autograd nodes are tied to the caller's stream.
        self._parameters = [parameter.detach().requires_grad_() for parameter in parameters]

    def _capture(self, run: Callable[..., Any], backend: CudaBackend, pool_key: Hashable) -> None:
        def run_forward() -> list[Tensor]:
            tensors = self._flatten(run(self._parameters), backend)
            indices = [index for index, tensor in enumerate(tensors) if tensor.requires_grad]
            if len(indices) != 1:
                raise CaptureError(f"{len(indices)} of its outputs require gradients")
            (self.output_index,) = indices
            return tensors

        def run_backward(tensors: list[Tensor], cotangent: Tensor | None = None) -> Sequence[Tensor | None]:
            output = tensors[self.output_index]
            cotangent = output.detach() if cotangent is None else cotangent
            return torch.autograd.grad(output, self._parameters, cotangent, allow_unused=True)

        expected = [gradient for gradient in run_backward(run_forward()) if gradient is not None]
        self._storages = audit_function(lambda: run_backward(run_forward()), backend.device)
        self._replay, tensors = backend.capture(run_forward, pool_key)
        self._outputs = [tensor.detach() for tensor in tensors]
        self._cotangent = torch.empty_like(self._outputs[self.output_index])
        self._replay_backward, gradients = backend.capture(lambda: run_backward(tensors, self._cotangent), pool_key)
        self._has_gradient = [gradient is not None for gradient in gradients]
        self._gradients = [gradient for gradient in gradients if gradient is not None]
        self._replay()
        actual = [each for each in self.replay_backward(self._outputs[self.output_index]) if each is not None]
        error, size = map(torch.nn.utils.get_total_norm, (torch._foreach_sub(actual, expected), expected))
        if not error <= GRADIENT_TOLERANCE * size:
            raise CaptureError("its replayed gradients differ from the eager ones")

    def replay_backward(self, cotangent: Tensor) -> list[Tensor | None]:
        """Return the parameters' gradients for the latest `replay`, whose activations this consumes."""
        self._cotangent.copy_(cotangent)
        self._replay_backward()
        gradients = iter(copy_tensors(self._gradients))
        return [next(gradients) if has_gradient else None for has_gradient in self._has_gradient]
