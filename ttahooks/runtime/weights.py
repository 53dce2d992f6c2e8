"""The source weights, the trained ones, and the way back from one to the other."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn


def named_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Parameters and buffers by name."""
    return {**dict(model.named_parameters()), **dict(model.named_buffers())}


def device_of(model: nn.Module) -> torch.device:
    """Where the model is."""
    first = next(model.parameters(), None)
    return (next(model.buffers(), torch.empty(0)) if first is None else first).device


def snapshot(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Detached copies."""
    return {name: tensor.detach().clone() for name, tensor in tensors.items()}


def same(current: Tensor, saved: Tensor) -> bool:
    """Whether `current` holds the values of `saved`, wherever and however it is stored now."""
    if current.shape != saved.shape or current.is_meta:
        return current.shape == saved.shape
    current, saved = (tensor.to_dense() for tensor in (current.detach(), saved.to(current)))
    return torch.equal(current, saved) or bool(((current == saved) | (current.isnan() & saved.isnan())).all())


def overwrite(tensor: Tensor, values: Tensor) -> None:
    """Give a tensor other values without autograd noticing, even if a pass has resized it."""
    with torch.inference_mode(tensor.is_inference()):
        if tensor.shape == values.shape:
            tensor.data.copy_(values.detach())
        else:
            tensor.data = values.detach().to(tensor, copy=True)


@torch.no_grad()
def write(targets: Mapping[str, Tensor], values: Mapping[str, Tensor]) -> None:
    """Copy `values` into the `targets` of the same name, in place so that strides and identities stay."""
    pairs = [(targets[name], value) for name, value in values.items() if targets[name] is not value]
    if pairs:
        torch._foreach_copy_([target for target, _ in pairs], [value for _, value in pairs])


def as_plain_tensor(tensor: Tensor) -> Tensor:
    """The tensor without its subclass, if it has one."""
    return tensor if type(tensor) is Tensor else tensor.as_subclass(Tensor)


def full_precision(tensor: Tensor) -> Tensor:
    """The tensor itself, or an fp32 copy if it is in half precision, where small updates round to nothing."""
    return tensor if tensor.element_size() >= 4 and tensor.is_floating_point() else tensor.float()


class Weights:
    """The student's trained parameters, beside their source values.

    Attributes:
        trained: What updates apply to, in at least fp32. Under `adapt` they stand in for the model's own parameters
            during the student's passes.
        parameters: What the loss depends on: `trained`, or under `attach` the model's own.
        source: Their source values, stored like `trained`.
    """

    def __init__(self, model: nn.Module, source: Mapping[str, Tensor], names: Iterable[str], *, own: bool) -> None:
        chosen = set(names)
        theirs: dict[str, Tensor] = {name: p for name, p in model.named_parameters() if name in chosen}
        with torch.no_grad():
            self.trained = {name: full_precision(parameter) for name, parameter in theirs.items()}
        self.source = {name: stored_like(source[name], tensor) for name, tensor in self.trained.items()}
        if not own:
            self.trained = {name: nn.Parameter(tensor.clone()) for name, tensor in self.source.items()}
        self.parameters = theirs if own else self.trained

    def publish(self) -> None:
        """Round `trained` into `parameters`."""
        if self.parameters is not self.trained:
            write(self.parameters, self.trained)

    def collect(self) -> None:
        """Take `trained` from `parameters`, which somebody else has trained."""
        write(self.trained, self.parameters)

    def assign(self, values: Mapping[str, Tensor]) -> None:
        """Overwrite the student."""
        write(self.trained, values)
        self.publish()

    def distance(self) -> Tensor:
        """The Euclidean distance between the student and the source."""
        squares = [(tensor.detach() - self.source[name]).square().sum() for name, tensor in self.trained.items()]
        return torch.stack(squares).sum().sqrt() if squares else torch.zeros(())


def stored_like(values: Tensor, like: Tensor) -> Tensor:
    """`values` with the device, precision and strides of `like`. Fused optimisers are silently wrong otherwise."""
    if (values.device, values.dtype, values.stride()) == (like.device, like.dtype, like.stride()):
        return values
    return torch.empty_like(like).copy_(values)
