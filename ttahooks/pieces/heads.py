"""Methods that leave the model frozen and correct its last layer's answer."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ttahooks.protocol import AdaptationError, Capability, Piece, Plan, Step
from ttahooks.tools import check_count, check_range, entropy


class _OnFeatures(Piece):
    def setup(self) -> None:
        self.refuse_dense("it works on one feature vector for each image")
        if self.context.task.sigmoids:
            raise AdaptationError(f"{type(self).__name__} needs a softmax over classes: for sigmoids use 'auto'.")

    def begin(self, step: Step) -> None:
        step.keeps_head = True


@dataclass(eq=False)
class RecentreFeatures(_OnFeatures):
    """Continual NEO: `W(f − μ) + b`, with `μ ← (1 − rate) μ + rate · mean(f)` from zero, this batch included.

    Under the guard a skewed stream is left alone, since its mean is its class.

    Args:
        rate: The batch's weight.
    """

    rate: float = 0.1

    def __post_init__(self) -> None:
        check_range("rate", self.rate, 0, 1)

    def initial_state(self) -> dict[str, Any]:
        return {"mean": torch.zeros(self.context.task.classes, device=self.context.device)}

    def standing(self, plan: Plan) -> None:
        plan.offset = self.state["mean"]

    def output(self, step: Step) -> None:
        features, weight, _ = step.head
        if not step.call.paused:
            latest = F.linear(features.mean(0), weight) * (not step.plan.skewed)
            self.state["mean"] = self.state["mean"].to(latest).lerp(latest, 1.0 if step.plan.skewed else self.rate)
        step.prediction = step.prediction - self.state["mean"]


@dataclass(eq=False)
class LaplacianSmoothing(_OnFeatures):
    """LAME: pulls the predictions of images with similar features together, and gives log-probabilities.

    Under the guard it acts only where labels are temporally correlated, or where a few classes fill an
    unshifted stream. Elsewhere it would reinforce the bias of a shift.

    Args:
        neighbours: The rank, the image itself counted, of the neighbour whose mean distance is the kernel's width.
    """

    neighbours: int = 5

    def __post_init__(self) -> None:
        check_count("neighbours", self.neighbours)

    def output(self, step: Step) -> None:
        features = F.normalize(step.head[0])
        plan, is_guarded = step.plan, Capability.IMBALANCE_GUARD in self.context.provided
        if is_guarded and not (plan.has_correlation_in_domain if plan.shifted else plan.runs or plan.skewed):
            step.prediction = step.prediction.log_softmax(1)
            return
        distances = torch.cdist(features, features, compute_mode="donot_use_mm_for_euclid_dist")
        width = distances.kthvalue(min(self.neighbours, len(features))).values.mean()
        affinity = torch.exp(-distances.square() / (2 * width.square()).clamp(min=1e-20))
        shares = step.prediction.softmax(1)
        prior, energy = (shares + 1e-10).log(), torch.inf
        for iteration in range(100):
            pull = affinity @ shares
            step.prediction = (prior + pull).log_softmax(1)
            shares, before = step.prediction.exp(), energy
            energy = float((shares * (step.prediction - prior - pull)).sum())
            if iteration >= 2 and not abs(energy - before) > 1e-8 * abs(before):
                break


@dataclass(eq=False)
class ClassTemplates(_OnFeatures):
    """T3A: replaces each class's weight by the mean direction of its most certain features so far.

    The result is not on the scale of the model's logits. Saved state holds those features.

    Args:
        supports: How many are kept for each class.
    """

    _: KW_ONLY
    supports: int = 20

    def __post_init__(self) -> None:
        check_count("supports", self.supports)

    def output(self, step: Step) -> None:
        features, weight, bias = step.head
        known = self.state or _labelled(weight, weight, bias)
        latest = _labelled(features, weight, bias)
        pool = {key: torch.cat([known[key].to(latest[key]), latest[key]]) for key in latest}
        order = pool["entropies"].argsort(stable=True)
        order = order[pool["labels"][order].argsort(stable=True)]
        labels = pool["labels"][order]
        ranks = torch.arange(len(labels), device=labels.device) - torch.searchsorted(labels, labels)
        self.state = {key: values[order[ranks < self.supports]] for key, values in pool.items()}
        step.prediction = F.linear(features, self._compute_templates())

    def standing(self, plan: Plan) -> None:
        plan.head_weight = self._compute_templates() if self.state else None

    def _compute_templates(self) -> Tensor:
        directions = self.state["directions"]
        sums = directions.new_zeros(self.context.task.classes, directions.shape[1])
        return F.normalize(sums.index_add_(0, self.state["labels"], directions))


def _labelled(features: Tensor, weight: Tensor, bias: Tensor | None) -> dict[str, Tensor]:
    logits = F.linear(features, weight, bias)
    return {"directions": F.normalize(features), "labels": logits.argmax(1), "entropies": entropy(logits)}
