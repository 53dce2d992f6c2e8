"""The Python state that a model's `forward` may depend on. A graph is valid for as long as that stays the same."""

from __future__ import annotations

import gc
from collections.abc import Mapping
from functools import partial
from operator import getitem
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from ttahooks.replay.cache import VERIFICATION_INTERVAL, GraphCache
from ttahooks.runtime.source import Source
from ttahooks.runtime.traces import are_identical, attributes, reachable

MAX_COOLDOWN_CALLS = 1024
_TRUSTED_PACKAGES = ("torch", "ttahooks", "numpy", "builtins")


def _is_trusted(module_name: str | None) -> bool:
    return (module_name or "").partition(".")[0] in _TRUSTED_PACKAGES


def _list_names(code: CodeType) -> list[str]:
    nested = [name for constant in code.co_consts if isinstance(constant, CodeType) for name in _list_names(constant)]
    return [*code.co_names, *nested]


def _unwrap_function(value: Any) -> Any:
    for kind, name in ((partial, "func"), (property, "fget"), (MethodType | staticmethod | classmethod, "__func__")):
        if isinstance(value, kind):
            return _unwrap_function(getattr(value, name))
    return value


def _find_variables(modules: list[nn.Module]) -> tuple[list[tuple[Mapping[str, Any], str]], list[Any]]:
    """Return the global and class variables that the modules' code names, and the cells of its closures."""
    classes = {base for module in modules for base in type(module).__mro__ if not _is_trusted(base.__module__)}
    pending = _list_entry_points(modules, classes)
    variables: dict[tuple[int, str], tuple[Mapping[str, Any], str]] = {}
    class_tables, visited = [vars(base) for base in classes], set()
    cells: list[Any] = []
    while pending:
        function = _unwrap_function(pending.pop())
        if not isinstance(function, FunctionType) or function in visited:
            continue
        visited.add(function)
        pending.append(vars(function).get("__wrapped__"))
        if _is_trusted(function.__globals__.get("__name__")):
            continue
        names, closure = _list_names(function.__code__), function.__closure__ or ()
        for table in (function.__globals__, *_list_imported_tables(function, names), *class_tables):
            variables |= {(id(table), name): (table, name) for name in names if name in table}
            pending += [table[name] for name in names if name in table]
        cells += closure
        pending += gc.get_referents(*closure)
    return list(variables.values()), cells


def _list_entry_points(modules: list[nn.Module], classes: set[type]) -> list[Any]:
    values = [vars(base).get("forward") for base in classes]
    values += [value for module in modules for value in (vars(module).get("forward"), *attributes(module).values())]
    return values + [getattr(value, "original", None) for value in values if _is_trusted(type(value).__module__)]


def _list_imported_tables(function: FunctionType, names: Any) -> list[dict[str, Any]]:
    imported = [function.__globals__.get(name) for name in names]
    return [vars(each) for each in imported if isinstance(each, ModuleType) and not _is_trusted(each.__name__)]


def _get_backend_settings() -> tuple[Any, ...]:
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    return cudnn.enabled, cudnn.conv.fp32_precision, matmul.fp32_precision, torch.are_deterministic_algorithms_enabled()  # type: ignore[attr-defined]


class ModelFingerprint:
    """The identities of a model's attributes and of the variables that its code names, and its tensors' addresses."""

    def __init__(self, source: Source) -> None:
        self._source, self._source_tensors, self._addresses = source, source.tensors, self._get_addresses(source)
        variables, cells = _find_variables(source.modules)
        self._tables, self._keys = [table for table, _ in variables], [key for _, key in variables]
        held = [*reachable(value for module in source.modules for value in attributes(module).values())]
        held += reachable([*map(getitem, self._tables, self._keys), *gc.get_referents(*cells)], 2)
        self._containers = [
            *map(vars, source.modules),
            *cells,
            *(each for each in held if not isinstance(each, Tensor)),
        ]
        self._tensors = [each for each in held if isinstance(each, Tensor) and each.layout == torch.strided]
        self._values, self._stamps = self.read_values(), self._get_stamps()

    @staticmethod
    def _get_addresses(source: Source) -> list[Any]:
        dense = [tensor for tensor in source.tensors.values() if tensor.layout == torch.strided]
        return [*source.modules, *((tensor.data_ptr(), tensor.shape, tensor.stride()) for tensor in dense)]

    def read_values(self) -> list[Any]:
        """Return the objects that the attributes and variables hold now."""
        # This lists the contents of many dicts, lists and cells several times as fast as a loop.
        return gc.get_referents(*self._containers) + list(map(getitem, self._tables, self._keys))

    def _get_stamps(self) -> list[Any]:
        """A kernel takes a host scalar by value, and anything on the device by its address."""
        scalars = [tensor.item() for tensor in self._tensors if tensor.is_cpu and tensor.numel() == 1]
        return [*map(Tensor.data_ptr, self._tensors), *scalars, *_get_backend_settings()]

    def is_current(self) -> bool:
        """Whether nothing has changed. The source must have followed the model."""
        if self._source.tensors is not self._source_tensors:
            self._source_tensors = self._source.tensors
            if self._get_addresses(self._source) != self._addresses:
                return False
        try:
            values = self.read_values()
        except KeyError:
            return False
        return are_identical(values, self._values) and self._stamps == self._get_stamps()


class GraphValidator:
    """Frees the graphs when the fingerprint changes. If that recurs, calls run eagerly for twice as long each time."""

    def __init__(self, source: Source, graphs: GraphCache) -> None:
        self.source, self.graphs = source, graphs
        self._fingerprint: ModelFingerprint | None = None
        self._valid_calls = self._remaining_cooldown = self._next_cooldown = 0

    def validate_graphs(self) -> None:
        """Run at the start of each call, before the model is patched."""
        if self._remaining_cooldown:
            self._remaining_cooldown -= 1
            self.graphs.end_call()
        elif self._fingerprint is None:
            self._fingerprint, self._valid_calls = ModelFingerprint(self.source), 0
        elif self._fingerprint.is_current():
            self._valid_calls += 1
        else:
            self._remaining_cooldown = self._next_cooldown if self._valid_calls < VERIFICATION_INTERVAL else 0
            self._fingerprint, self._next_cooldown = None, min(2 * self._remaining_cooldown + 1, MAX_COOLDOWN_CALLS)
            self.graphs.end_call()
            self.graphs.clear()
