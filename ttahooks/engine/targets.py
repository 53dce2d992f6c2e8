"""Which models can be adapted, and which are being adapted already."""

from collections.abc import Iterator
from contextlib import contextmanager
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch import nn

from ttahooks.errors import AdaptationError
from ttahooks.runtime.runner import is_compiled_wrapper

_claimed: WeakSet[nn.Module] = WeakSet()


def unwrap(model: nn.Module) -> nn.Module:
    """The model inside `torch.compile` and `DistributedDataParallel`, if it can be adapted."""
    if not isinstance(model, nn.Module):
        raise AdaptationError(
            f"Expected a torch.nn.Module, got {type(model).__name__}. For a pipeline, pass its .model."
        )
    while is_compiled_wrapper(model) or isinstance(model, nn.parallel.DistributedDataParallel):
        model = next(model.children())
    check_model(model)
    return model


def find_input_device(model: nn.Module) -> torch.device | None:
    """The device to which a `DistributedDataParallel` wrapper would move the inputs, had its forward been called."""
    while is_compiled_wrapper(model):
        model = next(model.children())
    if isinstance(model, nn.parallel.DistributedDataParallel) and model.device_ids:
        return torch.device(model.device_type, model.device_ids[0])
    return None


def check_model(model: nn.Module) -> None:
    """Raise `AdaptationError` for a model that no recipe can serve."""
    for module in model.modules():
        if isinstance(module, torch.jit.ScriptModule):
            raise AdaptationError("TorchScript runs no hooks: adapt the eager model that it was made from.")
        if isinstance(module, nn.DataParallel) and len(module.device_ids) > 1:
            raise AdaptationError("DataParallel copies the model on every call: use distributed=True, or its .module.")
        sharded = any(hasattr(p, "placements") or hasattr(p, "ds_id") for p in module.parameters(recurse=False))
        if sharded or hasattr(module, "_fsdp_wrapped_module") or hasattr(module, "_get_fsdp_state"):
            raise AdaptationError(
                "A sharded model cannot be adapted: give each rank a whole copy, with distributed=True."
            )
    if any(nn.parameter.is_lazy(parameter) for parameter in model.parameters()):
        raise AdaptationError("The model has lazy layers without weights: load its checkpoint before adapting it.")
    if any(parameter.is_inference() for parameter in model.parameters()):
        raise AdaptationError("The model was built or moved under inference_mode: do that outside it.")


def check_ranks(model: nn.Module, distributed: bool) -> None:
    """Require that `distributed` fits the model and the process group."""
    if distributed and not dist.is_initialized():
        raise AdaptationError(
            "distributed=True needs a process group: start with torchrun and call torch.distributed.init_process_group."
        )
    replicated = any(isinstance(module, nn.parallel.DistributedDataParallel) for module in model.modules())
    if replicated and not distributed and dist.get_world_size() > 1:
        raise AdaptationError(
            "The replicas of this DistributedDataParallel model would drift apart: pass distributed=True, or adapt "
            "and call its .module if each rank should go its own way."
        )


@contextmanager
def claimed(model: nn.Module) -> Iterator[None]:
    """Keep other adaptations off the model and its layers."""
    # Stateless layers, such as an activation, may be shared by unrelated models.
    modules = [module for module in model.modules() if module is model or module._parameters or module._buffers]
    if any(module in _claimed for module in modules):
        raise AdaptationError(
            "This model, or a part of it, is already being adapted: leave that block first, or adapt a deep copy."
        )
    _claimed.update(modules)
    try:
        yield
    finally:
        _claimed.difference_update(modules)
