"""An output of unknown meaning, such as a regression, a depth map or an embedding."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from ttahooks import trees
from ttahooks.outputs.locating import OutputLocator
from ttahooks.outputs.task import Task
from ttahooks.runtime.batchnorm import Site


class Kind:
    """How one kind of output is read, judged and written. This base is right for any output: it changes none.

    Attributes:
        judges: Whether `merit` says anything.
        task: The verdict.
        where: Where the caller said that the scores are.
    """

    judges: ClassVar[bool] = False

    def __init__(self, task: Task, where: OutputLocator = None) -> None:
        self.task, self.where = task, where

    @property
    def worth(self) -> int:
        """How many independent samples one input is worth."""
        return 8 if self.task.dense else 1

    def trusts(self, site: Site) -> bool:
        """Whether a layer's stored statistics can be taken to describe the training data."""
        return True

    def read(self, output: Any, size: int) -> Tensor:
        """What pieces see of the output for `size` samples. Here it only shows whether the output is finite."""
        tensors = [tensor.detach() for _, tensor in trees.tensors(output) if tensor.is_floating_point()]
        return sum((tensor.isnan().any() for tensor in tensors), torch.zeros(())).neg().sqrt()

    def write(self, output: Any, logits: Tensor, rows: Tensor | None = None) -> Any:
        """The output with `logits` in it, in the model's own terms. They cover the `rows` of a mask, or all."""
        return output

    def scores(self, logits: Tensor, *, raw: bool = False) -> Tensor:
        """`logits` in the model's own terms, or if `raw` in those of what its last activation takes."""
        return logits

    def native(self, logits: Tensor, like: Tensor, rows: Tensor | None = None, *, raw: bool = False) -> Tensor:
        """`scores` in the shape and precision of the model's tensor `like`."""
        return like

    def aligned(self, logits: Tensor, mirrored: bool) -> Tensor:
        """What was read for a view, in the frame of the original."""
        return logits

    def tally(self, values: Tensor) -> Tensor:
        """A summary of what `read` gave, whose mean over batches `merit` can judge."""
        return values.new_zeros(1)

    def merit(self, tally: Tensor) -> Tensor:
        """How well the model does by its own account, in nats or about so."""
        return tally.new_zeros(())

    def erases(self, tally: Tensor, plain: Tensor, samples: int) -> Tensor:
        """Whether something that the `plain` tally shows, such as a class, is gone from the other."""
        return tally.new_zeros((), dtype=torch.bool)

    def speckle(self, values: Tensor) -> Tensor:
        """From 0 for coherent predictions to 1 for noise, where they have neighbours."""
        return values.new_zeros(())

    def garbled(self, speckle: Tensor, plain: Tensor) -> Tensor:
        """Whether predictions of this `speckle` are amplified noise, where the source's had `plain`."""
        return (speckle > 0.35) & (speckle > 1.5 * plain)
