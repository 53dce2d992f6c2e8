"""The kind that serves each verdict."""

from ttahooks.outputs.base import Kind
from ttahooks.outputs.classification import ClassificationAdapter
from ttahooks.outputs.detection import DetectionAdapter
from ttahooks.outputs.locating import OutputLocator
from ttahooks.outputs.segmentation import SegmentationAdapter
from ttahooks.outputs.sequence import SequenceAdapter
from ttahooks.outputs.task import Task

STRUCTURED = {"detections": DetectionAdapter}
"""The kinds that are known by the structure of the output."""


def kind_of(task: Task, where: OutputLocator) -> Kind:
    """What reads and writes this task's output."""
    if task.scores and task.is_sequence:
        return SequenceAdapter(task, where)
    if task.scores:
        return (SegmentationAdapter if task.dense else ClassificationAdapter)(task, where)
    return STRUCTURED.get(task.output, Kind)(task, where)
