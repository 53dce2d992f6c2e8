"""A look into autograd's graph."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor


def graph_nodes(tensor: Tensor) -> Iterator[Any]:
    """Every node that the tensor depends on. A leaf's node has the leaf as its `variable`."""
    pending: list[Any] = [tensor.grad_fn]
    seen = {None}
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            pending += [parent for parent, _ in node.next_functions]
            yield node
