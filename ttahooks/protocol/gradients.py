"""Gradients of the trained parameters, taken without touching `.grad`."""

import torch
from torch import Tensor

from ttahooks.errors import AdaptationError
from ttahooks.protocol.context import Context
from ttahooks.runtime.graphs import graph_nodes
from ttahooks.runtime.weights import as_plain_tensor, stored_like

# Unscaled, small gradients underflow in fp16. The first factor that does not overflow is used.
_FP16_SCALES = (4096.0, 64.0, 1.0)


class CannotLearn(AdaptationError):
    """No gradient can be had from this model."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"The model cannot be made to learn: {cause}. 'lite' and 'bn' need no gradients.")


def differentiate(loss: Tensor, context: Context, *, retain: bool = False) -> dict[str, Tensor]:
    """The gradient of `loss` by parameter name, stored like `context.weights.trained`."""
    autocast, own = context.runner.autocast, context.runner.source.tensors
    half = any(own[name].dtype == torch.float16 for name in context.weights.trained)
    if not half and not (autocast and autocast[1] == torch.float16):
        return _gradients(loss, context, retain=retain)
    for scale in _FP16_SCALES:
        gradients = {name: grad / scale for name, grad in _gradients(loss * scale, context, retain=True).items()}
        if norm(gradients).isfinite():
            break
    return gradients


def norm(gradients: dict[str, Tensor]) -> Tensor:
    """One Euclidean norm over all of them."""
    return torch.linalg.vector_norm(torch.stack(torch._foreach_norm(list(gradients.values()))))


def _gradients(loss: Tensor, context: Context, *, retain: bool) -> dict[str, Tensor]:
    trained = context.weights.trained
    if not context.learnable and any(node.name() == "CheckpointFunctionBackward" for node in graph_nodes(loss)):
        raise CannotLearn("it uses reentrant activation checkpointing. Pass use_reentrant=False to checkpoint()")
    found: list[Tensor | None] = []
    try:
        if loss.requires_grad:
            with torch.autograd.set_multithreading_enabled(False):  # Waking the device's thread only adds latency.
                found += torch.autograd.grad(loss, list(trained.values()), allow_unused=True, retain_graph=retain)
    except RuntimeError as error:
        if isinstance(error, torch.OutOfMemoryError | AdaptationError):
            raise
        raise CannotLearn(f"its backward pass fails ({str(error).partition('. Hint')[0][:300]})") from error
    gradients = {}
    for name in trained if found else ():
        gradient = found.pop(0)  # Dropped one at a time, so that copies do not double the memory.
        if gradient is not None:
            gradients[name] = stored_like(as_plain_tensor(gradient), trained[name])
    if not gradients:
        raise CannotLearn(
            "no gradient reaches the selected parameters. Remove any no_grad, inference_mode or detach() from its "
            "forward, reach its parameters through their modules, or select some that the logits depend on"
        )
    return gradients
