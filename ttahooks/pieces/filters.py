"""Sample filters and weights. On dense outputs a sample is a pixel."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange, reduce
from torch import Tensor

from ttahooks.protocol import Piece, Step
from ttahooks.tools import check_count, check_range, entropy, interpolated, resized


def _cosine(probabilities: Tensor, mean: Tensor) -> Tensor:
    return F.cosine_similarity(probabilities.movedim(1, -1), mean, dim=-1)


def _entropy_margin(step: Step, fraction: float) -> Tensor:
    """How far each entropy lies below `fraction · ln K`."""
    return fraction * math.log(step.context.task.classes) - entropy(step.logits.detach())


@dataclass(eq=False)
class EntropyFilter(Piece):
    """Keeps the samples with `H < margin · ln K`.

    Args:
        margin: A fraction of the largest possible entropy.
    """

    margin: float = 0.4

    requires = ("loss",)

    def __post_init__(self) -> None:
        check_range("margin", self.margin, 0, 1)

    def weigh(self, step: Step) -> None:
        step.scale(_entropy_margin(step, self.margin) > 0)


@dataclass(eq=False)
class EntropyWeight(EntropyFilter):
    """ETA's weight, `exp(margin · ln K − H)`.

    Args:
        margin: A fraction of the largest possible entropy.
    """

    def weigh(self, step: Step) -> None:
        step.scale(_entropy_margin(step, self.margin).exp())


@dataclass(eq=False)
class RedundancyFilter(Piece):
    """ETA's second filter: keeps the samples whose prediction is unlike the running mean of those kept before.

    Args:
        similarity: ε, the cosine from which a sample is redundant. By default 0.4, 0.1 and 0.05 at 10, 100 and
            1,000 classes. Elsewhere `ε√K` is interpolated, because no cosine with a uniform mean is below `1/√K`.
    """

    similarity: float | None = None

    requires = ("loss",)

    def __post_init__(self) -> None:
        check_range("similarity", self.similarity, 0, 1, optional=True)

    def setup(self) -> None:
        task = self.context.task
        if self.similarity is None:
            self.similarity = interpolated(task, 0.4 * 10**0.5, 0.1 * 100**0.5, 0.05 * 1000**0.5) / task.classes**0.5

    def weigh(self, step: Step) -> None:
        assert self.similarity is not None
        probabilities = step.logits.detach().softmax(1)
        mean = self.state.get("mean")
        if mean is not None:
            step.scale(_cosine(probabilities, mean) < self.similarity)
        kept = probabilities.movedim(1, -1)[step.kept]
        if len(kept):
            self.state["mean"] = kept.mean(0) if mean is None else mean.to(kept).lerp(kept.mean(0), 0.1)


@dataclass(eq=False)
class ShuffleFilter(Piece):
    """DeYO's filter and weight: keeps the images whose class depends on shape, as shuffling their tiles shows.

    With d the drop in the predicted class's probability, the weight is `exp(0.4 ln K − H) + exp(d)`.

    Args:
        drop: The least d. By default 0.2, scaled down under ten classes, where chance leaves less room to fall.
        tiles: Tiles along each side.
    """

    drop: float | None = None
    _: KW_ONLY
    tiles: int = 4

    requires = ("loss",)

    def __post_init__(self) -> None:
        check_range("drop", self.drop, -1, 1, optional=True)
        check_count("tiles", self.tiles, 2)

    def setup(self) -> None:
        self.refuse_dense("it asks whether shuffling an image's tiles changes the image's class")
        if self.drop is None:
            self.drop = 0.2 * min(1, (1 - 1 / self.context.task.classes) / 0.9)

    def begin(self, step: Step) -> None:
        step.inputs.check_images()  # Fail at once, not whenever a sample first survives.

    def weigh(self, step: Step) -> None:
        assert self.drop is not None
        rows = reduce(step.kept, "n ... -> n", "any")
        if not rows.any():
            return
        inputs, wanted = (step.inputs.select(rows), None) if step.inputs.rows else (step.inputs, rows)
        shuffled = inputs.with_images(self._shuffled(inputs.images, step.call.generator))
        after = step.run(self.context.student, shuffled, label="tiles", rows=wanted).softmax(1)
        before, classes = step.logits.detach()[rows].softmax(1).max(1, keepdim=True)
        drop = torch.zeros_like(step.logits[:, 0]).index_put((rows,), (before - after.gather(1, classes))[:, 0])
        step.scale((drop > self.drop) * (_entropy_margin(step, 0.4).exp() + drop.exp()))

    def _shuffled(self, images: Tensor, generator: torch.Generator) -> Tensor:
        side, size = self.tiles, images.shape[-2:]
        even = resized(images.flatten(1, -3), [max(side, length // side * side) for length in size])
        tiles = rearrange(even, "n c (a h) (b w) -> n (a b) c h w", a=side, b=side)
        order = torch.rand(tiles.shape[:2], generator=generator, device=images.device).argsort(1)
        tiles = tiles.take_along_dim(rearrange(order, "n t -> n t 1 1 1"), 1)
        return resized(rearrange(tiles, "n (a b) c h w -> n c (a h) (b w)", a=side), size).reshape(images.shape)


@dataclass(eq=False)
class DiversityWeight(Piece):
    """ROID's filter and weight: `exp(3dc)` for diversity d and certainty c, and 0 where d is below its mean.

    Both are scaled to [0, 1] within the batch; where all samples tie, they are 0.
    """

    requires = ("loss",)

    def initial_state(self) -> dict[str, Any]:
        classes = self.context.task.classes
        return {"mean": torch.full((classes,), 1 / classes, device=self.context.device)}

    def weigh(self, step: Step) -> None:
        logits = step.logits.detach()
        probabilities, mean = logits.softmax(1), self.state["mean"].to(logits)
        diversity, certainty = _stretched(1 - _cosine(probabilities, mean)), _stretched(-entropy(logits))
        step.scale((diversity >= diversity.mean()) * torch.exp(3 * diversity * certainty))
        self.state["mean"] = mean.lerp(reduce(probabilities, "n k ... -> k", "mean"), 0.1)


def _stretched(values: Tensor) -> Tensor:
    low, high = values.aminmax()
    return torch.where(high - low > 1e-6, (values - low) / (high - low), 0)
