"""A stream from a folder, in whichever known layout it is."""

import re
from pathlib import Path

import numpy as np
from PIL import Image
from torch.utils.data import Dataset

import ttahooks

HELP = (
    "CIFAR-10/100-C, ImageNet-C or ACDC as published; <domain>/<class>/<image>; <domain>/images with <domain>/masks; "
    "or an .npz of images and labels per domain"
)


class Archive(Dataset):
    """An .npz file with uint8 `images`, (N, H, W, 3), and `labels`."""

    def __init__(self, path: Path, transform) -> None:
        with np.load(path) as archive:
            self.images, self.targets = archive["images"], archive["labels"].tolist()
        self.transform = transform

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, index: int):
        return self.transform(Image.fromarray(self.images[index])), self.targets[index]


def read_stream(folder: Path, transform, domains: list[str] | None = None, severity: int = 5) -> dict[str, Dataset]:
    folder = folder / "cifar10c" if (folder / "cifar10c").is_dir() else folder
    if (folder / "rgb_anon").is_dir():
        return ttahooks.read_acdc(folder, transform=transform, **({"conditions": domains} if domains else {}))
    some = {"corruptions": domains} if domains else {}
    if any(folder.glob("*.[nN][pP][yY]")):
        return ttahooks.read_cifar_c(folder, severity, transform=transform, **some)
    if archives := {re.sub(r"^\d+_", "", path.stem): path for path in sorted(folder.glob("[!.]*.npz"))}:
        if unknown := set(domains or ()) - set(archives):
            raise SystemExit(f"{folder} has no {min(unknown)}.npz. Its domains are {', '.join(archives)}.")
        return {name: Archive(archives[name], transform) for name in domains or archives}
    # A copy with only some of ImageNet's classes must still get the model's indices.
    wnids = {"classes": _imagenet_classes()} if any(folder.glob("*/n0[1-9]??????")) else {}
    if any(folder.glob("*/[1-5]/n????????")):
        return ttahooks.read_imagenet_c(folder, severity, classes=_imagenet_classes(), transform=transform, **some)
    return ttahooks.read_folders(folder, domains=domains, transform=transform, **wnids)


def _imagenet_classes() -> list[str]:
    from timm.data import ImageNetInfo

    return ImageNetInfo().label_names()
