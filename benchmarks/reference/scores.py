"""Scores written independently of `evaluate`'s."""

import torch
from torch import Tensor

from benchmarks.reference.data import CAMVID_VOID, CITYSCAPES_TO_CAMVID


def camvid_miou(cityscapes_ids: Tensor, labels: Tensor) -> float:
    """Mean IoU in percent over the CamVid classes present, from one confusion matrix."""
    scored = labels != CAMVID_VOID
    pairs = labels[scored] * 11 + CITYSCAPES_TO_CAMVID[cityscapes_ids[scored]]
    confusion = torch.bincount(pairs, minlength=121).view(11, 11).double()
    iou = confusion.diag() / (confusion.sum(0) + confusion.sum(1) - confusion.diag())
    return 100 * iou[confusion.sum(1) > 0].mean().item()


def dice(classes: Tensor, masks: Tensor) -> float:
    """Mean Dice in percent over the two foreground classes."""
    pairs = [(classes == c, masks == c) for c in (1, 2)]
    return 100 * sum((2 * (a & b).sum() / (a.sum() + b.sum())).item() for a, b in pairs) / 2


def ap50(detections: list[dict[str, Tensor]], targets: list[dict[str, Tensor]]) -> float:
    """Average precision at an overlap of one half, in percent."""
    from torchmetrics.detection import MeanAveragePrecision

    metric = MeanAveragePrecision(iou_thresholds=[0.5])
    metric.warn_on_many_detections = False
    return 100 * metric(detections, targets)["map_50"].item()
