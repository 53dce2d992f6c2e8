"""Running means over a window of samples."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ttahooks.runtime.moments import Moments

MAX_DEVIATIONS = 3.0


def advance_window(count: int, batch_size: int, window_size: int) -> tuple[int, float]:
    """Return the window's sample count after another batch, and that batch's weight in a mean over the window."""
    count = min(count + batch_size, max(window_size, batch_size))
    return count, batch_size / count


def update_mean(earlier: Tensor | None, latest: Tensor, weight: float) -> Tensor:
    """Return a running mean in which `latest` has this `weight`. Without a mean of that shape, `latest` starts one."""
    return latest if earlier is None or earlier.shape != latest.shape else earlier.to(latest).lerp(latest, weight)


def update_moments(earlier: Sequence[Tensor] | None, latest: Moments, weight: float) -> Moments:
    """Return the moments of a stream in which the latest samples have this `weight`."""
    return Moments(*earlier).pooled(latest, weight) if earlier else latest


def clip_moments(latest: Moments, earlier: Moments) -> Moments:
    """Return `latest` within `MAX_DEVIATIONS` standard deviations of `earlier`.

    If the layer as a whole exceeds that, as when one image's activations explode, return `earlier`.
    """
    limit = MAX_DEVIATIONS * (earlier.var + 1e-5).sqrt()
    max_variance = limit.square()
    is_outlier = latest.var.sum() > max_variance.sum()
    mean, variance = latest.mean.clamp(earlier.mean - limit, earlier.mean + limit), latest.var.minimum(max_variance)
    return Moments(torch.where(is_outlier, earlier.mean, mean), torch.where(is_outlier, earlier.var, variance))


def are_variances_finite(moments: dict[str, list[Tensor]]) -> bool:
    """A huge input can overflow a variance and still give finite logits."""
    return not moments or bool(torch.cat([var for _, var in moments.values()]).isfinite().all())
