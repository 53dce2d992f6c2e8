"""The model with one set of weights."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor, nn

from ttahooks.runtime.copying import create_view


@dataclass(eq=False)
class Network:
    """The student, or the same model with other weights, such as the teacher. No module is copied to run it.

    Attributes:
        name: The label of its passes.
        model: The caller's model. It holds `weights` only while this network runs.
        weights: The parameters that differ from the model's own, by name.
        layers: Its BatchNorm layers by name.
    """

    name: str
    model: nn.Module
    weights: Mapping[str, Tensor]
    layers: Mapping[str, nn.Module]

    @property
    def module(self) -> nn.Module:
        """A module whose parameters are this network's. It shares its other tensors and its hooks with `model`."""
        return create_view(self.model, self.weights) if self.weights else self.model

    def copy(self, name: str, tensors: Mapping[str, Tensor]) -> Network:
        """A network that runs with `tensors`, whatever they hold at the time."""
        return Network(name, self.model, tensors, self.layers)
