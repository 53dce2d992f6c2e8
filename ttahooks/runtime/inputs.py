"""The arguments of one call, and the images among them."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sized
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ttahooks import trees
from ttahooks.errors import AdaptationError

InputLocator = int | str | Callable[..., Tensor] | None
_IMAGE_NAMES = ("pixel_values", "images", "image")


@dataclass(frozen=True)
class Inputs:
    """Positional and keyword arguments.

    Attributes:
        tree: The arguments.
        path: Leads to the tensor that carries the samples, or to a list of images.
        ambiguous: Whether another tensor could be meant.
        row_paths: Tells which tensors have one row per sample, or None if the model cannot be run on some rows alone.
    """

    tree: tuple[tuple[Any, ...], dict[str, Any]]
    path: trees.Path | None
    ambiguous: bool = False
    row_paths: Callable[[], tuple[trees.Path, ...] | None] = field(default=lambda: None, repr=False)

    @classmethod
    def find(cls, args: tuple[Any, ...], kwargs: dict[str, Any], where: InputLocator, forward: Any) -> Inputs:
        """Locate the main tensor, and cut every tensor loose from the caller's graph and inference mode."""
        inputs = cls.locate(args, kwargs, where, forward)
        attached = {path: t for path, t in inputs.tensors.items() if t.requires_grad or t.is_inference()}
        return inputs.with_tensors({path: t.detach().clone() for path, t in attached.items()}) if attached else inputs

    @classmethod
    def locate(cls, args: tuple[Any, ...], kwargs: dict[str, Any], where: InputLocator, forward: Any) -> Inputs:
        """Locate the main tensor."""
        if where is None and len(args) == 1 and not kwargs and isinstance(args[0], Tensor) and args[0].ndim:
            return cls((args, kwargs), (0, 0))
        paths = _likely_paths((args, kwargs)) if where is None else [_stated_path((args, kwargs), where, forward)]
        return cls((args, kwargs), paths[0] if paths else None, len(paths) > 1)

    def copy_samples(self) -> Inputs:
        """The same call with copies of the samples, so that nothing that outlives it can alias the caller's buffers."""
        paths = [path for path in self.tensors if self.path in (path, path[:-1])]
        return self.with_tensors({path: self.tensors[path].clone() for path in paths})

    def copy_others(self) -> Inputs:
        """The same call with new containers, and copies of the tensors that `copy_samples` leaves."""
        if len(self.tree[0]) == 1 and not self.tree[1] and self.path == (0, 0) and self.main is not None:
            return self
        copies = [t if self.path in (path, path[:-1]) else t.clone() for path, t in self.tensors.items()]
        return replace(self, tree=trees.flatten(self.tree)[1](copies))

    @cached_property
    def tensors(self) -> dict[trees.Path, Tensor]:
        """Every tensor among the arguments."""
        args, kwargs = self.tree
        if len(args) == 1 and not kwargs and isinstance(args[0], Tensor):
            return {(0, 0): args[0]}
        return dict(trees.tensors(self.tree))

    @cached_property
    def main(self) -> Tensor | None:
        """The tensor that carries the samples, images or not."""
        return self.tensors.get(self.path) if self.path else None

    @cached_property
    def parts(self) -> list[Tensor]:
        """The main tensor, or each image of a list as a batch of one. Images have their channels first."""
        if self.main is not None:
            return [self.main.movedim(-1, 1) if self.channels_last else self.main]
        return [tensor[None] for path, tensor in self.tensors.items() if path[:-1] == self.path]

    @cached_property
    def size(self) -> int:
        """The number of samples: the length of the main tensor, or else of the first argument."""
        if self.parts:
            return sum(part.shape[0] for part in self.parts)
        first = next(iter([*self.tree[0], *self.tree[1].values()]), None)
        return len(first) if isinstance(first, Sized) and not isinstance(first, Tensor) else 1

    @cached_property
    def channels_last(self) -> bool:
        """Whether the main tensor is evidently (N, H, W, C) or (N, D, H, W, C)."""
        return self.main is not None and has_channels_last(self.main)

    @property
    def has_pixels(self) -> bool:
        """Whether the samples are images or volumes, in one tensor or in a list."""
        return bool(self.parts) and not self.ambiguous and self.parts[0].ndim in (4, 5)

    @property
    def has_images(self) -> bool:
        """Whether they are so in one tensor."""
        return self.has_pixels and self.main is not None

    @property
    def images(self) -> Tensor:
        """The main tensor as (N, C, H, W) or (N, C, D, H, W)."""
        self.check_images()
        return self.parts[0]

    def check_images(self) -> None:
        """Raise `AdaptationError` unless the samples are images or volumes in one tensor."""
        if not self.has_images:
            raise AdaptationError(
                f"This recipe draws views, but cannot find the images: it needs one (N, C, H, W) tensor and got "
                f"{trees.describe(self.tree[0] + ((self.tree[1],) if self.tree[1] else ()))}. Name the argument with "
                "inputs=, pass augment= for other signals, or use a recipe that accepts any input, such as 'tent'."
            )

    def movable(self, dense: bool) -> bool:
        """Whether no other argument could be tied to the pixels' places, as a depth map, a mask or a point is."""
        others = (t for path, t in self.tensors.items() if path != self.path and path[-1] != "labels")
        return all(tensor.ndim < (2 if dense else 3) for tensor in others)

    @property
    def rows(self) -> list[Tensor]:
        """The tensors that have one row per sample. Empty if the model cannot be run on some rows alone."""
        return [self.tensors[path] for path in self.row_paths() or ()]

    def with_rows(self, rows: list[Tensor]) -> Inputs:
        """The same call for other samples."""
        if not (paths := self.row_paths()):
            raise AdaptationError(
                "This recipe runs the model on some of a batch's samples, but a trial showed that this model then "
                "gives other rows, or fails. Use 'auto' or 'tent', which can run each batch whole."
            )
        return self.with_tensors(dict(zip(paths, rows, strict=True)))

    def select(self, index: Tensor | slice) -> Inputs:
        """The same call for some of its samples."""
        return self.with_rows([tensor[index] for tensor in self.rows])

    def with_main(self, main: Tensor) -> Inputs:
        """The same call with another main tensor."""
        return self.with_tensors({self.path: main})

    def with_images(self, images: Tensor) -> Inputs:
        """The same call with other images, given as `images` gives them."""
        return self.with_parts([images])

    def with_parts(self, parts: list[Tensor]) -> Inputs:
        """The same call with other `parts`."""
        if self.main is not None:
            return self.with_main(parts[0].movedim(1, -1).contiguous() if self.channels_last else parts[0])
        paths = [path for path in self.tensors if path[:-1] == self.path]
        return self.with_tensors({path: part[0] for path, part in zip(paths, parts, strict=True)})

    def filtered(self, function: Callable[[Tensor], Tensor]) -> Inputs:
        """The same call with a function applied to the images. Padding under a `pixel_mask` stays as it is."""
        parts = [function(part) for part in self.parts]
        mask = self.tree[1].get("pixel_mask")
        if isinstance(mask, Tensor) and mask.shape[1:] == parts[0].shape[2:]:
            parts = [torch.where(mask[:, None].bool(), parts[0], self.parts[0])]
        return self.with_parts(parts)

    def with_tensors(self, new: dict[Any, Tensor]) -> Inputs:
        """The same call with other tensors at these paths."""
        args, kwargs = self.tree
        if len(args) == 1 and not kwargs and (0, 0) in new:  # The usual call, which needs no walk.
            return Inputs(((new[0, 0],), {}), self.path, self.ambiguous, self.row_paths)
        return replace(self, tree=trees.tree_map_with_path(lambda path, old: new.get(path, old), self.tree))


def has_channels_last(tensor: Tensor) -> bool:
    """Whether a tensor is evidently (N, H, W, C) or (N, D, H, W, C)."""
    return tensor.ndim in (4, 5) and tensor.shape[1] > 4 >= tensor.shape[-1] != tensor.shape[-2]


def _likely_paths(tree: Any) -> list[trees.Path]:
    tensors = dict(trees.tensors(tree))
    # A three-dimensional entry of a list is one image, whose rows would be its channels.
    singles = {path: None for path, t in tensors.items() if t.ndim == 3 and len(path) > 2 and isinstance(path[-1], int)}
    found = {path: tensor for path, tensor in tensors.items() if tensor.ndim and path not in singles}
    floating = [path for path, tensor in found.items() if tensor.is_floating_point()]
    return _find_images(found, floating) or _find_image_lists(tensors, singles) or floating or list(found)


def _find_image_lists(tensors: dict[trees.Path, Tensor], singles: dict[trees.Path, None]) -> list[trees.Path]:
    return [path for path in dict.fromkeys(path[:-1] for path in singles) if _lists_images(tensors, path)]


def _find_images(found: dict[trees.Path, Tensor], floating: list[trees.Path]) -> list[trees.Path]:
    named = [path for path in found if path[-1] in _IMAGE_NAMES]
    return named or [path for path in floating if found[path].ndim == 4] or [p for p in floating if found[p].ndim == 5]


def _lists_images(tensors: dict[trees.Path, Tensor], path: trees.Path) -> bool:
    entries = [tensor for inner, tensor in tensors.items() if inner[:-1] == path]
    return bool(entries) and all(tensor.ndim == 3 and len(tensor) == len(entries[0]) <= 4 for tensor in entries)


def _stated_path(tree: Any, where: InputLocator, forward: Any) -> trees.Path:
    args, kwargs = tree
    found = dict(trees.tensors(tree))
    if callable(where):
        chosen = where(*args, **kwargs)
        paths = [path for path, tensor in found.items() if tensor is chosen]
    else:
        # A name and a position mean the same argument however the caller passes it.
        names = list(inspect.signature(forward).parameters)
        same: list[tuple[Any, Any]] = [alias for alias in enumerate(names) if where in alias] or [(where, where)]
        paths = [path for path in ((0, same[0][0]), (1, same[0][1])) if path in found or _lists_images(found, path)]
        paths = paths or [path for path in found if isinstance(where, str) and path[-1] == where]
    if not paths:
        raise AdaptationError(
            f"inputs={where!r} does not point at a tensor of this call (positional: {trees.describe(args)}; keyword: "
            f"{trees.describe(kwargs)}). Pass the images' position, name or key, or a function that picks them."
        )
    return paths[0]
