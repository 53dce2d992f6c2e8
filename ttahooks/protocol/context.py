"""What the pieces of one stream share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ttahooks.errors import warn_once
from ttahooks.estimators.alignment import align_moments
from ttahooks.estimators.reference import Reference
from ttahooks.outputs.base import Kind
from ttahooks.outputs.task import Task
from ttahooks.policy.records import Candidate
from ttahooks.protocol.capabilities import Capability
from ttahooks.protocol.label_monitor import LabelMonitor
from ttahooks.protocol.records import Correction
from ttahooks.protocol.window import SampleWindow
from ttahooks.replay.cache import GraphCache
from ttahooks.runtime.batchnorm import Site
from ttahooks.runtime.moments import Moments
from ttahooks.runtime.network import Network
from ttahooks.runtime.runner import Runner
from ttahooks.runtime.weights import Weights

Normalization = tuple[float | Sequence[float] | Tensor, float | Sequence[float] | Tensor]


@dataclass(eq=False)
class Context:
    """The networks, weights and counters of one stream.

    Attributes:
        kind: Reads, judges and writes the output.
        runner: Runs the model. Pieces use `Step.run`.
        weights: The trained parameters and their source values.
        pieces: The live pieces.
        provided: Everything that they provide, and `"ranks"` under `distributed=True`.
        normalize: The `(mean, std)` that the caller applied, if stated.
        seed: The seed of the random stream.
        allow_no_gradient: Whether a model that cannot learn gives a warning, where a published recipe would raise.
        defer_finite_check: Whether a call's results are checked at the next call, which spares a wait for the device.
        reference: The caller's `reference=`, on the model's device.
        warned: The warnings that this adaptation has given.
        stream_key: The key given to `tta.stream`, or None for the default stream.
        shared: Scratch space that all streams of the adaptation have in common. It is not saved.
        student: The model with the trained weights.
        anchor: The model with the source weights.
        predictor: The network whose logits are returned by default. A teacher puts itself here in `setup`.
        steps: Calls so far.
        updates: Updates since the last reset.
        learnable: Whether gradients reach the trained parameters. None before the first attempt.
        window: The latest samples and their predictions.
        label_monitor: What labels have shown.
    """

    kind: Kind
    runner: Runner
    weights: Weights
    pieces: list[Any]
    provided: set[str]
    normalize: Normalization | None
    seed: int
    allow_no_gradient: bool
    defer_finite_check: bool
    reference: Reference | None
    warned: set[str]
    stream_key: str | int | None
    shared: dict[Any, Any]
    student: Network = field(init=False)
    anchor: Network = field(init=False)
    predictor: Network = field(init=False)
    steps: int = 0
    updates: int = 0
    learnable: bool | None = None
    label_monitor: LabelMonitor = field(default_factory=LabelMonitor)
    window: SampleWindow = field(init=False)

    def __post_init__(self) -> None:
        standing_in = self.weights.parameters is self.weights.trained
        self.predictor = self.student = self.runner.network("student", self.weights.trained if standing_in else {})
        self.anchor = self.runner.network("anchor", {} if standing_in else self.weights.source)
        self.window = SampleWindow(self.kind.worth)
        self._stages: dict[str, list[Callable[..., Any]]] = {}

    @property
    def task(self) -> Task:
        """The verdict on the output."""
        return self.kind.task

    @property
    def source(self) -> dict[str, Tensor]:
        """The model's parameters and buffers before adaptation. Never write to them."""
        return self.runner.source.values

    @property
    def graphs(self) -> GraphCache:
        """`graphs.call(function, *args)` runs a pure function of tensors, on a GPU from a CUDA graph once it recurs."""
        return self.runner.graphs

    @property
    def device(self) -> torch.device:
        """Where the model is."""
        return self.runner.device

    def stored(self, site: str) -> Moments:
        """The statistics from training of the BatchNorm layer at a site."""
        return self.runner.sites.get_layer(site).stored

    @property
    def has_sites(self) -> bool:
        """Whether the model has layers whose statistics can be measured and replaced."""
        return bool(self.student.layers or (self.runner.sites.layers and self.reference and self.reference.sites))

    def is_measurable(self, site: Site) -> bool:
        """Whether it is known what the site's input looks like on the source data."""
        if self.reference and self.reference.sites:
            return site.name in self.reference.sites
        return Capability.REFERENCE_FITTING in self.provided or (site.has_running_statistics and self.kind.trusts(site))

    def get_expected_moments(self, site: str) -> Moments:
        """Return the moments of a site's input on the source data: the reference's, or else the running statistics."""
        return (self.reference and self.reference.moments.get(site)) or self.stored(site)

    def blend_site(self, site: str, candidate: Candidate, observed: Moments, correction: Correction) -> Moments:
        """Return the statistics with which a site applies `candidate`, given the stream's `observed` moments."""
        layer, reference = self.runner.sites.get_layer(site), self.reference
        if candidate.target == "running" or reference is None or site not in reference.sites:
            return layer.stored.towards(observed, candidate.blend_weight * layer.has_running_statistics)
        target: Moments = reference.moments[site]
        weight: Tensor | float = candidate.blend_weight
        if candidate.target == "matched":
            sampling_variance = 1 / correction["image_count"] + 1 / reference.sample_count
            target, signal = reference.sites[site].match_classes(observed, correction["class_mix"], sampling_variance)
            weight = weight * signal
        if isinstance(layer.module, nn.LayerNorm):  # A few outlier tokens make up most of a transformer's variance.
            observed = Moments(observed.mean, target.var)
        return align_moments(layer.stored, observed, target, weight, layer.eps)

    def blend_statistics(self, candidate: Candidate, correction: Correction) -> dict[str, Moments]:
        """Return `blend_site` for each site of `correction`."""
        sites = correction.get("sites", {}) if candidate.blend_weight else {}
        return {name: self.blend_site(name, candidate, Moments(*pair), correction) for name, pair in sites.items()}

    def stage(self, name: str) -> list[Callable[..., Any]]:
        """The pieces' own methods for one stage, in order."""
        if name not in self._stages:
            self._stages[name] = [getattr(piece, name) for piece in self.pieces if piece.takes_part(name)]
        return self._stages[name]

    def run(self, stage: str, *records: Any) -> None:
        """Run one stage."""
        for method in self.stage(stage):
            method(*records)

    def warn(self, message: str) -> None:
        """Warn, once for an adaptation."""
        warn_once(message, self.warned)

    def reset(self) -> None:
        """Return the student and every piece to the start of the stream."""
        self.weights.assign(self.weights.source)
        self.updates = 0
        for piece in self.pieces:
            piece.reset()

    def forget(self) -> None:
        """Return the student to the source, and have every piece drop what it learned."""
        self.weights.assign(self.weights.source)
        for piece in self.pieces:
            piece.forget()

    def _dissolve(self) -> None:
        """Pieces and context refer to each other, which would keep their tensors until a garbage collection."""
        self.pieces, self._stages = [], {}
        self.window.clear()
