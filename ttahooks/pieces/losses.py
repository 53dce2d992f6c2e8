"""Terms of the loss that depend on predictions."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

import torch
import torch.nn.functional as F
from einops import reduce
from torch import Tensor

from ttahooks.protocol import Piece, Step
from ttahooks.tools import Augment, altered, check_augment, check_choice, check_range, cross_entropy, entropy, nearest


class _Loss(Piece):
    requires: tuple[str, ...] = ("optimizer",)
    provides = ("loss",)


def _symmetric(target: Tensor, logits: Tensor) -> Tensor:
    return (cross_entropy(target, logits) + cross_entropy(logits, target)) / 2


def _hard(target: Tensor, logits: Tensor) -> Tensor:
    return F.cross_entropy(logits, target.max(1).indices, reduction="none")


def run_augmented(step: Step, augment: Augment | None) -> tuple[Tensor, Tensor | None]:
    """Return the student's logits for one augmented copy of the batch, and its head's input if that was requested."""
    key = run_augmented, id(augment)
    if key not in step.notes:
        student, inputs = step.context.student, altered(step, step.inputs, augment)
        options: dict[str, Any] = {"grad": True, "label": "augmented" if step.has_run else "student"}
        has_features = None in step.call.feature_layers
        step.notes[key] = (
            step.run_with_features(student, inputs, **options)
            if has_features
            else (step.run(student, inputs, **options), None)
        )
    return step.notes[key]


_DISTANCES = {"soft": cross_entropy, "symmetric": _symmetric, "hard": _hard}


@dataclass(eq=False)
class Entropy(_Loss):
    """TENT's loss: the mean entropy of the student's predictions."""

    def loss(self, step: Step) -> Tensor:
        return step.mean(entropy(step.logits))


@dataclass(eq=False)
class PseudoLabel(_Loss):
    """Cross-entropy against the student's own most likely class."""

    def loss(self, step: Step) -> Tensor:
        return step.mean(_hard(step.logits, step.logits))


@dataclass(eq=False)
class Consistency(_Loss):
    """Cross-entropy of the student against the target.

    Args:
        kind: `"soft"`, `"symmetric"` or `"hard"`. By default CoTTA's: soft, but symmetric near 1,000 classes and
            hard if dense.
        augmented: Whether the student sees an augmented copy, as in RoTTA.
        augment: Replaces the default augmentation for that copy. Losses with the same one share the copy and its pass.
        strength: A factor on the term.
        from_source: Whether the source's logits replace the target, as in PeTTA's anchor loss.
    """

    kind: Literal["soft", "symmetric", "hard"] | None = None
    _: KW_ONLY
    augmented: bool = False
    augment: Augment | None = None
    strength: float = 1.0
    from_source: bool = False

    requires = ("target", "optimizer")

    def __post_init__(self) -> None:
        check_choice("kind", self.kind, [*_DISTANCES, None])
        check_range("strength", self.strength)
        check_augment(self.augment)

    def setup(self) -> None:
        task = self.context.task
        if self.augmented:
            self.refuse_dense("with augmented=True the student's pixels do not line up with the target's")
        if self.kind is None:
            self.kind = "hard" if task.dense else "symmetric" if nearest(task, cifar=False, imagenet=True) else "soft"

    def begin(self, step: Step) -> None:
        if self.augmented and self.augment is None:
            step.inputs.check_images()  # Fail at once, not at the first update.

    def loss(self, step: Step) -> Tensor:
        assert self.kind is not None
        logits = run_augmented(step, self.augment)[0] if self.augmented else step.logits
        target = step.logits_of(self.context.anchor) if self.from_source else step.target
        loss = step.mean(_DISTANCES[self.kind](target, logits))
        return loss if self.strength == 1 else self.strength * loss


@dataclass(eq=False)
class LikelihoodRatio(_Loss):
    """ROID's soft likelihood ratio, `−Σ q log(q / (1 − q))` with `q = min(p, 0.99)`, averaged over the whole batch."""

    def loss(self, step: Step) -> Tensor:
        q = step.logits.softmax(1).clamp(max=0.99)
        ratio = -(q * torch.log(q / (1 - q) + 1e-5)).sum(1)
        return (ratio if step.weight is None else step.weight * ratio).mean()


@dataclass(eq=False)
class ViewConsistency(_Loss):
    """ROID's symmetric cross-entropy between the kept images and one augmented copy, averaged over the whole batch.

    Gradients pass through both sides.

    Args:
        augment: Replaces the default augmentation.
    """

    augment: Augment | None = None

    def __post_init__(self) -> None:
        check_augment(self.augment)

    def setup(self) -> None:
        self.refuse_dense("the augmented copy's pixels do not line up with the original's")

    def loss(self, step: Step) -> Tensor:
        rows = reduce(step.kept, "n ... -> n", "any")
        inputs, wanted = (step.inputs.select(rows), None) if step.inputs.rows else (step.inputs, rows)
        view = altered(step, inputs, self.augment, "reflection")
        logits = step.run(self.context.student, view, label="view", grad=True, rows=wanted)
        distance = _symmetric(step.logits[rows], logits)
        return (distance if step.weight is None else step.weight[rows] * distance).sum() / step.kept.numel()


@dataclass(eq=False)
class LwF(_Loss):
    """Learning without forgetting: `λT² · KL(source ‖ student)` at temperature T.

    Args:
        strength: λ.
        temperature: T.
    """

    strength: float = 1.0
    temperature: float = 2.0

    def __post_init__(self) -> None:
        check_range("strength", self.strength)
        check_range("temperature", self.temperature, 1e-3)

    def loss(self, step: Step) -> Tensor:
        source = step.logits_of(self.context.anchor) / self.temperature
        divergence = cross_entropy(source, step.logits / self.temperature) - entropy(source)
        return self.strength * self.temperature**2 * divergence.mean()
