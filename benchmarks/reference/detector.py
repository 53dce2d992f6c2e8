"""The reference detector."""

from itertools import accumulate

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor, nn
from torchvision.ops import batched_nms

from benchmarks.reference.data import located
from benchmarks.reference.segmenters import named


def _unit(i: int, o: int, size: int, stride: int = 1, *, relu: bool = True) -> list[nn.Module]:
    """Convolution and BatchNorm: depthwise where a spatial kernel keeps the width."""
    conv = nn.Conv2d(i, o, size, stride, size // 2, groups=i if size > 1 and i == o else 1, bias=False)
    return [conv, nn.BatchNorm2d(o), *([nn.ReLU()] if relu else [])]


class _Shuffled(nn.Module):
    def __init__(self, half: int, stride: int) -> None:
        super().__init__()

        def tail() -> list[nn.Module]:
            return [*_unit(half, half, 3, stride, relu=False), *_unit(half, half, 1)]

        self.branch_main = nn.Sequential(*_unit(half, half, 1), *tail())
        self.branch_proj = nn.Sequential(*tail()) if stride == 2 else None

    def forward(self, x: Tensor) -> Tensor:
        kept, x = (x[:, ::2], x[:, 1::2]) if self.branch_proj is None else (self.branch_proj(x), x)
        return torch.cat([kept, self.branch_main(x)], 1)


class CocoFastestDet(nn.Module):
    """Pretrained FastestDet in eval mode, for images stretched to 352 x 352.

    Returns (N, 85, 22, 22), before any activation: objectness, four box terms, 80 class logits.
    """

    def __init__(self) -> None:
        super().__init__()
        self.backbone = named(first_conv=nn.Sequential(*_unit(3, 24, 3, 2)))
        for stage, half, blocks in ((2, 24, 4), (3, 48, 8), (4, 96, 4)):
            chain = nn.Sequential(*(_Shuffled(half, 1 if n else 2) for n in range(blocks)))
            self.backbone.add_module(f"stage{stage}", chain)
        self.SPP = named(
            Conv1x1=nn.Sequential(*_unit(336, 96, 1)),
            **{f"S{n}": nn.Sequential(*(m for _ in range(n) for m in _unit(96, 96, 5))) for n in (1, 2, 3)},
            output=nn.Sequential(*_unit(288, 96, 1, relu=False)),
        )
        self.detect_head = named(conv1x1=nn.Sequential(*_unit(96, 96, 1)))
        for name, n in (("obj", 1), ("reg", 4), ("cls", 80)):
            head = nn.Sequential(*_unit(96, 96, 5), *_unit(96, n, 1, relu=False))
            self.detect_head.add_module(f"{name}_layers", head)
        self.load_state_dict(load_file(located("coco_fastestdet.safetensors")))
        with np.load(located("coco_val.npz")) as file:
            self.category_ids = torch.from_numpy(file["category_ids"])
        self.eval()

    def forward(self, x: Tensor) -> Tensor:
        stem, *stages = self.backbone
        _, fine, mid, coarse = accumulate(stages, lambda y, f: f(y), initial=F.max_pool2d(stem(x.flip(1)), 3, 2, 1))
        reduce, *branches, merge = self.SPP
        x = reduce(torch.cat([F.avg_pool2d(fine, 3, 2, 1), mid, F.interpolate(coarse, scale_factor=2)], 1))
        shared, *heads = self.detect_head
        x = shared(F.relu(x + merge(torch.cat([branch(x) for branch in branches], 1))))
        return torch.cat([head(x) for head in heads], 1)

    def detections(self, output: Tensor, threshold: float = 0.15) -> dict[str, Tensor]:
        """One image's output as xyxy pixel boxes, scores and COCO category ids."""
        rows, columns = output.shape[1:]
        cells = output.detach().cpu().flatten(1).T
        best, labels = cells[:, 5:].softmax(1).max(1)
        scores = cells[:, 0].sigmoid() ** 0.6 * best**0.4
        grid = torch.cartesian_prod(torch.arange(rows), torch.arange(columns)).flip(1)
        centre, half = (grid + cells[:, 1:3].tanh()) / torch.tensor([columns, rows]), cells[:, 3:5].sigmoid() / 2
        boxes = torch.cat([centre - half, centre + half], 1) * 352
        keep = batched_nms(boxes, scores, labels, 0.45)
        keep = keep[scores[keep] > threshold]
        return {"boxes": boxes[keep], "scores": scores[keep], "labels": self.category_ids[labels[keep]]}
