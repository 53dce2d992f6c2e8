"""Which corrections a recipe's pieces can apply to a model."""

from typing import Any

from ttahooks.policy.records import SearchSpace
from ttahooks.policy.rules import get_default_blend_weight
from ttahooks.policy.thresholds import CENTERING
from ttahooks.protocol import Capability, Context, Task
from ttahooks.views.filters import Repair


def _classify_output(task: Task) -> Any:
    if task.scores:
        return "maps" if task.dense else "classes"
    return "detections" if task.output == "detections" else "dense" if task.dense else "vectors"


def describe_search_space(context: Context, *, has_pixels: bool, uses_batch_statistics: bool) -> SearchSpace:
    """Return the search space for a call of this stream."""
    task, provided, output = context.task, context.provided, _classify_output(context.task)
    can_blend = context.has_sites and Capability.STREAM_STATISTICS in provided
    can_center = Capability.CENTERING in provided and output == "classes" and task.exclusive and not task.sigmoids
    batch_blend_weight = 0.5 if Capability.BALANCED_STATISTICS in provided else 1.0
    return SearchSpace(
        output,
        Repair.names if has_pixels and Capability.INPUT_FILTER in provided else (),
        can_blend * get_default_blend_weight(len(context.runner.sites.layers), is_dense=task.dense),
        (0.0, CENTERING) if can_center else (0.0,),
        has_reference=can_blend and bool(context.reference and context.reference.sites),
        has_class_features=bool(context.reference and context.reference.features),
        has_running_statistics=bool(context.student.layers),
        may_be_frozen=any(context.stored(name).mean.any() for name in context.student.layers),
        batch_blend_weight=uses_batch_statistics * batch_blend_weight,
    )
