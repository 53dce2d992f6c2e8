"""The CoTTA supplement's rule for the confidence threshold."""

from collections.abc import Iterable
from itertools import chain, islice
from typing import Any

import numpy as np
from torch import nn

from ttahooks.api import adapt
from ttahooks.errors import AdaptationError, check_range
from ttahooks.outputs.classification import confidence
from ttahooks.outputs.locating import OutputLocator
from ttahooks.protocol import Piece, Step
from ttahooks.runtime.batches import call_on, split_batch
from ttahooks.runtime.randomness import borrowed_generators
from ttahooks.runtime.weights import device_of


class _Confidences(Piece):
    needs_scores = True

    def __init__(self, tops: list[np.ndarray]) -> None:
        self.tops = tops

    def finish(self, step: Step) -> None:
        top = confidence(step.prediction).flatten()
        self.tops.append(top[top.isfinite()].cpu().numpy())


def calibrate_threshold(
    model: nn.Module,
    loader: Iterable[Any],
    *,
    quantile: float = 0.05,
    margin: float = 0.05,
    logits: OutputLocator = None,
    output: str | None = None,
    multilabel: bool = False,
) -> float:
    """CoTTA's p_th for your model: a low quantile of its confidence on clean data, less a margin.

    Example:
        ```python
        threshold = ttahooks.calibrate_threshold(model, loader)
        ```

    Args:
        model: The unadapted model. It runs in eval mode and is left as it was.
        loader: Clean batches: tensors, `(images, labels)` pairs, or dicts of keyword arguments.
        quantile: Taken over images, or over pixels if dense.
        margin: δ, subtracted from it.
        logits: As for `adapt`.
        output: As for `adapt`.
        multilabel: As for `adapt`.
    """
    check_range("quantile", quantile, 0, 1)
    check_range("margin", margin, 0, 1)
    tops: list[np.ndarray] = []
    adaptation = adapt(model, [_Confidences(tops)], logits=logits, output=output, multilabel=multilabel, guard=False)
    with borrowed_generators(0, device_of(model)):  # A loader may shuffle.
        batches = iter(loader)
        for first in islice(batches, 1):
            with adaptation:
                for batch in chain([first], batches):
                    call_on(model, split_batch(batch, model)[0])
    if not sum(map(len, tops)):
        raise AdaptationError("The loader gave no finite images: pass clean batches like the model's training data.")
    return max(0.0, float(np.quantile(np.concatenate(tops), quantile)) - margin)
