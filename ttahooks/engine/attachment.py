"""What `attach` returns: the same pieces in a loop that has its own loss and optimiser."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from ttahooks.engine import readout, serialization
from ttahooks.engine.config import AdaptationConfig
from ttahooks.engine.stages import Stages
from ttahooks.engine.stream import Stream
from ttahooks.errors import AdaptationError
from ttahooks.protocol import Context, Moments, Task
from ttahooks.runtime.copying import copy_model, refresh_eval_mode
from ttahooks.runtime.digest import compute_digest
from ttahooks.runtime.scope import call_scope, outside_inference
from ttahooks.runtime.spectral_norm import compute_singular_vectors
from ttahooks.runtime.weights import snapshot


def list_optimized_parameters(model: nn.Module, optimizer: torch.optim.Optimizer) -> list[str]:
    """Return the names of the model's parameters that `optimizer` holds."""
    held = {id(tensor) for group in getattr(optimizer, "param_groups", ()) for tensor in group["params"]}
    return [name for name, parameter in model.named_parameters() if id(parameter) in held]


class Attachment:
    """What `attach` returns: a context manager that can be entered again to continue."""

    def __init__(self, setup: AdaptationConfig, optimizer: torch.optim.Optimizer) -> None:
        self._setup, self._optimizer, self._stream = setup, optimizer, Stream(setup)
        self._block: ExitStack | None = None
        self._resuming = False  # After `load_state_dict`, the caller's next change is their own checkpoint.
        self._statistics: dict[str, tuple[Tensor, Moments]] = {}

    @property
    def steps(self) -> int:
        """How many optimiser steps it has followed."""
        return self._stream.context.updates if self._stream.context else 0

    @property
    def metrics(self) -> dict[str, float]:
        """The numbers of the last `pseudo_labels` call."""
        return {name: float(value) for name, value in self._stream.metrics.items()}

    @property
    def teacher(self) -> nn.Module:
        """An eval-mode module with the teacher's weights and the model's buffers. Its `state_dict` saves them."""
        model, context = self._setup.model, self._follow()
        own, weights = self._setup.runner.source.tensors, context.predictor.weights
        tensors = {**own, **weights, **compute_singular_vectors(model, own, weights)}
        return model if context.predictor is context.student else refresh_eval_mode(copy_model(model, tensors))

    def __enter__(self) -> Attachment:
        if self._block:
            raise AdaptationError("This attachment is already active: leave its block before entering it again.")
        self._follow()
        self._note_statistics()
        self._block = ExitStack()
        self._block.enter_context(self._optimizer.register_step_pre_hook(lambda *_: self._before_step()))
        self._block.enter_context(self._optimizer.register_step_post_hook(lambda *_: self._after_step()))
        return self

    def __exit__(self, *_: object) -> None:
        assert self._block
        with self._block:
            self._follow().run("teardown")
        self._block = None

    def pseudo_labels(self, *args: Any, **kwargs: Any) -> Tensor:
        """The teacher's detached scores for these arguments of the model, over views if a piece draws them."""
        stream, runner = self._stream, self._setup.runner
        if "target" not in self._follow().provided:
            raise AdaptationError("No piece gives pseudo-labels: add EMATeacher() to the list.")
        self._resuming = False
        with call_scope(runner):
            inputs = self._setup.find(args, kwargs)
            stages = Stages(
                stream, stream.prepare(inputs, paused=False).enable_batch_slicing(runner, inputs), paused=False
            )
            stages.measure(torch.zeros(0))
            stages.call.plan.moments = self._statistics_at_step()
            stages.open()
            stages.predict()
            targets = stages.context.kind.scores(stages.step.prediction.detach())
            stages.close()
        return targets.unsqueeze(1).contiguous() if stages.context.task.sigmoids == 1 else targets.contiguous()

    def state_dict(self) -> dict[str, Any]:
        """A copy of the state. It includes the source weights, since the model has moved on from them."""
        source = snapshot(self._follow().source)
        return serialization.pack({None: self._stream}, self._list_architecture_digests()[0], source=source)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from saved state. The model and the optimiser are yours to load, before or after."""
        self._follow()
        state, source = serialization.open_state(state, self._list_architecture_digests()), self._setup.runner.source
        earlier, trained = dict(source.values), self._stream.trained
        with outside_inference():
            source.values |= {name: state["body"]["source"][name].to(earlier[name], copy=True) for name in trained}
        try:
            self._stream, self._resuming = serialization.unpack(state, self._stream), True
        except BaseException:
            source.values |= earlier
            raise

    def __repr__(self) -> str:
        return readout.describe("Attachment", self._stream)

    def _list_architecture_digests(self) -> list[str]:
        identities = self._setup.runner.source.list_identities()
        shapes = [{name: list(tensor.shape) for name, tensor in tensors.items()} for tensors in identities]
        return [compute_digest([each, list(self._stream.trained)]) for each in shapes]

    def _follow(self, *, stepped: bool = False) -> Context:
        """Catch up with the model and the optimiser. A parameter that the caller has rewritten starts afresh."""
        stream, runner = self._stream, self._setup.runner
        held, layout = list_optimized_parameters(self._setup.model, self._optimizer), runner.source.layout
        with outside_inference():
            runner.sync_with_model(stepped=held if stepped or self._resuming or not self._block else ())
            fresh, runner.source.adopted = runner.source.adopted & set(held), set()
            changed = fresh or held != stream.selection or layout != runner.source.layout
            stream.selection = held
            if not stream.context:
                stream.set_task(Task())  # The teacher must exist before the first step, when no output has been seen.
                stream.task = None
            elif changed:
                stream.rebuild(fresh=fresh)
        assert stream.context
        return stream.context

    def _before_step(self) -> None:
        self._follow()
        self._resuming = False

    def _after_step(self) -> None:
        context = self._follow(stepped=True)
        # GradScaler calls a fused optimiser even when it has found an overflow, and leaves this flag on it.
        if not getattr(self._optimizer, "found_inf", False):
            context.weights.collect()
            self._stream.apply({}, 1.0)
            self._follow(stepped=True)
            self._note_statistics()

    def _source_means(self) -> dict[str, Tensor]:
        """Each layer's mean in the source, which is another tensor once the caller has changed it."""
        runner = self._setup.runner
        return {name: runner.source.values[layer.names(name)[0]] for name, layer in runner.sites.layers.items()}

    def _note_statistics(self) -> None:
        layers, means = self._setup.runner.sites.layers, self._source_means()
        self._statistics = {name: (means[name], Moments(*map(torch.clone, layers[name].stored))) for name in layers}

    def _statistics_at_step(self) -> dict[str, Moments]:
        """Batches since the last step do not move the teacher's statistics. The caller's own changes do."""
        means = self._source_means()
        return {name: moments for name, (known, moments) in self._statistics.items() if means.get(name) is known}
