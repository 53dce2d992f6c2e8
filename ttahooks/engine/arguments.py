"""Checks of the arguments that `adapt` and `attach` share."""

from typing import Any

import torch

from ttahooks.errors import AdaptationError, check_choice, check_count
from ttahooks.estimators.reference import Reference


def check_arguments(seed: Any, normalize: Any, inputs: Any, logits: Any, output: Any, **flags: Any) -> None:
    """Raise `AdaptationError` for a value that cannot be meant."""
    check_count("seed", seed, 0)
    check_choice("output", output, ["logits", "probabilities", "other", None])
    for name, flag in flags.items():
        check_choice(f"value of {name}:", flag, [False, True])
    if output == "other" and flags["multilabel"]:
        raise AdaptationError("multilabel=True says that there are class scores, and output='other' not: drop one.")
    for name, where in (("inputs", inputs), ("logits", logits)):
        if not (where is None or isinstance(where, int | str) or callable(where)):
            raise AdaptationError(f"{name}={where!r} points nowhere: pass a position, a name or a function.")
    if normalize is not None and not _is_normalization(normalize):
        raise AdaptationError(f"normalize={normalize!r} is out of range: pass (mean, std), with every std above 0.")


def check_reference(reference: Any) -> None:
    """Require None or a `Reference`."""
    if not (reference is None or isinstance(reference, Reference)):
        raise AdaptationError(
            f"reference= got a {type(reference).__name__}: pass what ttahooks.fit_reference(model, data) returned, or "
            "for a saved one ttahooks.Reference.from_state_dict(state)."
        )


def _is_normalization(normalize: Any) -> bool:
    try:
        mean, std = (torch.as_tensor(values) for values in normalize)
    except (TypeError, ValueError, RuntimeError):
        return False
    return bool(mean.isfinite().all() and std.isfinite().all() and (std > 0).all())
