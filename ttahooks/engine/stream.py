"""One stream of calls, and all that changes in it."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, replace
from typing import Any, SupportsFloat

import torch
from torch import Tensor

from ttahooks import trees
from ttahooks.engine.config import AdaptationConfig
from ttahooks.engine.input_validation import OutlierDetector
from ttahooks.errors import AdaptationError
from ttahooks.estimators.reference import Reference
from ttahooks.outputs.kinds import kind_of
from ttahooks.outputs.task_inference import TaskInference
from ttahooks.protocol import Capability, Context, Task, Update
from ttahooks.protocol.label_monitor import LabelMonitor
from ttahooks.protocol.piece import index_by_name
from ttahooks.protocol.window import subsample_maps
from ttahooks.runtime.call_spec import CallSpec
from ttahooks.runtime.inputs import Inputs
from ttahooks.runtime.randomness import LocalGenerators, derive_seed
from ttahooks.runtime.scope import outside_inference
from ttahooks.runtime.weights import Weights


class Stream:
    """Saving, resetting, following a cast and serving many cameras are all done with this one object.

    Attributes:
        context: The live pieces and weights, from the first call on.
        task: The verdict on the output, once a call or a saved state has given one.
        selection: The parameters to train, where that is not the pieces' choice.
        latest: The last batch, for `health` and `snapshot`. It is never saved.
        latest_autocast: The autocast region in which it came, if any.
        readout: What those two found in that batch. It is saved in the batch's place.
        pending_finite_check: Not finite if something in the last call was not, and that has yet to be read.
    """

    def __init__(
        self, setup: AdaptationConfig, selection: Collection[str] | None = None, key: str | int | None = None
    ) -> None:
        self.setup, self.selection, self.key = setup, selection, key
        self.context: Context | None = None
        self._start()

    def _start(self) -> None:
        self.task: Task | None = None
        self.verdict, self.outlier_detector, self.confirmed = (
            TaskInference(self.setup.output_options),
            OutlierDetector(),
            False,
        )
        self.metrics: dict[str, SupportsFloat] = {}
        self.latest: Inputs | None = None
        self.latest_autocast: tuple[str, torch.dtype] | None = None
        self.readout: dict[str, Any] | None = None
        self.pending_finite_check: Tensor | None = None

    @property
    def trained(self) -> dict[str, Tensor]:
        """What updates apply to."""
        return self.context.weights.trained if self.context else {}

    @property
    def is_serving_source(self) -> bool:
        """Whether labels have shown that the adapted predictions are worse than the source's."""
        return bool(self.context and self.context.label_monitor.is_serving_source)

    def remember_batch(self, inputs: Inputs, prediction: Tensor | None, *, has_new_domain: bool) -> None:
        """Make `inputs` the latest batch, and add it to the window with its detached logits."""
        context = self.context
        assert context
        self.latest, self.latest_autocast, self.readout = inputs.copy_others(), self.setup.runner.autocast, None
        if has_new_domain:
            context.window.clear()
            context.label_monitor = context.label_monitor.start_domain()
        context.window.append(
            self.latest, subsample_maps(prediction) if prediction is not None and context.task.dense else prediction
        )

    def seed_model_draws(self) -> AbstractContextManager[Any]:
        """Return a context in which a model that draws in eval mode gets this step's random numbers."""
        if not self.context or not self.context.runner.draws:
            return nullcontext()
        return LocalGenerators(derive_seed(self.context.seed, "model", self.context.steps))

    def create_checkpoint(self) -> Callable[[], None]:
        """Return a function that returns the stream to its present state."""
        attributes = vars(self) | {"verdict": copy.copy(self.verdict)}
        task, body = (self.context.task, self._body()) if self.context else (None, {})
        attributes.pop("_keeper", None)

        def restore() -> None:
            context = task and self._restored(task, body, self.selection)
            vars(self).update(attributes)
            if context:
                self._adopt(context)

        return restore

    def reset(self) -> None:
        """Return to the start."""
        self._start()
        if self.context and self.selection is None:
            with torch.no_grad():
                self.context.reset()
            self.context.steps, self.context.label_monitor = 0, LabelMonitor()
            self.context.window.clear()
        else:
            self.context = self.selection = None

    def sync_with_model(self) -> None:
        """Start afresh if the caller has changed the source, and go along if they have moved or cast it."""
        source = self.setup.runner.source
        if self.context and self._revision != source.revision:
            self.context.run("teardown")
            self.context = self.selection = None
            self._start()
        elif self.context and self._layout != source.layout:
            self.rebuild()

    def rebuild(self, task: Task | None = None, fresh: Collection[str] = ()) -> None:
        """Continue with new pieces. What they hold for the parameters in `fresh` is not carried over."""
        assert self.context
        body = self._body()
        stale = {*fresh, *(self.trained.keys() - set(self.selection or self.trained))}
        body["pieces"] = {n: {k: v for k, v in state.items() if k not in stale} for n, state in body["pieces"].items()}
        self._adopt(self._restored(task or self.context.task, body, self.selection))
        self.latest = None

    def prepare(self, inputs: Inputs, *, paused: bool) -> CallSpec:
        """Make the stream ready for a call: survey its form, reach a verdict on the output, and build the pieces."""
        form = self.setup.forms.known(inputs)
        if form and self.confirmed:
            return form
        form, output = self.setup.forms.inspector(inputs)
        if self.task and not self.confirmed:
            self._confirm(inputs, output, form)
        elif not self.task:
            verdict = TaskInference(self.setup.output_options) if paused else self.verdict
            task = verdict.infer_task(self.setup.model, inputs, output, form.producer_op)
            if self.context and Capability.TRAINING_LOOP in self.setup.engine_capabilities:
                self.rebuild(task)
            elif not self.context or asdict(self.context.task) != asdict(task):
                self._adopt(self._built(task, self.selection))
            self.task, self.confirmed = (None, False) if paused else (task, True)
            self.warn_if_not_adaptable()
        return form

    def update_task_inference(self, inputs: Inputs, output: Any, form: CallSpec) -> None:
        """Inspect one more call while the task is undecided, and restart if it has class scores after all."""
        if self.verdict.state and self.context:
            outputs = self.setup.runner.run(self.setup.runner.network("anchor", {}), inputs), output
            self.set_task(self.verdict.infer_from_either(self.setup.model, inputs, outputs, form.producer_op))
            self.warn_if_not_adaptable()

    def warn_if_not_adaptable(self, *, leaving: bool = False) -> None:
        """Say so if nothing can be adapted, once the verdict is settled or the block is left."""
        context, task = self.context, self.task
        if not context or not task or not context.pieces or (self.verdict.state and not leaving):
            return
        if task.output == "other" and not context.has_sites and Capability.REFERENCE_FITTING not in context.provided:
            context.warn(
                "The model's own output is returned: it stores no BatchNorm statistics, and nothing shows that it "
                "gives class scores. If it does, pass output='logits' or output='probabilities'."
            )

    def set_task(self, task: Task) -> None:
        """Take this verdict."""
        if self.context and task == self.context.task:
            self.context.kind.task = task
        else:
            context = self._built(task, self.selection)
            context.steps = self.context.steps if self.context else 0
            self._adopt(context)
        self.task = task

    def apply(self, gradients: dict[str, Tensor], pace: float) -> None:
        """Run the `update` and `after_update` stages."""
        context = self.context
        assert context
        generator = torch.Generator(context.device).manual_seed(derive_seed(context.seed, "update", context.updates))
        update = Update(gradients, pace, generator)
        with torch.no_grad():
            context.run("update", update)
            context.run("after_update", update)
        context.weights.publish()
        context.updates += 1

    def reset_if_non_finite(self, sound: bool | None = None) -> None:
        """Hear the last call's testimony. If something in it was not finite, what was learned cannot be trusted."""
        if self.context and self.pending_finite_check is not None:
            if not (bool(self.pending_finite_check.isfinite()) if sound is None else sound):
                with torch.no_grad():
                    self.context.reset()
            self.pending_finite_check = None

    def save(self) -> dict[str, Any] | None:
        """A copy of all that has changed since the start, or None if nothing has."""
        self.reset_if_non_finite()
        if not self.context or not (
            self.task or self.context.updates or Capability.TRAINING_LOOP in self.setup.engine_capabilities
        ):
            return None
        body = self._body() | {"verdict": _copied(self.verdict.state), "screen": asdict(self.outlier_detector)}
        body |= {"reference": self.setup.reference.checksum} if self.setup.reference else {}
        return body | ({"readout": _copied(self.readout)} if self.readout else {})

    def loaded(self, task: Task | None, body: dict[str, Any] | None, *, own_selection: bool) -> Stream:
        """A stream that continues from what `save` gave. With `own_selection`, the state says what is trained."""
        stream = Stream(
            self.setup, self.selection if Capability.TRAINING_LOOP in self.setup.engine_capabilities else None, self.key
        )
        if task is None or body is None:
            return stream
        if self.task and self.task.scores and task.scores:
            _check_task(task, self.task)
        chosen = {name for piece in self.setup.recipe.build_pieces(task) for name in piece.select(self.setup.model)}
        if own_selection and chosen != body["student"].keys():
            stream.selection = list(body["student"])
        stream._adopt(stream._restored(task, body, stream.selection, strict=True))
        # An attachment may have been saved before any output was seen.
        stream.task, stream.outlier_detector = (
            task if body["steps"] or "labels" in body else None,
            OutlierDetector(**body["screen"]),
        )
        stream.verdict.state, stream.readout = _copied(body["verdict"]), copy.deepcopy(body.get("readout"))
        return stream

    def _confirm(self, inputs: Inputs, output: Any, form: CallSpec) -> None:
        """Require that a loaded task is this stream's."""
        assert self.task
        if self.task.scores:
            stated = "logits" if self.task.output == "logits" else None
            output_options = replace(
                self.setup.output_options, scores=True, output=self.setup.output_options.output or stated
            )
            _check_task(
                self.task, TaskInference(output_options).infer_task(self.setup.model, inputs, output, form.producer_op)
            )
        self.confirmed = True

    def _adopt(self, context: Context) -> None:
        source = self.setup.runner.source
        self.context, self._revision, self._layout = context, source.revision, source.layout
        self._keeper = _Keeper(context)

    def _built(self, task: Task, selection: Collection[str] | None) -> Context:
        setup, runner = self.setup, self.setup.runner
        # Observers, such as a log, keep what they have collected.
        earlier = {
            name: p for name, p in index_by_name(self.context.pieces if self.context else []).items() if p.optional
        }
        pieces = [
            copy.copy(earlier.get(name, piece))
            for name, piece in index_by_name(setup.recipe.build_pieces(task)).items()
        ]
        provided = setup.validate(pieces)
        names = {name for piece in pieces for name in piece.select(setup.model)} if selection is None else selection
        with outside_inference():
            weights = Weights(setup.model, runner.source.values, names, own=Capability.TRAINING_LOOP in provided)
            is_optional = not setup.recipe.needs_scores and Capability.TRAINING_LOOP not in provided
            context = Context(
                kind_of(task, setup.output_options.where),
                runner,
                weights,
                pieces,
                provided,
                setup.normalize,
                setup.seed,
                allow_no_gradient=is_optional,
                defer_finite_check=is_optional and Capability.RANKS not in provided,
                reference=_select_reference(setup.load_reference(), task),
                warned=setup.warned,
                stream_key=self.key,
                shared=setup.shared,
            )
            for piece in pieces:
                piece.context, piece.state = context, {}
                piece.setup()
            for piece in pieces:
                piece.reset()
        return context

    def _body(self) -> dict[str, Any]:
        context = self.context
        assert context
        counters = {"seed": context.seed, "steps": context.steps, "updates": context.updates}
        student = {} if Capability.TRAINING_LOOP in context.provided else context.weights.trained
        pieces = {name: piece.state_dict() for name, piece in index_by_name(context.pieces).items()}
        labels = {"labels": context.label_monitor.state_dict()} if context.label_monitor != LabelMonitor() else {}
        return _copied(counters | {"student": student, "pieces": pieces} | labels)

    def _restored(
        self, task: Task, body: dict[str, Any], selection: Collection[str] | None, *, strict: bool = False
    ) -> Context:
        context = self._built(task, selection)
        trained = context.weights.trained
        if Capability.TRAINING_LOOP not in context.provided and body["student"].keys() != trained.keys():
            raise AdaptationError("The state trains other parameters than this adaptation: pass the same params=.")
        doubles = any(tensor.dtype == torch.float64 for tensor in self.setup.model.parameters())

        def placed(_: trees.Path, tensor: Tensor) -> Tensor:
            wide = tensor.dtype in (torch.float32, torch.float64)
            return tensor.to(context.device, (torch.float64 if doubles else torch.float32) if wide else tensor.dtype)

        with outside_inference():
            body = trees.tree_map_with_path(placed, _copied(body))
            for name, piece in index_by_name(context.pieces).items():
                if name not in body["pieces"]:
                    continue
                if strict and (piece.state_dict().keys() & trained.keys()) - body["pieces"][name].keys():
                    raise AdaptationError(f"The state lacks weights of its {name}: load an untouched copy.")
                piece.load_state_dict(body["pieces"][name])
            context.seed, context.steps, context.updates = body["seed"], body["steps"], body["updates"]
            if "labels" in body:
                context.label_monitor = LabelMonitor.from_state_dict(body["labels"])
            if body["student"]:
                context.weights.assign(body["student"])
        return context


class _Keeper:
    """Frees a context's tensors as soon as its stream lets go of it."""

    def __init__(self, context: Context) -> None:
        weakref.finalize(self, self._release, weakref.ref(context))

    @staticmethod
    def _release(reference: weakref.ref[Context]) -> None:
        if context := reference():
            context._dissolve()


def _select_reference(reference: Reference | None, task: Task) -> Reference | None:
    """Return the reference, without its class statistics if the stream has no class scores."""
    if reference is None or not reference.task.scores:
        return reference
    if not task.scores:
        return replace(reference, features=None)
    if (reference.task.classes, reference.task.dense, reference.task.sigmoids) != (
        task.classes,
        task.dense,
        task.sigmoids,
    ):
        raise AdaptationError(
            f"The reference was fitted to {reference.task}, but this stream has {task}. Pass the same logits= and "
            "multilabel= to fit_reference and to adapt."
        )
    return reference


def _check_task(loaded: Task, observed: Task) -> None:
    if (loaded.classes, loaded.dense, loaded.sigmoids) != (observed.classes, observed.dense, observed.sigmoids):
        raise AdaptationError(
            f"The state belongs to {loaded}, but this stream has {observed}. "
            "Pass the same multilabel= and the same kind of input, or start a new adaptation."
        )


def _copied(state: dict[str, Any]) -> dict[str, Any]:
    """With plain tensors, since a subclass would not load with `weights_only=True`."""
    return copy.deepcopy(trees.tree_map_with_path(lambda _, tensor: tensor.detach().as_subclass(Tensor), state))
