"""A checksum of nested tensors and plain values."""

import hashlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor


def compute_digest(tree: Any) -> str:
    """A hash of nested values that ignores devices and strides."""
    sha = hashlib.sha256()

    def add(value: Any) -> None:
        if isinstance(value, Tensor):
            sha.update(f"{value.dtype}{list(value.shape)}".encode())
            flat = torch.empty(value.shape, dtype=value.dtype).copy_(value.detach()).view(-1)
            sha.update(flat.view(torch.uint8).numpy().data)
        elif isinstance(value, Mapping | list | tuple):
            for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
                sha.update(f"{key}:".encode())
                add(item)
        else:
            sha.update(repr(value).encode())

    add(tree)
    return sha.hexdigest()
