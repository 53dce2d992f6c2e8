"""Checking and resolving the arguments of `evaluate`."""

import tempfile
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import Any

from torch import nn

from ttahooks.api import adapt
from ttahooks.errors import AdaptationError, check_choice, check_count
from ttahooks.evaluation.scoring import METRICS, MetricOptions
from ttahooks.protocol import Piece
from ttahooks.recipes.recipe import Recipe


@dataclass(frozen=True)
class Run:
    """One column of the report.

    Attributes:
        label: Its heading.
        arguments: Those of `adapt`.
        batch_size: For datasets and tensors.
        is_reset: Whether it is reset at every domain.
    """

    label: str
    arguments: dict[str, Any]
    batch_size: int | None
    is_reset: bool

    @property
    def is_source(self) -> bool:
        """Whether it is the unadapted model."""
        return not Recipe(self.arguments.get("recipe", "auto")).pieces()


def resolve_runs(
    model: nn.Module, recipes: Any, options: dict[str, Any], batch_size: int | None, reset: Collection[str]
) -> list[Run]:
    """Return a run for each recipe. A mistake in the last does not wait for the first to finish."""
    labelled, reset, runs = _label_recipes(recipes), [reset] if isinstance(reset, str) else reset, []
    for label in reset:
        check_choice("label in reset=:", label, labelled)
    for label, own in labelled.items():
        arguments = options | own
        size = arguments.pop("batch_size", batch_size)
        check_count("batch_size", size, optional=True)
        if arguments.get("keep"):
            raise AdaptationError("evaluate leaves the model as it was: drop keep=True, or call adapt yourself.")
        adapt(model, **arguments)
        runs.append(Run(label, arguments, size, label in reset))
    return runs


def resolve_metrics(metric: Any, ignore_index: Any, class_map: Any) -> list[MetricOptions]:
    """Return the options of each metric."""
    metrics = list(metric) if isinstance(metric, list | tuple) else [metric]
    if not metrics:
        raise AdaptationError(f"metric= is an empty list: pass some of {', '.join(METRICS)}, or None.")
    for each in metrics:
        if not (each is None or callable(each)):
            check_choice("metric", each, METRICS)
    return [MetricOptions(each, _parse_ignored_labels(ignore_index), class_map) for each in metrics]


def _parse_ignored_labels(ignore_index: Any) -> tuple[int, ...]:
    ignore_index = ignore_index.tolist() if hasattr(ignore_index, "tolist") else ignore_index
    labels = (
        () if ignore_index is None else tuple(ignore_index) if isinstance(ignore_index, Iterable) else (ignore_index,)
    )
    if not all(isinstance(label, Integral) for label in labels):
        raise AdaptationError(f"ignore_index={ignore_index!r} is not a label: pass an integer, or a list of them.")
    return labels


def check_writable(path: Path) -> None:
    """Require that a report can be saved at `path`."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise AdaptationError(f"save={str(path)!r} cannot be written ({error}): pass another path.") from error


def resolve_seeds(seeds: int | Sequence[int] | None, first: int) -> Sequence[int | None]:
    """Return each run's seed. None stands for one run in the order given."""
    if isinstance(seeds, Sequence) and seeds:
        for seed in seeds:
            check_count("seed", seed, 0)
        return seeds
    check_count("seeds", seeds, optional=True)
    return [None] if seeds is None else range(first, first + int(seeds))  # type: ignore[arg-type]


def _label_recipes(recipes: Any) -> dict[str, dict[str, Any]]:
    if not isinstance(recipes, Mapping):
        listed = list(recipes) if isinstance(recipes, Iterable) and not isinstance(recipes, str) else [recipes]
        recipes, counts = {}, Counter[str]()
        for item in [listed] if any(isinstance(item, Piece) for item in listed) else listed:
            label = item if isinstance(item, str) else repr(Recipe(item))
            # Recipes that differ in a piece's attributes or in a function may print alike.
            counts[label] = 1 if isinstance(item, str) else counts[label] + 1
            recipes[label if counts[label] == 1 else f"{label} #{counts[label]}"] = item
    if not recipes:
        raise AdaptationError("There is no recipe to evaluate: pass some, such as ['source', 'auto'].")
    return {label: dict(item) if isinstance(item, Mapping) else {"recipe": item} for label, item in recipes.items()}
