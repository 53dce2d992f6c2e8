"""Labelled samples for a stream: the paired test against the source, and the pieces' `feedback` stage."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ttahooks import trees
from ttahooks.engine.dry_run import open_dry_run
from ttahooks.engine.input_validation import peaks_of
from ttahooks.engine.stages import Stages
from ttahooks.engine.stream import Stream
from ttahooks.errors import AdaptationError
from ttahooks.estimators.labels import IGNORED_LABEL, compute_labelled_mean, compute_mean_ious
from ttahooks.outputs.kinds import kind_of
from ttahooks.outputs.labels import read_labels
from ttahooks.outputs.task_inference import TaskInference
from ttahooks.protocol import Inputs, Step
from ttahooks.runtime.scope import call_scope


def apply_feedback(stream: Stream, arguments: Any, labels: Any) -> None:
    """See `Adaptation.feedback`."""
    inputs = _find_inputs(stream, arguments)
    if not inputs.size:
        return
    if not peaks_of(inputs).isfinite().all():
        raise AdaptationError("The inputs of feedback() have NaN or infinite values: leave those samples out.")
    stream.reset_if_non_finite()
    if not (stream.task and stream.task.scores and stream.confirmed):
        _require_class_scores(stream, inputs, labels)
    with open_dry_run(stream, inputs) as stages, torch.no_grad():
        source = stages.step.bare(stages.step.raw)
        labels = read_labels(labels, source, stages.context.task)
        adapted, was_served = _find_predictions(stages)
    with open_dry_run(stream, inputs) as stages, torch.no_grad():
        step, context = stages.step, stages.context
        for piece in context.pieces:
            piece.feedback(step, labels)
            if piece.takes_part("standing"):
                piece.standing(step.plan)
        is_counted = (labels != IGNORED_LABEL).reshape(len(labels), -1).any(1)
        if step.weight is not None:  # A sample of an earlier domain says nothing about the present correction.
            is_counted &= was_served | step.weight.reshape(len(labels), -1).bool().any(1)
        gains = _compare_predictions(step, adapted[is_counted], source[is_counted], labels[is_counted])
        context.label_monitor = context.label_monitor.update(*gains)
        stages.commit()
    if stream.latest is not None:
        stream.readout = None


def _find_inputs(stream: Stream, arguments: Any) -> Inputs:
    """A list is one argument, as the images of a detector are."""
    device = stream.setup.runner.device
    arguments = trees.tree_map_with_path(lambda _, tensor: tensor.to(device), arguments)
    if next(trees.tensors(arguments), None) is None:
        raise AdaptationError(
            f"feedback() got a {type(arguments).__name__} without tensors: pass what the model was called with, as a "
            "tensor, a tuple of arguments or a dict of keywords."
        )
    if isinstance(arguments, Mapping):
        return stream.setup.find((), dict(arguments))
    return stream.setup.find(arguments if isinstance(arguments, tuple) else (arguments,), {})


def _require_class_scores(stream: Stream, inputs: Inputs, labels: Any) -> None:
    """Labels that fit the output declare it to be class scores, unless `output=` or its structure says otherwise."""
    setup = stream.setup
    with call_scope(setup.runner):
        form, output = setup.forms.inspector(inputs)
        options = replace(setup.output_options, scores=True)
        try:
            task = TaskInference(options).infer_task(setup.model, inputs, output, form.producer_op)
        except AdaptationError as error:
            raise AdaptationError(
                f"feedback() needs a classifier or a segmenter, and got another output. {error}"
            ) from error
        read_labels(labels, kind_of(task, options.where).read(output, inputs.size), task)
        if not (stream.task and stream.task.scores):
            stream.set_task(replace(task, reason="the labels of feedback()"))
            stream.verdict.state = {}
        stream.prepare(inputs, paused=False)


def _find_predictions(stages: Stages) -> tuple[Tensor, Tensor]:
    """Return the logits that the samples got when they were served, or else would get now, and a mask of the former."""
    step, context = stages.step, stages.context
    served = [] if context.task.dense else context.window.find_predictions(step.raw)
    found = [logits for logits in served if logits is not None]
    if found and len(found) == len(served):
        return torch.stack(found), found[0].new_ones(len(found), dtype=torch.bool)
    stages.open()
    stages.predict()
    prediction = step.prediction.clone()
    was_served = prediction.new_zeros(len(prediction), dtype=torch.bool)
    if found:
        was_served = was_served.new_tensor([logits is not None for logits in served])
        prediction[was_served] = torch.stack(found)
    return prediction, was_served


def _compare_predictions(
    step: Step, adapted: Tensor, source: Tensor, labels: Tensor
) -> tuple[list[float], list[float]]:
    """Return each sample's gain in accuracy, and in the score that the test uses, which for maps is the mean IoU."""
    if not len(labels):
        return [], []
    task, classes = step.context.task, (adapted.argmax(1), source.argmax(1))
    accuracies = [compute_labelled_mean((each == labels).float(), labels) for each in classes]
    scores = [compute_mean_ious(each, labels, task.classes) for each in classes] if task.dense else accuracies
    return (accuracies[0] - accuracies[1]).tolist(), (scores[0] - scores[1]).tolist()
