"""Copies of a model that use tensors of our choosing."""

import copy
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from ttahooks.runtime.weights import named_tensors


def copy_model(model: nn.Module, tensors: Mapping[str, Tensor]) -> nn.Module:
    """Copy `model` into a frozen twin that shares storage with `tensors`, where their precision is the model's."""
    memo: dict[int, Any] = {}
    for name, own in named_tensors(model).items():
        tensor = tensors[name].detach().to(own).view_as(own) if name in tensors else own.detach().clone()
        memo[id(own)] = nn.Parameter(tensor, requires_grad=False) if isinstance(own, nn.Parameter) else tensor
    attributes = [value for module in model.modules() for value in vars(module).values()]
    for value in attributes:
        # Weight norm and pruning leave derived tensors behind, which deepcopy refuses.
        if isinstance(value, Tensor) and not value.is_leaf:
            memo[id(value)] = value.detach().clone()
    try:
        return copy.deepcopy(model, dict(memo))
    except Exception:
        modules = {id(module): module for module in model.modules()}
        for value in attributes:
            _share_uncopyable(value, memo, modules)
        return copy.deepcopy(model, memo)


def refresh_eval_mode(model: nn.Module) -> nn.Module:
    """Put a copy in eval mode, without what its own `train()` computed from other weights or left in training mode."""
    model.train()
    model.eval()
    for module in model.modules():
        module.training = False
    return model


def create_view(model: nn.Module, weights: Mapping[str, Tensor]) -> nn.Module:
    """Return shallow copies of the model's modules that hold `weights`, in the model's precision, as parameters."""
    replacements = {id(own): weights[name].to(own.dtype) for name, own in model.named_parameters() if name in weights}
    views = {id(module): object.__new__(type(module)) for module in model.modules()}
    for module in model.modules():
        # An adapted model's instance-level `__getstate__` leaves out the interception.
        vars(views[id(module)]).update(
            vars(module).get("__getstate__", vars(module).copy)(),
            _parameters={key: replacements.get(id(own), own) for key, own in module._parameters.items()},
            _modules={key: views.get(id(child)) for key, child in module._modules.items()},
        )
    return views[id(model)]


def _share_uncopyable(value: Any, memo: dict[int, Any], modules: dict[int, Any]) -> None:
    """Locks, files and the like are shared with the original."""
    try:
        copy.deepcopy(value, memo | modules)
    except Exception:
        if not isinstance(value, dict | list | tuple):
            memo[id(value)] = value
            return
        for item in value.values() if isinstance(value, dict) else value:
            _share_uncopyable(item, memo, modules)
