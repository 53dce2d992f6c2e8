"""The views that suit a task."""

from collections.abc import Iterator

from ttahooks.errors import AdaptationError
from ttahooks.protocol import Network, Step, Task, View
from ttahooks.views import dense, inversion
from ttahooks.views.augmentation import Augment
from ttahooks.views.sampling import random_views


class DrawnViews:
    """Random views of whole images, or scaled and mirrored ones that are mapped back to a dense output's frame.

    Args:
        task: The verdict on the output.
        count: How many: by default 32, or 14 if dense. The first dense one is the batch itself.
        augment: A kornia pipeline, or a function of a batch in [0, 1], in place of the default views.
    """

    def __init__(self, task: Task, count: int | None = None, augment: Augment | None = None) -> None:
        has_maps = self.has_maps = task.dense and not task.is_sequence
        self.scaled = dense.ScaledViews() if has_maps and augment is None else None
        self.count = count or (2 * len(dense.SCALES) if task.dense else 32)
        self.augment = inversion.copy_invertible(augment) if has_maps and augment is not None else augment
        if self.scaled and self.count > len(self.scaled.views):
            raise AdaptationError(f"views={count} is out of range: dense outputs have 14, unless augment= is given.")

    def __call__(self, step: Step, network: Network) -> Iterator[View]:
        if self.scaled:
            return self.scaled(step, network, self.count)
        if self.has_maps and self.augment is not None:
            return inversion.augmented_views(step, network, self.count, self.augment)
        return random_views(step, network, self.count, self.augment)
