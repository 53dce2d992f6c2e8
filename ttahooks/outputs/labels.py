"""The caller's labels, in the terms of the logits that pieces see."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ttahooks.errors import AdaptationError
from ttahooks.outputs.task import Task

VOID_LABEL = 255


def read_labels(labels: Any, logits: Tensor, task: Task) -> Tensor:
    """Return class indices shaped like `logits[:, 0]`, with -1 for those that are ignored. Masks are resized to fit."""
    try:
        labels = torch.as_tensor(labels).detach().as_subclass(Tensor).to(logits.device)
    except (TypeError, ValueError, RuntimeError) as error:
        raise AdaptationError(
            f"The labels are a {type(labels).__name__} that is no tensor of numbers: pass class indices."
        ) from error
    if labels.is_floating_point() and not torch.equal(labels, labels.round()):
        raise AdaptationError("The labels are not whole numbers: pass class indices, or 0 and 1 for sigmoids.")
    labels, shape, class_count = labels.long(), logits[:, 0].shape, logits.shape[1]
    if (
        not task.sigmoids
        and labels.ndim == logits.ndim
        and labels.shape[1] == class_count
        and labels.sum(1).eq(1).all()
    ):
        labels = labels.argmax(1)  # One-hot.
    labels = _reshape_labels(labels, shape, len(shape) - 1 - (task.sigmoids > 1) if task.dense else 0)
    is_void = (labels == VOID_LABEL) & (class_count <= VOID_LABEL)
    if task.dense and class_count == 2 and is_void.any() and not (labels == 1).any() and (labels == 0).any():
        raise AdaptationError("The masks hold only 0 and 255, and 255 is ignored: divide them by 255.")
    labels = torch.where(is_void | (labels < 0), -1, labels)
    if (largest := int(labels.max())) >= class_count:
        raise AdaptationError(
            f"The label {largest} is not one of the model's {class_count} classes: pass -1 to ignore a label."
        )
    return labels


def _reshape_labels(labels: Tensor, shape: torch.Size, spatial_axis_count: int) -> Tensor:
    leading = shape[: len(shape) - spatial_axis_count]
    frame = labels.shape[labels.ndim - spatial_axis_count :]
    if labels.ndim < spatial_axis_count or labels.numel() != leading.numel() * frame.numel() or not labels.numel():
        raise AdaptationError(
            f"Labels of shape {tuple(labels.shape)} do not fit predictions of shape {tuple(shape)}: pass one class "
            "index for each sample, or for each pixel of a segmenter."
        )
    if frame != shape[len(leading) :]:
        if spatial_axis_count < 2:
            raise AdaptationError(
                f"The labels have {frame[0]} positions and the logits {shape[-1]}: pass one label for each."
            )
        labels = F.interpolate(
            labels.reshape(-1, 1, *frame).float(), shape[len(leading) :], mode="nearest-exact"
        ).long()
    return labels.reshape(shape)
