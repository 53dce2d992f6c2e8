"""The results of an evaluation, as tables, files and a plot."""

from __future__ import annotations

import csv
import html
import json
from collections import Counter
from dataclasses import asdict, astuple, dataclass, field, fields
from math import isfinite, isnan, nan
from pathlib import Path
from statistics import fmean, stdev
from typing import TYPE_CHECKING, Any

from tabulate import tabulate

from ttahooks.errors import AdaptationError, check_choice
from ttahooks.evaluation import plots
from ttahooks.evaluation.comparison import Comparison, Trace, compare_traces, pair_traces
from ttahooks.evaluation.scoring import METRICS
from ttahooks.evaluation.text import escape_cell, escape_csv_formula

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class Result:
    """One recipe on one domain.

    Attributes:
        recipe: The recipe's label.
        round: Counted from 1.
        domain: The domain's name.
        metric: Its name, such as `"error"` or `"mIoU"`.
        value: In percent, unless the metric is your own.
        images: How many were scored.
        ms_per_image: The time spent in the model's calls, adaptation included.
        seed: The run's seed.
        batch_size: The largest batch.
        reset: Whether the adaptation was reset before this domain.
        guard: Whether the guard was on.
        shuffled: Whether the seed changed the order of the samples.
    """

    recipe: str
    round: int
    domain: str
    metric: str
    value: float
    images: int
    ms_per_image: float
    seed: int = 0
    batch_size: int = 0
    reset: bool = False
    guard: bool = True
    shuffled: bool = False


def check_report_path(path: str | Path) -> Path:
    """Require a format that `Report.save` writes."""
    check_choice("report format", Path(path).suffix.lower(), [".csv", ".json"])
    return Path(path).expanduser()


@dataclass(repr=False)
class Report:
    """What `evaluate` returns. It prints as `table` with `comparison_table`, in a notebook too.

    Attributes:
        results: In the order measured.
        interrupted: Whether the run ended early, so that only finished domains are here.
        baseline: The label of the `"source"` recipe, if the run had one.
        traces: By recipe, what `compare` needs of each sample.
    """

    results: list[Result] = field(default_factory=list)
    interrupted: bool = False
    baseline: str | None = None
    traces: dict[str, list[Trace]] = field(default_factory=dict, compare=False)

    def mean(self, recipe: str, round: int | None = None, metric: str | None = None) -> float:
        """A recipe's mean over the seeds and the domains of one round, or of all. `metric` is the first by default."""
        reports = self._split_by_metric()
        check_choice("metric", metric, [*reports, None])
        columns = next(iter(reports.values()), self)._columns() if metric is None else reports[metric]._columns()
        check_choice("recipe", recipe, columns)
        return _compute_mean([result for result in columns[recipe] if round in (None, result.round)])

    def table(self, style: str = "simple") -> str:
        """A row per domain and a column per recipe, and the protocol below. Several seeds give mean ± deviation.

        Args:
            style: Any of `tabulate`'s, such as `"pipe"` or `"latex"`.
        """
        if not self.results:
            return "No domain was finished."
        return self._join_tables(self._format_score_tables(style), style)

    def compare(self, recipe: str) -> Comparison:
        """Return what a recipe fixed and broke against `"source"`, with its calibration error and its latency."""
        check_choice("recipe", recipe, self.traces)
        return compare_traces(recipe, self.traces[recipe], self.traces.get(self.baseline or "", []))

    def comparison_table(self, style: str = "simple") -> str:
        """`compare` for every recipe. A row that no recipe has a basis for is left out, and other such cells are n/a.

        Args:
            style: As for `table`.
        """
        columns = [_describe_comparison(self.compare(recipe)) for recipe in self.traces]
        rows = [
            [name, *(each[name] or "n/a" for each in columns)]
            for name in (columns or [{}])[0]
            if any(each[name] for each in columns)
        ]
        return _tabulate(
            [f"against {self.baseline}" if self.baseline else "no source to compare", *self.traces], rows, style
        )

    def _format_score_tables(self, style: str) -> list[str]:
        return [report._format_table(style) for report in self._split_by_metric().values()]

    def _join_tables(self, parts: list[str], style: str) -> str:
        tables = "\n\n".join(parts)
        if "html" in style:
            return f"{tables}\n<p>{html.escape(escape_cell(self.protocol, style))}</p>"
        return f"{tables}\n\n{'% ' * style.startswith('latex')}{escape_cell(self.protocol, style)}"

    def _split_by_metric(self) -> dict[str, Report]:
        """One report for each metric of a collection. Domains that each have a metric of their own stay together."""
        counts = Counter((r.recipe, r.round, r.domain, r.seed) for r in self.results)
        metrics = dict.fromkeys(result.metric for result in self.results)
        if max(counts.values(), default=1) == 1:
            return dict.fromkeys(list(metrics)[:1], self)
        return {name: Report([r for r in self.results if r.metric == name], self.interrupted) for name in metrics}

    def _format_table(self, style: str) -> str:
        grids = {name: _grid(results) for name, results in self._columns().items()}
        longest = max((run for grid in grids.values() for run in grid), key=len)
        rows = [
            [name, *(_cell(_list_values(grid, index), self._digits) for grid in grids.values())]
            for index, name in enumerate(_names(longest))
        ]
        # A mean over fewer domains would not be comparable.
        means = ([_compute_mean(run) for run in grid if len(run) == len(longest)] for grid in grids.values())
        rows.append(["mean", *(_cell(each, self._digits) for each in means)])
        costs = (fmean([r.ms_per_image for r in c], [r.images for r in c]) for c in self._columns().values())
        rows.append(["ms per image", *(f"{cost:.1f}" for cost in costs)])
        return _tabulate([self._title + ", interrupted" * self.interrupted, *grids], rows, style)

    @property
    def protocol(self) -> str:
        """How it was measured: the resets, batch size, seeds, guard and image count."""

        def listed(values: Any) -> str:
            return ", ".join(map(str, dict.fromkeys(values)))

        results = self.results
        reset, bare = listed(r.recipe for r in results if r.reset), listed(r.recipe for r in results if not r.guard)
        order = "Order: shuffled for each seed; labels in runs stay so. " * any(r.shuffled for r in results)
        return (
            f"{order}Images a domain: {listed(r.images for r in results)}. "
            f"Batch size: {listed(r.batch_size for r in results)}. "
            f"Seeds: {listed(r.seed for r in results)}. Resets: {f'at each domain for {reset}' if reset else 'none'}. "
            f"Guard: {f'off for {bare}' if bare else 'on'}."
        )

    @property
    def _title(self) -> str:
        return self.results[0].metric + " (%)" * (self.results[0].metric in METRICS)

    @property
    def _digits(self) -> str:
        return ".1f" if self.results[0].metric in METRICS else ".4g"

    def save(self, path: str | Path) -> None:
        """Write a `.csv` or `.json` file. An earlier one is replaced only once the new one is whole.

        In a `.csv`, a name that a spreadsheet would take for a formula starts with an apostrophe.
        """
        path = check_report_path(path)
        path.parent.mkdir(parents=True, exist_ok=True)
        draft, as_json = path.with_name(f"{path.name}.part"), path.suffix.lower() == ".json"
        # Spreadsheets need the byte order mark to read accents.
        plain = as_json or all(f"{r.recipe}{r.domain}{r.metric}".isascii() for r in self.results)
        with draft.open("w", newline="", encoding="utf-8" if plain else "utf-8-sig", errors="backslashreplace") as file:
            if as_json:
                rows = [asdict(r) | ({} if isfinite(r.value) else {"value": None}) for r in self.results]
                comparisons = [asdict(self.compare(recipe)) for recipe in self.traces]
                json.dump(
                    {"results": rows, "comparisons": comparisons, "interrupted": self.interrupted}, file, indent=1
                )
            else:
                writer = csv.writer(file)
                writer.writerow(column.name for column in fields(Result))
                writer.writerows(map(escape_csv_formula, astuple(result)) for result in self.results)
        draft.replace(path)

    def plot(self, path: str | Path | None = None) -> Figure:
        """Draw each recipe's score over time, and save the picture if given a path. Needs the `plot` extra."""
        grids = {
            name: _grid(each) for name, each in next(iter(self._split_by_metric().values()), self)._columns().items()
        }
        if not grids:
            raise AdaptationError("There is nothing to plot: no domain was finished.")
        scores = {
            name: [fmean(_list_values(grid, index)) for index in range(len(grid[0]))] for name, grid in grids.items()
        }
        return plots.plot_scores(scores, _names(max((grid[0] for grid in grids.values()), key=len)), self._title, path)

    def plot_gain(self, path: str | Path | None = None) -> Figure:
        """Draw each recipe's gain in accuracy over `"source"` along the stream, likewise."""
        return plots.plot_gains(self._pair_with_baseline(), path)

    def plot_class_gain(self, path: str | Path | None = None) -> Figure:
        """Draw each recipe's gain in recall over `"source"` by class, likewise."""
        return plots.plot_class_gains(self._pair_with_baseline(), path)

    def _pair_with_baseline(self) -> plots.Pairs:
        baseline = self.traces.get(self.baseline or "", [])
        pairs = {
            name: pair
            for name, traces in self.traces.items()
            if name != self.baseline and (pair := pair_traces(traces, baseline))
        }
        if not pairs:
            raise AdaptationError(
                "A gain needs class scores from 'source' and another recipe: evaluate both with a built-in metric."
            )
        return pairs

    def _format_all_tables(self, style: str) -> str:
        if not (self.results and self.traces):
            return self.table(style)
        return self._join_tables([*self._format_score_tables(style), self.comparison_table(style)], style)

    def __repr__(self) -> str:
        return self._format_all_tables("simple")

    def _repr_html_(self) -> str:
        return self._format_all_tables("html")

    def _columns(self) -> dict[str, list[Result]]:
        columns: dict[str, list[Result]] = {}
        for result in self.results:
            columns.setdefault(result.recipe, []).append(result)
        return columns


def _tabulate(header: list[str], rows: list[list[str]], style: str) -> str:
    header, *rows = ([escape_cell(cell, style) for cell in row] for row in (header, *rows))
    return tabulate(
        rows, header, style, disable_numparse=True, colalign=["left", *["right"] * (len(header) - 1)] if rows else None
    )


def _describe_comparison(each: Comparison) -> dict[str, str | None]:
    has_gain = each.gain_interval is not None
    return {
        "fixed": None if each.fixed is None else str(each.fixed),
        "broken": None if each.broken is None else str(each.broken),
        "gain (points)": f"{each.gain:.1f}" if has_gain else None,
        "90% interval": each.gain_interval and "{:.1f} to {:.1f}".format(*each.gain_interval),
        "worst class: gain": f"{each.worst_class}: {each.worst_class_gain:.1f}" if has_gain else None,
        "calibration error (points)": None if each.calibration_error is None else f"{each.calibration_error:.1f}",
        "ms per call: p50, p95, p99": ", ".join(f"{value:.1f}" for value in each.latency_ms),
    }


def _list_values(grid: list[list[Result]], index: int) -> list[float]:
    """Return each seed's value for one domain."""
    return [run[index].value for run in grid if index < len(run)]


def _compute_mean(results: list[Result]) -> float:
    """A built-in metric is NaN only in a domain without ground truth, which does not count."""
    return fmean([r.value for r in results if not (isnan(r.value) and r.metric in METRICS)] or [nan])


def _names(results: list[Result]) -> list[str]:
    return [f"{r.domain}, round {r.round}" if results[-1].round > 1 else r.domain for r in results]


def _grid(results: list[Result]) -> list[list[Result]]:
    """A recipe's results, seed by seed."""
    return [[r for r in results if r.seed == seed] for seed in dict.fromkeys(r.seed for r in results)]


def _cell(values: list[float], digits: str) -> str:
    if len(values) < 2:
        return f"{values[0]:{digits}}" if values else "-"
    return f"{fmean(values):{digits}} ± {stdev(values) if all(map(isfinite, values)) else nan:{digits}}"
