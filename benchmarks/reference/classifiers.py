"""The reference classifiers."""

import timm
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor, nn

from benchmarks.reference.data import located, normalize

VIT_TINY, MOBILENET = "vit_tiny_patch16_224.augreg_in21k_ft_in1k", "mobilenetv3_small_100.lamb_in1k"


class _Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.extra = (outputs - inputs) // 2
        self.conv1 = nn.Conv2d(inputs, outputs, 3, 2 if self.extra else 1, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)

    def forward(self, x: Tensor) -> Tensor:
        skip = F.pad(x[..., ::2, ::2], (0, 0, 0, 0, self.extra, self.extra)) if self.extra else x
        return F.relu(self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x))))) + skip)


class CifarResNet(nn.Module):
    """Pretrained ResNet-20 or -32 in eval mode. With `normalizes=False` the caller normalises."""

    def __init__(self, depth: int = 20, *, normalizes: bool = True) -> None:
        super().__init__()
        self.normalizes = normalizes
        self.conv1 = nn.Conv2d(3, 16, 3, 1, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(16)
        self.layer1, self.layer2, self.layer3 = (
            nn.Sequential(_Block(i, o), *(_Block(o, o) for _ in range((depth - 2) // 6 - 1)))
            for i, o in ((16, 16), (16, 32), (32, 64))
        )
        self.linear = nn.Linear(64, 10)
        self.load_state_dict(load_file(located(f"cifar10_resnet{depth}.safetensors")))
        self.eval()

    def forward(self, x: Tensor) -> Tensor:
        x = F.relu(self.bn1(self.conv1(normalize(x) if self.normalizes else x)))
        return self.linear(self.layer3(self.layer2(self.layer1(x))).mean((2, 3)))


def hub_model(name: str) -> nn.Module:
    """A pretrained timm model in eval mode. Its caller normalises, with `as_input`."""
    return timm.create_model(name, pretrained=True).eval()


def as_input(model: nn.Module, images: Tensor) -> Tensor:
    """The normalisation that a timm model was trained with."""
    mean, std = (images.new_tensor(model.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))
    return (images - mean) / std


def pacs_model() -> nn.Module:
    """ResNet-18 with a head fitted to PACS's photos. Its caller normalises, with `as_input`."""
    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=7)
    model.fc.load_state_dict(load_file(located("pacs_resnet18_head.safetensors")))
    return model.eval()
