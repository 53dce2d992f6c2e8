"""The scores within a model's output."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ttahooks import trees
from ttahooks.errors import AdaptationError

OutputLocator = int | str | Callable[[Any], Tensor] | None


def locate(where: OutputLocator, output: Any) -> tuple[trees.Path, Tensor] | None:
    """The tensor that holds the scores if any does, and the path to it."""
    if isinstance(output, Tensor) and where is None:
        return ((), output) if output.is_floating_point() else None
    # Scalars are left out because a Hugging Face output starts with the loss.
    found = {path: tensor for path, tensor in trees.tensors(output) if tensor.is_floating_point() and tensor.ndim}
    if callable(where):
        chosen = where(output)
        paths = [path for path, tensor in found.items() if tensor is chosen]
    else:
        paths = (
            _list_default_paths(output, list(found)) if where is None else _list_keyed_paths(output, list(found), where)
        )
    return (paths[0], found[paths[0]]) if paths else None


def _list_keyed_paths(output: Any, paths: list[trees.Path], key: int | str) -> list[trees.Path]:
    if isinstance(key, int) and isinstance(output, tuple | list) and -len(output) <= key < len(output):
        key = getattr(output, "_fields", range(len(output)))[key]
    return [path for path in paths if path == (key,)] or [path for path in paths if path[-1:] == (key,)]


def _list_default_paths(output: Any, paths: list[trees.Path]) -> list[trees.Path]:
    named, top = (
        [path for name in ("logits", "out") for path in paths if path[-1:] == (name,)],
        [path for path in paths if len(path) <= 1],
    )
    return named or (top if len(top) == 1 or isinstance(output, tuple | list) else [])


def find_logits(output: Any, where: OutputLocator) -> tuple[trees.Path, Tensor]:
    """The same, where there must be some."""
    if found := locate(where, output):
        return found
    raise AdaptationError(
        f"Cannot find the logits{'' if where is None else f' at logits={where!r}'} in the model's "
        f"{type(output).__name__} output, which holds {trees.describe(output)}. Pass logits= with their key or "
        "position, or a function that picks them. If there are none, use 'auto', 'lite' or 'bn'."
    )
