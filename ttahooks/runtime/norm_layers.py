"""Finding a model's normalization layers, and making one of them normalize as if it had other statistics."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from ttahooks.runtime.moments import Moments
from ttahooks.runtime.patches import Entry
from ttahooks.runtime.weights import full_precision

MAX_CLASS_TOKENS = 8


@dataclass
class Layer:
    """A module that normalizes with running statistics.

    Attributes:
        module: The module.
        keys: The names under which it keeps the mean and the variance.
        input_moments: During a pass, statistics that its buffers cannot hold. `run` applies them to the input.
        has_running_statistics: False for a `StatelessLayer`.
    """

    module: Any
    keys: tuple[str, ...]
    input_moments: Moments | None = None
    has_running_statistics: ClassVar[bool] = True

    @property
    def stored(self) -> Moments:
        """The running statistics."""
        mean, var = (full_precision(self._table(key)[key]) for key in self.keys)
        if mean.ndim == 1 and not isinstance(mean, nn.Parameter):
            return Moments(mean, var)
        return Moments(mean.detach().flatten(), var.detach().flatten())

    @property
    def eps(self) -> float:
        """What the layer adds to the variance."""
        return getattr(self.module, "eps", 1e-5)

    def names(self, own: str) -> list[str]:
        """Those of the mean and the variance in the model, given the layer's `own`."""
        return [f"{own}.{key}".lstrip(".") for key in self.keys]

    def _table(self, key: str) -> dict[str, Tensor]:
        return self.module._buffers if key in self.module._buffers else self.module._parameters

    def get_channel_axis(self, features: Tensor) -> int:
        """Return the axis of the layer's input that has the channels."""
        return 1

    def select_input(self, features: Tensor) -> Tensor:
        """Return the part of the layer's input that its statistics describe, as (N, C, ...)."""
        return features

    def needs_input_transform(self, moments: Moments) -> bool:
        """Whether its buffers cannot hold `moments`: it has none, or each sample has its own, (N, C)."""
        return moments.mean.ndim > 1 or not self.has_running_statistics

    def holding(self, moments: Moments) -> list[Entry]:
        """The patches under which it uses other statistics."""
        if self.needs_input_transform(moments):
            return [(vars(self), "input_moments", moments)]
        entries = []
        for key, moment in zip(self.keys, moments, strict=True):
            table = self._table(key)
            own = table[key]
            fits = moment.dtype == own.dtype and own.ndim == 1 and not moment.requires_grad
            entries.append((table, key, moment if fits else moment.detach().to(own.dtype).view_as(own)))
        return entries

    def compute_input_affine(self, moments: Moments) -> tuple[Tensor, Tensor]:
        """Return the scale and the offset that map `moments` to the running statistics."""
        stored = self.stored
        scale = ((stored.var + self.eps) / (moments.var + self.eps)).sqrt()
        return scale, torch.addcmul(stored.mean, moments.mean, scale, value=-1)

    def run(self, forward: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        """Call the module's `forward`, with `input_moments` if there are any."""
        if (moments := self.input_moments) is None or not args:
            return forward(*args, **kwargs)
        features = args[0]
        if moments.mean.ndim > 1 and len(moments.mean) != len(features):  # The layer's rows are not the call's samples.
            moments = Moments(moments.mean.mean(0), moments.var.mean(0))
        affine = self.compute_input_affine(moments)
        return forward(apply_affine(features, *affine, self.get_channel_axis(features)), *args[1:], **kwargs)


class StatelessLayer(Layer):
    """A GroupNorm or LayerNorm. It counts as having a running mean of 0 and a variance of 1, which change no input."""

    has_running_statistics = False

    @cached_property
    def stored(self) -> Moments:
        module = self.module
        channel_count = module.num_channels if isinstance(module, nn.GroupNorm) else module.normalized_shape[0]
        mean = torch.zeros(channel_count, device=self.device)
        return Moments(mean, torch.ones_like(mean))

    def __init__(self, module: nn.Module, device: torch.device) -> None:
        super().__init__(module, ())
        self.device = device

    @property
    def eps(self) -> float:
        return 1e-5

    def get_channel_axis(self, features: Tensor) -> int:
        return find_channel_axis(self.module, features)

    def select_input(self, features: Tensor) -> Tensor:
        if features.ndim < 2 or self.get_channel_axis(features) == 1:
            return features
        return features[:, count_class_tokens(features) :].movedim(-1, 1)


def find_channel_axis(module: Any, features: Tensor) -> int:
    """Return the channel axis of a GroupNorm's or LayerNorm's input. Subclasses of the latter may take (N, C, H, W)."""
    if isinstance(module, nn.GroupNorm):
        return 1
    if type(module).forward is nn.LayerNorm.forward or features.ndim != 4:
        return -1
    is_declared = "2d" in type(module).__name__ or getattr(module, "data_format", None) == "channels_first"
    return 1 if is_declared or features.shape[-1] != module.normalized_shape[0] else -1


def apply_affine(features: Tensor, scale: Tensor, offset: Tensor, channel_axis: int) -> Tensor:
    """Scale and offset each channel, by (C,) or by (N, C)."""
    shape = [len(scale) if scale.ndim > 1 else 1] + [1] * (features.ndim - 1)
    shape[channel_axis] = -1
    result = (features * scale.to(features.dtype).view(shape)).add_(offset.to(features.dtype).view(shape))
    if channel_axis == -1:
        count = count_class_tokens(features)
        result[:, :count] = features[:, :count]
    return result


def count_class_tokens(features: Tensor) -> int:
    """Return how many leading positions of (N, L, C) are not patches, and so are neither measured nor changed.

    They are those beyond a square grid, or else the first.
    """
    if features.ndim != 3 or (length := int(features.shape[1])) < 2:
        return 0
    excess = length - math.isqrt(length) ** 2
    return excess if excess <= MAX_CLASS_TOKENS else 1


def statistics_layers(model: nn.Module) -> dict[str, Layer]:
    """The layers that store a mean and a variance. Those of other classes than torch's need a trial as well."""
    layers = {}
    for name, module in model.named_modules():
        held = {key: t for key, t in (module._parameters | module._buffers).items() if t is not None}
        for mean in (key for key in held if key.endswith("mean")):
            for var in (mean.removesuffix("mean") + ending for ending in ("var", "variance")):
                if var in held and held[var].shape == held[mean].shape:
                    layers[name] = Layer(module, (mean, var))
    return layers


def find_stateless_layers(model: nn.Module, device: torch.device) -> dict[str, Layer]:
    """Return the GroupNorm layers, and the LayerNorm layers over one axis."""
    return {
        name: StatelessLayer(module, device)
        for name, module in model.named_modules()
        if isinstance(module, nn.GroupNorm) or (isinstance(module, nn.LayerNorm) and len(module.normalized_shape) == 1)
    }
