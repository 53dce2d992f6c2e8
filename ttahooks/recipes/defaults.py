"""The settings that most recipes share."""

from dataclasses import dataclass

from ttahooks.pieces.optimization import Method, Optimize, OptimizerFactory
from ttahooks.pieces.selection import ParamSelector, Rule
from ttahooks.protocol import Task
from ttahooks.tools import nearest

ACDC_LR = 7.5e-6


@dataclass(frozen=True)
class Training:
    """The options of every recipe that learns. Whatever is None is left to the recipe.

    `scheduled` tells whether `episodic` or `updates` was given.
    """

    params: ParamSelector | Rule | None = None
    lr: float | None = None
    optimizer: OptimizerFactory | None = None
    scheduled: bool = False

    def selector(self, include: Rule, exclude: Rule | tuple[()] = ()) -> ParamSelector:
        """The caller's selection, or else this one."""
        if self.params is None:
            return ParamSelector(include, exclude=exclude)
        return self.params if isinstance(self.params, ParamSelector) else ParamSelector(self.params)

    def optimize(self, method: Method, lr: float) -> Optimize:
        """The caller's optimiser or learning rate, or else these."""
        if self.optimizer is not None:
            return Optimize(self.lr, optimizer=self.optimizer)
        return Optimize(lr if self.lr is None else self.lr, method=method)

    def published(self, task: Task, imagenet_lr: float = 2.5e-4, imagenet_method: Method = "nesterov") -> Optimize:
        """The papers' optimiser for the nearest of CIFAR, ImageNet and ACDC."""
        if task.dense:
            return self.optimize("adam", ACDC_LR)
        return nearest(task, cifar=self.optimize("adam", 1e-3), imagenet=self.optimize(imagenet_method, imagenet_lr))
