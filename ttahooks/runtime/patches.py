"""Temporary changes to a model, each logged before it is made."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

ABSENT: Any = object()
Entry = tuple[dict[Any, Any], Any, Any]
"""A table such as a module's `__dict__`, a key, and a value or `ABSENT`."""


def put(entries: Iterable[Entry]) -> None:
    """Write each value, or remove its key."""
    for table, key, value in entries:
        if value is ABSENT:
            table.pop(key, None)
        else:
            table[key] = value


class Patches:
    """An undo log. An entry leaves it only once it has run, so whatever Ctrl-C cuts short can be undone again."""

    def __init__(self) -> None:
        self.log: list[Callable[[], object]] = []

    def defer(self, undo: Callable[[], object]) -> None:
        """Log an action that is harmless to repeat."""
        self.log.append(undo)

    def apply(self, entries: list[Entry]) -> None:
        """Make these changes until `undo`."""
        if entries:
            self.defer(partial(put, [(table, key, table.get(key, ABSENT)) for table, key, _ in entries]))
            put(entries)

    def undo(self, mark: int = 0) -> None:
        """Go back to when the log had this length."""
        while len(self.log) > mark:
            self.log[-1]()
            self.log.pop()
