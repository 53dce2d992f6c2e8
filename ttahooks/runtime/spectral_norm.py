"""Spectral normalization for other weights than those that the model's own singular vectors follow."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.parametrizations import _SpectralNorm
from torch.nn.utils.parametrize import ParametrizationList
from torch.nn.utils.spectral_norm import SpectralNorm

POWER_ITERATIONS = 30


def _list_normalized_weights(model: nn.Module) -> list[tuple[str, str, str, Any]]:
    """Return the names of each normalized weight and of its vectors u and v, and the function that reshapes it."""
    found = []
    for name, module in model.named_modules():
        prefix = f"{name}." if name else ""
        if isinstance(module, ParametrizationList) and isinstance(first := module[0], _SpectralNorm):
            found.append((f"{prefix}original", f"{prefix}0._u", f"{prefix}0._v", first._reshape_weight_to_matrix))
        for hook in (hook for hook in module._forward_pre_hooks.values() if isinstance(hook, SpectralNorm)):
            stem = prefix + hook.name
            found.append((f"{stem}_orig", f"{stem}_u", f"{stem}_v", hook.reshape_weight_to_matrix))
    return found


@torch.no_grad()
def compute_singular_vectors(
    model: nn.Module, tensors: Mapping[str, Tensor], weights: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """Return the buffers u and v, by name, that suit `weights`. The model's own are among its `tensors`."""
    vectors: dict[str, Tensor] = {}
    for weight_name, u_name, v_name, reshape in _list_normalized_weights(model):
        if weight_name in weights and u_name in tensors:
            matrix = reshape(weights[weight_name])
            u = tensors[u_name].to(matrix)
            for _ in range(POWER_ITERATIONS):
                v = F.normalize(matrix.mH @ u, dim=0)
                u = F.normalize(matrix @ v, dim=0)
            vectors |= {u_name: u, v_name: v}
    return vectors
