"""One batch on its way through the stages, which pieces read and write."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from ttahooks import trees
from ttahooks.errors import AdaptationError
from ttahooks.protocol.call import Call
from ttahooks.protocol.context import Context
from ttahooks.protocol.gradients import CannotLearn, differentiate
from ttahooks.protocol.passes import Dependencies, Pass
from ttahooks.protocol.records import Plan
from ttahooks.runtime.batchnorm import FixedBlend, Site
from ttahooks.runtime.features import FeatureRecorder
from ttahooks.runtime.inputs import Inputs
from ttahooks.runtime.network import Network
from ttahooks.runtime.runner import Statistics, use_fixed


class Step:
    """One batch on its way through the stages. Passes run when first needed, and only once.

    Attributes:
        context: What lasts across calls.
        call: What lasts for this call.
        inputs: The model's arguments, with the plan's filter applied.
        raw: The same without the filter.
        first: False for the further batches that pieces derive from the caller's.
        replayed: True for a batch that comes from memory.
        graph: Whether the student's pass builds a graph. A piece that learns from other batches may clear it.
        keeps_head: Set it in `begin`, so that `head` needs no pass of its own.
        weight: Per prediction, (N, ...); 0 drops it. None means that all count alike.
        pace: A factor on the learning rate.
        loss: The sum of the terms, once known.
        gradients: By parameter name, once known. None skips the update.
        notes: Scratch space that lasts for this batch.
    """

    def __init__(
        self,
        context: Context,
        call: Call,
        inputs: Inputs,
        *,
        first: bool = True,
        replayed: bool = False,
        weight: Tensor | None = None,
    ) -> None:
        self.context, self.call, self.first, self.replayed = context, call, first, replayed
        self.inputs = self.raw = inputs
        self.weight = self._initial_weight = weight
        self.graph, self.keeps_head, self.pace = True, False, 1.0
        self.loss: Tensor | None = None
        self.gradients: dict[str, Tensor] | None = None
        self._logits: dict[Network, Tensor] = {}
        self.notes: dict[Any, Any] = {}
        self._recorders: dict[Network, FeatureRecorder] = {}
        self._is_user_pass = self._is_differentiating = False
        self._statistics_override: Callable[[Site], None] | None = None

    def configure_student_pass(self, *, is_user_pass: bool, observe: Callable[[Site], None] | None = None) -> None:
        """For the engine: say whether user hooks observe the student's pass, and what sees each of its sites."""
        self._is_user_pass, self._statistics_override = is_user_pass, observe

    @property
    def has_run(self) -> bool:
        """Whether the student's pass has run, or a piece has set the prediction."""
        return "output" in vars(self) or "prediction" in vars(self)

    def compute_prediction(self) -> Tensor:
        """Run the student's pass and the predictor's, unless they have run, and return the prediction."""
        return (self.logits, self.prediction)[1]

    @property
    def plan(self) -> Plan:
        """How this call is to be served."""
        return self.call.plan

    @property
    def learning(self) -> bool:
        """Whether this call is to update the weights."""
        context = self.context
        return (
            "loss" in context.provided
            and bool(context.weights.trained)
            and self.plan.learn
            and not self.call.paused
            and context.learnable is not False
        )

    @cached_property
    def output(self) -> Any:
        """The student's whole output."""
        student = self.context.student
        how = {"own": self._is_user_pass, "within": self._create_recorder(student)}
        run = partial(self._pass, student, self.inputs, "student", self._statistics_override, **how)
        if not (self.learning and self.graph):
            return run()
        try:
            return run(grad=True)
        except RuntimeError as error:
            if isinstance(error, torch.OutOfMemoryError | AdaptationError):
                raise
            output = run()  # If this fails too, the fault lies with the batch.
            self._give_up(CannotLearn(f"its forward fails when it tracks gradients ({str(error)[:300]})"))
            return output

    @cached_property
    def logits(self) -> Tensor:
        """The student's logits, (N, K, ...), with their graph."""
        return self._read(self.output, self.inputs)

    @property
    def head(self) -> tuple[Tensor, Tensor, Tensor | None]:
        """The student's features, (N, D), and the weight and bias of the linear layer that makes logits of them.

        They are detached, except in the `loss` stage.
        """
        features = self.get_features()
        weight, bias = self._recorders[self.context.student].linear.last[1:]
        assert weight is not None

        def convert(tensor: Tensor) -> Tensor:
            return (tensor if self._is_differentiating else tensor.detach()).as_subclass(Tensor).to(features)

        return convert(features), convert(weight), None if bias is None else convert(bias)

    def list_head_parameters(self) -> list[Tensor]:
        """Return the head's source weight and bias, or nothing if the logits are not just its output."""
        student, logits = self.context.student, self.logits_of(self.context.student)
        recorder = self._get_recorder(student, None)
        if self.context.task.dense or recorder.find_features(None, len(logits)) is None:
            return []
        is_plain = trees.are_close(torch.nn.functional.linear(*self.head).softmax(1), logits.softmax(1), 5e-2)
        return [tensor for tensor in recorder.linear.last[1:] if tensor is not None and is_plain]

    def request_features(self, layer: str | None = None) -> None:
        """Call this in `begin`, so that `get_features` for `layer` needs no pass of its own."""
        self.call.feature_layers.add(layer)

    def get_features(self, network: Network | None = None, layer: str | None = None) -> Tensor:
        """Return a network's features for this batch. The student's have their graph while it learns.

        Args:
            network: By default the student. The teacher is `context.predictor`.
            layer: A name from `model.named_modules()`, for that layer's output. By default the input of the last linear
                layer, (N, D).
        """
        network = network or self.context.student
        return self._get_recorder(network, layer).get_features(layer, len(self._logits[network]))

    def find_features(self) -> Tensor | None:
        """Return the input of the student's last linear layer, or None if no such layer gives the logits."""
        student = self.context.student
        return self._get_recorder(student, None).find_features(None, len(self._logits[student]))

    def run_with_features(
        self, network: Network, inputs: Inputs | None = None, *, layer: str | None = None, **options: Any
    ) -> tuple[Tensor, Tensor]:
        """Return the logits and the features of an extra pass. `options` are those of `run`, other than `rows`."""
        recorder = FeatureRecorder(self.context.runner, {layer}, self.context.task.classes)
        logits = self.run(network, inputs, within=recorder, **options)
        return logits, recorder.get_features(layer, len(logits))

    def _create_recorder(self, network: Network) -> FeatureRecorder | None:
        if not (layers := self.call.feature_layers | ({None} if self.keeps_head else set())):
            return None
        self._recorders[network] = FeatureRecorder(self.context.runner, layers, self.context.task.classes)
        return self._recorders[network]

    def _get_recorder(self, network: Network, layer: str | None) -> FeatureRecorder:
        """Return the recorder of the network's pass, or of another if that pass has run without `layer`."""
        self.request_features(layer)
        self.logits_of(network)
        if network not in self._recorders or layer not in self._recorders[network].layers:
            grad = network is self.context.student and self.learning and self.graph
            self.run(network, grad=grad, within=self._create_recorder(network))
        return self._recorders[network]

    @cached_property
    def target(self) -> Tensor:
        """The logits to learn from. Unless a piece sets them, they are the predictor's."""
        return self.logits_of(self.context.predictor)

    @cached_property
    def prediction(self) -> Tensor:
        """The logits to return. Unless a piece sets them, they are the predictor's."""
        return self.logits_of(self.context.predictor)

    @cached_property
    def size(self) -> int:
        """The number of samples."""
        return self.inputs.size

    @property
    def worth(self) -> int:
        """How many independent samples the batch is worth. A dense frame holds many."""
        return self.size * self.context.kind.worth

    def logits_of(self, network: Network) -> Tensor:
        """A network's detached logits for this batch."""
        if network not in self._logits:
            if network is not self.context.student:
                self._logits[network] = self.run(network, within=self._create_recorder(network))
            else:
                self._logits[network] = self.logits.detach() if self.logits.requires_grad else self.logits
        return self._logits[network]

    def run(
        self,
        network: Network,
        inputs: Inputs | None = None,
        *,
        label: str | None = None,
        grad: bool = False,
        then: Statistics = None,
        rows: Tensor | slice | None = None,
        within: AbstractContextManager[Any] | None = None,
    ) -> Tensor:
        """Run an extra pass, which the caller cannot see, and return its logits.

        Args:
            network: Which network.
            inputs: Other arguments than this batch's; see `Inputs.with_images`.
            label: Tells the `normalize` stage which pass this is. By default the network's name.
            grad: Whether to build a graph.
            then: Has the last word on each BatchNorm layer, after the `normalize` stage. Moments replace the plan's.
            rows: Only these rows of the logits are wanted. The batch is cut if the model allows it.
            within: A context that is held around the model's `forward`.
        """
        inputs = inputs or self.inputs
        if rows is not None and inputs.rows and not self.plan.routing:
            inputs, rows = inputs.select(rows), None
        logits = self._read(self._pass(network, inputs, label or network.name, then, grad=grad, within=within), inputs)
        return logits if rows is None else logits[rows]

    def bare(
        self,
        inputs: Inputs,
        statistics: Statistics = None,
        network: Network | None = None,
        *,
        within: AbstractContextManager[Any] | None = None,
    ) -> Tensor:
        """The logits of the source, or of `network`, with these statistics and nothing of the plan or the pieces."""
        context = self.context
        dependencies = Dependencies.from_statistics(statistics) if context.runner.can_replay else None
        if dependencies:
            dependencies.add([type(context.kind)])
        statistics = partial(self._if_trusted, statistics) if callable(statistics) else statistics
        forward_pass = Pass(
            context.runner, self.call, network or context.anchor, inputs, statistics, "bare", within=within
        )
        return context.kind.read(forward_pass.run(dependencies), inputs.size)

    def tally_at(self, share: float, inputs: Inputs, network: Network | None = None) -> Tensor:
        """The speckle, followed by the tally, of a `bare` pass with this share of the batch's own statistics."""
        kind = self.context.kind
        values = self.bare(inputs, FixedBlend(share) if share else None, network)
        return torch.cat([kind.speckle(values)[None], kind.tally(values)])

    def filter_inputs(self, input_filter: nn.Module) -> Inputs:
        """The caller's arguments, with `input_filter` applied to the images."""
        if not vars(type(input_filter)).get("is_pure"):  # Another module may have state that a graph would not follow.
            return self.raw.filtered(input_filter)
        return self.raw.filtered(partial(self.context.graphs.call, input_filter, may_prefetch=True))

    def scale(self, factor: Tensor) -> None:
        """Multiply the weights by a mask or by factors, (N, ...)."""
        factor = factor.detach().float()
        self.weight = factor if self.weight is None else self.weight * factor

    @property
    def kept(self) -> Tensor:
        """A mask of the predictions that still count, (N, ...)."""
        return torch.ones_like(self.logits[:, 0], dtype=torch.bool) if self.weight is None else self.weight > 0

    def mean(self, values: Tensor) -> Tensor:
        """The mean of weight times value over the kept predictions."""
        if self.weight is None:
            return values.mean()
        return (self.weight * values).sum() / (self.weight > 0).expand_as(values).sum().clamp(min=1)

    def again(self, *, weight: Tensor | None = None) -> Step:
        """The same batch, predicted anew with the current weights."""
        return self._derived(self.inputs, self.replayed, self._initial_weight if weight is None else weight)

    def replay(self, inputs: Inputs, *, weight: Tensor | None = None) -> Step:
        """A batch of other samples to train on, such as remembered ones."""
        return self._derived(inputs, True, weight)

    def differentiate(self) -> None:
        """Run the `weigh` and `loss` stages, and fill in `loss` and `gradients` unless nothing is kept."""
        self.context.run("weigh", self)
        if self.weight is not None:
            kept = self.call.metrics["kept"] = self.kept.float().mean()
            if not self.call.patient and not kept:
                return
        try:
            self._is_differentiating = True
            terms = [term for method in self.context.stage("loss") if (term := method(self)) is not None]
        finally:
            self._is_differentiating = False
        if any(term.numel() != 1 for term in terms):
            raise AdaptationError("A piece's loss is not one number: reduce it with step.mean(values).")
        if terms:
            loss = sum(terms[1:], terms[0])
            self.gradients, self.loss = self.gradients_of(loss) or None, loss.detach()

    def gradients_of(self, loss: Tensor) -> dict[str, Tensor]:
        """The gradient of a number by each trained parameter's name."""
        context = self.context
        if context.learnable is False:
            return {}
        try:
            with self._backward():
                gradients = differentiate(loss, context)
        except CannotLearn as error:
            self._give_up(error)
            return {}
        if not context.learnable:
            context.learnable = True
            self._check_reach([name for name in context.weights.trained if name not in gradients])
        return gradients

    def _backward(self) -> AbstractContextManager[None]:
        """Activation checkpointing runs layers again during the backward pass."""
        student, runner = self.context.student, self.context.runner
        if not runner.has_eager_gradients:
            return nullcontext()
        return runner.holding(student, self._statistics("student", None), grad=True, backward=True)

    def _check_reach(self, unreached: list[str]) -> None:
        """Parameters without a gradient are fine, as in an auxiliary head, unless the logits depend on them."""
        if not unreached:
            return
        student = self.context.student
        moved = student.copy("student", {**student.weights, **{n: student.weights[n] * 1.5 + 0.1 for n in unreached}})
        ours, theirs = (self.bare(self.inputs, network=network) for network in (moved, student))
        if not torch.allclose(ours, theirs, rtol=1e-3, atol=1e-5):
            self.context.warn(
                f"Only a part of the model learns: {len(unreached)} of the {len(student.weights)} selected parameters, "
                f"such as {unreached[0]}, affect the logits but get no gradient. Remove any no_grad or detach() from "
                "its forward, or leave them out with params=."
            )

    def _give_up(self, error: CannotLearn) -> None:
        if not self.context.allow_no_gradient:
            raise error
        self.context.learnable = False
        self.context.warn(f"{error} This adaptation goes on without learning.")

    def _derived(self, inputs: Inputs, replayed: bool, weight: Tensor | None) -> Step:
        step = Step(self.context, self.call, inputs, first=False, replayed=replayed, weight=weight)
        step.keeps_head = self.keeps_head
        self.context.run("predict", step)
        return step

    def _if_trusted(self, choose: Any, site: Site) -> None:
        if self.context.is_measurable(site):
            choose(site)

    def _normalize(self, method: Callable[[Step, Site], None], site: Site) -> None:
        if site.has_running_statistics:
            method(self, site)

    def _statistics(self, label: str, then: Statistics) -> Statistics:
        plan = self.plan
        moments = plan.moments if then is None or callable(then) else then
        observed = plan.observe and self.first and label == "student"
        choosers: list[Callable[[Site], None]] = [partial(self._if_trusted, plan.observe)] if observed else []
        choosers += [partial(self._normalize, method) for method in self.context.stage("normalize")]
        choosers += [then] if callable(then) else []
        if not choosers:
            return moments
        return partial(_in_turn, [partial(use_fixed, moments), *choosers] if moments else choosers)

    def _pass(self, network: Network, inputs: Inputs, label: str, then: Statistics, **how: Any) -> Any:
        context = self.context
        if context.allow_no_gradient and not context.updates and network is context.student and not how.get("grad"):
            network = network.copy(network.name, {})  # It still is the source, which needs no swap and may be compiled.
        forward_pass = Pass(context.runner, self.call, network, inputs, self._statistics(label, then), label, **how)
        return forward_pass.run(self._find_dependencies(label, then) if context.runner.can_replay else None)

    def _find_dependencies(self, label: str, then: Statistics) -> Dependencies | None:
        """What `_statistics` depends on, or None if that is not known."""
        plan = self.plan
        if plan.observe and self.first and label == "student":
            return None
        dependencies = Dependencies.from_statistics(plan.moments if then is None or callable(then) else None, then)
        for method in self.context.stage("normalize"):
            list_dependencies, piece = getattr(method, "list_dependencies", None), getattr(method, "__self__", None)
            if dependencies is None or list_dependencies is None:
                return None
            dependencies.add([method, *list_dependencies(piece, self, label)])
        return dependencies

    def _read(self, output: Any, inputs: Inputs) -> Tensor:
        with torch.enable_grad():
            logits = self.context.kind.read(output, inputs.size)
        self.call.watch(logits)
        return logits


def _in_turn(choosers: list[Callable[[Site], None]], site: Site) -> None:
    for choose in choosers:
        choose(site)
