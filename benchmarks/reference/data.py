"""The reference images, as float32 in [0, 1] with the channels first."""

import io
import os
import tempfile
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from ttahooks.evaluation.readers import CORRUPTIONS

VARIABLE = "TTAHOOKS_DATA"
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
CAMVID_VOID = 11
CITYSCAPES_TO_CAMVID = torch.tensor([3, 4, 1, 1, 7, 2, 6, 6, 5, 5, 0, 9, 10, 8, 8, 8, 8, 10, 10])

Labelled = tuple[Tensor, Tensor]


class MissingData(FileNotFoundError):
    """Tests that meet it skip."""


def located(name: str) -> Path:
    """A file of the data folder."""
    folder = os.environ.get(VARIABLE)
    if not folder or not (Path(folder) / name).exists():
        raise MissingData(f"needs {name} from the reference data: set {VARIABLE} to its folder (docs/data.md)")
    return Path(folder) / name


def floats(images: np.ndarray) -> Tensor:
    return torch.from_numpy(images).permute(0, 3, 1, 2).contiguous().float() / 255


def _arrays(path: Path) -> Labelled:
    with np.load(path) as file:
        return floats(file["images"]), torch.from_numpy(file["labels"])


def decoded(path: Path, key: str, count: int | None, mode: str | None = None) -> np.ndarray:
    with np.load(path) as file:
        blobs = np.split(file[key], file[f"{key}_end"][:-1])[:count]
    images = [Image.open(io.BytesIO(blob.tobytes())) for blob in blobs]
    return np.stack([np.array(image.convert(mode) if mode else image) for image in images])


def cifar10c() -> dict[str, Labelled]:
    """The 15 corruptions at severity 5 in the standard order, 2,000 shuffled images each."""
    return {path.stem[3:]: _arrays(path) for path in sorted(located("cifar10c").glob("*.npz"))}


def cifar10_clean() -> Labelled:
    """3,000 uncorrupted test images."""
    return _arrays(located("cifar10_clean.npz"))


def cifar10_source() -> Labelled:
    """1,000 training images, for calibration."""
    return _arrays(located("cifar10_source.npz"))


def imagenet(count: int | None = None) -> Labelled:
    """Up to 512 validation images, 224 x 224."""
    path = located("imagenet_val.npz")
    return floats(decoded(path, "images", count, "RGB")), torch.from_numpy(np.load(path)["labels"][:count])


def camvid(condition: str, count: int | None = None) -> Labelled:
    """Driving frames in time order, 360 x 480: 100 for "day", 124 for "dusk"."""
    path = located(f"camvid_{condition}.npz")
    labels = torch.from_numpy(decoded(path, "labels", count)).long()
    return floats(decoded(path, "images", count, "RGB")), labels


def normalize(images: Tensor) -> Tensor:
    """ImageNet normalisation, which the CIFAR ResNets and the timm ResNets expect."""
    return (images - images.new_tensor(MEAN).view(3, 1, 1)) / images.new_tensor(STD).view(3, 1, 1)


def corrupted(images: Tensor, name: str, severity: int) -> Tensor:
    """ImageNet-C's generator, and its JPEG compression. A few corruptions cannot be seeded."""
    from imagecorruptions import corrupt

    np.random.seed(severity)
    results = []
    for image in (images.permute(0, 2, 3, 1) * 255).round().byte().numpy():
        file = io.BytesIO()
        Image.fromarray(np.uint8(corrupt(image, corruption_name=name, severity=severity))).save(
            file, "JPEG", quality=85
        )
        results.append(np.array(Image.open(file)))
    return floats(np.stack(results))


def imagenet_stream(severity: int = 5, count: int = 128) -> dict[str, Labelled]:
    """The 15 corruptions, each on the next `count` of the 512 images. Made once, and kept in the temporary folder."""
    cache = Path(tempfile.gettempdir()) / f"imagenet-stream-{severity}-{count}.pt"
    if not cache.exists():
        images, labels = imagenet()
        rows = (torch.arange(count * len(CORRUPTIONS)) % len(labels)).split(count)
        made = [(corrupted(images[r], name, severity), labels[r]) for name, r in zip(CORRUPTIONS, rows, strict=True)]
        torch.save([((x * 255).round().byte(), y) for x, y in made], cache)
    return {name: (x.float() / 255, y) for name, (x, y) in zip(CORRUPTIONS, torch.load(cache), strict=True)}


def pacs(domain: str, count: int | None = None) -> Labelled:
    """Up to 490 shuffled images of seven equally frequent classes: "art_painting" or "cartoon"."""
    path = located(f"pacs_{domain}.npz")
    return floats(decoded(path, "images", count, "RGB")), torch.from_numpy(np.load(path)["labels"][:count])


def hippocampus() -> Labelled:
    """60 MRI crops, (N, 1, 40, 56, 40), with masks of three classes."""

    def fit(flat: np.ndarray, shape: np.ndarray) -> Tensor:
        gaps = [want - int(have) for want, have in zip((40, 56, 40), shape, strict=True)][::-1]
        return F.pad(torch.from_numpy(flat.reshape(shape)), [n for gap in gaps for n in (gap // 2, gap - gap // 2)])

    with np.load(located("hippocampus.npz")) as file:
        ends, shapes = file["images_end"][:-1], file["shapes"]
        images, masks = (torch.stack([*map(fit, np.split(file[key], ends), shapes)]) for key in ("images", "labels"))
    return images[:, None].float() / 255, masks.long()


def coco(count: int | None = None) -> tuple[Tensor, list[dict[str, Tensor]]]:
    """Up to 158 validation images stretched to 352 x 352, with xyxy boxes at that size and COCO's category ids."""
    with np.load(located("coco_val.npz")) as file:
        blobs = np.split(file["images"], file["images_end"][:-1])[:count]
        keys, ends = ("boxes", "labels", "iscrowd"), file["boxes_end"][:-1]
        rows = zip(*(np.split(file[key], ends)[:count] for key in keys), strict=True)
        targets = [dict(zip(keys, map(torch.from_numpy, row), strict=True)) for row in rows]
    images = [Image.open(io.BytesIO(blob.tobytes())).convert("RGB") for blob in blobs]
    for image, target in zip(images, targets, strict=True):
        target["boxes"] = target["boxes"] * 352 / torch.tensor(image.size * 2)
    return floats(np.stack([np.array(image.resize((352, 352), Image.BILINEAR)) for image in images])), targets
