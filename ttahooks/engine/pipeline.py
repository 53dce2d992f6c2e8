"""One call of the model, from its arguments to what the caller gets."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ttahooks import trees
from ttahooks.engine import distributed as ranks
from ttahooks.engine.first_call import serve_with_unknown_hooks
from ttahooks.engine.input_validation import OutlierDetector, peaks_of, substituted
from ttahooks.engine.stages import Stages
from ttahooks.engine.stream import Stream
from ttahooks.outputs.classification import confidence
from ttahooks.protocol import Capability
from ttahooks.protocol.call import LazyMetric
from ttahooks.runtime.batchnorm import Site
from ttahooks.runtime.call_spec import CallSpec
from ttahooks.runtime.inputs import Inputs
from ttahooks.runtime.moments import Moments
from ttahooks.runtime.scope import call_scope
from ttahooks.runtime.taps import OutputInjector


def serve(stream: Stream, whole: Inputs, *, paused: bool) -> Any:
    """Adapt to one call and return its output."""
    runner = stream.setup.runner
    hooks, serve_call = runner.hooks, partial(_serve_within_memory, stream, whole, paused)
    with call_scope(runner):
        hooks.fired = set()
        # Ranks that adapt together cannot take back an update.
        if (
            hooks.watching
            and not stream.setup.forms.is_inspected
            and Capability.RANKS not in stream.setup.engine_capabilities
        ):
            output = serve_with_unknown_hooks(stream, serve_call)
        else:
            output = serve_call()
        if hooks.observer_mutated_output:  # The extra passes lacked a new hook that changes the output.
            hooks.observer_mutated_output = False
            runner.sync_with_model()
            output = _serve(stream, whole, paused=True)
        return trees.tree_map_with_path(partial(_release_tensor, runner.channels_last), output)


def _release_tensor(is_channels_last: bool, _: trees.Path, tensor: Tensor) -> Tensor:
    tensor = tensor.detach() if tensor.requires_grad else tensor
    return tensor.contiguous() if is_channels_last else tensor


def _serve_within_memory(stream: Stream, whole: Inputs, paused: bool) -> Any:
    """If memory runs out while graphs hold some, free them. The call is repeated unless it has updated the weights."""
    graphs, update_count = stream.setup.runner.graphs, stream.context and stream.context.updates
    try:
        return _serve(stream, whole, paused)
    except torch.OutOfMemoryError:
        if not len(graphs):
            raise
        graphs.disable("a call ran out of memory")
        if update_count != (stream.context and stream.context.updates):
            raise
    return _serve(stream, whole, paused)


def _serve(stream: Stream, whole: Inputs, paused: bool) -> Any:
    setup = stream.setup
    if not whole.size:
        return _pass_through(stream, whole, 0, paused)
    form = setup.forms.known(whole) if stream.confirmed and setup.team.is_initialized else None
    stages = Stages(stream, form.enable_batch_slicing(setup.runner, whole), paused) if form else None
    with setup.runner.graphs.overlap_prefetch():
        peaks = peaks_of(whole)
        magnitudes = stages.measure(peaks) if stages else peaks.tolist()
    is_valid, outlier_detector = stream.outlier_detector.sound(magnitudes, whole.has_pixels)
    if is_valid and not any(is_valid):
        stream.outlier_detector = stream.outlier_detector if paused else outlier_detector
        return _pass_through(stream, whole, len(is_valid), paused)
    rows = None if all(is_valid) else torch.tensor(is_valid, device=peaks.device)
    if stages is None or form is None or rows is not None:
        form, stages = _prepare_stages(stream, whole, is_valid, rows, paused)
    stages.call.metrics["invalid"] = float(is_valid.count(False))
    response = _Response(stages, form, whole, rows)
    output = _respond(response, outlier_detector)
    if response.is_hidden:
        return _run_source(stream, whole)
    return output if rows is None else _restore_source_rows(output, stream, whole, is_valid)


def _prepare_stages(
    stream: Stream, whole: Inputs, is_valid: list[bool], rows: Tensor | None, paused: bool
) -> tuple[CallSpec, Stages]:
    """The slow path, for a call of a new form or with invalid samples."""
    inputs = whole if rows is None else substituted(whole, is_valid)
    form = stream.prepare(inputs, paused=paused)
    if not paused:
        ranks.ensure(stream)
    inputs = form.enable_batch_slicing(stream.setup.runner, inputs)
    stages = Stages(stream, inputs.select(rows) if rows is not None and inputs.rows else inputs, paused)
    stages.call.is_routable = rows is None
    stages.measure(torch.zeros(0))
    return form, stages


def _respond(response: _Response, outlier_detector: OutlierDetector) -> Any:
    """Run the stages, and return the adapted output. If they fail, the stream is as it was."""
    stages, stream = response.stages, response.stages.stream
    is_first_call = not stages.context.steps
    try:
        with stream.seed_model_draws():
            output = response.compute_output()
    except BaseException:
        stages.roll_back()
        raise
    finally:
        stages.call.plan.observe = None  # It may refer to the step, whose tensors should go now.
    if not stages.call.paused:
        stream.outlier_detector = outlier_detector
        if not is_first_call and response.rows is None:
            stream.update_task_inference(response.whole, output, response.form)
    return output


def _run_source(stream: Stream, inputs: Inputs) -> Any:
    """Return the source's output, from the one pass that user hooks observe."""
    runner = stream.setup.runner
    return runner.run(runner.network("anchor", {}), inputs, own=True)


class _Response:
    """Arranges the passes so that exactly one, the caller's own, can be seen.

    That is usually the student's. It comes last instead, as a pass of its own with the adapted scores put in, if
    the model derives fields from them or has state, if hooks would see a graph, or if rows were set aside.
    """

    def __init__(self, stages: Stages, form: CallSpec, whole: Inputs, rows: Tensor | None) -> None:
        self.stages, self.step, self.form, self.whole, self.rows = stages, stages.step, form, whole, rows
        self.used: dict[str, Moments] = {}
        self.is_hidden = stages.stream.setup.is_shadow or stages.stream.is_serving_source

    def compute_output(self) -> Any:
        """Return the adapted output. Where the caller is to get the source's, none of its passes is observed."""
        stages, step = self.stages, self.step
        has_last_pass = not self.is_hidden and self._needs_last_pass()
        step.configure_student_pass(
            is_user_pass=not (self.is_hidden or has_last_pass),
            observe=partial(_record, self.used) if has_last_pass else None,
        )
        stages.open()
        stages.predict()
        if has_last_pass and not step.has_run and self.rows is None:
            step.configure_student_pass(is_user_pass=True)
            has_last_pass = False
        output = self._write_output(has_last_pass)
        stages.close()
        return output

    def _needs_last_pass(self) -> bool:
        context, runner = self.step.context, self.step.context.runner
        would_see_graph = runner.hooks.watching and "loss" in context.provided and not self.stages.call.paused
        return bool(would_see_graph or runner.forward_mutates_state or self.form.tap or self.rows is not None)

    def _write_output(self, has_last_pass: bool) -> Any:
        step, context, call = self.step, self.step.context, self.stages.call
        own = step.logits_of(context.student)
        if not context.task.scores:
            output = self._last_pass(None) if has_last_pass else step.output
            call.check()
            return output
        prediction = self._checked(step.prediction, own)
        prediction = prediction.detach() if prediction.requires_grad else prediction
        output = self._last_pass(prediction) if has_last_pass else step.output
        if has_last_pass or step.prediction is not own:
            output = context.kind.write(output, prediction, self.rows)
        if not isinstance(output, Tensor) and len(list(trees.leaves(output))) > self.form.fields:
            self.stages.stream.setup.forms.clear_cache()
        call.metrics["confidence"] = _compute_confidence(prediction, is_dense=context.task.dense)
        return output

    def _checked(self, prediction: Tensor, own: Tensor) -> Tensor:
        call = self.stages.call
        if not call.check():
            call.metrics["skipped"] = 1.0
        if prediction is own or (call.sound and not call.patient) or "prediction" not in vars(self.step):
            return prediction
        return torch.where(prediction.sum(1, keepdim=True).abs() < math.inf, prediction, own)

    def _last_pass(self, prediction: Tensor | None) -> Any:
        context, plan, form = self.step.context, self.step.plan, self.form
        inputs = self.whole if plan.repair is None else self.whole.filtered(plan.repair)
        within = None
        if form.tap and prediction is not None:
            within = OutputInjector(
                form.tap, partial(context.kind.native, prediction, rows=self.rows, raw=form.activated)
            )
        return context.runner.run(context.student, inputs, self.used, own=True, within=within)


def _compute_confidence(prediction: Tensor, *, is_dense: bool) -> Tensor | LazyMetric:
    if not is_dense:
        return LazyMetric(lambda: confidence(prediction).mean())
    return confidence(prediction[..., ::4, ::4] if prediction[0, 0].numel() > 2**18 else prediction).mean()


def _record(used: dict[str, Moments], site: Site) -> None:
    if site.share:
        used[site.name] = Moments(*(moment.detach() for moment in site.chosen()))


def _pass_through(stream: Stream, inputs: Inputs, invalid: int, paused: bool) -> Any:
    """Nothing in the batch can be adapted to, so the model answers as it is."""
    if not paused:
        stream.metrics = {"updated": 0.0, "skipped": 1.0, "restarted": 0.0, "invalid": float(invalid)}
        ranks.idle(stream, working=True)
    output = _run_source(stream, inputs)
    is_imputed = (
        invalid and not peaks_of(inputs).isfinite().any() and all(t.isfinite().all() for _, t in trees.tensors(output))
    )
    if is_imputed:
        stream.setup.warn(
            "Every image of a batch has NaN or infinite pixels, so the batch is not adapted to, although the model "
            "imputes them. Impute them before the call, or adapt the part of the model that follows the imputation."
        )
    return output


def _restore_source_rows(output: Any, stream: Stream, whole: Inputs, is_valid: list[bool]) -> Any:
    """Give the invalid samples the source's own output. That is NaN, unless the model imputes missing pixels."""
    runner, indices = stream.setup.runner, [index for index, valid in enumerate(is_valid) if not valid]
    with stream.seed_model_draws():
        source = dict(trees.tensors(runner.run(runner.network("anchor", {}), whole)))
    has_entry_per_sample = isinstance(output, list) and len(output) == whole.size and isinstance(output[0], Mapping)

    def restore_rows(path: trees.Path, tensor: Tensor) -> Tensor:
        if has_entry_per_sample:
            return source.get(path, tensor) if path[0] in indices else tensor
        if path not in source or source[path].shape != tensor.shape or tensor.shape[:1] != (whole.size,):
            return tensor
        restored = tensor.detach().clone()
        restored[indices] = source[path][indices]
        return restored

    return trees.tree_map_with_path(restore_rows, output)
