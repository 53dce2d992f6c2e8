"""What all the streams of one adaptation have in common."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch
from torch import nn

from ttahooks.engine.communicators import LocalCommunicator
from ttahooks.errors import AdaptationError, warn_once
from ttahooks.estimators.reference import Reference
from ttahooks.outputs.locating import locate
from ttahooks.outputs.task import Task
from ttahooks.outputs.task_inference import OutputOptions
from ttahooks.protocol import Capability, Piece
from ttahooks.protocol.context import Normalization
from ttahooks.protocol.piece import check_stage_signatures
from ttahooks.runtime.call_spec import CallSpecs
from ttahooks.runtime.digest import compute_digest
from ttahooks.runtime.inputs import InputLocator, Inputs
from ttahooks.runtime.runner import Runner
from ttahooks.runtime.scope import outside_inference


@dataclass(frozen=True)
class ResolvedRecipe:
    """All that the engine needs to know about a recipe.

    Attributes:
        name: That of a named recipe, edited or not.
        build_pieces: Gives its pieces for a task, with those that `adapt`'s arguments add.
        build_defaults: Gives the pieces of that name, with no option set and nothing edited.
        needs_scores: Whether it cannot work without class scores. Such a recipe also raises if it cannot learn.
    """

    name: str | None
    build_pieces: Callable[[Task], list[Piece]]
    build_defaults: Callable[[Task], list[Piece]]
    needs_scores: bool


@dataclass(eq=False)
class AdaptationConfig:
    """The model, the recipe and the caller's arguments.

    Attributes:
        model: The model, without wrappers.
        recipe: The caller's recipe.
        engine_capabilities: What is provided by the engine and not by a piece.
        output_options: What the caller has said about the output.
        inputs: Where the images are, if the caller said.
        normalize: The caller's normalisation.
        seed: The caller's seed.
        cuda_graphs: Whether calls may be replayed from CUDA graphs.
        max_passes: The limit on the cost of each call after a stream's first, if there is one.
        reference: The caller's reference.
        is_shadow: Whether the caller gets the source's output.
        team: The processes that adapt together.
        warned: The warnings given so far.
        shared: What the pieces of all streams have in common.
    """

    model: nn.Module
    recipe: ResolvedRecipe
    engine_capabilities: Collection[str]
    output_options: OutputOptions
    inputs: InputLocator
    normalize: Normalization | None
    seed: int
    cuda_graphs: bool = False
    max_passes: float | None = None
    reference: Reference | None = None
    is_shadow: bool = False
    team: LocalCommunicator = field(default_factory=LocalCommunicator)
    warned: set[str] = field(default_factory=set)
    shared: dict[Any, Any] = field(default_factory=dict)
    _loaded_reference: tuple[tuple[int, int] | None, Reference | None] = (None, None)

    @cached_property
    def runner(self) -> Runner:
        """Made when first needed, so that it copies the model where the caller's framework has put it."""
        provided = provided_by(self.recipe.build_pieces(Task()), self.engine_capabilities)
        is_aligning = (
            Capability.REFERENCE_FITTING in provided or {Capability.REFERENCE, Capability.STREAM_STATISTICS} <= provided
        )
        with outside_inference():
            return Runner(
                self.model,
                cuda_graphs=self.cuda_graphs,
                is_trained_by_caller=Capability.TRAINING_LOOP in provided,
                has_stateless_sites=is_aligning,
            )

    def list_model_digests(self) -> list[str]:
        """Return the checksums by which saved state or a reference may know the source, the current form first."""
        return [compute_digest(tensors) for tensors in self.runner.source.list_identities()]

    def load_reference(self) -> Reference | None:
        """Return the reference on the model's device, if there is one and it belongs to the source as it is now."""
        source, (version, loaded) = self.runner.source, self._loaded_reference
        if self.reference is None or version == (source.revision, source.layout):
            return loaded
        # A model that was only moved or cast since the last check is still the same.
        if (
            version is None or version[0] != source.revision
        ) and self.reference.model_digest not in self.list_model_digests():
            raise AdaptationError(
                "The reference was fitted to another model, or to other weights: call ttahooks.fit_reference on this "
                "model, with its present weights and precision."
            )
        is_double = any(tensor.dtype == torch.float64 for tensor in self.model.parameters())
        with outside_inference():
            loaded = self.reference.to(self.runner.device, torch.float64 if is_double else torch.float32)
        self._loaded_reference = (source.revision, source.layout), loaded
        return loaded

    @cached_property
    def forms(self) -> CallSpecs:
        """The ways in which the model has been called."""
        pieces = self.recipe.build_pieces(Task())
        trains = "optimizer" in provided_by(pieces, self.engine_capabilities)
        return CallSpecs(self.runner, partial(locate, self.output_options.where), tune=bool(pieces), trains=trains)

    def find(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Inputs:
        """The arguments of a call, with the images located and copied."""
        return Inputs.find(args, kwargs, self.inputs, self.model.forward).copy_samples()

    def warn(self, message: str) -> None:
        """Warn, once for an adaptation."""
        warn_once(message, self.warned)

    def validate(self, pieces: list[Piece]) -> set[str]:
        """Check the pieces against the model and each other, and return all that is provided."""
        provided = provided_by(pieces, self.engine_capabilities)
        for piece in pieces:
            check_stage_signatures(piece)
            piece.validate(self.model, provided)
        return provided


def provided_by(pieces: list[Piece], given: Collection[str]) -> set[str]:
    """What the pieces and the engine provide."""
    return {*given, *(name for piece in pieces for name in piece.provides)}
