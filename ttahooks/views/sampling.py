"""Views of whole images: random ones, the caller's own, and a few fixed ones."""

import math
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from itertools import starmap
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ttahooks.errors import AdaptationError
from ttahooks.outputs.classification import log_of
from ttahooks.protocol import Capability, Inputs, Network, Step, View
from ttahooks.runtime.randomness import borrowed_generators
from ttahooks.runtime.weights import full_precision
from ttahooks.views.augmentation import Augment, apply_draws, draw_parameters
from ttahooks.views.pixels import Pixels

EVERY_ROW = slice(None)
_VALUES_AT_ONCE, _FEW = 2**20, 16


def may_move(step: Step) -> bool:
    """Whether views may move pixels. If not, it says why, once."""
    if step.context.task.is_sequence:  # Its positions could not be mapped back.
        return False
    movable = step.inputs.movable(step.context.task.dense)
    if not movable and Capability.OPTIONAL_LEARNING not in step.context.provided:
        step.context.warn(
            "Views that move pixels are left out, because another argument of the model may have to stay aligned with "
            "the images. If it need not, pass augment= with the views that you want."
        )
    return movable


def altered(step: Step, inputs: Inputs, augment: Augment | None, padding: str = "border") -> Inputs:
    """The same call with one augmented copy of its images. `padding` fills what the default warp uncovers."""
    if augment is not None and _is_signal(inputs):
        assert inputs.main is not None
        return inputs.with_main(_call_augment(step, augment, inputs.main))
    return inputs.with_images(altered_pixels(step, Pixels(inputs.images, step.context.normalize), augment, padding)[0])


def _is_signal(inputs: Inputs) -> bool:
    """Whether the samples are one tensor of something other than images, which `augment` gets as it is."""
    return inputs.main is not None and not (inputs.has_images or inputs.ambiguous)


def _call_augment(step: Step, augment: Augment, batch: Tensor) -> Tensor:
    with borrowed_generators(step.call.next_seed(), batch.device), torch.no_grad():
        view = augment(batch.clone())
    kept_axes = slice(min(2, batch.ndim - 1))
    if not isinstance(view, Tensor) or view.shape[kept_axes] != batch.shape[kept_axes]:
        raise AdaptationError(
            f"augment= turned a batch of shape {tuple(batch.shape)} into {getattr(view, 'shape', type(view))}. "
            "It must return one tensor with the same images and channels."
        )
    return view


def altered_pixels(
    step: Step, pixels: Pixels, augment: Augment | None, padding: str = "border"
) -> tuple[Tensor, Tensor]:
    """One augmented copy as the model expects it, and which of its images are known to be mirrored."""
    if augment is None:
        return _draw_default_copies(step, pixels, 1, padding)
    view = _call_augment(step, augment, pixels.values)
    return pixels.as_input(view), view.new_zeros(len(view), dtype=torch.bool)


def as_view(logits: Tensor, mirrored: Tensor | bool, rows: Tensor | slice = EVERY_ROW) -> View:
    """A view at full weight."""
    if isinstance(mirrored, bool):
        mirrored = logits.new_full(logits.shape[:1], mirrored, dtype=torch.bool)
    elif len(mirrored) != len(logits):  # Several frames make one prediction, or one image several.
        mirrored = mirrored.any().expand(len(logits))
    return View(logits, mirrored, logits.new_ones(len(logits), *[1] * (logits.ndim - 1)), rows)


def random_views(step: Step, network: Network, count: int, augment: Augment | None) -> Iterator[View]:
    """Each view is a pass of its own, so that it has its own batch statistics.

    All the passes come first: each one empties the CPU's caches, which would slow the small steps between them.
    """
    if augment is not None and _is_signal(step.inputs):
        return (_run_signal_view(step, network, augment) for _ in range(count))
    pixels = Pixels(step.inputs.images, step.context.normalize)
    copies = (
        _default_copies(step, pixels, count)
        if augment is None
        else (altered_pixels(step, pixels, augment) for _ in range(count))
    )
    repeat = all(hasattr(method, "repeatable") for method in step.context.stage("normalize"))
    with step.context.runner.patch_model_for_passes(network, repeat=repeat) if augment is None else nullcontext():
        passes = [(step.run(network, step.inputs.with_images(each), label="view"), flips) for each, flips in copies]
    return starmap(as_view, passes)


def _run_signal_view(step: Step, network: Network, augment: Augment) -> View:
    logits = step.run(network, altered(step, step.inputs, augment), label="view")
    if logits.shape != step.logits.shape:
        raise AdaptationError(
            f"augment= changed the logits from shape {tuple(step.logits.shape)} to {tuple(logits.shape)}: for a "
            "prediction at each position, it must keep the length and move nothing."
        )
    return as_view(logits, False)


def _default_copies(step: Step, pixels: Pixels, count: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Small batches are altered several copies at a time, since their cost is mostly the number of operations."""
    group = max(1, _VALUES_AT_ONCE // pixels.values.numel())
    for start in range(0, count, group):
        images, mirrored = _draw_default_copies(step, pixels, min(group, count - start), "border")
        yield from zip(images.split(step.size), mirrored.split(step.size), strict=True)


def _draw_default_copies(step: Step, pixels: Pixels, copies: int, padding: str) -> tuple[Tensor, Tensor]:
    draws = draw_parameters(pixels.values, step.call.generator, copies)
    views, mirrored = step.context.graphs.call(apply_draws, pixels.values, draws, padding, may_move(step))
    return pixels.as_input(views), mirrored


def fixed_views(step: Step, network: Network, *choices: dict[str, Any]) -> list[View]:
    """One view for each dictionary of options. Those of a few small images share a pass, if statistics are fixed.

    `mirror` is required. `smooth` applies a 2×2 box, and `shift` moves the images by a 32nd of each side. They are the
    step's unless `inputs` has others. `rows` and any other options go to `Step.run`.
    """
    inputs, count = step.inputs, len(choices)
    few = count > 1 and not step.plan.routing and step.size < _FEW and count * inputs.images.numel() <= _VALUES_AT_ONCE
    simple = all(choice.keys() <= {"mirror", "smooth", "shift"} for choice in choices)
    if not (few and simple and not step.context.stage("normalize") and may_move(step) and inputs.rows):
        return [_fixed_view(step, network, **choice) for choice in choices]
    repeated = inputs.with_rows([torch.cat([tensor] * count) for tensor in inputs.rows])
    transforms = tuple((each["mirror"], each.get("smooth", False), each.get("shift", False)) for each in choices)
    images = step.context.graphs.call(_concatenate_transformed, inputs.images, transforms)
    logits = step.run(network, repeated.with_images(images), label="view").chunk(count)
    mirrors = [choice["mirror"] for choice in choices]
    return list(map(as_view, map(step.context.kind.aligned, logits, mirrors), mirrors))


def _concatenate_transformed(images: Tensor, transforms: tuple[tuple[bool, bool, bool], ...]) -> Tensor:
    return torch.cat([_apply_fixed_transform(images, *transform) for transform in transforms])


def _fixed_view(
    step: Step,
    network: Network,
    *,
    mirror: bool,
    smooth: bool = False,
    shift: bool = False,
    rows: Tensor | slice = EVERY_ROW,
    inputs: Inputs | None = None,
    **options: Any,
) -> View:
    mirror = mirror and may_move(step)
    inputs = step.inputs.with_images(_apply_fixed_transform((inputs or step.inputs).images, mirror, smooth, shift))
    some = None if rows is EVERY_ROW else rows
    logits = step.run(network, inputs, label="smooth" if smooth else "mirror", rows=some, **options)
    return as_view(step.context.kind.aligned(logits, mirror), mirror, rows)


def _apply_fixed_transform(images: Tensor, mirror: bool, smooth: bool = False, shift: bool = False) -> Tensor:
    if smooth:
        flat = F.pad(images.flatten(1, -3).float(), (0, 1, 0, 1) if mirror else (1, 0, 1, 0), "replicate")
        images = F.avg_pool2d(flat, 2, 1).view(images.shape).to(images.dtype)
    if shift:
        (height, width), flat = images.shape[-2:], full_precision(images.flatten(1, -3))
        down, across = math.ceil(height / 32), math.ceil(width / 32)
        flat = F.pad(flat, (0, across, 0, down) if mirror else (across, 0, down, 0), "replicate")
        images = (flat[..., down:, across:] if mirror else flat[..., :height, :width]).reshape(images.shape).to(images)
    return images.flip(-1) if mirror else images


def averaged(
    step: Step, network: Network, views: Iterable[View], *, with_plain: bool = False, probabilities: bool = False
) -> Tensor:
    """The mean of the views' logits, or the log of their mean `probabilities`, after the `review` stage.

    Views are added one at a time. Where all were set aside, the network's plain prediction stands in.
    """
    total: Any = 0.0
    weight: Any = 0.0
    for view in views:
        view.with_plain = with_plain
        step.context.run("review", step, view)
        total = total + _scatter_rows(
            step, view, view.weight * (view.logits.softmax(1) if probabilities else view.logits)
        )
        weight = weight + _scatter_rows(step, view, view.weight)
        del view  # A large frame's logits should not be held through the next pass.
    plain_weight: Any = 1.0 if with_plain else (weight == 0).to(total)
    if with_plain or step.call.patient or plain_weight.any():
        plain = step.logits_of(network)
        total = total + plain_weight * (plain.softmax(1) if probabilities else plain)
    mean = total / (weight + plain_weight)
    return log_of(mean) if probabilities else mean


def _scatter_rows(step: Step, view: View, values: Tensor) -> Tensor:
    """With zeros for the rows that the view leaves out."""
    if not isinstance(view.rows, Tensor):
        return values
    return values.new_zeros(step.size, *values.shape[1:]).index_copy_(0, view.rows, values)
