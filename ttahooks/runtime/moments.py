"""The mean and variance of each channel of a layer's input."""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ttahooks.runtime.weights import full_precision


class Moments(NamedTuple):
    """Mean and variance per channel."""

    mean: Tensor
    var: Tensor

    @classmethod
    def of(cls, features: Tensor) -> Moments:
        """The mean and biased variance of (N, C, ...), detached."""
        values, axes = full_precision(features.detach()).as_subclass(Tensor), [0, *range(2, features.ndim)]
        if values.is_cuda:
            return cls(*torch.var_mean(values, axes, correction=0)[::-1])
        # var_mean is ten times as slow on a CPU, and MPS lacks BatchNorm's own kernel for this.
        mean = values.mean(axes, keepdim=True)
        return cls(mean.flatten(), F.mse_loss(values, mean.expand_as(values), reduction="none").mean(axes))

    @classmethod
    def compute_per_sample(cls, features: Tensor) -> Moments:
        """Return the moments of each sample of (N, C, ...), as (N, C)."""
        values = full_precision(features.detach()).as_subclass(Tensor)[..., None]
        axes = list(range(2, values.ndim))
        mean = values.mean(axes, keepdim=True)
        return cls(mean.flatten(1), (values - mean).square_().mean(axes))

    def pool_samples(self) -> Moments:
        """Return the moments of the population whose samples have these, (N, C)."""
        mean = self.mean.mean(0)
        return Moments(mean, (self.var + (self.mean - mean).square()).mean(0))

    def towards(self, other: Moments, share: float) -> Moments:
        """Move both by `share` towards `other`."""
        return Moments(self.mean.lerp(other.mean, share), self.var.lerp(other.var, share))

    def pooled(self, other: Moments, share: float) -> Moments:
        """The moments of a population of which `other` describes `share`."""
        mean, var = self.towards(other, share)
        difference = self.mean - other.mean
        return Moments(mean, var.addcmul(difference, difference, value=share * (1 - share)))

    def gaps(self, other: Moments) -> Tensor:
        """For each channel, about the divergence between two normal distributions with these moments, up to 4."""
        ours, theirs = self.var + 1e-5, other.var + 1e-5
        return ((self.mean - other.mean).square() / (ours + theirs) + (ours / theirs).log().square() / 4).clamp(max=4)
