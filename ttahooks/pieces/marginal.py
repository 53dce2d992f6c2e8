"""MEMO: one step on many views of a single image."""

import math
from collections.abc import Collection, Iterable, Iterator
from dataclasses import KW_ONLY, dataclass
from functools import partial

import torch
from torch import Tensor, nn

from ttahooks.protocol import AdaptationError, Capability, Piece, Step
from ttahooks.tools import Augment, altered, check_augment, check_count, nearest


@dataclass(eq=False)
class MarginalEntropy(Piece):
    """A loss: the entropy of the batch's mean prediction."""

    requires = ("optimizer",)
    provides = ("loss",)

    def loss(self, step: Step) -> Tensor:
        mean = step.logits.log_softmax(1).logsumexp(0) - math.log(len(step.logits))
        return -(mean.exp() * mean).sum(0).mean()


@dataclass(eq=False)
class ImageEpisodes(Piece):
    """For each image in turn: learn from a batch of its views, predict it, and return to the source.

    Args:
        views: How many: by default 32, or 64 near 1,000 classes.
        augment: Replaces the default, which is a random crop and mirror followed by torchvision's mildest AugMix.
    """

    _: KW_ONLY
    views: int | None = None
    augment: Augment | None = None

    requires = ("loss", "optimizer")
    provides = ("episodes",)

    def __post_init__(self) -> None:
        check_count("views", self.views, optional=True)
        check_augment(self.augment)

    def validate(self, model: nn.Module, provided: Collection[str]) -> None:
        super().validate(model, provided)
        if Capability.RANKS in provided:
            raise AdaptationError("Episodes share nothing between images or ranks: drop distributed=True.")

    def setup(self) -> None:
        self.refuse_dense("the views' pixels do not line up")
        self.views = self.views or nearest(self.context.task, cifar=32, imagenet=64)

    def begin(self, step: Step) -> None:
        step.graph = False

    def batches(self, step: Step, batches: Iterable[Step]) -> Iterator[Step]:
        images, predictions = step.inputs.images, []
        # AugMix is defined for grey and colour pictures.
        suits = images.ndim == 4 and images.shape[1] in (1, 3) and step.inputs.movable(dense=False)
        mixed = partial(_mixed, large=nearest(self.context.task, cifar=False, imagenet=True)) if suits else None
        for index in range(step.size):
            copies = step.inputs.select(torch.full((self.views or 1,), index, device=images.device))
            yield step.replay(altered(step, copies, self.augment or mixed))
            predictions.append(step.run(self.context.student, step.inputs.select(slice(index, index + 1))))
            with torch.no_grad():
                self.context.forget()
        step.prediction = torch.cat(predictions)


def _mixed(pixels: Tensor, *, large: bool) -> Tensor:
    from torchvision import transforms  # It takes a second to import.

    size = pixels.shape[-2:]
    crop = transforms.RandomResizedCrop(size) if large else transforms.RandomCrop(size, padding=max(1, min(size) // 8))
    pipeline = transforms.Compose([crop, transforms.RandomHorizontalFlip(), transforms.AugMix(2, all_ops=False)])
    return torch.stack([pipeline(image) for image in (pixels.clamp(0, 1) * 255).round().byte()]).to(pixels) / 255
