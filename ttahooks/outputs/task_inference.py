"""Working out what the output is."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from ttahooks.errors import AdaptationError
from ttahooks.outputs import evidence
from ttahooks.outputs.classification import ClassificationAdapter
from ttahooks.outputs.kinds import STRUCTURED, kind_of
from ttahooks.outputs.locating import OutputLocator, find_logits, locate
from ttahooks.outputs.task import Task
from ttahooks.runtime.inputs import Inputs

MAX_BUFFERED_ROWS, MAX_INFERENCE_SAMPLES, _PIXELS = 64, 256, 512
_SEQUENCE_HEADS = (None, "linear", "conv1d", "log_softmax", "softmax")


@dataclass(frozen=True)
class OutputOptions:
    """What the caller has said about the output.

    Attributes:
        where: `logits=`.
        output: `output=`.
        multilabel: `multilabel=`.
        scores: Whether the recipe needs class scores or the reference has them, which declares that the model does.
    """

    where: OutputLocator = None
    output: str | None = None
    multilabel: bool = False
    scores: bool = True

    @property
    def is_declared(self) -> bool:
        """Whether the caller has said, in one way or another, what the output is."""
        return self.scores or self.multilabel or self.output is not None

    def describe_declaration(self) -> str:
        """Return how they said so."""
        return "output=" if self.output else "multilabel=" if self.multilabel else "the recipe or the reference"


class TaskInference:
    """Looks at outputs until it is settled what they are.

    Attributes:
        state: While it is not: the latest outputs, and how many samples there have been.
    """

    def __init__(self, output_options: OutputOptions) -> None:
        self.output_options = output_options
        self.state: dict[str, Any] = {}

    def infer_task(self, model: nn.Module, inputs: Inputs, output: Any, producer_op: str | None = None) -> Task:
        """The task, given one more output. `producer_op` names the operation that made the scores."""
        options, past, self.state = self.output_options, self.state, {}
        found = find_logits(output, options.where) if options.where is not None else locate(None, output)
        is_spatial = inputs.has_pixels and (found is None or found[1].shape[2:].numel() > 1)
        other = Task(0, is_spatial, images=inputs.has_images, output="other")
        if unscored := self._find_unscored_task(other, output):
            return self._without_scores(unscored)
        if found is None and not options.is_declared:
            return replace(other, reason="an output that cannot be class scores")
        scores = find_logits(output, options.where)[1]
        task = _infer_layout(scores, inputs) or _infer_sequence_layout(model, scores, inputs, producer_op)
        if task is None and options.is_declared:
            raise AdaptationError(
                f"Cannot read logits of shape {tuple(scores.shape)}: they must be (N, K), (N, T, K), (N, K, H, W) or "
                "(N, K, D, H, W). If the output has others, point at them with logits=. If it has no class scores, use "
                "'auto', 'lite' or 'bn'."
            )
        if task is None:
            return replace(other, reason="an output that cannot be class scores")
        rows, sample_count = _collect_rows(task, scores, inputs.size, past)
        task, is_settled = self._classify_rows(task, model, rows, min(sample_count, len(rows)), producer_op)
        if not is_settled and sample_count < MAX_INFERENCE_SAMPLES:
            self.state = {"rows": rows.clone(), "samples": sample_count}
        return task or replace(other, reason="no sign of class scores" + " so far" * bool(self.state))

    def infer_from_either(
        self, model: nn.Module, inputs: Inputs, outputs: tuple[Any, Any], producer_op: str | None
    ) -> Task:
        """Return the task, given the source's output and the adapted one.

        A shift may hide the signs of class scores in the first, and a correction chosen without scores in the second.
        """
        adapted = TaskInference(self.output_options)
        adapted.state = self.state.get("adapted", self.state)
        task = self.infer_task(model, inputs, outputs[0], producer_op)
        if task.scores or not self.state:
            return task
        adapted_task = adapted.infer_task(model, inputs, outputs[1], producer_op)
        self.state = adapted.state if adapted_task.scores else self.state | {"adapted": adapted.state}
        return adapted_task if adapted_task.scores else task

    def _find_unscored_task(self, other: Task, output: Any) -> Task | None:
        options = self.output_options
        for name, structured in STRUCTURED.items():
            if options.output is None and options.where is None and structured.fits(output):
                return replace(other, dense=True, output=name, reason="the output's fields")
        return replace(other, reason="output=") if options.output == "other" else None

    def _without_scores(self, task: Task) -> Task:
        if self.output_options.scores:
            raise AdaptationError(
                f"This recipe needs class scores, but the model has {task}. Use 'auto', 'lite' or 'bn'."
            )
        return task

    def _classify_rows(
        self, task: Task, model: nn.Module, rows: Tensor, sample_count: int, producer_op: str | None
    ) -> tuple[Task | None, bool]:
        """Return the task if these are class scores, and whether more outputs could not change that."""
        options = self.output_options
        if not len(rows):
            return (task if options.is_declared else None), options.is_declared
        task, activation = self._infer_encoding(task, model, rows, producer_op)
        if activation in ("softmax", "log_softmax"):
            return replace(task, reason="output=" if options.output else f"values that a {activation} gives"), True
        reason, is_softmax = evidence.from_model(model, rows.shape[1]) or (None, False)
        if options.is_declared:
            reason = options.describe_declaration()
        elif evidence.rules_out(rows, None if activation or reason else producer_op):
            return None, True
        if not (reason := reason or evidence.from_values(rows.logit(1e-7) if activation else rows, sample_count)):
            return None, False
        return replace(task, exclusive=is_softmax or _may_be_softmax(task, rows, sample_count), reason=reason), True

    def _infer_encoding(self, task: Task, model: nn.Module, rows: Tensor, producer_op: str | None) -> tuple[Task, str]:
        """Return the task with the encoding of these scores, and the name of their last activation, if any."""
        options = self.output_options
        activation = "" if options.output == "logits" else evidence.encoding(rows, producer_op)
        activation = activation or ("sigmoid" if options.output == "probabilities" else "")
        if activation == "sigmoid" or options.multilabel or evidence.named_multilabel(model):
            task = replace(task, classes=2, sigmoids=rows.shape[1])
        return replace(
            task, output={"": "logits", "log_softmax": "log-probabilities"}.get(activation, "probabilities")
        ), activation


def _may_be_softmax(task: Task, rows: Tensor, sample_count: int) -> bool:
    return bool(task.sigmoids) or sample_count < 8 or evidence.common_share(rows) < 1.5


def _collect_rows(task: Task, scores: Tensor, size: int, past: dict[str, Any]) -> tuple[Tensor, int]:
    """Return the latest scores as (samples, channels), and the effective number of samples so far."""
    kind = kind_of(task, None)
    assert isinstance(kind, ClassificationAdapter)
    rows = _sampled(kind.arranged(scores.detach().as_subclass(Tensor), size))
    if "rows" in past and past["rows"].shape[1:] == rows.shape[1:]:
        rows = torch.cat([past["rows"].to(rows), rows])
    count = 2 * _PIXELS if task.dense else MAX_INFERENCE_SAMPLES if rows.shape[1] <= 16 else MAX_BUFFERED_ROWS
    return rows[-count:], past.get("samples", 0) + size * kind.worth


def _infer_sequence_layout(model: nn.Module, scores: Tensor, inputs: Inputs, producer_op: str | None) -> Task | None:
    """Three axes are a sequence. For images they could also be one map, which a linear layer would not give."""
    if scores.ndim != 3 or len(scores) != inputs.size or (inputs.has_pixels and producer_op not in _SEQUENCE_HEADS):
        return None
    head = [module for module in model.modules() if isinstance(module, nn.Linear | nn.Conv1d)][-1:]
    is_last = not (head and isinstance(head[0], nn.Conv1d) and head[0].out_channels == scores.shape[1])
    channels = scores.shape[-1 if is_last else 1]
    return Task(
        max(2, channels), True, int(channels == 1), inputs.has_images, is_sequence=True, is_class_axis_last=is_last
    )


def _restore_batch_axis(shape: torch.Size, inputs: Inputs, frame: torch.Size | None) -> torch.Size:
    """The model may have squeezed a batch of one."""
    is_squeezed = (
        inputs.size == 1 and (not shape or shape[0] != 1) and (len(shape) < 2 or shape[-2:] == (frame or ())[-2:])
    )
    return torch.Size([1, *shape]) if is_squeezed else shape


def _infer_layout(scores: Tensor, inputs: Inputs) -> Task | None:
    """The task, if this tensor holds logits and its shape allows that."""
    frame = inputs.parts[0].shape[2:] if inputs.has_images else None
    shape = _restore_batch_axis(scores.shape, inputs, frame)
    if len(shape) < 2 or shape[1:] == frame:
        channels, dense = 1, len(shape) > 2
    elif inputs.channels_last and frame and len(shape) == 2 + len(frame) and shape[-1] not in shape[1:-1]:
        channels, dense = shape[-1], True
    elif len(shape) in (2, 4) or (len(shape) == 5 and frame and len(frame) == 3):
        channels, dense = shape[1], shape[2:].numel() > 1
    else:
        return None
    return Task(max(2, channels), dense, int(channels == 1), inputs.has_images)


def _sampled(scores: Tensor) -> Tensor:
    """Finite (samples, channels), with pixels from all over the frame."""
    flat = scores.flatten(2) if scores.ndim > 2 else scores[..., None]
    count = max(1, min(flat.shape[2], _PIXELS // len(flat)))
    places = torch.arange(count, device=flat.device) * 1_000_003 % flat.shape[2]
    rows = flat[..., places].transpose(1, 2).flatten(0, 1).float()
    rows = rows.clamp(min=-1e4)
    return rows[rows.isfinite().all(1)]
