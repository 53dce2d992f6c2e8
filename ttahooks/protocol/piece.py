"""The base class of every piece."""

from __future__ import annotations

import dataclasses
import inspect
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from typing import Any, TypeVar

from torch import Tensor, nn

from ttahooks.errors import AdaptationError
from ttahooks.protocol.context import Context
from ttahooks.protocol.records import Plan, Update, View
from ttahooks.protocol.step import Step
from ttahooks.runtime.batchnorm import Site

_EXAMPLES = {
    "parameters": "ParamSelector",
    "teacher": "EMATeacher",
    "target": "EMATeacher or ViewEnsemble",
    "loss": "Entropy or Consistency",
    "optimizer": "Optimize",
    "memory": "ClassBalancedMemory",
}


Normalize = TypeVar("Normalize", bound=Callable[..., None])


def repeatable[Normalize: Callable[..., None]](normalize: Normalize) -> Normalize:
    """Mark a `normalize` method that chooses alike for all of a batch's views, unless it reads `site.batch`.

    If every piece's is marked, only the first of the default random views goes through them, which is faster.
    """
    vars(normalize)["repeatable"] = True
    return normalize


class Piece:
    """One part of a method. Override the stages you need; within a stage, pieces run in the order written.

    An adaptation works on a shallow copy of each piece, so one instance may serve several. Keep whatever changes
    in `state`: it is then reset, saved, moved between devices, and rolled back when a call is paused or fails.
    Before `update`, replace its entries instead of changing them in place, or the rollback will miss them.

    Example:
        ```python
        class Gini(ttahooks.Piece):
            requires, provides = ("optimizer",), ("loss",)

            def loss(self, step):
                return step.mean(1 - step.logits.softmax(1).square().sum(1))
        ```

    Attributes:
        requires: What other pieces must provide.
        provides: What this piece provides.
        optional: True if saved state fits an adaptation with or without this piece.
        needs_scores: Whether it cannot work without class scores. None means that it needs them if it has a
            stage from `review` to `output`.
        context: What the pieces of one stream share. Available from `setup` on.
        state: Tensors, numbers, strings, and lists or dicts of them.
    """

    requires: tuple[str, ...] = ()
    provides: tuple[str, ...] = ()
    optional: bool = False
    needs_scores: bool | None = None
    context: Context
    state: Any

    def validate(self, model: nn.Module, provided: Collection[str]) -> None:
        """Raise `AdaptationError` if this piece cannot work with the model or the other pieces."""
        missing = [f"{need} ({_EXAMPLES.get(need, 'a piece')})" for need in self.requires if need not in provided]
        if missing:
            raise AdaptationError(f"{type(self).__name__} lacks its {' and '.join(missing)}: add that to the recipe.")

    def takes_part(self, stage: str) -> bool:
        """Whether a stage has to call this piece. By default, whether its class overrides the stage."""
        return getattr(type(self), stage) is not getattr(Piece, stage)

    def refuse_dense(self, reason: str) -> None:
        """Stop a piece that has no meaning per pixel, from `setup`."""
        if self.context.task.dense:
            raise AdaptationError(
                f"{type(self).__name__} has no meaning for dense outputs: {reason}. "
                "Use 'auto', 'lite', 'cotta', 'tent', 'eta' or 'sar' for segmentation."
            )

    def select(self, model: nn.Module) -> Iterable[str]:
        """Name parameters to train."""
        return ()

    def setup(self) -> None:
        """Resolve settings, once `context` is known."""

    def initial_state(self) -> Any:
        """The `state` at the start of the stream."""
        return {}

    def reset(self) -> None:
        """Return to the start of the stream."""
        self.state = self.initial_state()

    def forget(self) -> None:
        """Drop what was learned, because the method restarts from the source. By default this is `reset`."""
        self.reset()

    def state_dict(self) -> dict[str, Any]:
        """What to save. Override it, with `load_state_dict`, for things that do not fit in `state`."""
        return self.state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what `state_dict` gave."""
        self.state = state

    def kept(self) -> dict[str, Tensor]:
        """Parameters and buffers, by name, to leave in the model under `keep=True`."""
        return {}

    def standing(self, plan: Plan) -> None:
        """Fill in what a copy without state would go on using, for `snapshot` and `health`."""

    def teardown(self) -> None:
        """Called whenever the block is left."""

    def measure(self, step: Step) -> Tensor | None:
        """Stage: return numbers to be read from the device, all at once, into `step.call.readings[self]`."""
        return None

    def decide(self, step: Step) -> None:
        """Stage: fill in `step.plan`. The images are still as the caller gave them."""

    def begin(self, step: Step) -> None:
        """Stage: before the student's pass."""

    def normalize(self, step: Step, site: Site) -> None:
        """Stage, during every pass: choose one BatchNorm layer's statistics."""

    def review(self, step: Step, view: View) -> None:
        """Stage, after every view: lower its weight."""

    def predict(self, step: Step) -> None:
        """Stage: set `step.target` and `step.prediction`."""

    def batches(self, step: Step, batches: Iterable[Step]) -> Iterable[Step]:
        """Stage: change what is trained on. Each batch goes from `weigh` to `after_update`."""
        return batches

    def weigh(self, step: Step) -> None:
        """Stage: filter or weight samples with `step.scale`, or slow the update with `step.pace`."""

    def loss(self, step: Step) -> Tensor | None:
        """Stage: return a term of the loss."""
        return None

    def gradients(self, step: Step) -> None:
        """Stage: read or replace `step.gradients` and `step.loss`."""

    def update(self, update: Update) -> None:
        """Stage: apply the gradients."""

    def after_update(self, update: Update) -> None:
        """Stage: average or restore weights."""

    def output(self, step: Step) -> None:
        """Stage: correct `step.prediction`."""

    def finish(self, step: Step) -> None:
        """Stage: record or report the finished call. Paused calls skip it."""

    def feedback(self, step: Step, labels: Tensor) -> None:
        """Stage, of `tta.feedback` alone: learn from class indices, shaped like `step.logits[:, 0]`.

        A label of -1 is ignored, and `step.weight` is 0 for samples of an earlier domain. The plan has the `standing`
        of the pieces before this one.
        """

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


def index_by_name(pieces: list[Piece]) -> dict[str, Piece]:
    """Return the pieces by class name, numbered from the second of a class on."""
    counts: Counter[str] = Counter()
    named = {}
    for piece in pieces:
        name = type(piece).__name__
        counts[name] += 1
        named[name if counts[name] == 1 else f"{name}#{counts[name]}"] = piece
    return named


def check_stage_signatures(piece: Piece) -> None:
    """Reject a helper method or an attribute that has taken the name of a stage, which the engine would call."""
    for stage in ("measure", "decide", "standing"):
        try:
            inspect.signature(getattr(piece, stage)).bind(None)
        except TypeError:
            raise build_stage_name_error(piece, stage, "does not take that one argument") from None


def build_stage_name_error(piece: object, stage: str, problem: str) -> AdaptationError:
    """Return the error for a method that has a stage's name and not its signature."""
    return AdaptationError(
        f"{type(piece).__name__}.{stage} has the name of a stage, which is called with a step or a plan, but it "
        f"{problem}. If it is a helper of your own, rename it."
    )


def settings_of(piece: Piece) -> dict[str, Any]:
    """A piece's plain settings. Functions and data cannot be compared across processes, so they show as custom."""
    fields: tuple[Any, ...] = dataclasses.fields(piece) if dataclasses.is_dataclass(piece) else ()
    return {field.name: _plain(getattr(piece, field.name)) for field in fields}


def _plain(value: Any) -> Any:
    if isinstance(value, tuple | list) and all(isinstance(item, str) for item in value):
        return list(value)
    if isinstance(value, float):
        return float(value)
    return value if value is None or isinstance(value, str | int) else "custom"
