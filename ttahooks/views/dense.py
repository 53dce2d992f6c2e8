"""Views for dense outputs, whose predictions must be mapped back to the frame."""

import math
from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ttahooks.errors import AdaptationError
from ttahooks.protocol import Network, Step, View
from ttahooks.views.sampling import as_view, may_move

# Nearest first, so that fewer than 14 views are the mildest ones.
SCALES = (1.0, 0.75, 1.25, 0.5, 1.5, 1.75, 2.0)
Size = tuple[int, ...]


def resized(maps: Tensor, size: Sequence[int]) -> Tensor:
    """Linear resizing of the last two or three dimensions."""
    if tuple(maps.shape[-len(size) :]) == tuple(size):
        return maps
    flat = (maps if maps.is_floating_point() else maps.float()).reshape(len(maps), -1, *maps.shape[-len(size) :])
    flat = F.interpolate(flat, tuple(size), mode="bilinear" if len(size) == 2 else "trilinear")
    return flat.reshape(*maps.shape[: -len(size)], *size).to(maps.dtype)


class ScaledViews:
    """Each scale plain and mirrored, at the nearest size that the model accepts.

    A scale is left out if the output does not grow with the frame, as when unpadded convolutions lose a margin.
    """

    def __init__(self, scales: Sequence[float] = SCALES) -> None:
        self.views = [(scale, mirror) for scale in scales for mirror in (False, True)]
        self.frame: Size = ()
        self.accepted: dict[float, Size | None] = {}

    def __call__(self, step: Step, network: Network, count: int | None = None) -> Iterator[View]:
        plain, frame = step.logits_of(network), tuple(step.inputs.images.shape[2:])
        if frame != self.frame:
            self.frame, self.accepted = frame, {}
        # Maps of a clip, or of a volume, may lack one of its dimensions.
        size = plain.shape[max(2 + (step.context.task.sigmoids > 1), plain.ndim - len(frame)) :]
        for scale, mirror in self.views[: count if may_move(step) else 1]:
            logits = plain if scale == 1 and not mirror else self._run(step, network, scale, mirror, size)
            if logits is not None:
                yield as_view(step.context.kind.aligned(resized(logits, size), mirror), mirror)

    def _run(self, step: Step, network: Network, scale: float, mirror: bool, plain: Size) -> Tensor | None:
        sizes = [self.accepted[scale]] if scale in self.accepted else _sizes_near(self.frame, scale)
        for size in filter(None, sizes):
            images = resized(step.inputs.images, size)
            try:
                logits = step.run(network, step.inputs.with_images(images.flip(-1) if mirror else images), label="view")
            except (RuntimeError, ValueError, AssertionError) as error:
                if size == sizes[-1] or isinstance(error, torch.OutOfMemoryError | AdaptationError):
                    raise
            else:
                lines_up = _in_proportion(self.frame, plain, size, logits.shape[-len(plain) :])
                self.accepted[scale] = size if lines_up else None
                return logits if lines_up else None
        return None


def _in_proportion(frame: Size, output: Size, other_frame: Size, other_output: Size) -> bool:
    """Whether the output covers the frame. One of a fixed size does; one that is rounded to a stride nearly does."""
    sides = zip(frame[::-1], output[::-1], other_frame[::-1], other_output[::-1], strict=False)
    return tuple(output) == tuple(other_output) or all(
        abs(seen - out * other / side) < (1.5 if out < 0.6 * side else 0.5) for side, out, other, seen in sides
    )


def _sizes_near(frame: Size, scale: float) -> list[Size | None]:
    """The model accepts the frame, so any multiple that it insists on divides every side."""
    multiples = [multiple for multiple in range(1, min(frame) + 1) if math.gcd(*frame) % multiple == 0]
    sizes = [tuple(m * max(1, round(side * scale / m)) for side in frame) for m in multiples]
    return list(dict.fromkeys([*(size for size in sizes if size != frame), frame]))
