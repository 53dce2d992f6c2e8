"""Whether a model accepts the values outside its usual range that an input filter may produce."""

import math

import torch
from torch import Tensor

from ttahooks.protocol import Step

MAX_TRIAL_IMAGES = 4


def _stretch_values(images: Tensor) -> Tensor:
    """From minus to plus twice the next power of 16 above the largest magnitude: ±2 for pixels in [0, 1]."""
    if not images.is_floating_point():
        return images
    low, high = images.aminmax()
    scale = 16 ** max(0, math.ceil(math.log(max(float(high), -float(low), 1e-6), 16)))
    return ((images - low) / (high - low + 1e-6) * 4 - 2) * scale


def find_value_range(step: Step) -> list[float]:
    """Return the limits to clamp filtered images to, if the model fails without any. Clamping would lose detail."""
    inputs = step.raw.select(slice(MAX_TRIAL_IMAGES)) if step.size > 32 and step.raw.rows else step.raw
    try:
        if step.bare(inputs.filtered(_stretch_values)).isfinite().all():
            return []
    except (AssertionError, ValueError, RuntimeError, IndexError) as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
    low, high = (float(end) for end in torch.cat([part.flatten() for part in step.raw.parts]).aminmax())
    return [0.0, 1.0 if high <= 1 else max(255.0, high)] if low >= 0 else [min(low, -1.0), max(high, 1.0)]
