"""Helpers for writing pieces. The built-in pieces use nothing else than these and the names in `ttahooks`."""

from ttahooks.errors import check_choice, check_count, check_range
from ttahooks.estimators.scores import center_logits
from ttahooks.outputs.classification import confidence, cross_entropy, entropy
from ttahooks.outputs.scaling import interpolated, nearest
from ttahooks.runtime.batches import split_batch
from ttahooks.runtime.norm_layers import statistics_layers
from ttahooks.runtime.randomness import borrowed_generators
from ttahooks.runtime.structure import parameter_group
from ttahooks.views.augmentation import Augment, check_augment
from ttahooks.views.dense import resized
from ttahooks.views.filters import Repair, get_repair
from ttahooks.views.sampling import altered, averaged, fixed_views
from ttahooks.views.sets import DrawnViews

__all__ = [
    "Augment",
    "DrawnViews",
    "Repair",
    "altered",
    "averaged",
    "borrowed_generators",
    "center_logits",
    "check_augment",
    "check_choice",
    "check_count",
    "check_range",
    "confidence",
    "cross_entropy",
    "entropy",
    "fixed_views",
    "get_repair",
    "interpolated",
    "nearest",
    "parameter_group",
    "resized",
    "split_batch",
    "statistics_layers",
]
