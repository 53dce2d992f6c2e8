"""Carrying dense predictions forward through a video."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ttahooks.protocol import AdaptationError, Piece, Step
from ttahooks.tools import check_range, resized

BLOCK_SIZE = 4
MOTION_SCALE = 0.03
"""The change of a block's mean, in standard deviations of the frame, at which its weight falls to 1/e."""

NOISE_MARGIN, MIN_STATIC_FRACTION = 2.0, 0.2


@dataclass(eq=False)
class TemporalConsistency(Piece):
    """Averages a segmenter's logits over the frames of a video, wherever the image has not changed.

    The samples of a batch are consecutive frames. A region counts as changed if the means of its 4 × 4 blocks differ by
    more than the frame's pixel noise explains. Where under a fifth of a frame is unchanged, as at a cut or in a fast
    pan, nothing is carried forward. Give each camera a `tta.stream`. Saved state contains the last frame.

    Example:
        ```python
        recipe = ttahooks.Recipe("lite").plus(ttahooks.TemporalConsistency())
        ```

    Args:
        momentum: The weight of the earlier frames where nothing has changed.
    """

    momentum: float = 0.8

    def __post_init__(self) -> None:
        check_range("momentum", self.momentum, 0, 0.99)

    def setup(self) -> None:
        task = self.context.task
        if not task.dense or task.is_sequence:
            raise AdaptationError(
                f"TemporalConsistency needs class scores for each pixel, and the model has {task}: remove it."
            )

    def output(self, step: Step) -> None:
        frames, state, results = step.raw.images.float(), self.state, []
        if frames.ndim != 4 or len(frames) != len(step.prediction):
            raise AdaptationError(
                f"TemporalConsistency needs one (C, H, W) frame for each prediction, and got images of shape "
                f"{tuple(frames.shape)} for {len(step.prediction)}. Pass the frames as a batch, or remove it."
            )
        for frame, logits in zip(frames.split(1), step.prediction.split(1), strict=True):
            weight = logits.new_zeros(1, 1, 1, 1)
            if state and (state["frame"].shape, state["logits"].shape) == (frame.shape, logits.shape):
                weight = _compute_static_weight(frame, state["frame"].to(frame)).to(logits)
                carried = self.momentum * resized(weight, logits.shape[-2:])
                logits = logits.lerp(
                    state["logits"].to(logits).nan_to_num(),
                    carried.view(1, *[1] * (logits.ndim - 3), *logits.shape[-2:]),
                )
            state = {"frame": frame, "logits": logits}
            results.append(logits)
        step.call.metrics["static_fraction"] = weight.mean()
        self.state, step.prediction = {key: tensor.clone() for key, tensor in state.items()}, torch.cat(results)


def _compute_static_weight(frame: Tensor, earlier: Tensor) -> Tensor:
    """Return for each block how unchanged its surroundings are, from 0 to 1, as (1, 1, H / 4, W / 4)."""
    difference = frame - earlier
    squared_means = F.avg_pool2d(difference, BLOCK_SIZE, ceil_mode=True).square().mean(1, keepdim=True)
    variances = F.avg_pool2d(difference.square(), BLOCK_SIZE, ceil_mode=True).mean(1, keepdim=True) - squared_means
    noise = NOISE_MARGIN * variances.median() / (BLOCK_SIZE**2 - 1)
    motion = (F.avg_pool2d(squared_means, 3, 1, 1, count_include_pad=False) - noise).clamp(min=0)
    weight = (-motion / (MOTION_SCALE**2 * frame.var() + 1e-12)).exp()
    return weight * (weight.mean() >= MIN_STATIC_FRACTION)
