"""The order of the stages within one call."""

import math
from collections.abc import Iterable
from itertools import accumulate, pairwise
from typing import SupportsFloat

import torch
from torch import Tensor

from ttahooks.engine.communicators import Proposal
from ttahooks.engine.stream import Stream
from ttahooks.protocol import Call, Capability, Step
from ttahooks.protocol.call import LazyMetric
from ttahooks.protocol.gradients import norm
from ttahooks.protocol.piece import build_stage_name_error
from ttahooks.runtime.inputs import Inputs
from ttahooks.runtime.randomness import derive_seed


def apply_update(stream: Stream, decision: Proposal) -> bool:
    """Carry out what the ranks agreed on, and tell whether the weights changed."""
    if decision.gradients:
        stream.apply(decision.gradients, decision.pace)
    if decision.restart and stream.context:
        with torch.no_grad():
            stream.context.forget()
    return bool(decision.gradients) or decision.restart


def _to_vector(tensor: Tensor, device: torch.device) -> Tensor:
    if tensor.dtype != torch.float32 or tensor.device != device:
        tensor = tensor.to(device, torch.float32)
    return (tensor.detach() if tensor.requires_grad else tensor).flatten()


class Stages:
    """Takes one batch through the stages. Until an update has been made, `roll_back` undoes everything."""

    def __init__(self, stream: Stream, inputs: Inputs, paused: bool) -> None:
        assert stream.context
        self.stream, self.team, self.context = stream, stream.setup.team, stream.context
        context = self.context
        seed = derive_seed(context.seed, "call", context.steps, self.team.rank)
        metrics: dict[str, SupportsFloat] = {"updated": 0.0, "skipped": 0.0, "restarted": 0.0}
        self.call = Call(seed, context.device, paused, metrics, patient=context.defer_finite_check)
        if (
            stream.setup.max_passes is not None
        ):  # The call's own pass is never left out, nor one of the source for the caller.
            pass_count = 1 + (stream.setup.is_shadow or stream.is_serving_source)
            self.call.budget = stream.setup.max_passes - pass_count if context.steps else math.inf
            self.call.budget_applies_later = not context.steps
        self.step = Step(context, self.call, inputs)
        self.commit()

    def measure(self, extra: Tensor) -> list[float]:
        """The `measure` stage. Its numbers, `extra` and the last call's testimony reach the host in one read."""
        stream, device = self.stream, self.context.device
        with torch.no_grad():
            requested = {method.__self__: method(self.step) for method in self.context.stage("measure")}  # type: ignore[attr-defined]
        for piece, result in requested.items():
            if not (result is None or isinstance(result, Tensor)):
                raise build_stage_name_error(piece, "measure", f"returned a {type(result).__name__} and not a tensor")
        requested |= {"extra": extra, "finite_check": stream.pending_finite_check}
        parts = {key: _to_vector(tensor, device) for key, tensor in requested.items() if tensor is not None}
        numbers, ends = torch.cat(list(parts.values())).tolist(), accumulate(map(len, parts.values()), initial=0)
        readings = {key: numbers[start:end] for key, (start, end) in zip(parts, pairwise(ends), strict=True)}
        sound = all(number - number == 0 for number in readings.pop("finite_check", []))
        stream.reset_if_non_finite(sound)
        if not sound:
            self.commit()
            return self.measure(extra)
        self.call.readings = readings
        return readings.pop("extra")

    def open(self) -> None:
        """The stages before the student's pass."""
        step, plan = self.step, self.call.plan
        with torch.no_grad():
            for method in self.context.stage("decide"):
                if (result := method(step)) is not None:
                    raise build_stage_name_error(method.__self__, "decide", f"returned a {type(result).__name__}")  # type: ignore[attr-defined]
            if plan.repair is not None:
                step.inputs = step.filter_inputs(plan.repair)
        self.context.run("begin", step)

    def predict(self) -> None:
        """The stages from `predict` to `output`."""
        context, step = self.context, self.step
        context.run("predict", step)
        if not self.call.paused:
            self._learn()
        context.run("output", step)

    def close(self) -> None:
        """The `finish` stage, unless the call must leave no state behind."""
        context, call = self.context, self.call
        if call.paused or not call.sound:
            self.roll_back()
        if not call.paused:
            context.steps += 1
            if call.patient:
                checksum = self.stream.pending_finite_check = call._reduce_pending_checksums()
                call.metrics["skipped"] = LazyMetric(lambda: not checksum.isfinite())
            if Capability.TRAINING_LOOP not in context.provided:
                self.remember_batch()
            context.run("finish", self.step)
            self.commit()
            self.stream.metrics = call.metrics

    def remember_batch(self) -> None:
        """Give the stream this batch and its prediction."""
        prediction = self.step.prediction if self.context.task.scores else None
        prediction = prediction.detach() if prediction is not None and prediction.requires_grad else prediction
        self.stream.remember_batch(self.step.raw, prediction, has_new_domain=self.call.plan.has_new_domain)

    def roll_back(self) -> None:
        """Put back the pieces' state as of the start of the call, or of its last update."""
        for piece, state in zip(self.context.pieces, self._states, strict=True):
            piece.state = dict(state)

    def commit(self) -> None:
        """Make the pieces' state the one to roll back to."""
        self._states = [dict(piece.state) for piece in self.context.pieces]

    def _learn(self) -> None:
        step, batches = self.step, self._batches()
        proposed = False
        for batch in batches:
            batch.differentiate()
            self.context.run("gradients", batch)
            if batch.gradients and batch.loss is not None:
                self.call.watch(batch.loss, norm(batch.gradients))
                self.call.metrics |= {"loss": batch.loss, "pace": batch.pace}
            gradients, batch.gradients = batch.gradients, None
            self._propose(Proposal((self.call.check() and gradients) or {}, batch.size, batch.pace))
            proposed = True
        if step.learning and step.graph and self.context.learnable is None:
            step.gradients_of(step.logits.square().mean())  # If it cannot learn, say so now and not in mid-stream.
        if not proposed and (Capability.RANKS in self.context.provided or self.call.restart):
            if self.call.restart and self.context.task.scores:
                step.compute_prediction()
            self._propose(Proposal())

    def _batches(self) -> Iterable[Step]:
        step = self.step
        if not step.learning:
            return ()
        step.compute_prediction()  # Before the update.
        # Unless a piece would store the batch, the check before the update is early enough, and spares the host a wait.
        methods = self.context.stage("batches")
        batches: Iterable[Step] = [step] if (not methods or self.call.check()) and step.learning else []
        for method in methods if batches else ():
            batches = method(step, batches)
        return batches

    def _propose(self, proposal: Proposal) -> None:
        proposal.restart, self.call.restart = self.call.restart, False
        decision = self.team.exchange(proposal, self.context.weights.trained)
        if not self.call.sound:
            self.roll_back()
        if apply_update(self.stream, decision):
            self.commit()
        for name, has_happened in (("updated", bool(decision.gradients)), ("restarted", decision.restart)):
            self.call.metrics[name] = float(self.call.metrics[name]) + has_happened
