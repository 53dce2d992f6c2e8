"""The class of a snapshot that has corrections: a subclass of the model's, since tracers call the class's `forward`."""

import copy
import zlib
from functools import cache, partial, wraps
from typing import Any, NoReturn

import torch
from torch import nn

from ttahooks.errors import AdaptationError
from ttahooks.runtime.weights import device_of
from ttahooks.snapshots.corrections import Corrections

FILTER_BUFFER = "ttahooks_input_filter"
"""A checksum of the filter. It keeps `state_dict()` from loading into a model that would predict without it."""


@cache
def get_snapshot_class(base: Any) -> type[nn.Module]:
    """Return the subclass of `base` whose `forward` applies the instance's `ttahooks_corrections`."""

    @wraps(base.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self.ttahooks_corrections is None:  # A slice of an nn.Sequential.
            return base.forward(self, *args, **kwargs)
        return self.ttahooks_corrections.run(self, partial(base.forward, self), args, kwargs)

    def reduce(self: nn.Module, _: int) -> tuple[Any, ...]:
        return allocate_snapshot, (base,), self.__getstate__()

    def load_from_state_dict(self: nn.Module, state: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        own, loaded = self._buffers.get(FILTER_BUFFER), state.get(prefix + FILTER_BUFFER)
        if own is not None and loaded is not None and int(own) != int(loaded):
            raise AdaptationError(
                "The state belongs to a snapshot with another input filter: use torch.save(snapshot)."
            )
        base._load_from_state_dict(self, state, prefix, *args, **kwargs)

    namespace: dict[str, Any] = {"__module__": base.__module__, "__qualname__": base.__qualname__}
    namespace |= {"forward": forward, "__reduce_ex__": reduce, "_load_from_state_dict": load_from_state_dict}
    namespace |= {"save_pretrained": _reject_save_pretrained} if hasattr(base, "save_pretrained") else {}
    return type(base.__name__, (base,), namespace | {"ttahooks_corrections": None})


def allocate_snapshot(base: Any) -> nn.Module:
    """Return an empty instance for `pickle` to fill. Saved snapshots refer to this function by name."""
    return object.__new__(get_snapshot_class(base))


def _reject_save_pretrained(*_: Any, **__: Any) -> NoReturn:
    raise AdaptationError(
        "save_pretrained() stores weights alone, and would lose this snapshot's input filter, statistics or correction "
        "of the scores. Use torch.save(snapshot) or torch.export, or adapt with keep=True and save the model itself."
    )


class _Container(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model, self.training = model, False

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.model(*args, **kwargs)


def attach_corrections(model: nn.Module, corrections: Corrections) -> nn.Module:
    """Turn `model`, a private copy, into a snapshot with these corrections."""
    if isinstance(model, torch.fx.GraphModule):  # It generates a class of its own whenever it is copied.
        model = _Container(model)
    corrections = copy.copy(corrections)
    corrections.instance_forward = vars(model).pop("forward", None)
    base: Any = type(model)
    model.__class__ = get_snapshot_class(base)
    vars(model)["ttahooks_corrections"] = corrections
    if corrections.input_filter is not None:
        settings = (
            repr(corrections.input_filter),
            *(getattr(corrections.input_filter, k, None) for k in ("low", "high")),
        )
        model.register_buffer(FILTER_BUFFER, torch.tensor(zlib.crc32(repr(settings).encode()), device=device_of(model)))
    return model
