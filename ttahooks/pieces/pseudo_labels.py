"""CoTTA's gated average over views."""

from dataclasses import KW_ONLY, dataclass
from typing import Literal

import torch
from torch import Tensor

from ttahooks.protocol import Context, Piece, Step
from ttahooks.tools import (
    Augment,
    DrawnViews,
    averaged,
    check_augment,
    check_choice,
    check_count,
    check_range,
    confidence,
    interpolated,
)

Gate = Literal["batch", "image", "pixel"]


def get_default_threshold(context: Context) -> float:
    """Return CoTTA's p_th: the reference's, or else the published one for the nearest task."""
    task = context.task
    if context.reference and context.reference.confidence_threshold is not None:
        return context.reference.confidence_threshold
    return 0.69 if task.dense else interpolated(task, 0.92, 0.72, 0.1)


def open_gate(logits: Tensor, threshold: float, gate: Gate) -> Tensor:
    """Where confidence falls short of the threshold; broadcasts against the logits."""
    top = confidence(logits).unsqueeze(1)
    if gate != "pixel":
        top = top.mean(list(range(0 if gate == "batch" else 1, top.ndim)), keepdim=True)
    return top < threshold


@dataclass(eq=False)
class AugmentedPseudoLabel(Piece):
    """CoTTA's target and prediction: where the source model is unsure, the teacher's average over views.

    Classification averages logits over random views. Dense outputs average probabilities over seven scales, plain
    and mirrored, and give log-probabilities.

    Args:
        views: How many: by default 32, or 14 if dense.
        threshold: p_th. By default the reference's, or else 0.92, 0.72 and 0.1 at 10, 100 and 1,000 classes, and 0.69
            if dense. At 1 the gate is always open, and at 0 never.
        gate: What one decision covers: by default the `"batch"`, or a `"pixel"` if dense; or an `"image"`.
        augment: A kornia pipeline, or a function of a batch in [0, 1], in place of the default views.
    """

    _: KW_ONLY
    views: int | None = None
    threshold: float | None = None
    gate: Gate | None = None
    augment: Augment | None = None

    requires = ("teacher",)

    def __post_init__(self) -> None:
        check_count("views", self.views, optional=True)
        check_range("threshold", self.threshold, 0, 1, optional=True)
        check_choice("gate", self.gate, ["batch", "image", "pixel", None])
        check_augment(self.augment)

    def setup(self) -> None:
        task = self.context.task
        self.drawn = DrawnViews(task, self.views, self.augment)
        self.views = self.drawn.count
        self.threshold = get_default_threshold(self.context) if self.threshold is None else self.threshold
        self.gate = self.gate or ("pixel" if task.dense else "batch")

    def predict(self, step: Step) -> None:
        assert self.threshold is not None and self.gate is not None
        teacher = self.context.predictor
        if self.threshold in (0, 1):  # The anchor's opinion would change nothing.
            opened = torch.tensor(self.threshold == 1)
        else:
            opened = open_gate(step.logits_of(self.context.anchor), self.threshold, self.gate)
        share = step.call.metrics["gate"] = float(opened.float().mean())
        dense = self.context.task.dense
        target = averaged(step, teacher, self.drawn(step, teacher), probabilities=dense) if share else None
        if target is None or share < 1:
            plain = step.logits_of(teacher)
            plain = plain.log_softmax(1) if dense else plain
            target = plain if target is None else torch.where(opened, target, plain)
        step.target = step.prediction = target

    def begin(self, step: Step) -> None:
        if self.augment is None or self.context.task.images:
            step.inputs.check_images()  # Fail at once, not whenever the gate first opens.
