"""The `classes=` argument of the readers, in every form in which people hold their class names."""

import os
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from ttahooks.errors import AdaptationError
from ttahooks.evaluation.listing import normalize_unicode

Classes = Iterable[Any] | Mapping[Any, Any]


def parse_classes(classes: Classes, present: Collection[str]) -> dict[str, int]:
    """Return each name's index, from names in order or from a mapping in either direction.

    Args:
        classes: The caller's argument.
        present: The names of the class directories. Other names may occur twice, as some of ImageNet's do.
    """
    if isinstance(classes, str | bytes | os.PathLike | set | frozenset) or not isinstance(classes, Iterable):
        raise AdaptationError(
            f"classes={classes!r} gives no order: pass the names as a list in the model's order, or a dict from each "
            "name to its index."
        )
    if isinstance(classes, Mapping):
        pairs = _parse_mapping({_to_python(key): _to_python(value) for key, value in classes.items()})
    else:
        pairs = [(_to_python(name), index) for index, name in enumerate(classes)]
    named = [(normalize_unicode(str(name)), index) for name, index in pairs]
    if repeated := [
        name for name, count in Counter(name for name, _ in named).items() if count > 1 and name in present
    ]:
        raise AdaptationError(f"classes= lists {repeated[0]!r} more than once: give each class a name of its own.")
    return dict(named)


def _to_python(value: Any) -> Any:
    """Unwrap an element of an array or a tensor, and decode bytes."""
    value = value.item() if hasattr(value, "item") else value
    return os.fsdecode(value) if isinstance(value, bytes) else value


def _parse_mapping(classes: dict[Any, Any]) -> list[tuple[Any, int]]:
    """JSON files, and some Hugging Face configurations, hold the indices as strings."""
    directions = list(classes.items()), [(name, index) for index, name in classes.items()]
    for is_index in (lambda index: type(index) is int and index >= 0, lambda index: str(index).isdecimal()):
        for pairs in directions:
            if all(is_index(index) for _, index in pairs):
                return [(name, int(index)) for name, index in pairs]
    raise AdaptationError(
        "classes= is a mapping without indices: map each name to its index, or each index to its name."
    )
