"""An eager run that shows whether a function can be captured. A capture that fails is far harder to recover from."""

import random
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_CONSTRUCTORS = (torch.tensor, torch.as_tensor, Tensor.new_tensor)


class CaptureError(Exception):
    """The function cannot be replayed. The message names the cause."""


class ConstantCache(TorchFunctionMode):
    """Reuses the tensors that the first run built from Python numbers, since a graph cannot copy from the host."""

    def __init__(self) -> None:
        super().__init__()
        self.constants: dict[str, Tensor] = {}

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function not in _CONSTRUCTORS:
            return function(*args, **kwargs)
        data, template = (args[1:], (args[0].dtype, args[0].device)) if function is Tensor.new_tensor else (args, None)
        if not all(
            isinstance(leaf, int | float | str | torch.dtype | torch.device | None)
            for leaf in tree_leaves((data, kwargs))
        ):
            return function(*args, **kwargs)
        key = repr((template, data, kwargs))
        if key not in self.constants:
            self.constants[key] = function(*args, **kwargs)
        return self.constants[key].clone()


class _OperatorAudit(TorchDispatchMode):
    """Finds operators that involve the host, and the memory that the function reads without having allocated it."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device
        self.faults: list[str] = []
        self.external_storages: dict[int, torch.UntypedStorage] = {}
        self._allocated: set[int] = set()

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **kwargs or {})
        inputs, outputs = ([t for t in tree_leaves(tree) if isinstance(t, Tensor)] for tree in ((args, kwargs), result))
        if any(tensor.layout != torch.strided or tensor.is_nested for tensor in inputs + outputs):
            self.faults.append(f"{operator} uses a tensor that is not strided")
            return result
        self._check_host_use(operator, inputs, outputs)
        for storage in (tensor.untyped_storage() for tensor in inputs):
            if storage.data_ptr() not in self._allocated:
                self.external_storages[storage.data_ptr()] = storage
        self._allocated.update(tensor.untyped_storage().data_ptr() for tensor in outputs)
        return result

    def _check_host_use(self, operator: Any, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        # Kernels take a host scalar by value. Indexing is tagged for the sake of boolean masks alone.
        is_copy = "copy" in operator.__name__
        if len({tensor.device for tensor in inputs + outputs if tensor.numel() and (tensor.ndim or is_copy)}) > 1:
            self.faults.append(f"{operator} copies between devices")
        is_dynamic = torch.Tag.dynamic_output_shape in operator.tags and (
            operator is not torch.ops.aten.index.Tensor or any(index.dtype == torch.bool for index in inputs[1:])
        )
        if is_dynamic or (torch.Tag.data_dependent_output in operator.tags and inputs[0].device == self.device):
            self.faults.append(f"{operator} reads values on the host")


def _get_generator_states(device: torch.device) -> list[Any]:
    states = [torch.get_rng_state(), *([torch.cuda.get_rng_state(device)] if device.type == "cuda" else [])]
    return [random.getstate(), *(state.numpy().tobytes() for state in states)]


@contextmanager
def _record_synchronizations(device: torch.device, faults: list[str]) -> Iterator[None]:
    """Some kernels wait for the device internally, which no operator tag shows."""
    if device.type != "cuda":
        yield
        return
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            torch.cuda.set_sync_debug_mode("warn")
            yield
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    faults += ["it synchronizes with the device" for each in caught if "called a synchronizing" in str(each.message)]


def audit_function(function: Callable[[], object], device: torch.device) -> list[torch.UntypedStorage]:
    """Run `function`, and return the storages that a graph of it would read and must therefore keep alive.

    Raises:
        CaptureError: If it reads values on the host, copies between devices or draws random numbers.
    """
    audit, generator_states = _OperatorAudit(device), _get_generator_states(device)
    with _record_synchronizations(device, audit.faults), audit:
        function()
    if generator_states != _get_generator_states(device):
        audit.faults.append("it draws random numbers")
    if audit.faults:
        raise CaptureError(audit.faults[0])
    return list(audit.external_storages.values())
