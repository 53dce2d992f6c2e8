"""The figures of a report. They need the `plot` extra."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ttahooks.evaluation.comparison import Trace, compute_class_gains
from ttahooks.evaluation.text import escape_cell

if TYPE_CHECKING:
    from matplotlib.figure import Figure

GAIN_POINT_COUNT, MIN_POINT_SAMPLES, MAX_TICK_COUNT = 50, 20, 30
Pairs = Mapping[str, tuple[Trace, Trace]]


def _create_axes() -> Any:
    from matplotlib.figure import Figure

    axes = Figure(figsize=(9, 4), layout="constrained").subplots()
    axes.grid(alpha=0.3)
    return axes


def _label_ticks(axes: Any, names: Sequence[str]) -> None:
    stride = 1 + len(names) // MAX_TICK_COUNT
    labels = [escape_cell(name) for name in names[::stride]]
    axes.set_xticks(range(0, len(names), stride), labels, rotation=40, ha="right", parse_math=False)


def _finish_figure(axes: Any, handles: dict[str, Any], y_label: str, path: str | Path | None) -> Figure:
    axes.set_ylabel(y_label, parse_math=False)
    legend = axes.figure.legend(handles.values(), [escape_cell(name) for name in handles], loc="outside right upper")
    for text in legend.get_texts():
        text.set_parse_math(False)
    if path is not None:
        axes.figure.savefig(Path(path).expanduser())
    return axes.figure


def plot_scores(scores: Mapping[str, list[float]], domains: list[str], title: str, path: str | Path | None) -> Figure:
    """Draw each recipe's score by domain."""
    axes = _create_axes()
    lines = {name: axes.plot(values, marker="o", markersize=4)[0] for name, values in scores.items()}
    _label_ticks(axes, domains)
    return _finish_figure(axes, lines, title, path)


def plot_gains(pairs: Pairs, path: str | Path | None) -> Figure:
    """Draw each recipe's gain in accuracy over consecutive groups of samples, averaged over the seeds."""
    axes, lines = _create_axes(), {}
    for name, (adapted, source) in pairs.items():
        gains = 100 * (np.array(adapted.accuracies) - np.array(source.accuracies))
        positions = np.array(adapted.positions) if len(adapted.positions) == len(gains) else np.arange(len(gains))
        order = [index for index in positions.argsort(kind="stable") if np.isfinite(gains[index])]
        groups = np.array_split(order, max(1, min(GAIN_POINT_COUNT, len(order) // MIN_POINT_SAMPLES)))
        lines[name] = axes.plot(*([each[rows].mean() for rows in groups] for each in (positions, gains)), marker=".")[0]
    axes.axhline(0, color="black", linewidth=0.8)
    axes.set_xlabel("sample")
    return _finish_figure(axes, lines, "gain in accuracy (points)", path)


def plot_class_gains(pairs: Pairs, path: str | Path | None) -> Figure:
    """Draw each recipe's gain in recall by class, from the first recipe's worst class to its best."""
    axes, gains, width = (
        _create_axes(),
        {name: compute_class_gains(*pair) for name, pair in pairs.items()},
        0.8 / len(pairs),
    )
    first = next(iter(gains.values()))
    classes = sorted(first, key=first.__getitem__)
    bars = {
        name: axes.bar(
            np.arange(len(classes)) - 0.4 + width * (index + 0.5), [each.get(label, 0) for label in classes], width
        )
        for index, (name, each) in enumerate(gains.items())
    }
    _label_ticks(axes, list(map(str, classes)))
    axes.set_xlabel("class")
    return _finish_figure(axes, bars, "gain in recall (points)", path)
