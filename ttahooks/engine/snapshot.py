"""Building a snapshot from a stream."""

import copy
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ttahooks import trees
from ttahooks.engine.dry_run import open_dry_run
from ttahooks.engine.stream import Stream
from ttahooks.errors import AdaptationError
from ttahooks.protocol import Context, Piece, Plan, Step, Task
from ttahooks.runtime.batchnorm import Site
from ttahooks.runtime.copying import copy_model, refresh_eval_mode
from ttahooks.runtime.moments import Moments
from ttahooks.runtime.taps import Tap
from ttahooks.snapshots.corrections import OFFSET_BUFFER, SCALE_BUFFER, Corrections, apply_scale, is_matrix
from ttahooks.snapshots.layers import align_stateless_layers, find_untracked_layers, fix_statistics
from ttahooks.snapshots.module import attach_corrections


def build_snapshot(stream: Stream) -> nn.Module:
    """See `Adaptation.snapshot`."""
    stream.reset_if_non_finite()
    setup, context = stream.setup, None if stream.is_serving_source else stream.context
    plan, findings = Plan(), dict[str, Any]()
    if context or find_untracked_layers(setup.model):
        plan = _collect_plan(context) if context else plan
        findings = inspect_latest_batch(stream) if stream.latest else (stream.readout or {}).get("snapshot", {})
        _check_findings(stream, plan, findings)
    with setup.runner.disable_observer_hooks():
        model = refresh_eval_mode(copy_model(setup.model, _collect_weights(context, plan, findings) if context else {}))
    return _apply_plan(stream, model, plan, findings)


def _collect_weights(context: Context, plan: Plan, findings: dict[str, Any]) -> dict[str, Tensor]:
    weights = {name: tensor.detach().clone() for name, tensor in context.predictor.weights.items()}
    if plan.head_weight is not None:
        weight_name, *bias_names = findings["head"]
        weights |= {name: plan.head_weight.new_zeros(len(plan.head_weight)) for name in bias_names}
        weights[weight_name] = plan.head_weight.clone()
    if plan.head_update is not None:
        weight_name = findings["head"][0]
        weights[weight_name] = weights.get(weight_name, context.source[weight_name]) + plan.head_update
    return weights


def _apply_plan(stream: Stream, model: nn.Module, plan: Plan, findings: dict[str, Any]) -> nn.Module:
    """Give `model`, a private copy, the statistics, the input filter and the correction of the scores."""
    setup, context = stream.setup, stream.context
    moments = {**(plan.moments or {}), **{site: Moments(*pair) for site, pair in findings.get("moments", {}).items()}}
    has_untracked_layers = bool(find_untracked_layers(model))
    reused_layers: list[Any] = fix_statistics(model, moments, next(model.parameters(), torch.empty(0)))
    aligned_layers = align_stateless_layers(model, moments)
    reused_layers += [layer for layer in aligned_layers if layer.use_count > 1]
    buffers = {name: t for name, t in ((SCALE_BUFFER, plan.scale), (OFFSET_BUFFER, plan.offset)) if t is not None}
    if not any([plan.repair is not None, buffers, reused_layers, aligned_layers, has_untracked_layers]):
        return model
    task = context.task if context and buffers else None
    tap = Tap(*findings["tap"]) if task and findings.get("tap") else None
    settings = setup.inputs, task, setup.output_options.where, tap, "tap" in findings, reused_layers
    model = attach_corrections(model, Corrections(copy.deepcopy(plan.repair), *settings))
    for name, tensor in buffers.items():
        model.register_buffer(name, tensor.detach().clone())
    return model


def _collect_plan(context: Context) -> Plan:
    """Run the `standing` stage, and compose the pieces' corrections of the logits in the order of the pieces."""
    plan, task = Plan(), context.task
    scale: Tensor | None = None
    offset: Tensor | None = None
    for method in context.stage("standing"):
        head_weight, plan.scale, plan.offset = plan.head_weight, None, None
        method(plan)
        if plan.head_weight is not head_weight:
            scale = offset = None
        if plan.scale is not None:
            offset = None if offset is None else apply_scale(task, plan.scale, offset[None])[0]
            scale = plan.scale if scale is None else _compose_scales(task, scale, plan.scale)
        if plan.offset is not None:
            offset = plan.offset + (0 if offset is None else offset)
    plan.scale, plan.offset = scale, offset
    return plan


def _compose_scales(task: Task, first: Tensor, second: Tensor) -> Tensor:
    if not (is_matrix(task, first) or is_matrix(task, second)):
        return first * second
    first, second = (each if is_matrix(task, each) else each.diag() for each in (first, second))
    return second @ first


def _uses_batch_statistics(context: Context | None) -> bool:
    return bool(context and context.stage("normalize") and context.student.layers)


def _check_findings(stream: Stream, plan: Plan, findings: dict[str, Any]) -> None:
    needs_batch = _uses_batch_statistics(stream.context) or find_untracked_layers(stream.setup.model)
    changes_head = plan.head_weight is not None or plan.head_update is not None
    if not findings and (needs_batch or changes_head):
        raise AdaptationError(
            "This snapshot needs the statistics of a batch, and the stream has none: call the adapted model once, and "
            "then take the snapshot."
        )
    if omitted := findings.get("omitted"):
        raise AdaptationError(
            f"A snapshot would lack the effect of {' and '.join(omitted)}. If that effect depends on each image "
            "alone, describe it in the piece's standing() method. Otherwise save tta.state_dict(), and go on adapting."
        )
    if changes_head and (not findings["head"] or (plan.head_update is not None and plan.scale is not None)):
        raise AdaptationError(
            "This recipe changes the last linear layer, and the model's scores are not simply those of a layer with a "
            "plain weight, so no snapshot can do the same. Save tta.state_dict(), and go on adapting."
        )


def inspect_latest_batch(stream: Stream) -> dict[str, Any]:
    """Return all that a snapshot takes from the latest batch, as tensors and plain values that can be saved."""
    assert stream.latest and stream.context
    context, plan = stream.context, _collect_plan(stream.context)
    undescribed = [p for p in context.pieces if p.takes_part("output") and not p.takes_part("standing")]
    with open_dry_run(stream) as stages:
        stages.call.is_routable = False
        stages.open()
        step, form = stages.step, stream.setup.forms.known(stream.latest)
        tap = form.tap if form and not form.activated else None
        omitted = ["a piece that changes the images"] * (step.inputs is not step.raw and plan.repair is None)
        return {
            "moments": _record_statistics(step, plan),
            "head": [] if plan.head_weight is None and plan.head_update is None else _find_head(step),
            "tap": tap and [tap.name, tap.ndim, tap.count],
            "omitted": omitted + [type(piece).__name__ for piece in undescribed if _changes_prediction(piece, step)],
        }


def _changes_prediction(piece: Piece, step: Step) -> bool:
    prediction = step.prediction.clone()
    piece.output(step)
    return not trees.are_close(step.prediction, prediction, 0)


def _record_statistics(step: Step, plan: Plan) -> dict[str, list[Tensor]]:
    """Return the statistics that the predictor uses at each site, unless `plan` has them all."""
    context, moments, use_counts = step.context, {}, Counter[str]()
    untracked_layers = find_untracked_layers(context.runner.model)

    def record_site(site: Site) -> None:
        if site.share or site.has_running_statistics:
            moments[site.name] = [moment.detach().clone() for moment in site.chosen()]

    def record_input(name: str, forward: Callable[[Tensor], Tensor], features: Tensor) -> Tensor:
        use_counts[name] += 1
        moments[f"{name}#{use_counts[name]}".removesuffix("#1")] = list(Moments.of(features))
        return forward(features)

    if _uses_batch_statistics(context) or untracked_layers or (step.plan.moments and not plan.moments):
        # The dry run undoes these patches.
        patches = [(vars(m), "forward", partial(record_input, name, m.forward)) for name, m in untracked_layers.items()]
        context.runner.patches.apply(patches)
        step.run(context.predictor, then=record_site)
    return {site: list(pair) for site, pair in moments.items()}


def _find_head(step: Step) -> list[str]:
    """Return the names of the last linear layer's weight and bias, if it alone makes the scores from them."""
    context, parameters = step.context, step.list_head_parameters()
    tensors = [*context.runner.source.tensors.items(), *context.student.weights.items()]
    names = {id(tensor): name for name, tensor in tensors}
    return [names[id(tensor)] for tensor in parameters] if all(id(tensor) in names for tensor in parameters) else []
