"""Walks over nested tuples, lists, mappings and dataclasses that keep each container's type."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

Path = tuple[str | int, ...]


def _children(tree: Any) -> dict[Any, Any]:
    if type(tree) is dict:
        return tree
    if type(tree) in (tuple, list):
        return dict(enumerate(tree))
    if isinstance(tree, Mapping):
        return dict(tree)
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        return {field.name: getattr(tree, field.name) for field in dataclasses.fields(tree)}
    if isinstance(tree, tuple | list):
        return dict(zip(getattr(tree, "_fields", range(len(tree))), tree, strict=True))
    return {}


def _rebuilt(tree: Any, children: dict[Any, Any]) -> Any:
    if type(tree) is dict:
        return children
    if isinstance(tree, tuple | list):
        return getattr(type(tree), "_make", type(tree))(children.values())
    if isinstance(tree, Mapping) and not isinstance(tree, MutableMapping):
        return type(tree)(children)  # type: ignore[call-arg]
    result = copy.copy(tree)
    for key, child in children.items():
        if isinstance(result, MutableMapping):
            result[key] = child
        else:
            object.__setattr__(result, key, child)  # Works on frozen dataclasses too.
    return result


def tensors(tree: Any) -> Iterator[tuple[Path, Tensor]]:
    """Yield every tensor with the keys that lead to it."""
    return ((path, leaf) for path, leaf in leaves(tree) if isinstance(leaf, Tensor))


def flatten(tree: Any) -> tuple[list[Tensor], Callable[[Sequence[Tensor]], Any]]:
    """Return the tensors in `tree`, and a function that builds a tree like it, in new containers, from others."""
    found: list[Tensor] = []

    def compile_builder(node: Any) -> Callable[[Sequence[Tensor]], Any]:
        if isinstance(node, Tensor):
            found.append(node)
            return itemgetter(len(found) - 1)
        builders = {key: compile_builder(child) for key, child in _children(node).items()}
        kind, functions = type(node), list(builders.values())
        if kind in (tuple, list):
            return lambda values: kind([build(values) for build in functions])
        if kind is dict:
            return lambda values: {key: build(values) for key, build in builders.items()}
        if not builders:
            return lambda _: node
        template = tree_map_with_path(lambda _, tensor: tensor.detach(), node)
        return lambda values: _rebuilt(template, {key: build(values) for key, build in builders.items()})

    builder = compile_builder(tree)
    tensor_list, found[:] = list(found), []  # `compile_builder` refers to itself, and would keep the tensors alive.
    return tensor_list, builder


def leaves(tree: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Yield everything that is not a container, tensor or not."""
    children = {} if isinstance(tree, Tensor) else _children(tree)
    if not children and tree is not None and not isinstance(tree, Mapping | tuple | list):
        yield path, tree
    for key, child in children.items():
        yield from leaves(child, (*path, key))


def tree_map_with_path(change: Callable[[Path, Tensor], Any], tree: Any, path: Path = ()) -> Any:
    """Return `tree` with every tensor replaced. Containers in which nothing changed are shared."""
    return _map(change, tree, path)[0]


def _map(change: Callable[[Path, Tensor], Any], tree: Any, path: Path) -> tuple[Any, bool]:
    """Also tell whether anything changed, since torch's compiler cannot compare containers by identity."""
    if isinstance(tree, Tensor):
        result = change(path, tree)
        return result, result is not tree
    children, has_changed = {}, False
    for key, child in _children(tree).items():
        children[key], child_has_changed = _map(change, child, (*path, key))
        has_changed = has_changed or child_has_changed
    return (_rebuilt(tree, children) if has_changed else tree), has_changed


def are_close(one: Any, other: Any, tolerance: float) -> bool:
    """Whether two trees are the same, to within `tolerance` of each tensor's largest value."""
    first, second = dict(leaves(one)), dict(leaves(other))
    return first.keys() == second.keys() and all(_is_close(first[path], second[path], tolerance) for path in first)


def _is_close(one: Any, other: Any, tolerance: float) -> bool:
    if not (isinstance(one, Tensor) and isinstance(other, Tensor)):
        return one == other if isinstance(one, int | float | str) else type(one) is type(other)
    if one.shape != other.shape or not one.numel():
        return one.shape == other.shape
    # In slices, since comparing a large frame's maps at once takes more memory than the model's pass.
    count = max(1, one.numel() // 2**22)
    first, second = (each.detach().tensor_split(count, -1) if count > 1 else [each.detach()] for each in (one, other))
    limit = tolerance * max(float(each.float().nan_to_num(0, 0, 0).abs().max()) for each in second if each.numel())
    return all(
        torch.allclose(a.float(), b.float(), 0, limit, equal_nan=True) for a, b in zip(first, second, strict=True)
    )


def describe(tree: Any) -> str:
    """List the tensors in `tree` for an error message."""
    found = [f"{'.'.join(map(str, path)) or 'tensor'} {tuple(tensor.shape)}" for path, tensor in tensors(tree)]
    return ", ".join(found) or "no tensor"
