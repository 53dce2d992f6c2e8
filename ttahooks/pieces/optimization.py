"""The optimiser's step."""

from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from ttahooks.protocol import AdaptationError, Piece, Step, Update
from ttahooks.tools import check_choice, check_range

OptimizerFactory = Callable[[list[Tensor]], torch.optim.Optimizer]
Method = Literal["adam", "sgd", "nesterov", "plain"]

_METHODS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "adam": torch.optim.Adam,
    "sgd": partial(torch.optim.SGD, momentum=0.9),
    "nesterov": partial(torch.optim.SGD, momentum=0.9, nesterov=True),
    "plain": torch.optim.SGD,
}


@dataclass(eq=False)
class Optimize(Piece):
    """Takes one optimiser step on the sum of the losses.

    Args:
        lr: The learning rate, 1e-3 by default.
        method: `"adam"`; `"sgd"` or `"nesterov"`, with momentum 0.9; or `"plain"`, with none.
        optimizer: A function from parameters to an optimiser, in place of both.
    """

    lr: float | None = None
    _: KW_ONLY
    method: Method = "adam"
    optimizer: OptimizerFactory | None = None

    requires = ("parameters", "loss")
    provides = ("optimizer",)

    def __post_init__(self) -> None:
        check_range("lr", self.lr, optional=True)
        check_choice("method", self.method, _METHODS)
        if self.optimizer is None:
            self.lr = 1e-3 if self.lr is None else self.lr
        elif self.lr is not None:
            raise AdaptationError("lr= and optimizer= exclude each other: set the learning rate in your optimizer.")
        elif not callable(self.optimizer):
            raise AdaptationError(
                "optimizer= must be a function, such as lambda params: torch.optim.SGD(params, 0.01)."
            )

    def reset(self) -> None:
        super().reset()
        trained = list(self.context.weights.trained.values()) or [torch.zeros((), requires_grad=True)]
        self.live = self.build_optimizer(trained)
        held = {id(tensor) for group in getattr(self.live, "param_groups", ()) for tensor in group["params"]}
        if not held & {id(tensor) for tensor in trained}:
            raise AdaptationError("optimizer= must return a torch optimiser over the parameters that it is given.")

    def build_optimizer(self, parameters: list[Tensor]) -> torch.optim.Optimizer:
        """Return an optimizer with these settings, for a piece that has parameters of its own."""
        return (self.optimizer or partial(_METHODS[self.method], lr=self.lr, fused=True))(parameters)

    def update(self, update: Update) -> None:
        trained = self.context.weights.trained
        step_optimizer(self.live, [trained[name] for name in update.gradients], update.gradients.values(), update.pace)

    def state_dict(self) -> dict[str, Any]:
        return save_optimizer(self.live)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        load_optimizer(self.live, state)


def step_optimizer(
    optimizer: torch.optim.Optimizer, parameters: list[Tensor], gradients: Iterable[Tensor], lr_scale: float
) -> None:
    """Take one step with these gradients, and leave none behind."""
    rates = [group["lr"] for group in optimizer.param_groups]
    try:
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient
        for group in optimizer.param_groups:
            group["lr"] = group["lr"] * lr_scale
        optimizer.step()
    finally:
        for group, rate in zip(optimizer.param_groups, rates, strict=True):
            group["lr"] = rate
        for parameter in parameters:
            parameter.grad = None


def save_optimizer(optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """Return its state, with the name of its class."""
    return {"kind": type(optimizer).__name__, **optimizer.state_dict()}


def load_optimizer(optimizer: torch.optim.Optimizer, state: dict[str, Any]) -> None:
    """Load what `save_optimizer` returned."""
    if state["kind"] != type(optimizer).__name__:
        raise AdaptationError(f"This state was saved with {state['kind']}: pass the same optimizer= to load it.")
    optimizer.load_state_dict(state)
    for tensor, moments in optimizer.state.items():
        for key, moment in moments.items():
            # Fused optimizers need the parameter's strides, and the saving model may have had others.
            if isinstance(moment, Tensor) and moment.ndim and moment.shape == tensor.shape:
                moments[key] = torch.empty_like(tensor).copy_(moment)


@dataclass(eq=False)
class SharpnessAware(Piece):
    """SAR's step: use the gradient at `θ + ρ g / ‖g‖`, over the samples that the filters keep at both points.

    Args:
        radius: ρ.
    """

    radius: float = 0.05

    requires = ("loss", "optimizer")

    def __post_init__(self) -> None:
        check_range("radius", self.radius)

    def gradients(self, step: Step) -> None:
        if step.gradients is None:
            return
        weights = self.context.weights
        start = {name: tensor.detach().clone() for name, tensor in weights.trained.items()}
        length = self.radius / (torch.nn.utils.get_total_norm(list(step.gradients.values())) + 1e-12)
        try:
            weights.assign({name: start[name] + length * gradient for name, gradient in step.gradients.items()})
            uphill = step.again(weight=step.kept.float())
            uphill.differentiate()
        finally:
            weights.assign(start)
        step.loss, step.gradients = uphill.loss, uphill.gradients
