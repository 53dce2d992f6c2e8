"""How constants that the papers give for 10, 100 and 1,000 classes carry over to any class count."""

import math
from typing import TypeVar

import numpy as np

from ttahooks.outputs.task import Task

T = TypeVar("T")


def interpolated(task: Task, at_10: float, at_100: float, at_1000: float) -> float:
    """Linear in the logarithm of the class count, and constant beyond the ends."""
    return float(np.interp(math.log10(task.classes), [1, 2, 3], [at_10, at_100, at_1000]))


def nearest[T](task: Task, *, cifar: T, imagenet: T) -> T:
    """For choices that cannot be blended: the nearer of 100 and 1,000 classes on a logarithmic scale."""
    return imagenet if math.log10(task.classes) > 2.5 else cifar
