"""Class scores for each position of a sequence."""

from torch import Tensor

from ttahooks.outputs.classification import ClassificationAdapter


class SequenceAdapter(ClassificationAdapter):
    """(N, T, K), as a speech or text recognizer gives them, or (N, K, T)."""

    @property
    def worth(self) -> int:
        return 8

    def arranged(self, scores: Tensor, size: int) -> Tensor:
        scores = scores[None] if scores.ndim == 2 else scores
        return scores.movedim(-1, 1) if self.task.is_class_axis_last else scores

    def _laid_out(self, scores: Tensor, like: Tensor) -> Tensor:
        return scores.movedim(1, -1) if self.task.is_class_axis_last and scores.ndim == 3 else scores
