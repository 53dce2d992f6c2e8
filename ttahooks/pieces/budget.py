"""Pseudo-labels from a small budget of views."""

import math
from dataclasses import KW_ONLY, dataclass

import torch
from einops import reduce
from torch import Tensor

from ttahooks.pieces.pseudo_labels import Gate, get_default_threshold, open_gate
from ttahooks.protocol import AdaptationError, Moments, Piece, Site, Step
from ttahooks.tools import check_choice, check_range, fixed_views


@dataclass(eq=False)
class BudgetedPseudoLabel(Piece):
    """CoTTA's target and prediction from about one view an image, spent where the label is in doubt.

    The teacher's own confidence works the gate. If it opens, the batch gets one smoothed mirror image, and the
    images whose two best classes are then closest get a plain mirror image too. That second view reuses the whole
    batch's statistics, since hard images alone would give poor ones.

    Args:
        views: The mean number of views an image, from 1 to 2.
        threshold: p_th, as for `AugmentedPseudoLabel`.
        gate: Whether one decision covers the `"batch"` or an `"image"`.
    """

    _: KW_ONLY
    views: float = 1.25
    threshold: float | None = None
    gate: Gate = "batch"

    requires = ("teacher",)

    def __post_init__(self) -> None:
        check_range("views", self.views, 1, 2)
        check_range("threshold", self.threshold, 0, 1, optional=True)
        check_choice("gate", self.gate, ["batch", "image"])

    def setup(self) -> None:
        if self.context.task.dense:
            raise AdaptationError("BudgetedPseudoLabel ranks whole images: on dense outputs use AugmentedPseudoLabel.")
        self.threshold = get_default_threshold(self.context) if self.threshold is None else self.threshold

    def begin(self, step: Step) -> None:
        step.inputs.check_images()  # Fail at once, not whenever the gate first opens.

    def predict(self, step: Step) -> None:
        assert self.threshold is not None
        teacher = self.context.predictor
        used: dict[str, Moments] = {}

        def record(site: Site) -> None:
            site.moments, site.share = used.setdefault(site.name, site.chosen()), 1.0

        def reuse(site: Site) -> None:
            site.moments, site.share = used.get(site.name, site.stored), 1.0

        step.target = step.prediction = plain = step.run(teacher, then=record)
        opened = open_gate(plain, self.threshold, self.gate) | (self.threshold == 1)
        step.call.metrics["gate"] = opened.float().mean()
        if not opened.any():
            return
        (view,) = fixed_views(step, teacher, {"mirror": True, "smooth": True})
        self.context.run("review", step, view)
        total, weight = plain + view.weight * view.logits, 1 + view.weight
        if count := math.ceil((self.views - 1) * len(plain)):
            rows = select_lowest_margin_indices(total / weight, count)
            (view,) = fixed_views(step, teacher, {"mirror": True, "rows": rows, "then": reuse})
            self.context.run("review", step, view)
            total, weight = total.index_add(0, rows, view.weight * view.logits), weight.index_add(0, rows, view.weight)
        step.target = step.prediction = torch.where(opened, total / weight, plain)


def select_lowest_margin_indices(logits: Tensor, count: int) -> Tensor:
    """The rows in which the two best classes are closest."""
    best, second = logits.topk(2, dim=1).values.unbind(1)
    return reduce(best - second, "n ... -> n", "min").topk(count, largest=False).indices
