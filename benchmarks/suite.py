"""Gain and harm on the shift suite: python -m benchmarks.suite RECIPE [RECIPE ...]."""

import argparse
import time
from collections.abc import Sequence
from functools import cache
from statistics import mean, median
from typing import NamedTuple

import torch
from tabulate import tabulate
from torch import Tensor

import ttahooks

from benchmarks.reference.suite_models import load_model
from benchmarks.suite_streams import MODEL_CASES, SuiteStream, generate_streams, load_source_data


class Outcome(NamedTuple):
    """One stream's gain in points, and whether it lost over 1 point and over two standard errors."""

    name: str
    gain: float
    is_harmed: bool


def compare_errors(name: str, source_errors: Tensor, adapted_errors: Tensor, indices: Tensor) -> Outcome:
    """Compare two masks of wrong predictions. The standard error is clustered by image."""
    losses = indices.bincount(adapted_errors.float() - source_errors.float())
    total = float(losses.sum())
    return Outcome(name, -100 * total / len(indices), total > max(len(indices) / 100, 2 * float(losses.norm())))


def format_summary(outcomes: Sequence[Outcome]) -> str:
    """Return the mean gain on shifted streams, the harm counts and the worst loss."""
    shifted_gains = [each.gain for each in outcomes if " clean " not in each.name]
    harmed = [each.name for each in outcomes if each.is_harmed]
    return (
        f"gain {mean(shifted_gains or [0.0]):.1f}; harmed {len(harmed)} of {len(outcomes)}, "
        f"{sum(' clean ' in name for name in harmed)} clean; worst loss {max(-each.gain for each in outcomes):.1f}"
    )


class Measurement(NamedTuple):
    """One recipe on one stream: its outcome, its time in plain passes, and its health at the end."""

    outcome: Outcome
    cost: float
    health: ttahooks.Health


@torch.no_grad()
def _run_stream(
    stream: SuiteStream, tta: ttahooks.Adaptation | None = None, label_period: int = 0
) -> tuple[Tensor, float]:
    """Return a mask of the errors, and the processor time. A label is fed back after its batch has been predicted."""
    start, predictions = time.process_time(), []
    for rows in torch.arange(len(stream.labels)).split(stream.batch_size):
        predictions.append(stream.model(stream.images[rows]).argmax(1))
        if label_period and len(labelled := rows[rows % label_period == 0]):
            tta.feedback(stream.images[labelled], stream.labels[labelled])
    return torch.cat(predictions) != stream.labels, time.process_time() - start


@cache
def _fit_reference(case_name: str) -> ttahooks.Reference:
    return ttahooks.fit_reference(
        load_model(MODEL_CASES[case_name].model_name), load_source_data(case_name), progress=False
    )


def summarize_measurements(measurements: Sequence[Measurement]) -> dict[str, object]:
    """Return one row of the table."""
    outcomes = [each.outcome for each in measurements]
    intervals = [
        (each.outcome.gain, each.health.gain, *each.health.gain_interval)
        for each in measurements
        if each.health.gain_interval
    ]
    row = {
        "streams": len(outcomes),
        "gain": mean([each.gain for each in outcomes if " clean " not in each.name] or [0.0]),
        "harmed": sum(each.is_harmed for each in outcomes),
        "clean harmed": sum(each.is_harmed for each in outcomes if " clean " in each.name),
        "worst loss": max(-each.gain for each in outcomes),
        "median passes": median(each.cost for each in measurements),
    }
    if intervals:
        row["covered, %"] = 100 * sum(low <= true <= high for true, _, low, high in intervals) / len(outcomes)
        row["median width"] = median(high - low for *_, low, high in intervals)
        row["losses shown as gains"] = sum(true < -2 and estimate > 2 for true, estimate, *_ in intervals)
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="+", metavar="RECIPE")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--match", nargs="*", default=(), metavar="WORD", help="only streams with all of these words")
    parser.add_argument("--reference", action="store_true", help="fit one on up to 1,000 training images")
    parser.add_argument("--label-period", type=int, default=0, metavar="N", help="feed back every Nth label")
    parser.add_argument("--health", action="store_true", help="compare health() at each stream's end with its gain")
    arguments = parser.parse_args()
    measurements = {recipe: [] for recipe in arguments.recipes}
    for stream in generate_streams(arguments.seed, arguments.match):
        source_errors, source_seconds = _run_stream(stream)
        reference = _fit_reference(stream.name.split()[0]) if arguments.reference else None
        for recipe, results in measurements.items():
            with ttahooks.adapt(stream.model, recipe, reference=reference) as tta:
                errors, seconds = _run_stream(stream, tta, arguments.label_period)
            outcome = compare_errors(stream.name, source_errors, errors, stream.indices)
            health = tta.health() if arguments.health else ttahooks.Health()
            results.append(Measurement(outcome, seconds / source_seconds, health))
            remarks = " HARMED" * outcome.is_harmed + f" {health}" * arguments.health
            print(f"{outcome.name:60}{recipe:12}{outcome.gain:7.2f}{remarks}", flush=True)
    print(
        tabulate(
            [{"recipe": recipe} | summarize_measurements(each) for recipe, each in measurements.items()],
            "keys",
            floatfmt=".1f",
        )
    )


if __name__ == "__main__":
    main()
