"""Means and variances by class, accumulated in one pass."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

NO_CLASS = -1
MIN_CLASS_SAMPLES = 2
"""A class with fewer has no variance, and gets no entry."""


class ClassSummary(NamedTuple):
    """The result of `ClassMoments`, for vectors of length D.

    Attributes:
        classes: The indices of the classes that have an entry, (M,).
        counts: Their sample counts, (M,).
        means: Their means, (M, D).
        variances: Their unbiased variances, (M, D), or empty if they were not asked for.
        mean: That of all samples, (D,).
        within_variance: The pooled variance within the classes, or the total variance if no class has an entry, (D,).
    """

    classes: Tensor
    counts: Tensor
    means: Tensor
    variances: Tensor
    mean: Tensor
    within_variance: Tensor


class ClassMoments:
    """Sums on the CPU. They are taken about the first batch's mean, which keeps fp32 accurate."""

    def __init__(self, *, has_class_variances: bool) -> None:
        self.has_class_variances, self.counts = has_class_variances, dict[int, int]()
        self._sums, self._class_squares = dict[int, Tensor](), dict[int, Tensor]()

    def add(self, rows: Tensor, classes: Tensor) -> None:
        """Add vectors, (N, D), with each one's class or `NO_CLASS`."""
        rows, classes = rows.detach().float().cpu(), classes.cpu()
        if not self.counts:
            self._origin, self._squares = rows.mean(0), torch.zeros(rows.shape[1], dtype=torch.float64)
        rows = rows - self._origin
        self._squares += rows.double().square().sum(0)
        for label in classes.unique().tolist():
            members = rows[classes == label]
            self.counts[label] = self.counts.get(label, 0) + len(members)
            self._sums[label] = self._sums.get(label, 0) + members.sum(0)
            if self.has_class_variances:
                self._class_squares[label] = self._class_squares.get(label, 0) + members.double().square().sum(0)

    def summarize(self) -> ClassSummary:
        """Return the means and variances. At least one vector must have been added."""
        total_count, width = sum(self.counts.values()), len(self._origin)
        classes = sorted(k for k, count in self.counts.items() if k != NO_CLASS and count >= MIN_CLASS_SAMPLES)
        counts = torch.tensor([self.counts[label] for label in classes], dtype=torch.float32)
        means = (
            torch.stack([self._sums[label] for label in classes]) / counts[:, None]
            if classes
            else torch.zeros(0, width)
        )
        total = sum(self._sums.values(), torch.zeros(width))
        # Samples of no class, or of a class without an entry, make up one more group.
        other_count = total_count - int(counts.sum())
        explained = counts.double() @ means.double().square()
        if other_count:
            explained += (total - counts @ means).double().square() / other_count
        within = (self._squares - explained) / max(1, total_count - len(classes) - bool(other_count))
        variances = torch.zeros(0, width)
        if self.has_class_variances and classes:
            squares = torch.stack([self._class_squares[label] for label in classes])
            variances = (
                ((squares - counts[:, None] * means.double().square()) / (counts[:, None] - 1)).float().clamp(min=0)
            )
        indices, mean = torch.tensor(classes, dtype=torch.long), self._origin + total / total_count
        return ClassSummary(indices, counts, self._origin + means, variances, mean, within.float().clamp(min=0))
