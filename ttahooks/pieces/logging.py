"""Pieces that report each call's metrics."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from ttahooks.protocol import AdaptationError, Health, Piece, Step
from ttahooks.tools import check_count

_MOST_ROWS = 10_000


def _report(step: Step, every: int, send: Callable[[dict[str, float]], object]) -> None:
    context = step.context
    if context.steps % every == 0:
        metrics = {**step.call.metrics, "distance": context.weights.distance()}
        metrics |= {f"health/{key}": value for key, value in Health.of(step).list_metrics().items()}
        send({"step": context.steps, **{name: float(value) for name, value in metrics.items()}})


@dataclass(eq=False)
class Log(Piece):
    """Passes the metrics to a function, with `step`, the student's `distance` from the source, and `Health`.

    That costs a pass of the source over the samples since the last report, up to 256.
    Reports of a named stream have its key as `stream`.

    Args:
        function: Gets a dict of numbers.
        every: The interval in calls.
    """

    function: Callable[[dict[str, Any]], object]
    _: KW_ONLY
    every: int = 1

    optional = True

    def __post_init__(self) -> None:
        check_count("every", self.every)
        if not callable(self.function):
            raise AdaptationError("Log needs a function that takes a dict of numbers, such as print.")

    def finish(self, step: Step) -> None:
        key = self.context.stream_key
        _report(step, self.every, lambda metrics: self.function(metrics if key is None else {"stream": key} | metrics))


@dataclass(eq=False)
class WandbLog(Piece):
    """Logs what `Log` does to your wandb run, against an axis of its own.

    It never starts or finishes the run, and leaves the run's own step where it is. wandb therefore writes the latest
    metrics with each row that you log. A named stream's appear under `<prefix>/<key>`. Every call's metrics arrive on
    exit, as the table `<prefix>/history` with a `stream` column. It is thinned out beyond 10,000 rows of a stream.

    Args:
        run: What `wandb.init` returned.
        prefix: The section in which the metrics appear.
        every: The interval in calls.
        commit: True writes a row per call, which advances the run's step. For runs that log nothing else.
    """

    run: Any = field(repr=False)
    _: KW_ONLY
    prefix: str = "tta"
    every: int = 1
    commit: bool = False

    optional = True

    def __post_init__(self) -> None:
        check_count("every", self.every)
        if not hasattr(self.run, "define_metric"):
            raise AdaptationError("WandbLog needs your run: pass what wandb.init() returned.")

    def setup(self) -> None:
        key = self.context.stream_key
        # It outlasts this copy of the piece, which ends when its stream is dropped, loaded or restarted.
        self.history: _History = self.context.shared.setdefault((WandbLog, id(self.run), self.prefix), _History())
        self.section = self.prefix if key is None else f"{self.prefix}/{re.sub(r'[^\w.-]', '_', str(key))}"
        self.run.define_metric(f"{self.section}/*", step_metric=f"{self.section}/step")

    def finish(self, step: Step) -> None:
        _report(step, self.every, self._send)

    def _send(self, metrics: dict[str, float]) -> None:
        self._log({f"{self.section}/{name}": value for name, value in metrics.items()}, self.commit)
        if not self.commit:
            self.history.append(self.context.stream_key, metrics)

    def teardown(self) -> None:
        import wandb  # Optional, and slow to import.

        if self.history.has_new_rows:
            self.history.has_new_rows = False
            rows = [(key, row) for key, stream_rows in self.history.rows.items() for row in stream_rows]
            columns = list(dict.fromkeys(name for _, row in rows for name in row))
            data = [["" if key is None else str(key), *map(row.get, columns)] for key, row in rows]
            self._log({f"{self.prefix}/history": wandb.Table(columns=["stream", *columns], data=data)}, commit=False)

    def _log(self, values: dict[str, Any], commit: bool) -> None:
        import wandb

        with suppress(wandb.errors.UsageError):  # The caller has finished the run already.
            self.run.log(values, commit=commit)


@dataclass
class _History:
    rows: dict[str | int | None, list[dict[str, float]]] = field(default_factory=dict)
    has_new_rows: bool = False

    def append(self, key: str | int | None, metrics: dict[str, float]) -> None:
        rows = self.rows.setdefault(key, [])
        rows.append(metrics)
        self.has_new_rows = True
        if len(rows) > _MOST_ROWS:
            del rows[1::2]
