"""A stream's latest samples with what was predicted for them, for `health` and for labels that arrive late."""

from __future__ import annotations

import math
from collections import deque
from dataclasses import dataclass

import torch
from torch import Tensor

from ttahooks.runtime.inputs import Inputs
from ttahooks.runtime.moments import Moments

WINDOW_SAMPLES, MAX_WINDOW_VALUES, MAX_PREDICTION_VALUES, FINGERPRINT_LENGTH = 256, 2**23, 2**18, 32


def subsample_maps(logits: Tensor) -> Tensor:
    """Return a copy of dense logits with few enough positions to keep."""
    axis_count = min(2, logits.ndim - 2)
    stride = math.ceil((logits[0].numel() / MAX_PREDICTION_VALUES) ** (1 / axis_count))
    return (logits[..., ::stride, ::stride] if axis_count == 2 else logits[..., ::stride]).clone()


@dataclass(eq=False)
class WindowEntry:
    """One call.

    Attributes:
        inputs: Its arguments.
        prediction: The adapted logits, if the output has class scores.
        value_count: The size of the arguments.
        source: The source's logits, once `health` has asked for them.
        moments: Likewise, those of each sample at each site of the source, with the channels of all sites in one row.
        sites: The names of those sites.
    """

    inputs: Inputs
    prediction: Tensor | None
    value_count: int
    source: Tensor | None = None
    moments: Moments | None = None
    sites: tuple[str, ...] = ()


class SampleWindow:
    """The fewest latest calls that hold `sample_limit` samples. Large samples shorten it. It is never saved."""

    def __init__(self, samples_per_input: int) -> None:
        self.sample_limit = max(2, WINDOW_SAMPLES // samples_per_input)
        self.entries: deque[WindowEntry] = deque()
        self._sample_count = self._value_count = 0

    def clear(self) -> None:
        """Drop all calls."""
        self.entries, self._sample_count, self._value_count = deque(), 0, 0

    def append(self, inputs: Inputs, prediction: Tensor | None) -> None:
        """Add a call whose tensors nothing else will change."""
        entries, value_count = self.entries, sum(map(Tensor.numel, inputs.tensors.values()))
        entries.append(WindowEntry(inputs, prediction, value_count))
        self._sample_count, self._value_count = self._sample_count + inputs.size, self._value_count + value_count
        while len(entries) > 1 and (
            self._sample_count - entries[0].inputs.size >= self.sample_limit or self._value_count > MAX_WINDOW_VALUES
        ):
            oldest = entries.popleft()
            self._sample_count -= oldest.inputs.size
            self._value_count -= oldest.value_count

    def find_predictions(self, inputs: Inputs) -> list[Tensor | None]:
        """Return for each sample of `inputs` the logits that it last got, or None if it is not in the window."""
        main = inputs.main
        if main is None or main.is_sparse or not (served := self._list_comparable_batches(main)):
            return [None] * inputs.size
        rows = [(samples, logits, index) for samples, logits in served for index in range(len(samples))]
        fingerprints = torch.cat([_compute_fingerprints(samples) for samples, _ in served])
        predictions = []
        for sample, matches in zip(main, (_compute_fingerprints(main)[:, None] == fingerprints).all(2), strict=True):
            candidates = (rows[index] for index in matches.nonzero().flatten().tolist()[::-1])
            predictions.append(
                next((logits[i] for samples, logits, i in candidates if torch.equal(samples[i], sample)), None)
            )
        return predictions

    def _list_comparable_batches(self, main: Tensor) -> list[tuple[Tensor, Tensor]]:
        return [
            (samples, entry.prediction)
            for entry in self.entries
            if (samples := entry.inputs.main) is not None and entry.prediction is not None
            if (samples.shape[1:], samples.dtype, len(samples)) == (main.shape[1:], main.dtype, len(entry.prediction))
        ]


def _compute_fingerprints(samples: Tensor) -> Tensor:
    flat = samples.reshape(len(samples), -1)
    return flat[:, :: flat.shape[1] // FINGERPRINT_LENGTH + 1]
