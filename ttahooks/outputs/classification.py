"""Class scores for each sample."""

from typing import Any

import torch
from einops import reduce
from torch import Tensor

from ttahooks import trees
from ttahooks.errors import AdaptationError
from ttahooks.outputs.base import Kind
from ttahooks.outputs.locating import find_logits
from ttahooks.runtime.weights import as_plain_tensor, full_precision

_MASKED = -1e9  # A class masked with -inf would turn entropies into NaN.


def entropy(logits: Tensor) -> Tensor:
    """The entropy of each prediction, (N, ...)."""
    return cross_entropy(logits, logits)


def cross_entropy(target: Tensor, logits: Tensor) -> Tensor:
    """`-Σ softmax(target) · log softmax(logits)` for each prediction, (N, ...)."""
    return -(target.softmax(1) * logits.log_softmax(1)).sum(1)


def confidence(logits: Tensor) -> Tensor:
    """The top probability of each prediction, (N, ...)."""
    return logits.detach().softmax(1).amax(1)


def log_of(probabilities: Tensor) -> Tensor:
    """Finite logits whose softmax is `probabilities`."""
    return probabilities.clamp(min=1e-30).log()


class ClassificationAdapter(Kind):
    """Logits, probabilities or log-probabilities, of a softmax or of sigmoids."""

    judges = True

    def arranged(self, scores: Tensor, size: int) -> Tensor:
        """The model's scores as (N, channels, ...)."""
        channels = self.task.sigmoids or self.task.classes
        return scores.reshape(-1, channels) if scores.ndim < 2 and scores.numel() % channels == 0 else scores.flatten(1)

    def read(self, output: Any, size: int) -> Tensor:
        return self.canonical(find_logits(output, self.where)[1], size)

    def canonical(self, scores: Tensor, size: int) -> Tensor:
        """The model's scores as logits, in at least fp32."""
        task = self.task
        logits = self.arranged(
            full_precision(scores if torch.compiler.is_compiling() else as_plain_tensor(scores)), size
        )
        if logits.shape[1] != (task.sigmoids or task.classes):
            raise AdaptationError(
                f"The logits changed from {task.sigmoids or task.classes} to {logits.shape[1]} channels within the "
                "stream. Use one adapt() block, or one tta.stream(), per head or task."
            )
        if task.output == "probabilities":
            logits = logits.logit(1e-7) if task.sigmoids else log_of(logits)
        logits = logits.clamp(min=_MASKED)
        if task.sigmoids:
            return torch.stack([-logits / 2, logits / 2], 1).squeeze(2)
        # Some methods scale logits, which presumes that they lie on both sides of zero.
        return logits if task.output == "logits" else logits - logits.clamp(min=-100).mean(1, keepdim=True)

    def write(self, output: Any, logits: Tensor, rows: Tensor | None = None) -> Any:
        path, like = find_logits(output, self.where)
        scores = self.native(logits, like.detach() if like.requires_grad else like, rows)
        return trees.tree_map_with_path(lambda place, tensor: scores if place == path else tensor, output)

    def scores(self, logits: Tensor, *, raw: bool = False) -> Tensor:
        task = self.task
        scores = logits[:, 1] - logits[:, 0] if task.sigmoids else logits
        if task.output == "probabilities" and not raw:
            scores = scores.sigmoid() if task.sigmoids else scores.softmax(1)
        elif task.output == "log-probabilities" and not raw:
            scores = scores.log_softmax(1)
        return scores

    def native(self, logits: Tensor, like: Tensor, rows: Tensor | None = None, *, raw: bool = False) -> Tensor:
        logits = logits.detach() if logits.requires_grad else logits
        if rows is None and type(like) is Tensor:
            return self.replace_scores(like, logits, raw=raw)
        scores = self._laid_out(self.scores(logits, raw=raw), like).to(like.dtype)
        result = like.clone(memory_format=torch.contiguous_format)  # It keeps a subclass, such as MONAI's.
        if rows is None or len(rows) != len(like):
            # A masked class stays masked. Where inputs and rows do not pair up, so does what a bad input spoiled.
            theirs = like.isneginf() if rows is None else ~like.isfinite()
            return result.copy_(torch.where(theirs, like, scores.reshape(like.shape)))
        scores = scores.reshape(-1, *like.shape[1:])
        result[rows] = scores[rows] if len(scores) == len(rows) else scores
        return result

    def replace_scores(self, like: Tensor, logits: Tensor, *, raw: bool = False) -> Tensor:
        """`logits` in the terms, shape and precision of the model's scores `like`. It is differentiable."""
        scores = self._laid_out(self.scores(logits, raw=raw), like).to(like.dtype)
        scores = scores if scores.ndim == like.ndim == 2 else scores.reshape_as(like)
        return torch.where(like.isneginf(), like, scores).contiguous()

    def _laid_out(self, scores: Tensor, like: Tensor) -> Tensor:
        return scores

    def tally(self, values: Tensor) -> Tensor:
        """The mean entropy, followed by the mean prediction."""
        return torch.cat([entropy(values).mean()[None], reduce(values.softmax(1), "n k ... -> k", "mean")])

    def merit(self, tally: Tensor) -> Tensor:
        """Information: high for predictions that are confident and varied."""
        return torch.special.entr(tally[1:]).sum() - tally[0]

    def erases(self, tally: Tensor, plain: Tensor, samples: int) -> Tensor:
        # A class that is far more frequent than the others may be the shift's bias, and is free to go.
        common = (plain[1:] > self._least_share(samples)) & (plain[1:] < 2.5 / self.task.classes)
        return (common & (tally[1:] < 0.15 * plain[1:])).any()

    def _least_share(self, samples: int) -> float:
        return 2.5 / samples
