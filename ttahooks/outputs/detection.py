"""Boxes with scores, as torchvision's and Hugging Face's detectors give them."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ttahooks import trees
from ttahooks.outputs.base import Kind
from ttahooks.runtime.batchnorm import Site

_BEST = 3


def _fields(output: Any) -> dict[Any, Tensor]:
    return {path[-1]: tensor for path, tensor in trees.tensors(output) if len(path) == 1}


def _best(scores: Tensor) -> Tensor:
    return F.pad(scores, (0, _BEST)).topk(_BEST).values


class DetectionAdapter(Kind):
    """They come back as the model made them. No filter moves a pixel, so the boxes are in the caller's frame."""

    judges = True

    @staticmethod
    def fits(output: Any) -> bool:
        """Whether this is a list of boxes and scores, or queries with logits and boxes."""
        if isinstance(output, list | tuple):
            return bool(output) and all(isinstance(e, Mapping) and {"boxes", "scores"} <= set(e) for e in output)
        return {"logits", "pred_boxes"} <= _fields(output).keys()

    def trusts(self, site: Site) -> bool:
        """A frozen layer has the statistics of pretraining, and detectors fine-tune all but their first stage."""
        return site.in_front or not site.frozen

    def read(self, output: Any, size: int) -> Tensor:
        """The confidence of each image's few best detections, (N, 3)."""
        if isinstance(output, list | tuple):
            return torch.stack([_best(entry["scores"].detach().float()) for entry in output])
        logits = _fields(output)["logits"].detach().float()
        # Under a softmax the last class means "no object", and wins most queries. Sigmoid heads have no such class.
        background = (logits.argmax(-1) == logits.shape[-1] - 1).float().mean() > 0.3
        scores = torch.where(background, logits.softmax(-1)[..., :-1].amax(-1), logits.amax(-1).sigmoid())
        return _best(scores)

    def tally(self, values: Tensor) -> Tensor:
        return values.mean()[None]

    def merit(self, tally: Tensor) -> Tensor:
        return 4 * tally[0]
