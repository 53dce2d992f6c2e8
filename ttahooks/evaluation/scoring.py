"""The score of one domain. Each scorer keeps sums, so that memory does not depend on the stream's length."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ttahooks import trees
from ttahooks.engine.communicators import gathered
from ttahooks.errors import AdaptationError
from ttahooks.evaluation.comparison import Trace
from ttahooks.evaluation.metrics import convert_to_numbers, copy_metric, is_torchmetric, merge_metrics
from ttahooks.outputs.base import Kind
from ttahooks.outputs.detection import DetectionAdapter
from ttahooks.outputs.kinds import kind_of
from ttahooks.outputs.task import Task
from ttahooks.outputs.task_inference import OutputOptions, TaskInference
from ttahooks.runtime.inputs import Inputs
from ttahooks.views.dense import resized

METRICS = ("error", "mIoU", "Dice", "mAP50", "mAP")


@dataclass(frozen=True)
class MetricOptions:
    """`evaluate`'s arguments `metric`, `ignore_index` and `class_map`."""

    metric: str | Callable[..., Any] | None
    ignored_labels: tuple[int, ...]
    class_map: Sequence[int] | Tensor | None


@dataclass
class ClassCounts:
    """What the error, the mIoU and the Dice score are computed from.

    Attributes:
        counts: For each class, the numbers of correct predictions, of predictions and of labels, (3, classes).
        is_scored: False for the classes that are ignored labels.
        ignored_count: How many labels were 255, and ignored.
    """

    counts: Tensor
    is_scored: Tensor
    ignored_count: int = 0

    def update(self, predicted: Tensor, labels: Tensor) -> None:
        """Count flat predictions against labels that are not ignored."""
        columns = labels[predicted == labels], predicted, labels
        self.counts += torch.stack([column.bincount(minlength=len(self.is_scored)) for column in columns])

    def compute(self, name: str) -> float:
        """Return the score in percent, or NaN if there is no ground truth."""
        correct, predicted, labelled = self.counts.double()
        if len(correct) == 2 and self.ignored_count and not labelled[1]:
            raise AdaptationError("The masks hold only 0 and 255, and 255 is ignored: divide them by 255.")
        if name == "error":
            return 100 - 100 * float(correct.sum() / labelled.sum())
        is_counted = self.is_scored & (predicted + labelled > 0)
        if name == "Dice":  # Without the background.
            return 100 * float((2 * correct / (predicted + labelled))[1:][is_counted[1:]].mean())
        return 100 * float((correct / (predicted + labelled - correct))[is_counted].mean())


class DomainScorer:
    """Chooses a metric from the first output, unless the caller has, and feeds it."""

    def __init__(self, options: MetricOptions, output_options: OutputOptions, trace: Trace | None = None) -> None:
        self.options, self.output_options, self.trace = options, output_options, trace
        self.metric: Any = None
        self.kind: Kind | None = None
        self.name, self.images, self.seconds, self.batch_size = "", 0, 0.0, 0

    def add(self, model: nn.Module, inputs: Inputs, output: Any, labels: Any) -> None:
        """Score one batch."""
        if labels is None:
            raise AdaptationError("A batch has no labels: give (images, labels) pairs, or dicts with a 'labels' key.")
        if callable(self.options.metric):
            self._add_custom(_to_cpu(output), _to_cpu(labels), inputs.size)
        elif DetectionAdapter.fits(output) or self.options.metric in ("mAP50", "mAP"):
            self._add_boxes(output, labels)
        else:
            self.kind = self.kind or kind_of(
                TaskInference(self.output_options).infer_task(model, inputs, output), self.output_options.where
            )
            self._add_classes(
                self.kind, self.kind.read(output, inputs.size), _to_cpu(torch.as_tensor(labels)), inputs.size
            )
        self.images, self.batch_size = self.images + inputs.size, max(self.batch_size, inputs.size)

    @property
    def class_count(self) -> int | None:
        """How many classes the labels may have, if the output is class scores."""
        class_map = self.options.class_map
        if self.kind is None:
            return None
        return self.kind.task.classes if class_map is None else int(max(class_map)) + 1

    def _add_custom(self, output: Any, labels: Any, size: int) -> None:
        from torchmetrics import MeanMetric

        given: Any = self.options.metric
        if self.metric is None:
            self.name = getattr(given, "__name__", type(given).__name__).replace("<lambda>", "score")
            self.metric = copy_metric(given if is_torchmetric(given) else MeanMetric(nan_strategy="disable"))
        if is_torchmetric(given):
            self.metric.update(output, labels)
        else:
            self.metric.update(torch.as_tensor(given(output, labels)).float().mean().expand(size))

    def _add_boxes(self, output: Any, labels: Any) -> None:
        from torchmetrics.detection import MeanAveragePrecision

        for entries, what in ((output, "model's output"), (labels, "labels")):
            if not isinstance(entries, list | tuple) or not all(
                isinstance(e, Mapping) and "boxes" in e for e in entries
            ):
                raise AdaptationError(
                    f"mAP needs the {what} as a list with a dict of xyxy 'boxes' and 'labels' for each image. For a "
                    "raw head or a Hugging Face detector, pass predict=, a function that calls the model and decodes."
                )
        if self.metric is None:
            self.name = "mAP" if self.options.metric == "mAP" else "mAP50"
            thresholds = None if self.name == "mAP" else [0.5]
            self.metric = MeanAveragePrecision(iou_thresholds=thresholds, sync_on_compute=False)
            self.metric.warn_on_many_detections = False
        self.metric.update(_to_cpu(list(output)), _to_cpu(list(labels)))

    def _align_predictions(self, task: Task, logits: Tensor, labels: Tensor, axes: int) -> tuple[Tensor, Tensor]:
        """Return the logits at the size of the labels, and those as class indices."""
        if labels.is_floating_point() and not torch.equal(labels, labels.round()):
            raise AdaptationError("The labels are not classes. For a regression pass metric=, such as F.l1_loss.")
        has_class_axis = not task.sigmoids and labels.ndim == logits.ndim and labels.shape[1] == self.class_count
        if has_class_axis and labels.sum(1).eq(1).all():
            labels = labels.max(1).indices  # One-hot.
        logits = resized(logits, labels.shape[-axes:]) if 0 < axes < labels.ndim else logits
        if labels.numel() != logits[:, 0].numel():
            raise AdaptationError(
                f"Labels of shape {tuple(labels.shape)} do not fit predictions of shape {tuple(logits[:, 0].shape)}: "
                "give one class index per image, or per pixel for segmentation. For other outputs pass metric=."
            )
        return logits, labels

    def _add_classes(self, kind: Kind, logits: Tensor, labels: Tensor, size: int) -> None:
        task, class_count, class_map = kind.task, self.class_count or 0, self.options.class_map
        axes = logits.ndim - 2 - (task.sigmoids > 1) if task.dense and not task.is_sequence else 0
        logits, labels = self._align_predictions(task, logits.detach(), labels, axes)
        top, predicted = logits.max(1)
        labels, predicted = labels.long().flatten(), predicted.cpu().flatten()
        predicted = predicted if class_map is None else torch.as_tensor(class_map).cpu().long()[predicted]
        # A prediction that is not a number must not be right by luck.
        predicted = torch.where(top.cpu().flatten().isnan(), (labels + 1) % class_count, predicted)
        # The default, 255, is one of a classifier's 1,000 classes.
        ignored = [x for x in self.options.ignored_labels if task.dense or not 0 <= x < class_count or x != 255]
        ignored_labels = torch.tensor(ignored, dtype=torch.long)
        is_kept = ~torch.isin(labels, ignored_labels)
        self._check_labels(labels[is_kept], class_count)
        if self.metric is None:
            self.name = str(self.options.metric or {0: "error", 3: "Dice"}.get(axes, "mIoU"))
            is_scored = ~torch.isin(torch.arange(class_count), ignored_labels)
            self.metric = ClassCounts(torch.zeros(3, class_count, dtype=torch.long), is_scored)
        self.metric.update(predicted[is_kept], labels[is_kept])
        if self.trace:
            confidences = (top - logits.logsumexp(1)).exp().cpu().flatten()
            self.trace.add_predictions(predicted, confidences, labels, is_kept, (size, class_count))
        self.metric.ignored_count += int((labels[~is_kept] == 255).sum())

    def _check_labels(self, labels: Tensor, class_count: int) -> None:
        if len(stray := labels[(labels < 0) | (labels >= class_count)]):
            raise AdaptationError(
                f"The label {int(stray[0])} is not one of the model's {class_count} classes: "
                "add it to ignore_index=, or translate the model's classes with class_map=."
            )

    def sum_over_ranks(self, device: torch.device) -> None:
        """Make this the score of all ranks together, those without a batch included."""
        shards = gathered((self.metric, self.name, self.images, self.seconds, self.batch_size), device)
        metrics, names, images, seconds, sizes = zip(*([shard for shard in shards if shard[2]] or shards), strict=True)
        self.metric, self.name = metrics[0], names[0]
        self.images, self.seconds, self.batch_size = sum(images), sum(seconds), max(sizes)
        if isinstance(self.metric, ClassCounts):
            counts, ignored_count = (
                torch.stack([m.counts for m in metrics]).sum(0),
                sum(m.ignored_count for m in metrics),
            )
            self.metric = ClassCounts(counts, self.metric.is_scored, ignored_count)
        elif self.images:
            self.metric = merge_metrics(metrics)

    def compute_values(self, domain: str) -> dict[str, float]:
        """Return each metric's value by name: in percent, unless the metric is the caller's."""
        if callable(self.options.metric):
            return convert_to_numbers(self.name, self.metric.compute())
        if isinstance(self.metric, ClassCounts):
            self._warn_of_unmapped_labels(domain)
            value = self.metric.compute(self.name)
        else:  # pycocotools gives -1 without a ground-truth box.
            value = 100 * float(self.metric.compute()["map" if self.name == "mAP" else "map_50"])
            value = value if value >= 0 else math.nan
        if math.isnan(value):
            warnings.warn(
                f"The domain {domain!r} has no ground truth, so its {self.name} is NaN and the mean leaves it out.",
                stacklevel=2,
            )
        return {self.name: value}

    def _warn_of_unmapped_labels(self, domain: str) -> None:
        class_map, labels = self.options.class_map, self.metric.counts[2].nonzero().flatten().tolist()
        if class_map is not None and (unmapped := sorted({*labels} - {*map(int, class_map)})):
            warnings.warn(
                f"The domain {domain!r} has the labels {unmapped}, which class_map= never predicts, so they are scored "
                "as errors. If they mean void, add them to ignore_index=, which takes a list.",
                stacklevel=2,
            )


def _to_cpu(tree: Any) -> Any:
    return trees.tree_map_with_path(lambda _, tensor: tensor.detach().as_subclass(Tensor).cpu(), tree)
