"""Real images and pretrained models for tests and benchmarks. docs/data.md gives their origins."""

from benchmarks.reference.classifiers import MOBILENET, VIT_TINY, CifarResNet, as_input, hub_model, pacs_model
from benchmarks.reference.data import (
    CAMVID_VOID,
    CITYSCAPES_TO_CAMVID,
    VARIABLE,
    MissingData,
    camvid,
    cifar10_clean,
    cifar10_source,
    cifar10c,
    coco,
    corrupted,
    hippocampus,
    imagenet,
    imagenet_stream,
    located,
    normalize,
    pacs,
)
from benchmarks.reference.detector import CocoFastestDet
from benchmarks.reference.scores import ap50, camvid_miou, dice
from benchmarks.reference.segmenters import CityscapesESPNet, VolumeNet

__all__ = [
    "CAMVID_VOID",
    "CITYSCAPES_TO_CAMVID",
    "MOBILENET",
    "VARIABLE",
    "VIT_TINY",
    "CifarResNet",
    "CityscapesESPNet",
    "CocoFastestDet",
    "MissingData",
    "VolumeNet",
    "ap50",
    "as_input",
    "camvid",
    "camvid_miou",
    "cifar10_clean",
    "cifar10_source",
    "cifar10c",
    "coco",
    "corrupted",
    "dice",
    "hippocampus",
    "hub_model",
    "imagenet",
    "imagenet_stream",
    "located",
    "normalize",
    "pacs",
    "pacs_model",
]
