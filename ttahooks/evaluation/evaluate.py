"""Running recipes over a labelled stream."""

import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from tqdm import tqdm

from ttahooks.api import adapt
from ttahooks.engine.communicators import gathered
from ttahooks.errors import AdaptationError, check_count
from ttahooks.evaluation.arguments import Run, check_writable, resolve_metrics, resolve_runs, resolve_seeds
from ttahooks.evaluation.comparison import Trace
from ttahooks.evaluation.domain_run import DomainRunner, DomainScores
from ttahooks.evaluation.report import Report, Result, check_report_path
from ttahooks.evaluation.streams import Stream, domains_of, seeded
from ttahooks.outputs.task_inference import OutputOptions
from ttahooks.recipes.recipe import Recipe
from ttahooks.runtime.datasets import batches_of, count_batches
from ttahooks.runtime.weights import device_of


@dataclass(frozen=True)
class _Domain:
    name: str
    data: Any
    batches: Iterable[Any]
    is_shuffled: bool


def evaluate(
    model: nn.Module,
    recipes: str | Recipe | Sequence[Any] | Mapping[str, Any],
    stream: Stream,
    *,
    batch_size: int | None = None,
    rounds: int = 1,
    seeds: int | Sequence[int] | None = None,
    reset: Collection[str] = (),
    metric: str | Callable[..., Any] | Sequence[Any] | None = None,
    predict: Callable[..., Any] | None = None,
    ignore_index: int | Collection[int] = 255,
    class_map: Sequence[int] | Tensor | None = None,
    save: str | Path | None = None,
    progress: bool = True,
    **options: Any,
) -> Report:
    """Run each recipe over the stream from the source weights, scoring every prediction once.

    The model is left as it was. Ctrl-C returns the domains finished so far; any other exception carries them as its
    `report` attribute.

    Example:
        ```python
        report = ttahooks.evaluate(model, ["source", "tent"], {"dim": (images * 0.3, labels)})
        ```

    Args:
        model: The trained model.
        recipes: One or several; or a dict from a label to a recipe, or to a dict of `adapt`'s arguments, which
            may have a `batch_size` of its own. Include `"source"` to see what each recipe fixes and breaks.
        stream: Named domains in order. Each is a dataset, `(images, labels)` tensors, or a loader of batches.
        batch_size: For datasets and tensors. By default 50, or fewer if the images are larger than 224 × 224.
        rounds: How many times to go through the stream, with no reset between.
        seeds: How many runs to make, or their seeds. Each has its own draws and its own order of images; labels that
            come in runs stay so, and frames and loaders keep their order. By default one run, in the order given.
        reset: The labels of recipes to reset at every domain boundary, as TENT-online is.
        metric: By default `"error"`, or `"mIoU"` for maps, `"Dice"` for volumes and `"mAP50"` for boxes. It may also
            be `"mAP"`, a torchmetrics metric or collection, or a function of `(output, labels)`, which is averaged
            over samples, or a list of these.
        predict: A function of `(model, images)` that calls the model, for decoding a head or sliding a window.
        ignore_index: The label of unscored samples or pixels, or several.
        class_map: For each of the model's classes, the label that it stands for.
        save: A `.csv` or `.json` file, rewritten after every domain. If that fails, the run continues with a warning.
        progress: Whether to show a progress bar.
        **options: Passed to `adapt` for every recipe. With `distributed=True`, give each rank its own share of
            every domain; all get the summed report.
    """
    check_count("rounds", rounds)
    metrics, runs = (
        resolve_metrics(metric, ignore_index, class_map),
        resolve_runs(model, recipes, options, batch_size, reset),
    )
    schedule = _build_schedule(runs, domains_of(stream), resolve_seeds(seeds, options.get("seed", 0)), rounds)
    is_leader = not options.get("distributed") or dist.get_rank() == 0
    path = None if save is None else check_report_path(save)
    if path := path if is_leader else None:
        check_writable(path)
    report = Report(baseline=next((run.label for run in runs if run.is_source), None))
    try:
        with tqdm(
            total=_count_total(schedule, rounds), unit="batch", disable=not (progress and is_leader), leave=False
        ) as bar:
            for run, domains in schedule:
                runner = DomainRunner(model, metrics, _get_output_options(run.arguments, predict), predict, bar.update)
                _execute_run(run, domains, rounds, runner, report, path, bar)
    except BaseException as error:
        report.interrupted = True
        _save_report(report, path if report.results else None)
        if not isinstance(error, KeyboardInterrupt):
            vars(error)["report"] = report
            raise
    return report


def _build_schedule(
    runs: list[Run], domains: list[tuple[str, Any]], seeds: Sequence[int | None], rounds: int
) -> list[tuple[Run, list[_Domain]]]:
    """Return each run for each seed, with its domains in that seed's order."""
    for name, data in domains:
        if isinstance(data, Iterator) and rounds * len(runs) * len(seeds) > 1:
            raise AdaptationError(f"The domain {name!r} can be read only once: pass a dataset, a loader or a list.")
    schedule = []
    for seed in seeds:
        ordered = [(name, *((data, False) if seed is None else seeded(data, seed))) for name, data in domains]
        for run in runs:
            batched = [_Domain(name, data, batches_of(data, run.batch_size), flag) for name, data, flag in ordered]
            schedule.append((run if seed is None else replace(run, arguments=run.arguments | {"seed": seed}), batched))
    return schedule


def _count_total(schedule: list[tuple[Run, list[_Domain]]], rounds: int) -> int | None:
    counts = [count_batches(domain.batches) for _, domains in schedule for domain in domains]
    return sum(counts) * rounds if all(counts) else None


def _execute_run(
    run: Run, domains: list[_Domain], rounds: int, runner: DomainRunner, report: Report, path: Path | None, bar: Any
) -> None:
    with adapt(runner.model, **run.arguments) as adaptation:
        for round, domain in product(range(1, rounds + 1), domains):
            bar.set_description(f"{run.label} on {domain.name}", refresh=False)
            if run.is_reset:
                adaptation.reset()
            scores = runner.run_domain(domain.name, domain.data, domain.batches)
            if run.arguments.get("distributed"):
                adaptation.join()
                _sum_over_ranks(scores.values(), device_of(runner.model))
            if not (scored := {name: each for name, each in scores.items() if each.scorers[0].images}):
                raise AdaptationError(f"The domain {domain.name!r} has no samples: check its directory or loader.")
            for name, each in scored.items():
                report.results += _list_results(each, run, round, name, domain.is_shuffled)
                report.traces.setdefault(run.label, []).append(
                    replace(each.trace, seed=run.arguments.get("seed", 0), round=round, domain=name)
                )
            _save_report(report, path)


def _sum_over_ranks(scores: Iterable[DomainScores], device: Any) -> None:
    for each in scores:
        for scorer in each.scorers:
            scorer.sum_over_ranks(device)
        each.trace = Trace.concatenate(gathered(each.trace, device))


def _list_results(scores: DomainScores, run: Run, round: int, domain: str, is_shuffled: bool) -> list[Result]:
    first, values = scores.scorers[0], dict[str, float]()
    for index, scorer in enumerate(scores.scorers, 1):
        values |= {
            f"{name} #{index}" if name in values else name: value
            for name, value in scorer.compute_values(domain).items()
        }
    protocol: dict[str, Any] = {"seed": run.arguments.get("seed", 0), "guard": run.arguments.get("guard", True)}
    protocol |= {"batch_size": first.batch_size, "reset": run.is_reset, "shuffled": is_shuffled}
    cost = first.images, 1000 * first.seconds / first.images
    return [Result(run.label, round, domain, metric, value, *cost, **protocol) for metric, value in values.items()]


def _save_report(report: Report, path: Path | None) -> None:
    try:
        if path:
            report.save(path)
    except OSError as error:
        message = f"The report could not be written to {path} ({error}). Call report.save() with another path."
        warnings.warn(message, stacklevel=4)


def _get_output_options(arguments: dict[str, Any], predict: object) -> OutputOptions:
    """Labels are the caller's word that there are class scores. What `predict` returns is not the model's output."""
    where = None if predict else arguments.get("logits")
    return OutputOptions(
        where,
        "probabilities" if arguments.get("output") == "probabilities" else None,
        arguments.get("multilabel", False),
    )
