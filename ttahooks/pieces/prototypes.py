"""The pieces of RMT and PeTTA, which compare the head's input with a reference's class means."""

from collections.abc import Collection
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ttahooks.estimators.class_moments import ClassSummary
from ttahooks.pieces.losses import run_augmented
from ttahooks.pieces.optimization import Optimize, load_optimizer, save_optimizer, step_optimizer
from ttahooks.pieces.teacher import EMATeacher
from ttahooks.protocol import AdaptationError, Capability, Piece, Step, Update
from ttahooks.tools import Augment, check_augment, check_count, check_range


class _WithPrototypes(Piece):
    def validate(self, model: nn.Module, provided: Collection[str]) -> None:
        super().validate(model, provided)
        if Capability.REFERENCE not in provided:
            raise AdaptationError(
                f"{type(self).__name__} needs the features of source images: pass "
                "reference=ttahooks.fit_reference(model, source_data)."
            )

    def begin(self, step: Step) -> None:
        step.request_features()

    def get_source_features(self) -> ClassSummary:
        """Return the reference's statistics of the head's input."""
        self.refuse_dense("it works on one feature vector for each image")
        reference = self.context.reference
        if reference is None or reference.features is None:
            raise AdaptationError(
                f"{type(self).__name__} needs class means of the last linear layer's input; the reference has none. "
                "Fit it on a classifier with such a layer, with several images of each class, or use 'auto'."
            )
        return reference.features


@dataclass(eq=False)
class PrototypeContrast(_WithPrototypes):
    """RMT's contrastive loss on the head's input.

    An image's features, those of its augmented copy and the nearest class mean of the reference go through a two-layer
    projection, and each must pick out the other two among all the batch's. The projection learns with the settings of
    the recipe's `Optimize`.

    Args:
        temperature: That of the softmax over cosines.
        width: That of the projection.
        augment: Replaces the default augmentation.
    """

    _: KW_ONLY
    temperature: float = 0.1
    width: int = 128
    augment: Augment | None = None

    requires, provides = ("optimizer",), ("loss",)

    def __post_init__(self) -> None:
        check_range("temperature", self.temperature, 1e-3)
        check_count("width", self.width)
        check_augment(self.augment)

    def reset(self) -> None:
        super().reset()
        means, generator = self.get_source_features().means, torch.Generator().manual_seed(self.context.seed)
        self.projection, self._gradients = [], tuple[Tensor, ...]()
        for size in (means.shape[1], self.width):  # As `nn.Linear` initializes itself.
            for shape in ((self.width, size), (self.width,)):
                values = (2 * torch.rand(shape, generator=generator) - 1) / size**0.5
                self.projection.append(values.to(means).requires_grad_())
        settings = next((piece for piece in self.context.pieces if isinstance(piece, Optimize)), Optimize())
        self.optimizer = settings.build_optimizer(self.projection)

    def loss(self, step: Step) -> Tensor:
        features, augmented, means = (
            step.get_features(),
            run_augmented(step, self.augment)[1],
            self.get_source_features().means,
        )
        assert augmented is not None
        nearest = means[(F.normalize(features.detach()) @ F.normalize(means).T).argmax(1)]
        hidden = F.linear(torch.cat([features, augmented, nearest]), *self.projection[:2]).relu()
        vectors, size = F.normalize(F.linear(hidden, *self.projection[2:])), len(features)
        is_same = torch.eye(3 * size, dtype=torch.bool, device=vectors.device)
        log_probabilities = (vectors @ vectors.T / self.temperature).masked_fill(is_same, -1e9).log_softmax(1)
        loss = -(log_probabilities * (is_same.roll(size, 1) | is_same.roll(2 * size, 1))).sum(1).mean() / 2
        self._gradients = torch.autograd.grad(loss, self.projection, retain_graph=True)
        return loss

    def update(self, update: Update) -> None:
        if self._gradients:
            step_optimizer(self.optimizer, self.projection, map(Tensor.contiguous, self._gradients), update.pace)
        self._gradients = ()

    def state_dict(self) -> dict[str, Any]:
        return {"projection": self.projection, "optimizer": save_optimizer(self.optimizer)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for parameter, values in zip(self.projection, state["projection"], strict=True):
            parameter.detach().copy_(values)
        load_optimizer(self.optimizer, state["optimizer"])


@dataclass(eq=False)
class StudentTeacherSum(Piece):
    """RMT's prediction: the sum of the student's logits and the teacher's, which is not on the model's scale."""

    requires = ("teacher",)

    def output(self, step: Step) -> None:
        step.prediction = step.prediction + step.logits_of(self.context.student)


@dataclass(eq=False)
class PersistentTeacher(_WithPrototypes, EMATeacher):
    """PeTTA's teacher, which follows the student more slowly the further its features have drifted from the source's.

    The divergence γ, from 0 to 1, compares running class means of the head's input with the reference's. The teacher
    moves by `(1 − decay)(1 − γ)`, and the loss gains `−strength · γ ·` the mean cosine of the trained tensors with the
    source's.

    Args:
        decay: The teacher's at γ = 0.
        strength: λ₀.
        momentum: A batch's weight in the running class means.
    """

    _: KW_ONLY
    strength: float = 10.0
    momentum: float = 0.05

    provides = ("teacher", "target", "loss")  # type: ignore[assignment]

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("strength", self.strength)
        check_range("momentum", self.momentum, 0, 1)

    def validate(self, model: nn.Module, provided: Collection[str]) -> None:
        super().validate(model, provided)
        if Capability.RANKS in provided:
            raise AdaptationError("PersistentTeacher would follow each rank's own divergence: drop distributed=True.")

    def initial_state(self) -> dict[str, Any]:
        return {"class means": self.get_source_features().means, "divergence": 0.0}

    def predict(self, step: Step) -> None:
        if not step.first:
            return
        source, teacher, means = self.get_source_features(), self.context.predictor, self.state["class means"]
        features = step.get_features(teacher)
        members = (step.logits_of(teacher).argmax(1) == source.classes[:, None]).to(features)
        is_present = members.amax(1)
        divergences = 1 - (-((means - source.means).square() / (source.variances + 1e-6)).mean(1)).exp()
        divergence = float(divergences @ is_present / is_present.sum().clamp(min=1))
        latest = members @ features / members.sum(1, keepdim=True).clamp(min=1)
        self.state |= {"class means": means.lerp(latest, self.momentum * is_present[:, None]), "divergence": divergence}
        step.call.metrics["divergence"] = divergence

    def loss(self, step: Step) -> Tensor:
        weights = self.context.weights
        cosines = [
            F.cosine_similarity(tensor.flatten(), weights.source[name].flatten(), 0)
            for name, tensor in weights.trained.items()
        ]
        return -self.strength * self.state["divergence"] * torch.stack(cosines).mean()

    def get_rate(self) -> float:
        return super().get_rate() * (1 - self.state["divergence"])

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | self.state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.state = {key: state.get(key, value) for key, value in self.state.items()}
        super().load_state_dict({name: tensor for name, tensor in state.items() if name not in self.state})
