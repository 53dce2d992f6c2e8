"""`adapt` and `attach`: checking the caller's arguments, and resolving the recipe."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import nn

from ttahooks.engine.adaptation import Adaptation
from ttahooks.engine.arguments import check_arguments, check_reference
from ttahooks.engine.attachment import Attachment, list_optimized_parameters
from ttahooks.engine.config import AdaptationConfig, ResolvedRecipe
from ttahooks.engine.targets import unwrap
from ttahooks.errors import AdaptationError, check_range
from ttahooks.estimators.reference import Reference
from ttahooks.outputs.locating import OutputLocator
from ttahooks.outputs.task_inference import OutputOptions
from ttahooks.protocol import Capability, Piece, Task
from ttahooks.protocol.context import Normalization
from ttahooks.recipes.recipe import Recipe, build_pieces
from ttahooks.runtime.inputs import InputLocator

_TRAINING_LOOP_CAPABILITIES = (Capability.TRAINING_LOOP, "optimizer", "parameters")
_TRAINING_LOOP_STAGES = ("batches", "weigh", "loss", "gradients", "update")


def adapt(
    model: nn.Module,
    recipe: str | Recipe | Iterable[Piece] = "auto",
    *,
    seed: int = 0,
    keep: bool = False,
    normalize: Normalization | None = None,
    inputs: InputLocator = None,
    logits: OutputLocator = None,
    output: str | None = None,
    multilabel: bool = False,
    guard: bool = True,
    distributed: bool = False,
    reference: Reference | None = None,
    shadow: bool = False,
    max_passes: float | None = None,
    cuda_graphs: bool = False,
    **options: Any,
) -> Adaptation:
    """Adapt a model to whatever it is called on, for the length of a `with` block.

    Outputs keep the model's own type and shape, come back detached, and precede that call's update.

    Example:
        ```python
        with ttahooks.adapt(model, recipe="cotta", views=4):
            for images, _ in loader:
                logits = model(images)
        ```

    Args:
        model: Any eager module.
        recipe: A name, a `Recipe` or a list of pieces.
        seed: Seeds the adaptation's own random stream. Your generators are never advanced.
        keep: False restores the model exactly on exit. True leaves the weights that were predicting and recent
            test statistics, so that the plain eval-mode model stays adapted. Of several streams it takes the one
            within which the block is left.
        normalize: The `(mean, std)` that you applied to the images, if you know it.
        inputs: The images' position, name or key among the arguments, or a function of the arguments that picks
            them, when that is not evident.
        logits: The same for the logits in the output.
        output: `"logits"`, `"probabilities"` or `"other"`. By default it is worked out, and `print(tta)` shows how.
        multilabel: Whether the class scores are independent sigmoids. One-logit heads need no flag.
        guard: False gives the bare method, even where that fails.
        distributed: Whether the ranks of the default process group adapt one model together.
        reference: What `fit_reference` returned for this model. `lite` and `auto` align the stream to it, `cotta` takes
            its threshold from it, and `rmt` and `petta` need one.
        shadow: True adapts and reports as usual, and returns the source's output bit for bit, from one more pass.
        max_passes: For `lite` and `auto`: the most forward passes that any call after the first may cost, at least 2.
            The search for a correction then spreads over later calls. None means no limit.
        cuda_graphs: Whether recurring work on a GPU is replayed from CUDA graphs, where a check shows that they give
            the eager result. They hold memory until the block is left. It is off by default because the replay has
            been tested on a CPU only.
        **options: Options of a named recipe, such as `lr`, `params` or `views`.

    Raises:
        AdaptationError: For any mistake, here, on entry or at the first call. The model is left as it was.
    """
    flags = {"keep": keep, "multilabel": multilabel, "guard": guard, "distributed": distributed, "shadow": shadow}
    check_arguments(seed, normalize, inputs, logits, output, cuda_graphs=cuda_graphs, **flags)
    check_reference(reference)
    check_range("max_passes", max_passes, 3 if shadow else 2, optional=True)
    if shadow and keep:
        raise AdaptationError(
            "shadow=True must leave the predictions as they are, and keep=True changes the model: drop one."
        )
    recipe = Recipe(recipe, **options)
    resolved = _resolve_recipe(recipe, guard=guard, keep=keep)
    # Clean data shows class scores more reliably than a shifted stream does.
    has_scores = resolved.needs_scores or bool(reference and reference.task.scores and output != "other")
    capabilities = [Capability.RANKS] * distributed + [Capability.REFERENCE] * (reference is not None)
    setup = AdaptationConfig(
        unwrap(model),
        resolved,
        capabilities,
        OutputOptions(logits, output, multilabel, has_scores),
        inputs,
        normalize,
        int(seed),
        cuda_graphs,
        max_passes,
        reference,
        shadow,
    )
    if Capability.OPTIONAL_LEARNING not in setup.validate(resolved.build_pieces(Task())) and max_passes is not None:
        raise AdaptationError(
            f"max_passes= limits the search of 'lite' and 'auto', and {recipe!r} has passes that it cannot leave out. "
            "Use one of those, or drop max_passes=."
        )
    return Adaptation(model, setup, keep=keep)


def attach(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    pieces: Iterable[Piece] | Recipe,
    *,
    seed: int = 0,
    normalize: Normalization | None = None,
    inputs: InputLocator = None,
    logits: OutputLocator = None,
    output: str | None = None,
    multilabel: bool = False,
) -> Attachment:
    """Run pieces after each step of your own optimiser, for the length of a `with` block.

    The model's modes, outputs and gradients are left alone, a teacher's buffers follow the model's, and the trained
    weights stay on exit. The source is the model as it is on first entry, and whatever else than the optimiser's
    steps changes it later.

    Example:
        ```python
        with ttahooks.attach(model, optimizer, [ttahooks.EMATeacher(), ttahooks.StochasticRestore()]) as tta:
            targets = tta.pseudo_labels(images)
        ```

    Args:
        model: The model being trained.
        optimizer: Its optimiser. Steps that a `GradScaler` skips are skipped here too.
        pieces: Any that leave the loss and the update to you.
        seed: As for `adapt`.
        normalize: As for `adapt`.
        inputs: As for `adapt`.
        logits: As for `adapt`.
        output: As for `adapt`.
        multilabel: As for `adapt`.
    """
    check_arguments(seed, normalize, inputs, logits, output, multilabel=multilabel)
    inner, recipe = unwrap(model), Recipe(pieces)
    # The wrappers of accelerate and Lightning have no hooks of their own, and may skip a step.
    while isinstance(wrapped := getattr(optimizer, "optimizer", None), torch.optim.Optimizer):
        optimizer = wrapped
    for piece in recipe.pieces():
        if any(getattr(type(piece), stage) is not getattr(Piece, stage) for stage in _TRAINING_LOOP_STAGES):
            raise AdaptationError(
                f"{type(piece).__name__} takes part in the loss or the update, which under attach() are yours. "
                "Remove it, or use adapt()."
            )
    resolved, output_options = (
        _resolve_recipe(recipe, guard=False, keep=False),
        OutputOptions(logits, output, multilabel),
    )
    setup = AdaptationConfig(inner, resolved, _TRAINING_LOOP_CAPABILITIES, output_options, inputs, normalize, int(seed))
    setup.validate(resolved.build_pieces(Task()))
    if not list_optimized_parameters(inner, optimizer):
        raise AdaptationError("The optimizer holds none of this model's parameters: pass the one that trains it.")
    return Attachment(setup, optimizer)


def _resolve_recipe(recipe: Recipe, *, guard: bool, keep: bool) -> ResolvedRecipe:
    name = recipe.base if isinstance(recipe.base, str) else None
    return ResolvedRecipe(
        name, partial(build_pieces, recipe, guard=guard, keep=keep), recipe.defaults, recipe.needs_scores()
    )
