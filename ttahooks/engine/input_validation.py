"""Samples that must reach neither the other rows nor any state."""

import math
from dataclasses import dataclass
from statistics import median_low

import torch
from torch import Tensor

from ttahooks.runtime.inputs import Inputs
from ttahooks.runtime.weights import as_plain_tensor

MAX_MAGNITUDE_RATIO = 16


def peaks_of(inputs: Inputs) -> Tensor:
    """Each sample's largest magnitude, which is not finite if any of its values is not. Empty if there are none."""
    parts = [part for part in inputs.parts if part.is_floating_point() and not part.is_sparse and part.numel()]
    peaks = [_compute_peaks(as_plain_tensor(part)) for part in parts]
    return peaks[0] if len(peaks) == 1 else torch.cat(peaks or [torch.zeros(0)])


def _compute_peaks(samples: Tensor) -> Tensor:
    if samples.ndim == 1:
        return samples.abs()
    axes = list(range(1, samples.ndim))
    if samples.is_cpu and samples.numel() > 2**13:  # The CPU's infinity norm is not vectorized.
        return torch.maximum(samples.amax(axes), -samples.amin(axes))
    return torch.linalg.vector_norm(samples, math.inf, axes)


@dataclass(frozen=True)
class OutlierDetector:
    """Remembers how large the stream's values usually are.

    Attributes:
        peak: The largest recent magnitude.
        doubted: How many calls in a row were absurd as a whole. From the third on, that is the stream's new scale.
    """

    peak: float = 0.0
    doubted: int = 0

    def sound(self, peaks: list[float], images: bool) -> tuple[list[bool], "OutlierDetector"]:
        """Which samples are finite and, if they are images, not absurdly large; and the screen for the next call."""
        finite = [peak for peak in peaks if math.isfinite(peak)]
        if not finite or not images:
            return [math.isfinite(peak) for peak in peaks], self
        jumped = 0 < MAX_MAGNITUDE_RATIO * self.peak < median_low(finite)
        if jumped and self.doubted < 2:
            return [False] * len(peaks), OutlierDetector(self.peak, self.doubted + 1)
        limit = MAX_MAGNITUDE_RATIO * max(self.peak, median_low(finite)) or math.inf
        sound = [math.isfinite(peak) and peak <= limit for peak in peaks]
        return sound, OutlierDetector(max(0.95 * self.peak, *(peak for peak in finite if peak <= limit)))


def substituted(inputs: Inputs, sound: list[bool]) -> Inputs:
    """The same call, with a sound sample in the place of each other one."""
    donors = [index for index, good in enumerate(sound) if good]
    index = [place if good else donors[place % len(donors)] for place, good in enumerate(sound)]
    if inputs.main is None:
        return inputs.with_parts([inputs.parts[place] for place in index])
    return inputs.with_main(inputs.main[index])
