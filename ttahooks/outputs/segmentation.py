"""Class scores for each pixel or voxel."""

import math

from torch import Tensor

from ttahooks.outputs.classification import ClassificationAdapter

MAX_SUMMARY_PIXELS = 2**18
"""Pixels that are enough for a summary."""


class SegmentationAdapter(ClassificationAdapter):
    """(N, K, H, W) or (N, K, D, H, W). The channels may be last, or absent if there is one."""

    @property
    def worth(self) -> int:
        return 32

    def arranged(self, scores: Tensor, size: int) -> Tensor:
        channels = self.task.sigmoids or self.task.classes
        if size == 1 and (len(scores) != 1 or scores.ndim == 2):
            scores = scores[None]
        if self._channels_last(scores):
            return scores.movedim(-1, 1)
        return scores.unsqueeze(1) if channels == 1 and (scores.shape[1] != 1 or scores.ndim == 3) else scores

    def _channels_last(self, scores: Tensor) -> bool:
        return scores.ndim > 3 and scores.shape[1] != scores.shape[-1] == (self.task.sigmoids or self.task.classes)

    def _laid_out(self, scores: Tensor, like: Tensor) -> Tensor:
        return scores.movedim(1, -1) if self._channels_last(like) and scores.ndim == like.ndim else scores

    def aligned(self, logits: Tensor, mirrored: bool) -> Tensor:
        return logits.flip(-1) if mirrored else logits

    def tally(self, values: Tensor) -> Tensor:
        stride = math.ceil((values[:, 0].numel() / MAX_SUMMARY_PIXELS) ** 0.5)
        return super().tally(values[..., ::stride, ::stride])

    def _least_share(self, samples: int) -> float:
        return 0.005

    def speckle(self, values: Tensor) -> Tensor:
        """How often neighbours differ in class, against how often any two pixels do."""
        stride = math.ceil(values[:, 0].numel() / MAX_SUMMARY_PIXELS)
        classes = values.detach()[..., ::stride, :].max(1).indices
        near = (classes[..., 1:] != classes[..., :-1]).float().mean().nan_to_num()
        shares = values.new_zeros(values.shape[1]).index_add_(0, classes.flatten(), values.new_ones(classes.numel()))
        return near / (1.01 - (shares / classes.numel()).square().sum())
