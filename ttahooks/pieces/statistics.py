"""Which statistics BatchNorm layers use."""

from collections.abc import Collection
from dataclasses import KW_ONLY, dataclass

from torch import Tensor, nn

from ttahooks.protocol import AdaptationError, Capability, Moments, Piece, Site, Step, repeatable, replayable
from ttahooks.tools import check_range, statistics_layers


def _require_an_effect(piece: Piece, model: nn.Module, provided: Collection[str]) -> None:
    if not statistics_layers(model) and not {"optimizer", "target"} & set(provided):
        raise AdaptationError(
            f"{type(piece).__name__} alone would change nothing: this {type(model).__name__} has no BatchNorm layer "
            "with stored statistics. Use a recipe that learns, such as 'auto' or 'tent'."
        )


@dataclass(eq=False)
class BatchStats(Piece):
    """Normalises with the batch's own mean and variance, in every network. Without BatchNorm it does nothing.

    A layer that sees one value per channel keeps its stored statistics.

    Args:
        share: The batch's weight against the stored statistics. Below 1 this is BN-α (Schneider et al., 2020),
            whose batch part is detached and whose variance is unbiased.
    """

    share: float = 1.0

    provides = ("batch statistics",)

    def __post_init__(self) -> None:
        check_range("share", self.share, 0, 1)

    def validate(self, model: nn.Module, provided: Collection[str]) -> None:
        _require_an_effect(self, model, provided)

    @replayable(lambda piece, step, label: [piece.share])
    @repeatable
    def normalize(self, step: Step, site: Site) -> None:
        site.share = self.share
        site.unbiased = self.share < 1


def _compute_moments(features: Tensor) -> Moments:
    """Like `Moments.of`, but differentiable. `torch.var_mean` is several times as slow on a CPU."""
    if not features.requires_grad:
        return Moments.of(features)
    axes = [0, *range(2, features.ndim)]
    mean = features.mean(axes, keepdim=True)
    return Moments(mean.flatten(), (features - mean).square().mean(axes))


@dataclass(eq=False)
class RunningStats(Piece):
    """RoTTA's robust BatchNorm: student and teacher each keep statistics that follow the stream.

    A training pass moves them towards the batch's and normalises with the result, differentiably. With a memory
    in the recipe only replayed batches are training passes; otherwise every batch is.

    Args:
        momentum: The batch's weight in each move.
        include_source: Whether the source keeps such statistics too, as in PeTTA.
    """

    momentum: float = 0.05
    _: KW_ONLY
    include_source: bool = False

    provides = (Capability.RUNNING_STATISTICS,)

    def __post_init__(self) -> None:
        check_range("momentum", self.momentum, 0, 1)

    def validate(self, model: nn.Module, provided: Collection[str]) -> None:
        _require_an_effect(self, model, provided)

    def normalize(self, step: Step, site: Site) -> None:
        if site.network == "anchor" and not self.include_source:
            return
        key = f"{site.network}/{site.name}"
        site.share = 1.0
        # The pass on an augmented copy continues from the student's pass on the batch itself.
        earlier = step.call.notes.get((self, "student"), {}).get(key) if site.label == "augmented" else None
        site.moments = Moments(*moments) if (moments := earlier or self.state.get(key)) else site.stored
        training = step.replayed or "memory" not in self.context.provided
        if training and site.label in (site.network, "augmented") and site.values > 1:
            mean, var = _compute_moments(site.input.to(site.stored.mean))
            site.moments = site.moments.towards(Moments(mean, var), self.momentum)
            step.call.watch(var)
            step.call.notes.setdefault((self, site.label), {})[key] = [moment.detach() for moment in site.moments]

    def gradients(self, step: Step) -> None:
        # Not in `normalize`, which runs twice for a checkpointed layer.
        for label in ("anchor", "teacher", "student", "augmented"):
            self.state.update(step.call.notes.pop((self, label), {}))

    def finish(self, step: Step) -> None:
        if step.call.sound:
            self.gradients(step)
