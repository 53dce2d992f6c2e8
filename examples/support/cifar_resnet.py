"""The CIFAR ResNets of He et al. (2016), laid out to fit the checkpoints of akamaster/pytorch_resnet_cifar10."""

import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.transforms import Normalize


class Residual(nn.Module):
    def __init__(self, width: int, widens: bool) -> None:
        super().__init__()
        self.padding = width // 4 if widens else 0
        self.conv1 = nn.Conv2d(width // (1 + widens), width, 3, 1 + widens, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(width)
        self.conv2 = nn.Conv2d(width, width, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(width)

    def forward(self, features: Tensor) -> Tensor:
        branch = self.bn2(self.conv2(self.bn1(self.conv1(features)).relu()))
        if self.padding:
            features = F.pad(features[:, :, ::2, ::2], [0] * 4 + [self.padding] * 2)
        return (features + branch).relu()


def cifar_resnet(weights: dict[str, Tensor]) -> nn.Module:
    """The network that these weights belong to, taking RGB in [0, 1]."""
    blocks = sum(name.startswith("layer1.") and name.endswith("conv1.weight") for name in weights)
    model = nn.Sequential()
    model.add_module("normalize", Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)))
    model.add_module("conv1", nn.Conv2d(3, 16, 3, padding=1, bias=False))
    model.add_module("bn1", nn.BatchNorm2d(16))
    model.add_module("relu", nn.ReLU())
    for stage, width in enumerate((16, 32, 64), start=1):
        layers = [Residual(width, widens=stage > 1 and block == 0) for block in range(blocks)]
        model.add_module(f"layer{stage}", nn.Sequential(*layers))
    model.add_module("pool", nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten()))
    model.add_module("linear", nn.Linear(64, len(weights["linear.bias"])))
    model.load_state_dict(weights)
    return model
