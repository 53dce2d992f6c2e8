"""Noticing from the pixels alone that the stream has changed."""

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ttahooks.replay.cache import GraphCache
from ttahooks.runtime.inputs import Inputs

FEATURES = 8
_ROWS, _BLOCK, _MEMORY = 32, 16, 512
MAX_CONVOLVED_VALUES = 2**18  # Above this, a CPU subtracts slices faster than it convolves.
MIN_MATCH_SAMPLES, MAX_MATCH_Z_SCORE, MAX_MEMBER_Z_SCORE = 8, 2.7, 5.0

_LOG_RATIOS = np.eye(7)[:, [0, 1, 2, 3, 4, 5, 6, 3]] - np.eye(8)[:7, [7, 0, 1, 2, 2, 2, 5, 7]]
"""From the logs of (contrast, coarse, fine, finest, colour, typical, least) to the features after the brightness.

They are contrast, coarse/contrast, fine/coarse, finest/fine, colour/fine, typical/fine, least/typical and finest.
"""

Sums = list[list[float]]
"""Each feature's count, sum and sum of squares. So few numbers are quicker in plain Python than in arrays."""


def compute_image_features(inputs: Inputs, graphs: GraphCache) -> Tensor:
    """For each sample, its mean and the sizes of its differences at several scales, as one vector of N × 8."""
    parts = [graphs.call(_of_images if inputs.has_pixels else _of_rows, part) for part in inputs.parts]
    return parts[0].flatten() if len(parts) == 1 else torch.cat([part.flatten() for part in parts])


def _of_images(images: Tensor) -> Tensor:
    lines = images.flatten(2, -2)
    stride = math.ceil(lines.shape[2] / _ROWS ** ((images.ndim - 2) / 2))
    stride += images.ndim > 4 and math.gcd(stride, images.shape[-2]) > 1  # Other lines in each slice of a volume.
    lines = (lines[:, :, ::stride] if stride > 1 else lines).float()
    if lines.shape[-1] < 6:
        return _of_rows(lines)
    mean = lines.mean((1, 2, 3), keepdim=True)
    responses, fine = _filter_lines(lines - mean)
    sizes, fine = torch.linalg.vector_norm(responses, dim=(2, 3), keepdim=True), fine.abs()
    return torch.cat(
        [mean, sizes, fine.mean((2, 3), keepdim=True), fine.sqrt_().mean((2, 3), keepdim=True).square_()], 1
    )


def _filter_lines(lines: Tensor) -> Sequence[Tensor]:
    """Return the five kernel responses, scaled so that a norm is a root mean square, and the third unscaled."""
    scale = (lines.shape[2] * (lines.shape[3] - 4)) ** -0.5
    if not lines.is_cpu or lines.numel() <= MAX_CONVOLVED_VALUES:
        return F.conv2d(lines, _build_kernels(lines.shape[1], scale, lines.device)).split([5, 1], 1)
    grey, color = lines.mean(1), lines[:, 0] - lines[:, -1]
    fine, coarse = grey[..., 1:-1].diff(), grey[..., 4:] - grey[..., :-4]
    responses = [grey[..., 2:-2], coarse, fine[..., :-1], fine.diff(), color[..., 1:-2].diff()]
    return torch.stack(responses, 1).mul_(scale), fine[:, None, :, :-1]


@lru_cache(64)
def _build_kernels(channel_count: int, scale: float, device: torch.device) -> Tensor:
    """Along a line: the grey value, its differences over 4 pixels and over 1, its second difference, and a colour's."""
    with torch.inference_mode(False):
        taps = torch.tensor([[0, 0, 1, 0, 0], [-1, 0, 0, 0, 1], [0, -1, 1, 0, 0], [0, 1, -2, 1, 0], [0, -1, 1, 0, 0]])
        channels = torch.full((5, channel_count), 1 / channel_count)
        channels[4] = torch.eye(channel_count)[0] - torch.eye(channel_count)[-1]
        kernels = channels[:, :, None, None] * taps[:, None, None]
        return torch.cat([scale * kernels, kernels[2:3]]).to(device, torch.float32)


def _of_rows(rows: Tensor) -> Tensor:
    rows = rows.to_dense().reshape(len(rows), -1).float()
    mean = rows.mean(1)
    return torch.stack([mean, *[(rows - mean[:, None]).square().mean(1).sqrt()] * (FEATURES - 1)], 1)


def compute_features(signatures: np.ndarray) -> np.ndarray:
    """Brightness, contrast, roughness at three scales, noise in the colours, its tails, and the noise's own size."""
    signatures = np.where(np.isfinite(signatures), signatures, 0.0)
    logs = np.log(signatures[:, 1:] + (1e-3 * signatures[:, 1:2] + 1e-12))
    # Without this floor, one grey photograph among coloured ones would look like a change.
    logs[:, 4] = np.maximum(logs[:, 4], logs[:, 2] - 2.5)
    return np.concatenate([signatures[:, :1], logs @ _LOG_RATIOS], 1)


def find_informative_rows(signatures: np.ndarray) -> np.ndarray:
    """Return a mask of the images that are not constant, as black and saturated frames are."""
    return signatures[:, 1] > 1e-5 * np.abs(signatures[:, 0])


def _clip_outliers(features: np.ndarray) -> np.ndarray:
    """Keep a few unusual images in a batch from inflating the variance, which would hide every later change."""
    if len(features) < 8:
        return features
    ordered = np.sort(features, 0)
    low, high = ordered[len(features) // 8], ordered[-1 - len(features) // 8]
    return np.minimum(np.maximum(features, 3 * low - 2 * high), 3 * high - 2 * low)


def detect_change(
    state: dict[str, Any], signatures: np.ndarray, frames: bool, runs: bool
) -> tuple[bool, dict[str, Any]]:
    """Whether the latest samples differ from those since the last change, and the state for the next call.

    It is a z-test on each feature's mean, for this batch and for the few small ones up to it. Frames of a video
    are so alike that their spread would understate how much a scene may vary, so for `frames` the change must also
    be large. So must it if classes come in `runs`.
    """
    features, block = _clip_outliers(compute_features(signatures)), _BLOCK // 4 if frames else _BLOCK
    latest, nothing = compute_sums(features), [[0.0] * features.shape[1]] * 3
    usual, recent = state.get("usual", nothing), _added(state.get("recent", nothing), latest)
    seen = usual[0][0]
    samples = [latest, recent] if recent[0][0] > len(features) else [latest]
    changed = seen >= max(3, block / 2) and any(_differ(usual, each, frames, runs) for each in samples)
    if changed:
        # One image that differs may be an outlier, so it does not become the reference.
        usual, recent = latest if len(features) > 1 or frames else nothing, nothing
    elif recent[0][0] >= block or seen < block:
        usual, recent = _added(usual, recent, min(1, _MEMORY / max(seen, 1))), nothing
    chain = [*state.get("last", []), *features[-_BLOCK:, :3].tolist()][-_BLOCK:]
    return changed, {"usual": usual, "recent": recent, "last": chain, "still": _is_still(chain)}


def compute_sums(features: np.ndarray) -> Sums:
    """Return the sums of `features`, (N, D)."""
    return [[len(features)] * features.shape[1], features.sum(0).tolist(), (features * features).sum(0).tolist()]


def is_same_domain(known: Sums, latest: Sums) -> bool:
    """Whether two sets of images are large enough to compare, and no feature differs by `MAX_MATCH_Z_SCORE`."""
    is_comparable = min(known[0][0], latest[0][0]) >= MIN_MATCH_SAMPLES
    return is_comparable and not _exceeds_z_score(known, latest, MAX_MATCH_Z_SCORE, False, False)


def find_domain_members(state: dict[str, Any], signatures: np.ndarray, frames: bool) -> list[bool]:
    """Return for each image whether it could belong to the domain that `detect_change` has been seeing."""
    usual, features = state.get("usual"), compute_features(signatures)
    if not usual or usual[0][0] < (_BLOCK // 4 if frames else _BLOCK):
        return [True] * len(features)
    return [not _exceeds_z_score(usual, compute_sums(row[None]), MAX_MEMBER_Z_SCORE, frames, False) for row in features]


def _added(old: Sums, new: Sums, fading: float = 1.0) -> Sums:
    return [[fading * a + b for a, b in zip(*rows, strict=True)] for rows in zip(old, new, strict=True)]


def _is_still(chain: list[list[float]]) -> bool:
    """One scene shows the same brightness, contrast and coarse roughness from each image to the next."""
    pair_count, differing_count = len(chain) - 1, 0
    for a, b in pairwise(chain):
        differing_count += max(abs(a[0] - b[0]) / math.exp(b[1]), abs(a[1] - b[1]), abs(a[2] - b[2])) >= 0.03
        if pair_count - differing_count < 0.8 * pair_count:
            return False
    return pair_count >= 4


def _differ(usual: Sums, recent: Sums, frames: bool, runs: bool) -> bool:
    limit = (
        3.3 + 4 / min(usual[0][0], recent[0][0]) ** 0.5
    )  # Few samples have heavier tails than a normal distribution.
    return _exceeds_z_score(usual, recent, limit, frames, runs)


def _exceeds_z_score(usual: Sums, recent: Sums, limit: float, frames: bool, runs: bool) -> bool:
    seen, count = usual[0][0], recent[0][0]
    floor, contrast = 0.05 if frames else 0.01, math.exp(usual[1][1] / seen)
    for index, (old, old_square, new, new_square) in enumerate(zip(*usual[1:], *recent[1:], strict=True)):
        variance = max(old_square - old**2 / seen + new_square - new**2 / count, 0) / (seen + count - 2)
        noise = variance * (1 / seen + 1 / count + runs / 8) + (floor * (1 if index else contrast)) ** 2
        if abs(old / seen - new / count) > limit * math.sqrt(noise):
            return True
    return False
