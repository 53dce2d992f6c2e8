"""Fixed statistics for the normalization layers of a snapshot."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from ttahooks.runtime.moments import Moments
from ttahooks.runtime.norm_layers import (
    Layer,
    apply_affine,
    find_channel_axis,
    find_stateless_layers,
    statistics_layers,
)
from ttahooks.runtime.patches import put
from ttahooks.runtime.weights import device_of


def find_untracked_layers(model: nn.Module) -> dict[str, _BatchNorm]:
    """Return the BatchNorm layers that have no running statistics, and so use the batch's even in eval mode."""
    return {name: m for name, m in model.named_modules() if isinstance(m, _BatchNorm) and m.running_mean is None}


class StatisticsPerUse:
    """The `forward` of a layer that runs several times in a pass, with other statistics each time."""

    def __init__(self, layer: Layer, uses: list[Moments]) -> None:
        self.layer, self.use_count, self.use_index = layer, len(uses), 0
        for index, moments in enumerate(uses):
            for key, moment in zip(layer.keys, moments, strict=True):
                layer.module.register_buffer(f"{key}_{index}", moment.to(getattr(layer.module, key)))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module, keys = self.layer.module, self.layer.keys
        index, self.use_index = self.use_index % self.use_count, self.use_index + 1
        try:
            vars(module).update({key: getattr(module, f"{key}_{index}") for key in keys})
            return type(module).forward(module, *args, **kwargs)
        finally:
            for key in keys:
                del vars(module)[key]


def fix_statistics(model: nn.Module, moments: Mapping[str, Moments], like: Any) -> list[StatisticsPerUse]:
    """Give the layers the `moments` of their sites, and return those that have several. `like` is the model's dtype."""
    for name, module in find_untracked_layers(model).items():
        if name in moments:
            module.running_mean, module.running_var = (moment.to(like, copy=True) for moment in moments[name])
    reused_layers = []
    for name, layer in statistics_layers(model).items():
        device = layer.stored.mean.device
        uses = [
            Moments(*(moment.to(device, copy=True) for moment in site_moments))
            for site, site_moments in moments.items()
            if site.partition("#")[0] == name
        ]
        put(layer.holding(uses[0]) if uses else [])
        if len(uses) > 1:
            reused_layers.append(StatisticsPerUse(layer, uses))
            vars(layer.module)["forward"] = reused_layers[-1]
    return reused_layers


class InputAlignment:
    """The forward pre-hook of a GroupNorm or LayerNorm that scales and offsets its input at each use in a pass."""

    def __init__(self, use_count: int) -> None:
        self.use_count, self.use_index = use_count, 0

    def __call__(self, module: Any, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        scale, offset = module.ttahooks_alignment[self.use_index % self.use_count].unbind()
        if self.use_count > 1:
            self.use_index += 1
        return apply_affine(args[0], scale, offset, find_channel_axis(module, args[0])), *args[1:]


def align_stateless_layers(model: nn.Module, moments: Mapping[str, Moments]) -> list[InputAlignment]:
    """Give the GroupNorm and LayerNorm layers the `moments` of their sites, and return their hooks."""
    hooks = []
    for name, layer in find_stateless_layers(model, device_of(model)).items():
        if uses := [
            layer.compute_input_affine(each) for site, each in moments.items() if site.partition("#")[0] == name
        ]:
            layer.module.register_buffer("ttahooks_alignment", torch.stack([torch.stack(each) for each in uses]))
            hooks.append(InputAlignment(len(uses)))
            layer.module.register_forward_pre_hook(hooks[-1])
    return hooks
