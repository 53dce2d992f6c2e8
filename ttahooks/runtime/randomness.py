"""Random streams that never touch the global generators, which other threads may be using."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode


def derive_seed(*parts: object) -> int:
    """A seed that depends on `parts` alone, so that a counter is all the random state there is to save."""
    return random.Random(repr(parts)).getrandbits(63)


@cache
def _find_generator_overload(operator: Any) -> tuple[Any, int] | None:
    """Return the overload that takes the operator's arguments and a generator, and the generator's position."""
    if torch.Tag.nondeterministic_seeded not in operator.tags:
        return None
    expected = [(each.name, str(each.type)) for each in operator._schema.arguments if each.name != "generator"]
    for overload in (getattr(operator.overloadpacket, name) for name in operator.overloadpacket.overloads()):
        names = [each.name for each in overload._schema.arguments]
        others = [(each.name, str(each.type)) for each in overload._schema.arguments if each.name != "generator"]
        if "generator" in names and others == expected:
            return overload, names.index("generator")
    return None


class LocalGenerators(TorchDispatchMode):
    """Supplies generators of its own to torch's random operators, in the current thread only.

    Attributes:
        generators: One for each device on which something was drawn, all started from the same seed.
    """

    supports_higher_order_operators = True

    def __init__(self, seed: int) -> None:
        super().__init__()
        self.seed = seed
        self.generators: dict[torch.device, torch.Generator] = {}

    def _get_generator(self, args: Any, kwargs: dict[str, Any]) -> torch.Generator:
        device = kwargs.get("device") or next((arg.device for arg in args if isinstance(arg, Tensor)), "cpu")
        device = torch.empty(0, device=device).device  # With its index.
        if device not in self.generators:
            self.generators[device] = torch.Generator(device).manual_seed(self.seed)
        return self.generators[device]

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if operator is torch.ops.aten.native_dropout.default and args[2] is not False and 0 < args[1] < 1:
            # The fused kernel takes no generator.
            mask = torch.empty_like(args[0]).bernoulli_(1 - args[1], generator=self._get_generator(args, kwargs))
            return args[0] * mask / (1 - args[1]), mask.bool()
        found = _find_generator_overload(operator) if isinstance(operator, torch._ops.OpOverload) else None
        if found is None or any(isinstance(value, torch.Generator) for value in (*args, *kwargs.values())):
            return operator(*args, **kwargs)
        if operator.overloadpacket is torch.ops.aten.rrelu_with_noise and not (len(args) > 4 and args[4]):
            return operator(*args, **kwargs)  # It draws only in training mode.
        overload, position = found
        return overload(*args[:position], **kwargs | {"generator": self._get_generator(args, kwargs)})


@contextmanager
def borrowed_generators(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed torch's random draws in this thread, on every device, for code that takes no generator, such as kornia's.

    The global generators are neither read nor changed. Draws from `random` and `numpy.random` are not seeded.
    """
    with LocalGenerators(seed):
        yield
