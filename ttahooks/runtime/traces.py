"""What a pass leaves behind in a model's attributes, and the way to take it back."""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from operator import is_
from types import ModuleType
from typing import Any

from torch import Tensor, nn

from ttahooks.runtime.patches import ABSENT, Entry, put
from ttahooks.runtime.weights import overwrite, same

_STANDARD = {*vars(nn.Module()), "forward"}
_DEPTH = 3


def attributes(module: nn.Module) -> dict[str, Any]:
    """The plain attributes that the module's author added."""
    return {key: value for key, value in vars(module).items() if key not in _STANDARD}


def reachable(values: Iterable[Any], depth: int = _DEPTH) -> Iterator[Any]:
    """The tensors and mutable containers among and within `values`. A helper object counts as its `__dict__`."""
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif depth and isinstance(value, dict | list | deque | set | tuple):
            if not isinstance(value, tuple):
                yield value
            yield from reachable(list(value.values() if isinstance(value, dict) else value), depth - 1)
        elif depth and hasattr(value, "__dict__") and not isinstance(value, nn.Module | type | ModuleType):
            yield from reachable([vars(value)], depth)


@dataclass
class AttributeDiff:
    """The earlier contents of what has changed."""

    entries: list[Entry]
    collections: list[tuple[Any, Any]]
    tensors: list[tuple[Tensor, Tensor]]

    def __bool__(self) -> bool:
        return bool(self.entries or self.collections or self.tensors)

    def undo(self) -> None:
        """Put them back."""
        put(self.entries)
        for collection, contents in self.collections:
            collection.clear()
            (collection.update if isinstance(collection, set) else collection.extend)(contents)
        for tensor, values in self.tensors:
            overwrite(tensor, values)


class AttributeCheckpoint:
    """Remembers tables, other containers and tensors as they are now."""

    def __init__(self, tables: Iterable[dict[Any, Any]], others: Iterable[Any] = ()) -> None:
        unique = {id(other): other for other in others}.values()
        self.tables = [(table, dict(table)) for table in (*tables, *(o for o in unique if isinstance(o, dict)))]
        self.collections = [(other, copy.copy(other)) for other in unique if isinstance(other, list | deque | set)]
        self.tensors = [(other, other.detach().clone()) for other in unique if isinstance(other, Tensor)]

    def changes(self) -> AttributeDiff:
        """What differs by now."""
        entries = [
            (table, key, saved.get(key, ABSENT))
            for table, saved in self.tables
            if not are_identical(table.values(), saved.values())
            for key in [*saved, *table]
            if _differs(table.get(key, ABSENT), saved.get(key, ABSENT))
        ]
        collections = [pair for pair in self.collections if not are_identical(*pair)]
        return AttributeDiff(entries, collections, [pair for pair in self.tensors if not same(*pair)])

    def undo(self) -> None:
        """Put everything back."""
        self.changes().undo()


def are_identical(one: Any, other: Any) -> bool:
    """Whether two collections hold the very same objects."""
    return len(one) == len(other) and all(map(is_, one, other))


def _differs(one: Any, other: Any) -> bool:
    """A size that is noted anew in every pass is no change."""
    parts = [*one, *other] if isinstance(one, tuple) and isinstance(other, tuple) else [one, other]
    return one != other if all(isinstance(part, int | float | str) for part in parts) else one is not other
