"""The one error type, and the checks of settings that raise it."""

import math
import warnings
from collections.abc import Collection
from numbers import Integral, Real


class AdaptationError(RuntimeError):
    """A mistake that prevents adaptation. The message names the cause and the remedy."""


def warn_once(message: str, warned: set[str]) -> None:
    """Warn, unless `message` is in `warned`, and add it there."""
    if message not in warned:
        warned.add(message)
        warnings.warn(message, stacklevel=3)


def check_range(name: str, value: object, low: float = 0, high: float = math.inf, *, optional: bool = False) -> None:
    """Require a finite number in [low, high]."""
    if value is None and optional:
        return
    if isinstance(value, bool) or not isinstance(value, Real) or not low <= float(value) <= high or value == math.inf:
        raise AdaptationError(f"{name}={value!r} is out of range: pass a finite number in [{low}, {high}].")


def check_count(name: str, value: object, low: int = 1, *, optional: bool = False) -> None:
    """Require a whole number of at least `low`."""
    if value is None and optional:
        return
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < low:
        raise AdaptationError(f"{name}={value!r} is out of range: pass a whole number of at least {low}.")


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    """Require one of `choices`."""
    if value not in list(choices):
        raise AdaptationError(f"Unknown {name} {value!r}: choose from {', '.join(map(repr, choices))}.")
