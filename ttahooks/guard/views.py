"""Views that change the label."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from einops import reduce
from torch import Tensor

from ttahooks.control.monitor import StreamMonitor
from ttahooks.policy.thresholds import MIN_BATCH_SIZE_FOR_STATISTICS
from ttahooks.protocol import Step, View

PRIOR_SAMPLE_COUNT = 32
_COUNT_KEYS = ("overturned", "judged", "by class")
MAX_FLIP_RATE = {False: 0.17, True: 0.35}
"""A confident prediction that is part of the average holds its own against more dissent."""


@dataclass(eq=False)
class ViewGuard(StreamMonitor):
    """Sets aside views that overturn confident predictions, as a mirror does on digits and text.

    It keeps running rates for mirrored views and for the rest, over all classes and for each one. A kind is set
    aside if it overturns half as many as guessing would; mirrors also if their rate exceeds the others' by 0.15.
    It is set aside for one class if it overturns most of that class, so that a few left and right classes survive;
    and for the class's confident predictions if it often overturns those.
    Views are still drawn, so they return when the stream changes. It costs no pass.
    """

    def initial_state(self) -> dict[str, Any]:
        task, device = self.context.task, self.context.device
        by_class = torch.zeros(2, 2, task.classes * max(1, task.sigmoids), device=device)
        return {key: torch.zeros(2, device=device) for key in ("overturned", "judged")} | {"by class": by_class}

    def review(self, step: Step, view: View) -> None:
        task, state, plain = self.context.task, self.state, step.logits.detach()
        settings = _Settings(
            task.classes, task.sigmoids, task.dense, self.context.kind.worth, MAX_FLIP_RATE[view.with_plain]
        )
        arguments = plain, view.rows, view.logits.detach(), view.mirrored, *(state[key] for key in _COUNT_KEYS)
        is_kept, is_kind_excluded, *counts = self.context.graphs.call(_review_view, settings, *arguments)
        state |= zip(_COUNT_KEYS, counts, strict=True)
        view.weight = view.weight * is_kept
        step.call.metrics |= zip(("guard/views_aside", "guard/mirrors_aside"), is_kind_excluded.unbind(), strict=True)


class _Settings(NamedTuple):
    class_count: int
    sigmoid_count: int
    is_dense: bool
    samples_per_input: int
    max_flip_rate: float


def _review_view(
    settings: _Settings, plain: Tensor, rows: Tensor | slice, logits: Tensor, mirrored: Tensor, *counts: Tensor
) -> tuple[Tensor, ...]:
    """Return a mask of the view's predictions that are kept, whether each kind of view is excluded, and new counts."""
    flipped, total, by_class = counts
    chance, view_classes = 1 / settings.class_count, logits.max(1).indices
    top, classes = plain[rows].softmax(1).max(1)
    certainty = (top - chance) / (1 - chance)
    kind, class_weight = mirrored.long().view(-1, *[1] * (classes.ndim - 1)), certainty**4
    offsets = kind * by_class.shape[2]  # Where each prediction's classes start in the flattened counts.
    if settings.sigmoid_count > 1:
        labels = torch.arange(settings.sigmoid_count, device=kind.device)
        offsets = offsets + 2 * labels.view(-1, *[1] * (kind.ndim - 2))
    indices = offsets + classes
    if len(classes) == len(plain):  # Any view changes the class of rows that were picked for their small margin.
        differs = view_classes != classes
        flipped, total = _count_flips(flipped, total, mirrored, differs, certainty**16 * settings.samples_per_input)
        by_class = _count_flips_by_class(by_class, indices, differs, class_weight, is_dense=settings.is_dense)
    rate = flipped / (total + 2)
    is_kind_excluded = rate > (1 - chance) / 2
    is_kind_excluded[1] |= rate[1] > 0.15 + torch.where(total[0] > 0, rate[0], 0.2)
    mostly, often = _find_flipped_classes(by_class, settings.max_flip_rate)
    is_class_excluded = mostly[indices] | mostly[offsets + view_classes] | (often[indices] & (class_weight > 0.5))
    return ~(is_kind_excluded[kind] | is_class_excluded).unsqueeze(1), is_kind_excluded, flipped, total, by_class


def _count_flips(
    flipped: Tensor, total: Tensor, mirrored: Tensor, differs: Tensor, weight: Tensor
) -> tuple[Tensor, Tensor]:
    kinds = torch.stack([~mirrored, mirrored]).to(weight)
    latest_total = kinds @ reduce(weight, "n ... -> n", "mean")
    decay = torch.exp(-latest_total / (2 * MIN_BATCH_SIZE_FOR_STATISTICS))
    return decay * flipped + kinds @ reduce(weight * differs, "n ... -> n", "mean"), decay * total + latest_total


def _count_flips_by_class(
    counts: Tensor, indices: Tensor, differs: Tensor, weight: Tensor, *, is_dense: bool
) -> Tensor:
    latest = torch.zeros_like(counts)
    for row, weights in zip(latest.flatten(1), (weight * differs, weight), strict=True):
        row.index_add_(0, indices.flatten(), weights.flatten().to(counts))
    if is_dense:  # The pixels of one object are not independent.
        latest = latest * (4 * len(indices) / (latest[1] + 4 * len(indices)))
    return counts * torch.exp(-latest[1] / MIN_BATCH_SIZE_FOR_STATISTICS) + latest


def _find_flipped_classes(counts: Tensor, max_flip_rate: float) -> tuple[Tensor, Tensor]:
    """For each kind of view and each class, whether most predictions flip, and whether over `max_flip_rate` do."""
    flipped, total = counts
    # A class takes the rate of all the classes as its prior, until it has enough samples of its own.
    overall_rate = flipped.sum(1, keepdim=True) / (total.sum(1, keepdim=True) + 1)
    often = flipped + PRIOR_SAMPLE_COUNT * overall_rate > max_flip_rate * (total + PRIOR_SAMPLE_COUNT)
    return (flipped > 0.6 * total + 0.2).flatten(), often.flatten()
