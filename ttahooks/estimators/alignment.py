"""What a layer's input should look like for a given class mix, and the statistics that take a stream there."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from ttahooks.runtime.moments import Moments

BETWEEN_CLASS_NOISE = 0.1
"""The fraction of the variance between classes that counts as noise, since the class mix is only an estimate."""

MIN_VARIANCE_RATIO = 0.05
"""Of a class mix's variance, to that of all classes."""


class SiteReference(NamedTuple):
    """One site on the source data. An image is described by each channel's first and second moment about `pivot`.

    Attributes:
        pivot: (C,).
        mean: Of those moments over all images, (2, C).
        within_variance: Their variance within a class, (2, C).
        between_variance: That of the classes' means, (2, C).
        class_offsets: Those means less `mean`, shrunk by their sampling error, (classes, 2, C).
    """

    pivot: Tensor
    mean: Tensor
    within_variance: Tensor
    between_variance: Tensor
    class_offsets: Tensor

    def describe(self, moments: Moments) -> Tensor:
        """Return the first and second moments about `pivot`, (..., 2, C)."""
        return compute_raw_moments(moments, self.pivot)

    def get_moments(self, raw_moments: Tensor | None = None) -> Moments:
        """Return the mean and variance that `raw_moments` stand for, by default those of all the source data."""
        first, second = self.mean if raw_moments is None else raw_moments
        return Moments(self.pivot + first, torch.addcmul(second, first, first, value=-1).clamp_(min=0))

    def compute_image_distance(self) -> Tensor:
        """Return the distance that one clean image is expected to have from all, to second order in `Moments.gaps`."""
        (first, second), variance = self.within_variance + self.between_variance, self.get_moments().var + 1e-5
        return (first / (2 * variance) + second / (4 * variance.square())).clamp(max=4).mean()

    def match_classes(self, observed: Moments, class_mix: Tensor, sampling_variance: float) -> tuple[Moments, Tensor]:
        """Return this class mix's moments, and the fraction of their gap from `observed` that is signal.

        `sampling_variance` is that of the gap, in units of one image's.
        """
        expected = self.mean + torch.tensordot(class_mix, self.class_offsets, 1)
        noise = sampling_variance * self.within_variance + BETWEEN_CLASS_NOISE * self.between_variance
        ratio = ((self.describe(observed) - expected).square() / noise).mean()
        mean, variance = self.get_moments(expected)
        variance = torch.maximum(variance, MIN_VARIANCE_RATIO * self.get_moments().var)
        return Moments(mean, variance), (1 - 1 / ratio).clamp(min=0)


def compute_raw_moments(moments: Moments, pivot: Tensor) -> Tensor:
    """Return the first and second moments about `pivot`, (..., 2, C)."""
    first = moments.mean - pivot
    return torch.stack([first, torch.addcmul(moments.var, first, first)], -2)


def align_moments(stored: Moments, observed: Moments, target: Moments, weight: Tensor | float, eps: float) -> Moments:
    """Return the statistics under which a layer sees its input moved by `weight` from `observed` towards `target`.

    If `target` is `stored`, this is the plain blend of the two.
    """
    mean, variance = target.mean.lerp(observed.mean, weight), target.var.lerp(observed.var, weight)
    ratio = (variance + eps) / (target.var + eps)
    return Moments(mean - (target.mean - stored.mean) * ratio.sqrt(), ((stored.var + eps) * ratio - eps).clamp_(min=0))
