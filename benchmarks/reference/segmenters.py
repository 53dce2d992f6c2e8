"""The reference segmenters."""

from collections import OrderedDict
from itertools import accumulate

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor, nn

from benchmarks.reference.data import hippocampus, located


def named(**layers: nn.Module) -> nn.Sequential:
    return nn.Sequential(OrderedDict(layers))


def _conv(i: int, o: int, size: int, stride: int = 1, dilation: int = 1) -> dict[str, nn.Module]:
    return {"conv": nn.Conv2d(i, o, size, stride, dilation * (size // 2), dilation, bias=False)}


def _norm_act(channels: int) -> dict[str, nn.Module]:
    return {"bn": nn.BatchNorm2d(channels, eps=1e-3), "act": nn.PReLU(channels)}


def _up() -> nn.Module:
    return nn.ConvTranspose2d(20, 20, 2, 2, bias=False)


class _Pyramid(nn.Module):
    """Reduce, apply five dilated convolutions, and concatenate their running sums."""

    def __init__(self, inputs: int, outputs: int, *, halves: bool = False) -> None:
        super().__init__()
        width = outputs // 5
        self.residual = inputs == outputs
        self.c1 = named(**(_conv(inputs, width, 3, 2) if halves else _conv(inputs, width, 1)))
        self.d1 = named(**_conv(width, outputs - 4 * width, 3))
        self.d2, self.d4, self.d8, self.d16 = (named(**_conv(width, width, 3, 1, d)) for d in (2, 4, 8, 16))
        tail = _norm_act(outputs)
        self.bn, self.act = tail.values() if halves else (named(**tail), nn.Identity())

    def forward(self, x: Tensor) -> Tensor:
        reduced = self.c1(x)
        sums = accumulate(conv(reduced) for conv in (self.d2, self.d4, self.d8, self.d16))
        y = torch.cat([self.d1(reduced), *sums], 1)
        return self.act(self.bn(y + x if self.residual else y))


class CityscapesESPNet(nn.Module):
    """Pretrained ESPNet in eval mode: 19 Cityscapes classes at input size; sides a multiple of 8."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.ModuleDict(
            {
                "level1": named(**_conv(3, 16, 3, 2), **_norm_act(16)),
                "b1": named(**_norm_act(19)),
                "level2_0": _Pyramid(19, 64, halves=True),
                "level2": nn.Sequential(*(_Pyramid(64, 64) for _ in range(2))),
                "b2": named(**_norm_act(131)),
                "level3_0": _Pyramid(131, 128, halves=True),
                "level3": nn.Sequential(*(_Pyramid(128, 128) for _ in range(8))),
                "b3": named(**_norm_act(256)),
                "classifier": named(**_conv(256, 20, 1)),
            }
        )
        self.br = nn.BatchNorm2d(20, eps=1e-3)
        self.up_l3 = nn.Sequential(_up())
        self.level3_C = named(**_conv(131, 20, 1))
        self.combine_l2_l3 = nn.Sequential(named(**_norm_act(40)), _Pyramid(40, 20))
        self.up_l2 = nn.Sequential(_up(), named(**_norm_act(20)))
        self.conv = named(**_conv(36, 20, 3), **_norm_act(20))
        self.classifier = _up()
        self.load_state_dict(load_file(located("cityscapes_espnet_p2q8.safetensors")))
        self.eval()

    def forward(self, x: Tensor) -> Tensor:
        mean = x.new_tensor((72.392, 82.909, 73.158)).view(3, 1, 1)
        std = x.new_tensor((45.319, 46.153, 44.915)).view(3, 1, 1)
        x = (255 * x.flip(1) - mean) / std / 255
        half = F.avg_pool2d(x, 3, 2, 1)
        e = self.encoder
        stem = e["level1"](x)
        mid = e["level2_0"](e["b1"](torch.cat([stem, half], 1)))
        mid = e["b2"](torch.cat([e["level2"](mid), mid, F.avg_pool2d(half, 3, 2, 1)], 1))
        deep = e["level3_0"](mid)
        deep = e["classifier"](e["b3"](torch.cat([deep, e["level3"](deep)], 1)))
        y = self.combine_l2_l3(torch.cat([self.level3_C(mid), self.up_l3(self.br(deep))], 1))
        return self.classifier(self.conv(torch.cat([self.up_l2(y), stem], 1)))[:, :19]


class VolumeNet(nn.Module):
    """A small 3D U-Net with InstanceNorm, trained on the first 40 `hippocampus` volumes in about 15 seconds."""

    def __init__(self) -> None:
        def unit(i: int, o: int, stride: int = 1) -> nn.Module:
            return nn.Sequential(nn.Conv3d(i, o, 3, stride, 1), nn.InstanceNorm3d(o), nn.ReLU())

        super().__init__()
        torch.manual_seed(0)
        self.down, self.deep = unit(1, 8, 2), nn.Sequential(unit(8, 16, 2), unit(16, 16), unit(16, 16))
        self.up = nn.Sequential(unit(24, 8), nn.Conv3d(8, 3, 1))
        (volumes, masks), optimizer = hippocampus(), torch.optim.Adam(self.parameters(), 1e-2)
        with torch.enable_grad():
            for rows in torch.randint(40, (300, 2)):
                F.cross_entropy(self(volumes[rows]), masks[rows]).backward()
                optimizer.step()
                optimizer.zero_grad()
        self.eval()

    def forward(self, x: Tensor) -> Tensor:
        near = self.down(x)
        both = torch.cat([near, F.interpolate(self.deep(near), scale_factor=2)], 1)
        return F.interpolate(self.up(both), scale_factor=2, mode="trilinear")
