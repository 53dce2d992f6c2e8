"""The operation that makes a model's scores. Other scores put in there reach whatever the model derives from them."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

ACTIVATIONS = ("softmax", "log_softmax", "sigmoid")
_REARRANGING = (
    *("view", "reshape", "flatten", "squeeze", "unsqueeze", "permute", "transpose", "contiguous", "clone", "detach"),
    *("float", "to", "__getitem__", "interpolate", "mean", "adaptive_avg_pool2d", "dropout", "mul", "div"),
)


@dataclass(frozen=True)
class Tap:
    """One operation of a pass.

    Attributes:
        name: The torch function's name.
        ndim: That of its result.
        count: How many such operations came before it.
        parent: The operation that made its first argument.
    """

    name: str
    ndim: int
    count: int
    parent: Tap | None = None

    @property
    def producer_op(self) -> Tap:
        """The last operation up to this one that did more than rearrange, resize or scale."""
        tap = self
        while tap.name in _REARRANGING and tap.parent:
            tap = tap.parent
        return tap


def _key(function: Callable[..., Any], result: Any) -> tuple[str, int] | None:
    return (getattr(function, "__name__", ""), result.ndim) if isinstance(result, Tensor) else None


class OpRecorder(TorchFunctionMode):
    """Notes which operation made each tensor."""

    def __init__(self) -> None:
        super().__init__()
        self._counts: Counter[tuple[str, int]] = Counter()
        self._made: dict[int, tuple[weakref.ref[Tensor], Tap]] = {}

    def tap_of(self, tensor: Any) -> Tap | None:
        """The operation that made this tensor, or last changed it."""
        reference, tap = self._made.get(id(tensor), (None, None))
        return tap if reference and reference() is tensor else None

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if key := _key(function, result):
            in_place = key[0].startswith("__i") or (key[0].endswith("_") and not key[0].endswith("__"))
            if in_place or not self.tap_of(result):
                tap = Tap(*key, self._counts[key], self.tap_of(args[0]) if args else None)
                self._made[id(result)] = weakref.ref(result), tap
            self._counts[key] += 1
        return result


class OutputInjector(TorchFunctionMode):
    """Changes the result of one operation, counted from the start of the pass."""

    def __init__(self, tap: Tap, change: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.key, self.wait, self.change = (tap.name, tap.ndim), tap.count, change

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if _key(function, result) == self.key:
            self.wait -= 1
            if self.wait == -1:
                result.copy_(self.change(result))  # In place, so that views of it and `x += y` agree too.
        return result


class LastLinearRecorder(TorchFunctionMode):
    """Keeps the input, the weight and the bias of the last linear layer that gives so many channels."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.channels = channels
        self.last: list[Tensor | None] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if function is F.linear and result.shape[1:] == (self.channels,):
            named = dict(zip(("input", "weight", "bias"), args, strict=False)) | (kwargs or {})
            self.last = [named["input"], named["weight"], named.get("bias")]
        return result
