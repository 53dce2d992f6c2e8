"""Immutable recipes and their variations."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from ttahooks.control.controller import Controller
from ttahooks.errors import AdaptationError, check_choice, check_count
from ttahooks.guard import guard_pieces
from ttahooks.pieces.keeping import KeepStatistics
from ttahooks.pieces.schedule import Episodic, Repeat
from ttahooks.protocol import Capability, Piece, Task
from ttahooks.recipes.catalog import CATALOG
from ttahooks.recipes.defaults import Training

_SCORING = ("review", "predict", "batches", "weigh", "loss", "output")
_TRAINING = ("params", "lr", "optimizer")


@dataclass(frozen=True, init=False, repr=False, eq=False)
class Recipe:
    """A method: a name with options, or a list of pieces. Its methods return changed copies.

    Example:
        ```python
        recipe = ttahooks.Recipe("cotta", views=4).replace(ttahooks.StochasticRestore, ttahooks.LwF())
        ```

    Args:
        base: A name, a list of pieces, or another recipe.
        **options: Options of a named recipe.

    Raises:
        AdaptationError: For an unknown name or option, or a value out of range.
    """

    base: str | tuple[Piece, ...]
    _options: dict[str, Any]
    _edits: tuple[tuple[type[Piece] | None, tuple[Piece, ...]], ...]

    def __init__(self, base: str | Recipe | Iterable[Piece], **options: Any) -> None:
        edits = base._edits if isinstance(base, Recipe) else ()
        if isinstance(base, Recipe):
            options, base = base._options | options, base.base
        if isinstance(base, str):
            check_choice("recipe", base, CATALOG)
            for option in options:
                check_choice(f"option of the recipe {base!r}:", option, _options_of(CATALOG[base]) or ["no options"])
        elif options:
            raise AdaptationError(
                f"{', '.join(options)}: options belong to named recipes. With a list, give each setting to its piece."
            )
        vars(self).update(base=base if isinstance(base, str) else _checked(base), _options=options, _edits=edits)
        self.pieces()  # Their constructors check the values.

    @staticmethod
    def names() -> list[str]:
        """The named recipes."""
        return list(CATALOG)

    def pieces(self, task: Task | None = None) -> list[Piece]:
        """Fresh pieces for a task, by default ten classes, without the guard."""
        pieces = _named(self.base, task or Task(), self._options) if isinstance(self.base, str) else list(self.base)
        for kind, new in self._edits:
            if kind is None:
                pieces += new
            else:
                pieces = [each for piece in pieces for each in (new if type(piece) is kind else (piece,))]
        if self.base == "auto" and task and not task.scores:
            pieces = _drop_update_pieces(pieces)
        return [copy.copy(piece) for piece in pieces]

    def defaults(self, task: Task) -> list[Piece]:
        """The pieces of this recipe's name, with no option set and nothing edited."""
        required = {key: value for key, value in self._options.items() if key == "clean"}
        return _named(self.base, task, required) if isinstance(self.base, str) else []

    def needs_scores(self) -> bool:
        """Whether it cannot work without class scores."""
        pieces = self.pieces(Task(output="other"))
        return any(any(map(p.takes_part, _SCORING)) if p.needs_scores is None else p.needs_scores for p in pieces)

    def without(self, *kinds: type[Piece]) -> Recipe:
        """Drop the pieces of these classes."""
        return self._edited(kinds[0], ()).without(*kinds[1:]) if kinds else self

    def replace(self, old: type[Piece] | Piece | None = None, *new: Piece, **options: Any) -> Recipe:
        """Put `new` in the place of the class `old`, or a piece in the place of its own class, or change options."""
        recipe = Recipe(self, **options)
        if isinstance(old, Piece):
            return recipe._edited(type(old), new or (old,))
        return recipe if old is None else recipe._edited(old, new)

    def plus(self, *pieces: Piece) -> Recipe:
        """Append pieces."""
        return self._edited(None, pieces)

    def _edited(self, kind: type[Piece] | None, new: Iterable[Piece]) -> Recipe:
        present = [type(piece) for piece in self.pieces()]
        if kind is not None and kind not in present:
            raise AdaptationError(
                f"{self!r} has no {getattr(kind, '__name__', kind)}. Pass one of its classes: "
                f"{', '.join(each.__name__ for each in present)}."
            )
        recipe = Recipe(self)
        vars(recipe).update(_edits=(*self._edits, (kind, _checked(new))))
        return recipe

    def __repr__(self) -> str:
        base = self.base if isinstance(self.base, str) else list(self.base)
        options = "".join(f", {key}={'...' if key == 'clean' else repr(value)}" for key, value in self._options.items())
        text = f"Recipe({base!r}{options})"
        for kind, new in self._edits:
            method = "plus" if kind is None else "replace" if new else "without"
            text += f".{method}({', '.join(([kind.__name__] if kind else []) + [repr(piece) for piece in new])})"
        return text


def _drop_update_pieces(pieces: list[Piece]) -> list[Piece]:
    """Where `auto` does not learn, added pieces have no update to act on. An added loss still raises."""
    if any("optimizer" in piece.provides for piece in pieces):
        return pieces
    return [piece for piece in pieces if "optimizer" not in piece.requires or "loss" in piece.provides]


def build_pieces(recipe: Recipe, task: Task, *, guard: bool, keep: bool) -> list[Piece]:
    """A recipe's pieces, followed by those that `adapt`'s own arguments ask for."""
    pieces = recipe.pieces(task)
    if not pieces:
        return []
    present = {type(piece) for piece in pieces}
    guards = [piece for piece in guard_pieces() if guard and type(piece) not in present]
    if Controller not in present and any(Capability.STREAM_SIGNALS in piece.requires for piece in [*pieces, *guards]):
        pieces = [Controller(), *pieces]
    # Optional pieces observe, so they go last and see what the guard decided.
    return sorted([*pieces, *guards, *([KeepStatistics()] if keep else [])], key=lambda piece: piece.optional)


def _options_of(function: Callable[..., list[Piece]]) -> list[str]:
    parameters = inspect.signature(function).parameters
    own = [name for name, parameter in parameters.items() if parameter.kind is parameter.KEYWORD_ONLY]
    return own + ([*_TRAINING, "episodic", "updates"] if "training" in parameters else [])


def _named(name: str, task: Task, given: Mapping[str, Any]) -> list[Piece]:
    function = CATALOG[name]
    options = {key: value for key, value in given.items() if value is not None}
    episodic, updates = options.pop("episodic", False), options.pop("updates", 1)
    check_choice("episodic", episodic, [False, True])
    check_count("updates", updates)
    if name == "auto" and not task.scores:  # It does not learn then.
        episodic, updates = False, 1
    if "training" in inspect.signature(function).parameters:
        params, lr, optimizer = (options.pop(key, None) for key in _TRAINING)
        options["training"] = Training(params, lr, optimizer, episodic or updates > 1)
    return [
        *([Episodic()] if episodic else []),
        *function(task, **options),
        *([Repeat(updates)] if updates > 1 else []),
    ]


def _checked(pieces: Any) -> tuple[Piece, ...]:
    if not isinstance(pieces, Iterable):
        raise AdaptationError(
            f"{pieces!r} is not a recipe: pass a list of pieces, a Recipe, or one of {list(CATALOG)}."
        )
    pieces = list(pieces)
    for piece in pieces:
        if isinstance(piece, type) and issubclass(piece, Piece):
            raise AdaptationError(f"{piece.__name__} is a class: write {piece.__name__}() to make a piece.")
        if not isinstance(piece, Piece):
            raise AdaptationError(f"{piece!r} is not a piece: derive it from ttahooks.Piece.")
    return tuple(copy.copy(piece) for piece in pieces)
