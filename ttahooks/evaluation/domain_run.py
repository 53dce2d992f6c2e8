"""Running an adapted model over one domain, and scoring what it returns."""

import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from ttahooks import trees
from ttahooks.errors import AdaptationError
from ttahooks.evaluation.builders import list_sample_domains
from ttahooks.evaluation.comparison import Trace
from ttahooks.evaluation.scoring import DomainScorer, MetricOptions
from ttahooks.outputs.task_inference import OutputOptions
from ttahooks.runtime.batches import call_on, split_batch
from ttahooks.runtime.inputs import Inputs
from ttahooks.runtime.weights import device_of


@dataclass
class DomainScores:
    """A scorer for each metric, and the trace that the first one with class scores fills."""

    scorers: list[DomainScorer]
    trace: Trace


@dataclass
class DomainRunner:
    """Runs the domains of one run in turn.

    Attributes:
        position: How many samples there have been.
    """

    model: nn.Module
    metrics: list[MetricOptions]
    output_options: OutputOptions
    predict: Callable[..., Any] | None
    on_batch: Callable[[], object]
    position: int = field(default=0, init=False)

    def run_domain(self, name: str, data: Any, batches: Iterable[Any]) -> dict[str, DomainScores]:
        """Return the scores by domain, of which a mixed stream has several."""
        sample_domains, start = list_sample_domains(data), self.position
        names = dict.fromkeys(list_sample_domains(data, in_stream_order=False) or [name])
        scores, device = {each: self._create_scores() for each in names}, device_of(self.model)
        for batch in batches:
            inputs, labels = split_batch(batch, self.model)
            began = time.perf_counter()
            output = call_on(self.model, inputs, self.predict)
            if device.type != "cpu":
                torch.accelerator.synchronize(device)
            seconds, offset = time.perf_counter() - began, self.position - start
            domains = sample_domains[offset : offset + inputs.size] if sample_domains else [name] * inputs.size
            for domain in dict.fromkeys(domains):
                rows = [row for row, each in enumerate(domains) if each == domain]
                self._score_rows(scores[domain], rows, inputs, output, labels, seconds)
            if domains:
                scores[domains[0]].trace.latencies.append(1000 * seconds)
                if not offset:
                    _check_class_directories(data, scores[domains[0]].scorers[0].class_count, self.model)
            self.position += inputs.size
            self.on_batch()
        return scores

    def _create_scores(self) -> DomainScores:
        trace, traced = Trace(), next((each for each in self.metrics if not callable(each.metric)), None)
        return DomainScores(
            [DomainScorer(each, self.output_options, trace if each is traced else None) for each in self.metrics], trace
        )

    def _score_rows(
        self, scores: DomainScores, rows: list[int], inputs: Inputs, output: Any, labels: Any, seconds: float
    ) -> None:
        size = inputs.size
        if len(rows) < size:
            (args, kwargs), output, labels = (_select_rows(each, rows, size) for each in (inputs.tree, output, labels))
            inputs = Inputs((args, kwargs), inputs.path, inputs.ambiguous)
        for scorer in scores.scorers:
            scorer.add(self.model, inputs, output, labels)
            scorer.seconds += seconds * len(rows) / size
            scorer.batch_size = max(scorer.batch_size, size)
        scores.trace.positions.extend(self.position + row for row in rows)


def _select_rows(tree: Any, rows: list[int], size: int) -> Any:
    """Return `tree` with some of the samples of each tensor, and of each list that has an entry for every sample."""
    if (
        isinstance(tree, list)
        and len(tree) == size
        and all(isinstance(each, Mapping) or getattr(each, "ndim", 0) == 3 for each in tree)
    ):
        return [tree[row] for row in rows]
    if type(tree) is tuple:
        return tuple(_select_rows(each, rows, size) for each in tree)
    return trees.tree_map_with_path(lambda _, tensor: tensor[rows] if tensor.shape[:1] == (size,) else tensor, tree)


def _check_class_directories(data: Any, classes: int | None, model: nn.Module) -> None:
    """Class folders whose order nobody stated must be as many as the model's classes, and agree with its names."""
    while hasattr(data, "dataset"):
        data = data.dataset
    names = getattr(data, "guessed", None)
    if not names or classes is None:
        return
    theirs = [label for _, label in sorted((getattr(getattr(model, "config", None), "id2label", None) or {}).items())]
    if len(names) != classes or (set(names) == set(theirs) and names != theirs):
        raise AdaptationError(
            f"The {len(names)} class folders ({', '.join(names[:5])}{', ...' * (len(names) > 5)}) may not line up with "
            f"the model's {classes} classes. Pass classes= to the reader, with every class's name in the model's order."
        )
