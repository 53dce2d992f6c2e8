"""The forms in which loaders give batches."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from ttahooks import trees
from ttahooks.runtime.inputs import Inputs
from ttahooks.runtime.weights import device_of

IMAGE_KEYS = ("pixel_values", "images", "image")
LABEL_KEYS = ("labels", "label", "target")


def split_batch(batch: Any, model: nn.Module | None = None) -> tuple[Inputs, Any]:
    """The model's arguments and the labels, if any, of a tensor, an `(inputs, labels)` pair or a dict of keywords.

    A dict whose images the `model` does not take by their key, as with MONAI's, gives just those.
    """
    labels = None
    if isinstance(batch, tuple | list):
        batch, labels = batch[0], batch[1] if len(batch) > 1 else None
    if isinstance(batch, Mapping):
        labels = next((batch[key] for key in LABEL_KEYS if key in batch), labels)
        key = next((key for key in IMAGE_KEYS if key in batch), None)
        if key is None or model is None or _takes(model, key):
            return Inputs.find((), {k: value for k, value in batch.items() if k not in LABEL_KEYS}, None, None), labels
        batch = batch[key]
    return Inputs.find((list(batch) if isinstance(batch, tuple) else batch,), {}, None, None), labels


def _takes(model: nn.Module, key: str) -> bool:
    parameters = inspect.signature(model.forward).parameters
    return key in parameters or all(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters.values())


def call_on(model: nn.Module, inputs: Inputs, predict: Callable[..., Any] | None = None) -> Any:
    """Call the model, or have `predict` do so, with the tensors moved to its device."""
    device = device_of(model)
    args, kwargs = trees.tree_map_with_path(lambda _, tensor: tensor.to(device), inputs.tree)
    return predict(model, *args, **kwargs) if predict else model(*args, **kwargs)
