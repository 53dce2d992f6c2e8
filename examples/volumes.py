"""Adapt a 3D segmenter to noisier scans, and draw a slice with the source and adapted masks.

The scans are phantoms made on the spot, with two kinds of blob. The network has InstanceNorm, as most in medicine do.
"""

import argparse

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import Tensor, nn

import ttahooks


def phantoms(count: int, side: int) -> tuple[Tensor, Tensor]:
    """Volumes, (N, 1, D, H, W), and their masks."""
    field = F.interpolate(torch.randn(count, 3, *[side // 8 + 1] * 3), side, mode="trilinear")
    masks = (field + torch.tensor([0.5, 0, 0]).view(3, 1, 1, 1)).argmax(1)
    volumes = torch.tensor([0.2, 0.5, 0.8])[masks].unsqueeze(1)
    return volumes + 0.03 * torch.randn_like(volumes), masks


def train(steps: int = 150) -> nn.Module:
    def unit(inputs: int) -> nn.Module:
        return nn.Sequential(nn.Conv3d(inputs, 8, 3, padding=1), nn.InstanceNorm3d(8, affine=True), nn.ReLU())

    model = nn.Sequential(unit(1), unit(8), nn.Conv3d(8, 3, 1))
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(steps):
        volumes, masks = phantoms(2, 16)
        optimizer.zero_grad()
        F.cross_entropy(model(volumes), masks).backward()
        optimizer.step()
    return model.eval()


def picture(panels: dict[str, Tensor]) -> Figure:
    """The middle slice of each volume."""
    figure = Figure(figsize=(2.5 * len(panels), 2.8), layout="constrained")
    for axis, (title, volume) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
        colours = {"cmap": "gray"} if volume.is_floating_point() else {"vmin": 0, "vmax": 2}
        axis.imshow(volume[len(volume) // 2].numpy(), **colours)
        axis.set_title(title)
        axis.axis("off")
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=8)
    parser.add_argument("--picture", default="volumes.png")
    args = parser.parse_args()

    torch.manual_seed(0)
    model, (clean, masks) = train(), phantoms(args.images, 40)
    noisy = clean + 0.3 * torch.randn_like(clean)
    stream = {"clean": (clean, masks), "noisy": (noisy, masks)}
    print(ttahooks.evaluate(model, ["source", "auto"], stream, batch_size=1))

    panels = {"noisy scan": noisy[-1, 0], "truth": masks[-1], "source": model(noisy[-1:]).argmax(1)[0]}
    with ttahooks.adapt(model):  # The one new line.
        for scan in noisy.split(1):
            panels["adapted"] = model(scan).argmax(1)[0]
    picture(panels).savefig(args.picture)
    print(f"Wrote {args.picture}")


if __name__ == "__main__":
    main()
