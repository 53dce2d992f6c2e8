"""Parts of a model found from its structure, never from its names."""

from collections.abc import Callable

from torch import nn
from torch.nn.modules.batchnorm import _NormBase

_NORMS = (_NormBase, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)


def _norms(module: nn.Module) -> list[nn.Module]:
    return [layer for layer in module.modules() if isinstance(layer, _NORMS)]


def norm_parameters(model: nn.Module) -> list[nn.Parameter]:
    """Scale and shift of every normalisation layer."""
    return [parameter for layer in _norms(model) for parameter in layer.parameters(recurse=False)]


def last_layer_parameters(model: nn.Module) -> list[nn.Parameter]:
    """The parameters of the last linear or convolutional layer."""
    layers = [layer for layer in model.modules() if isinstance(layer, nn.Linear | nn.modules.conv._ConvNd)]
    return list(layers[-1].parameters()) if layers else []


def last_stage_parameters(model: nn.Module) -> list[nn.Parameter]:
    """Everything from the last quarter of the model's stages on: a ResNet's fourth, or ViT-B's last three blocks."""
    body = model
    while True:
        stages = [child for child in body.children() if _norms(child) and not isinstance(child, _NORMS)]
        sizes = [len(_norms(stage)) for stage in stages]
        if not stages or max(sizes) < 0.75 * sum(sizes):
            break
        body = stages[sizes.index(max(sizes))]  # One child holds nearly everything, so the stages are inside it.
    stages = stages or _norms(body)
    if len(stages) < 2:
        return []
    modules = list(model.modules())
    start = modules.index(stages[-max(1, round(len(stages) / 4))])
    return [parameter for module in modules[start:] for parameter in module.parameters(recurse=False)]


_GROUPS: dict[str, Callable[[nn.Module], list[nn.Parameter]]] = {
    "all": lambda model: list(model.parameters()),
    "norm": norm_parameters,
    "vectors": lambda model: [parameter for parameter in model.parameters() if parameter.ndim == 1],
    "last_stage": last_stage_parameters,
    "last_layer": last_layer_parameters,
}


def parameter_group(model: nn.Module, name: str) -> list[nn.Parameter] | None:
    """The parameters of one of `ParamSelector`'s groups, or None if `name` is not one."""
    return _GROUPS[name](model) if name in _GROUPS else None
