"""Signs that a tensor holds class scores: in the model's own description, and in the values."""

import math

import torch
from torch import Tensor, nn

_HEADS = {"linear", "matmul", "__matmul__", "addmm", "einsum", "conv1d", "conv2d", "conv3d", "add", "stack"}
_HEADS |= {"conv_transpose2d", "conv_transpose3d", "sub", "cat", "masked_fill", "add_", "div_", "mul_", "batch_norm"}


def named_multilabel(model: nn.Module) -> bool:
    """Whether a Hugging Face configuration says that the scores are independent."""
    return getattr(getattr(model, "config", None), "problem_type", None) == "multi_label_classification"


def from_model(model: nn.Module, channels: int) -> tuple[str, bool] | None:
    """What the model says that shows class scores, and whether it shows a softmax too.

    timm's `num_classes` and a default `id2label` do not count: regressors and depth models have them too.
    """
    config, name = getattr(model, "config", None), type(model).__name__
    labels = getattr(config, "id2label", None)
    if getattr(config, "problem_type", None) == "regression" or (labels is not None and channels == 1):
        return None
    if labels and len(labels) == channels and not str(next(iter(labels.values()))).startswith("LABEL_"):
        return "the model's label names", True
    if any(_has_original_head(module, channels) for module in model.modules()):
        return "the model's original head", True
    if any(word in name for word in ("Classif", "Segment", "ForCTC")):
        return f"the name {name}", labels is not None
    if type(model).__module__.startswith("torchvision.models.segmentation") and channels > 1:
        return "torchvision's segmentation models", False
    return None


def _has_original_head(module: nn.Module, channels: int) -> bool:
    config, package = getattr(module, "pretrained_cfg", None), type(module).__module__
    is_timm_head = isinstance(config, dict) and config.get("num_classes") == channels >= 10
    return is_timm_head or (package.startswith("torchvision.models.") and channels == 1000)


def common_share(rows: Tensor) -> float:
    """The variance of the mean over channels, against that of independent channels. A softmax never trains it."""
    return float(rows.mean(1).var() * rows.shape[1] / rows.var(0).mean().clamp(min=1e-12))


def rules_out(rows: Tensor, producer_op: str | None) -> bool:
    """Whether these (samples, channels) cannot be logits: features out of a pool, a norm or an activation."""
    unit = rows.shape[1] > 1 and bool(((rows.norm(dim=1) - 1).abs() < 1e-2).all())
    return unit or (producer_op is not None and producer_op not in _HEADS)


def from_values(rows: Tensor, samples: int) -> str | None:
    """What shows that these (samples, channels) are logits, given that they are worth so many independent samples."""
    channels = rows.shape[1]
    if channels == 1:
        return "the gap around zero" if _has_gap(rows[:, 0], samples) else None
    if ((rows.amin(1) < 0) & (rows.softmax(1).amax(1) > 1.2 / channels)).float().mean() < 0.8 or samples < 4:
        return None
    common = common_share(rows)
    if reason := _find_competition(rows, samples, common):
        return reason
    if channels == 2 and _has_gap(rows[:, 1] - rows[:, 0], samples) and common < 1:
        return "the gap between two channels"
    return None


def _find_competition(rows: Tensor, samples: int, common: float) -> str | None:
    channels, centered = rows.shape[1], rows - rows.mean(1, keepdim=True)
    skewness = float((centered**3).mean(1).div(centered.square().mean(1).clamp(min=1e-12) ** 1.5).mean())
    top = float(rows.softmax(1).amax(1).mean())
    # For independent channels the log of `common` has a deviation of √(2/n), and the skewness one of √(6/Kn).
    is_bound = common < min(0.4, math.exp(-4 * math.sqrt(2 / samples))) or (
        samples >= 32 and common < 0.5 and top > 0.95
    )
    is_skewed = skewness > 4 * math.sqrt(6 / channels / samples) and channels >= 5
    if is_bound and (top > 0.5 + 0.5 / channels or (is_skewed and skewness > 0.15)):
        return "channels that compete"
    is_confident = top > 0.7 or (channels >= 100 and top > 10 / channels)
    return "one channel standing out" if is_skewed and skewness > 0.4 and is_confident else None


def _has_gap(values: Tensor, samples: int) -> bool:
    """A trained sigmoid avoids zero, where a regressor that has both signs has an eighth of its values or more."""
    typical = float(values.abs().median())
    both = min(float((values > 0).float().mean()), float((values < 0).float().mean())) > 0.02
    near = float((values.abs() < typical / 4).float().mean())
    allowed = 0.125 - 2.1 * math.sqrt(0.125 * 0.875 / samples)
    return both and typical > 2 and near <= min(allowed, 0.07)


def encoding(rows: Tensor, producer_op: str | None) -> str:
    """`"softmax"`, `"log_softmax"` or `"sigmoid"` if the values or the last operation show one, or else `""`."""
    if rows.shape[1] > 1 and rows.min() >= 0 and torch.allclose(rows.sum(1), rows.new_ones(()), atol=2e-2):
        return "softmax"
    if rows.shape[1] > 1 and rows.max() <= 0 and torch.allclose(rows.logsumexp(1), rows.new_zeros(()), atol=2e-2):
        return "log_softmax"
    return "sigmoid" if producer_op in ("sigmoid", "sigmoid_") and rows.min() >= 0 and rows.max() <= 1 else ""
