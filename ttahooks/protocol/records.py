"""The records of a plan, a view and an update."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, TypedDict

import torch
from torch import Tensor, nn

from ttahooks.policy.records import Candidate, Decision
from ttahooks.runtime.batchnorm import Site
from ttahooks.runtime.moments import Moments


class Correction(TypedDict, total=False):
    """What the search has measured for a candidate, from which a piece can apply it.

    Attributes:
        image_count: How many images it rests on.
        sites: The pooled moments of the layers that the candidate blends.
        class_mix: For a matched target, the estimated frequency of the reference's classes among those images.
        mean_logits: For class scores, their centered mean.
    """

    image_count: int
    sites: dict[str, list[Tensor]]
    class_mix: Tensor
    mean_logits: Tensor


class Routing(NamedTuple):
    """The corrections of a batch that mixes domains.

    Attributes:
        indices: Each image's domain.
        domains: Each domain's candidate, with its measurements.
    """

    indices: list[int]
    domains: list[tuple[Candidate, Correction]]


@dataclass
class Plan:
    """How one call is to be served. It is filled in during the `decide` stage, and holds for every pass.

    Attributes:
        repair: A filter for the images, as a module with no state.
        runner_up: The next best filter, if the batch is fit to be seen through it with statistics of its own.
        moments: Fixed BatchNorm statistics by site. Pieces with a `normalize` stage start from them.
        observe: Sees each site of the student's pass, before the `normalize` stage.
        offset: What a snapshot takes off the logits. Those of several pieces add up.
        scale: What a snapshot multiplies the logits by, before the same piece's `offset`. For a softmax it may
            be a (K, K) matrix.
        head_weight: What a snapshot has as the weight of its last linear layer, then without a bias.
        changed: Whether the stream has just changed.
        age: How many samples there have been since it did.
        shifted: Whether it differs from what the model was trained on. None without a `Controller`.
        distance: That of the source's BatchNorm inputs from its running statistics, when the search measured it.
        skewed: Whether a few classes, or one scene, fill it.
        still: Whether it is one scene.
        runs: Whether its labels have lately been temporally correlated.
        has_correlation_in_domain: Whether that was seen after the last change, since a change can imitate it.
        varied: Whether it is so far from skewed that a batch's mean prediction says something about the shift.
        views: Whether pieces whose views are optional should draw them.
        learn: Whether to learn from this batch.
        decision: The `Controller`'s choice of a correction, for other pieces to apply.
        value_range: The limits for filtered images, if the model needs any.
        correction: In a call that brings a new decision, what the search measured for it.
        routing: If the stream mixes domains, each image's correction, in place of the decision's.
        has_new_domain: Whether the pixels show a change. `changed` is also true at the start and at each review.
        head_update: What a snapshot adds to the weight of its last linear layer.
    """

    repair: nn.Module | None = None
    runner_up: nn.Module | None = None
    moments: Mapping[str, Moments] | None = None
    observe: Callable[[Site], None] | None = None
    offset: Tensor | None = None
    changed: bool = False
    age: int = 0
    shifted: bool | None = None
    distance: float = 0.0
    skewed: bool = False
    still: bool = False
    runs: bool = False
    has_correlation_in_domain: bool = False
    varied: bool = True
    views: bool = True
    learn: bool = True
    scale: Tensor | None = None
    head_weight: Tensor | None = None
    decision: Decision = Decision()  # noqa: RUF009
    value_range: tuple[float, ...] = ()
    correction: Correction | None = None
    routing: Routing | None = None
    has_new_domain: bool = False
    head_update: Tensor | None = None


@dataclass
class View:
    """A network's prediction for one altered copy of the batch.

    Attributes:
        logits: Mapped back to the original frame, if dense.
        mirrored: Which images were mirrored, (N,).
        weight: Each prediction's weight in the average; broadcasts against `logits`.
        rows: Which images of the batch it covers.
        with_plain: Whether the plain prediction is part of the average too.
    """

    logits: Tensor
    mirrored: Tensor
    weight: Tensor
    rows: Tensor | slice
    with_plain: bool = False


@dataclass
class Update:
    """One change of the student's weights. Ranks that adapt together all get the same record.

    Attributes:
        gradients: By parameter name. Empty under `attach`, where the caller's optimiser has used them.
        pace: A factor on the learning rate.
        generator: For draws about weights, on the model's device.
    """

    gradients: dict[str, Tensor]
    pace: float
    generator: torch.Generator
