"""EATA's penalty on moving important weights."""

from collections.abc import Iterable, Iterator
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ttahooks.protocol import AdaptationError, Call, Inputs, Piece, Step
from ttahooks.tools import borrowed_generators, check_range, nearest, split_batch

_IMAGES = 2000


@dataclass(eq=False)
class FisherPenalty(Piece):
    """`β Σ F (θ − θ₀)²`, where F is the mean squared gradient of the source's loss against its own labels.

    Args:
        clean: Clean images, prepared like the stream's: a tensor, or batches such as a `DataLoader` gives. The
            first 2,000 are read, at the first call. Labels are ignored.
        strength: β. By default 1, or 2,000 near 1,000 classes.
    """

    clean: Tensor | Iterable[Any] = field(repr=False)
    _: KW_ONLY
    strength: float | None = None

    requires = ("loss", "optimizer")

    def __post_init__(self) -> None:
        check_range("strength", self.strength, optional=True)
        if not isinstance(self.clean, Iterable | torch.utils.data.Dataset) or isinstance(self.clean, str):
            raise AdaptationError(
                "EATA's Fisher term needs clean images: pass clean=<a tensor or a loader>. Without any, use 'eta'."
            )

    def setup(self) -> None:
        self.fisher: dict[str, Tensor] = {}  # Outside `state`, since no reset makes it stale.
        if self.strength is None:
            self.strength = nearest(self.context.task, cifar=1.0, imagenet=2000.0)

    def begin(self, step: Step) -> None:
        if self.fisher or step.call.paused:
            return
        total: dict[str, Tensor] = {}
        batches = seen = 0
        with borrowed_generators(self.context.seed, self.context.device):  # A loader may shuffle.
            for inputs in self._clean_inputs(step.inputs):
                clean = Step(self.context, Call(0, self.context.device), inputs, first=False)
                loss = F.cross_entropy(clean.logits, clean.logits.argmax(1))
                for name, gradient in clean.gradients_of(loss).items():
                    total[name] = total.get(name, 0) + gradient.square()
                batches, seen = batches + 1, seen + clean.size
                if seen >= _IMAGES:
                    break
        if not batches or not all(tensor.isfinite().all() for tensor in total.values()):
            raise AdaptationError("clean= is empty, used up or not finite: pass clean images, or use 'eta'.")
        self.fisher = {name: tensor / batches for name, tensor in total.items()}

    def _clean_inputs(self, like: Inputs) -> Iterator[Inputs]:
        batches = self.clean
        if isinstance(batches, Tensor | torch.utils.data.Dataset):
            batches = torch.utils.data.DataLoader(batches, 64)  # type: ignore[arg-type]
        for batch in batches:
            images = split_batch(batch)[0].main
            if images is None or like.main is None or images.ndim != like.main.ndim:
                raise AdaptationError("clean= must give batches of images shaped like the stream's.")
            # Other arguments with a row per sample, such as labels, are cycled to the right length.
            rows = torch.arange(len(images), device=like.main.device) % len(like.main)
            yield (like.select(rows) if like.rows else like).with_main(images.to(like.main))

    def loss(self, step: Step) -> Tensor:
        assert self.strength is not None
        weights = self.context.weights
        moves = {name: weights.trained[name] - weights.source[name] for name in self.fisher}
        return self.strength * torch.stack([(self.fisher[n] * move.square()).sum() for n, move in moves.items()]).sum()

    def state_dict(self) -> dict[str, Any]:
        return self.fisher

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.fisher = state
