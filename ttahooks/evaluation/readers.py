"""Streams from benchmarks in their published layouts, and from your own folders. Nothing is downloaded."""

import random
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import Dataset

from ttahooks.errors import AdaptationError, check_choice
from ttahooks.evaluation.class_names import Classes, parse_classes
from ttahooks.evaluation.datasets import ArrayRows, LabelledFiles, MaskedFiles
from ttahooks.evaluation.images import Transform, to_tensor
from ttahooks.evaluation.listing import entries, images_in, normalize_unicode
from ttahooks.evaluation.masks import detect_mask_encoding

CORRUPTIONS = (
    *("gaussian_noise", "shot_noise", "impulse_noise", "defocus_blur", "glass_blur", "motion_blur", "zoom_blur"),
    *("snow", "frost", "fog", "brightness", "contrast", "elastic_transform", "pixelate", "jpeg_compression"),
)
_CIFAR = "<corruption>.npy, uint8 (5n, H, W, 3), beside labels.npy, (5n,); corruptions= reads only some"
_IMAGENET = "<corruption>/<severity>/<wnid>/*.JPEG; corruptions= reads only some"
_ACDC = "rgb_anon/<condition>/<split>/**/*_rgb_anon.png with gt/<condition>/<split>/**/*_gt_labelTrainIds.png"
_FOLDERS = "<domain>/<class>/<image>, or <domain>/images/<name>.* with <domain>/masks/<name>.png"


def read_cifar_c(
    folder: str | Path, severity: int = 5, *, corruptions: Sequence[str] = CORRUPTIONS, transform: Transform = to_tensor
) -> dict[str, Dataset[Any]]:
    """CIFAR-10-C or CIFAR-100-C, in file order.

    Args:
        folder: Holds `<corruption>.npy` and `labels.npy`.
        severity: From 1 to 5.
        corruptions: Which, in order. By default the standard 15.
        transform: From an RGB PIL image to the model's input. By default a tensor in [0, 1].
    """
    check_choice("severity", severity, range(1, 6))
    root = Path(folder).expanduser()
    labels = _array(root / "labels.npy")
    if labels.ndim != 1 or not len(labels) or len(labels) % 5:
        raise _build_layout_error(root / "labels.npy", f"has shape {labels.shape}", _CIFAR)
    count = len(labels) // 5
    start = count * (severity - 1)
    stream: dict[str, Dataset[Any]] = {}
    for name in _list_names(corruptions):
        path = root / f"{name}.npy"
        images = _array(path)
        if (images.dtype, images.shape[:1], images.shape[3:]) != (np.uint8, labels.shape, (3,)):
            raise _build_layout_error(path, f"is {images.dtype} {images.shape}, for {len(labels)} labels", _CIFAR)
        stream[name] = ArrayRows(_existing(path, _CIFAR), start, labels[start : start + count].tolist(), transform)
    return stream


def read_imagenet_c(
    folder: str | Path,
    severity: int = 5,
    *,
    corruptions: Sequence[str] = CORRUPTIONS,
    classes: Classes | None = None,
    transform: Transform = to_tensor,
    seed: int = 0,
) -> dict[str, Dataset[Any]]:
    """ImageNet-C, shuffled within each corruption.

    Args:
        folder: Holds `<corruption>/<severity>/<wnid>/*.JPEG`.
        severity: From 1 to 5.
        corruptions: Which, in order. By default the standard 15.
        classes: The wnids in the model's order. By default those found, sorted; so pass all 1,000 if your copy
            has only some.
        transform: From an RGB PIL image to the model's input. By default a tensor in [0, 1].
        seed: Of the shuffle.
    """
    check_choice("severity", severity, range(1, 6))
    folders = {name: Path(folder).expanduser() / name / str(severity) for name in _list_names(corruptions)}
    return _by_class(folders, classes, transform, seed, _IMAGENET)


def read_acdc(
    folder: str | Path,
    *,
    conditions: Sequence[str] = ("fog", "night", "rain", "snow"),
    split: str = "train",
    size: tuple[int, int] | None = (540, 960),
    transform: Transform = to_tensor,
) -> dict[str, Dataset[Any]]:
    """ACDC, in the order of the file names, with masks at full resolution.

    Args:
        folder: Holds `rgb_anon` and `gt`.
        conditions: Which, in order.
        split: `"train"`, as in the CoTTA paper, or `"val"`.
        size: The height and width that frames are resized to.
        transform: From an RGB PIL image to the model's input. By default a tensor in [0, 1].
    """
    root = Path(folder).expanduser()
    stream: dict[str, Dataset[Any]] = {}
    for name in _list_names(conditions):
        frames, masks = (root / part / name / split for part in ("rgb_anon", "gt"))
        stream[name] = MaskedFiles(_paired(frames, "_rgb_anon", masks, "_gt_labelTrainIds", _ACDC), size, transform)
    return stream


def read_folders(
    folder: str | Path,
    *,
    domains: Sequence[str] | None = None,
    classes: Classes | None = None,
    transform: Transform = to_tensor,
    seed: int = 0,
) -> dict[str, Dataset[Any]]:
    """Your own data, a folder per domain. Classified images are shuffled; frames with masks stay in order.

    Numbers in names count as numbers. If every mask shows only black and white, white is class 1.

    Args:
        folder: Holds `<domain>/<class>/<image>`, or `<domain>/images/<name>.*` with `<domain>/masks/<name>.png`.
        domains: Which, in order. By default all, sorted.
        classes: The class folders' names in the model's order, or a `label2id` or `id2label` mapping. By default those
            of all domains together, sorted as `ImageFolder` sorts them; `evaluate` then rejects a model that they may
            not line up with.
        transform: From an RGB PIL image to the model's input. By default a tensor in [0, 1].
        seed: Of the shuffle.
    """
    root = Path(folder).expanduser()
    found = _image_folders(root, _FOLDERS)
    folders = {name: found.get(normalize_unicode(name), root / name) for name in _list_names(domains) or found}
    parts = {name: {key.lower(): p for key, p in _folders(path, _FOLDERS).items()} for name, path in folders.items()}
    if not any("images" in inner for inner in parts.values()):
        present = _list_class_names(found.values()) if classes is None else set()
        return _by_class(folders, classes, transform, seed, _FOLDERS, present)
    pairs = {
        name: _paired(
            inner.get("images", folders[name] / "images"), "", inner.get("masks", folders[name] / "masks"), "", _FOLDERS
        )
        for name, inner in parts.items()
    }
    encoding = detect_mask_encoding([mask for domain in pairs.values() for _, mask in domain])
    return {name: MaskedFiles(domain, None, transform, encoding) for name, domain in pairs.items()}


def _list_class_names(domains: Iterable[Path]) -> set[str]:
    directories = [path for domain in domains for path in _folders(domain, _FOLDERS).values()]
    return {normalize_unicode(path.name) for path in directories if any(images_in(path))}


def _list_names(names: Iterable[str] | None) -> list[str]:
    return [] if names is None else [names] if isinstance(names, str) else list(map(str, names))


def _build_layout_error(path: Path, problem: str, layout: str) -> AdaptationError:
    return AdaptationError(f"{path} {problem}. The expected layout is {layout}.")


def _existing(path: Path, layout: str) -> Path:
    """The file or folder, whatever the case of its extension."""
    for candidate in (path, path.with_suffix(path.suffix.upper())):
        if candidate.exists():
            return candidate
    raise _build_layout_error(path, "is missing", layout)


def _array(path: Path) -> np.ndarray:
    try:
        return np.lib.format.open_memmap(_existing(path, _CIFAR), mode="r")
    except (ValueError, OSError) as error:
        raise _build_layout_error(path, f"is not a whole .npy file ({error})", _CIFAR) from error


def _folders(folder: Path, layout: str) -> dict[str, Path]:
    if not folder.is_dir():
        raise _build_layout_error(folder, "is missing or not a folder", layout)
    return {name: path for name, path in entries(folder).items() if path.is_dir()}


def _image_folders(folder: Path, layout: str) -> dict[str, Path]:
    found = {name: path for name, path in _folders(folder, layout).items() if any(images_in(path))}
    if not found:
        raise _build_layout_error(folder, "has no folders with images in it", layout)
    return found


def _by_class(
    folders: dict[str, Path],
    classes: Classes | None,
    transform: Transform,
    seed: int,
    layout: str,
    elsewhere: Collection[str] = (),
) -> dict[str, Dataset[Any]]:
    present = {name: _image_folders(folder, layout) for name, folder in folders.items()}
    order = sorted({*elsewhere, *(name for each in present.values() for name in each)})
    index = {} if classes is None else parse_classes(classes, order)
    is_inferred = not index
    if is_inferred:
        _check_unambiguous_order(order)
    index = index or {name: position for position, name in enumerate(order)}
    stream: dict[str, Dataset[Any]] = {}
    for domain, inner in present.items():
        if unknown := inner.keys() - index.keys():
            raise AdaptationError(f"{inner[min(unknown)]} is not one of classes=: add it there, or move the folder.")
        files = [(path, index[name]) for name, folder in inner.items() for path in images_in(folder)]
        random.Random(seed).shuffle(files)
        paths, labels = map(list, zip(*files, strict=True))
        stream[domain] = LabelledFiles(paths, labels, transform, order if is_inferred else None)
    return stream


def _check_unambiguous_order(order: list[str]) -> None:
    if all(name.isdecimal() for name in order) and order != sorted(order, key=int):
        raise AdaptationError(
            f"The class folders sort as {', '.join(order[:4])} and so on by name, but otherwise by number, and the "
            "model may have been trained either way. Pass classes= with their names in the model's order."
        )


def _paired(frames: Path, frame_ending: str, masks: Path, mask_ending: str, layout: str) -> list[tuple[Path, Path]]:
    def by_key(folder: Path, ending: str) -> dict[str, Path]:
        found: dict[str, Path] = {}
        for path in (path for path in images_in(_existing(folder, layout)) if path.stem.endswith(ending)):
            key = normalize_unicode(str(path.relative_to(folder).with_name(path.stem.removesuffix(ending))))
            if found.setdefault(key, path) != path:
                raise AdaptationError(
                    f"{found[key]} and {path.name} share one name, so they cannot be paired: rename one."
                )
        return found

    images, labels = by_key(frames, frame_ending), by_key(masks, mask_ending)
    if not images:
        raise _build_layout_error(frames, "has no frames", layout)
    if missing := [key for key in images if key not in labels]:
        raise _build_layout_error(masks / f"{missing[0]}{mask_ending}.png", "is missing", layout)
    return [(path, labels[key]) for key, path in images.items()]
