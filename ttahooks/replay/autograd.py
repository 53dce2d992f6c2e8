"""The node that stands for a replayed pass in autograd's graph."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ttahooks import trees
from ttahooks.replay.graph import DifferentiableGraph


@dataclass(eq=False)
class ReplayedPass:
    """A forward replay whose backward pass may follow. Its owner keeps it alive until the end of the call.

    Attributes:
        graph: What was replayed.
        parameters: The leaves that it depends on.
        run_eagerly: Repeats the forward pass without the graph.
        has_activations: Whether the graph's memory still holds what its backward pass needs.
    """

    graph: DifferentiableGraph
    parameters: Sequence[Tensor]
    run_eagerly: Callable[[], Any]
    has_activations: bool = True

    def attach(self, outputs: Sequence[Tensor]) -> list[Tensor]:
        """Return the replay's `outputs`, with the differentiable one connected to the parameters."""
        outputs, index = list(outputs), self.graph.output_index
        outputs[index] = _ReplayFunction.apply(self, [outputs[index]], *self.parameters)
        return outputs

    def compute_gradients(self, cotangent: Tensor) -> Sequence[Tensor | None]:
        """Replay the backward pass. A second one, or one that must be differentiable itself, runs eagerly."""
        create_graph = torch.is_grad_enabled()
        if self.has_activations and not create_graph:
            self.has_activations = False
            return self.graph.replay_backward(cotangent)
        with torch.enable_grad():
            output = trees.flatten(self.run_eagerly())[0][self.graph.output_index]
        return torch.autograd.grad(output, self.parameters, cotangent, create_graph=create_graph, allow_unused=True)


class _ReplayFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, replayed_pass: ReplayedPass, outputs: list[Tensor], *_: Tensor) -> Tensor:
        # A strong reference would close a cycle through the output, which the garbage collector cannot see.
        ctx.replayed_pass = weakref.proxy(replayed_pass)
        return outputs[0]

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.replayed_pass.compute_gradients(cotangent)
