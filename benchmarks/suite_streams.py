"""The shift suite's 174 streams: 8 models, their clean, real and synthetic domains, and five label distributions."""

import math
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torchvision.transforms.v2 import functional as T

from benchmarks.reference.suite_models import TRANSFER_IMAGE_SIZE, load_domain, load_model

STREAM_LENGTH, RUN_LENGTH = 384, 24


def _add_noise(images: Tensor, sigma: float) -> Tensor:
    return images + sigma * math.sqrt(images.shape[-1] / 32) * torch.randn_like(images)


def _apply_blur(images: Tensor, sigma: float) -> Tensor:
    sigma *= math.sqrt(images.shape[-1] / 32)
    return T.gaussian_blur(images, 2 * math.ceil(2 * sigma) + 1, sigma)


def _apply_vignette(images: Tensor) -> Tensor:
    squares = torch.linspace(-1, 1, images.shape[-1]).square()
    return images * (1 - 0.45 * (squares[:, None] + squares))


def _apply_color_cast(images: Tensor) -> Tensor:
    gain, offset = torch.tensor([[0.25, 0.75, 0.8], [0.0, 0.12, 0.2]]).view(2, 3, 1, 1)
    return images * gain + offset


SHIFTS: dict[str, Callable[[Tensor], Tensor]] = {
    "blur": lambda images: _apply_blur(images, 0.5),
    "low_light": lambda images: _add_noise(0.25 * images**1.8, 0.008),
    "grayscale": lambda images: T.rgb_to_grayscale(images, 3),
    "row_noise": lambda images: images + 0.08 * torch.randn(len(images), 1, images.shape[2], 1),
    "overexposure": lambda images: 2.2 * images,
    "haze": lambda images: _add_noise(0.4 * _apply_blur(images, 0.8) + 0.3, 0.012),
    "vignette": _apply_vignette,
    "color_cast": _apply_color_cast,
    "jpeg": lambda images: T.jpeg((255 * images).round().byte(), 1600 // images.shape[-1]) / 255,
    "noise": lambda images: _add_noise(images, 0.06),
    "gamma": lambda images: images**0.35,
    "bgr": lambda images: images.flip(1),
}

CLASS_WEIGHTS: dict[str, Callable[[int], Tensor]] = {
    "long_tail": lambda count: torch.logspace(0, -2, count),
    "dominant": lambda count: torch.tensor([0.85] + [0.15 / (count - 1)] * (count - 1)),
    "subset": lambda count: (torch.arange(count) < max(3, count // 10)).float(),
    "runs": torch.ones,
}


class ModelCase(NamedTuple):
    """A model, its clean test data from `first_clean_index` on, and the domains that it is evaluated on."""

    model_name: str
    image_size: int
    clean_domain: str
    first_clean_index: int
    source_domain: str
    real_domains: tuple[str, ...]
    synthetic_shift_count: int


_PACS, _DIGITS = ("pacs_art_painting", "pacs_cartoon", "pacs_sketch"), ("digits_usps", "digits_mnist_m")
MODEL_CASES = {
    "cifar10": ModelCase("cifar10_resnet20", 32, "cifar10_clean", 0, "cifar10_source", ("cifake",), 8),
    "cifar100": ModelCase("cifar100_resnet32", 32, "cifar100_clean", 0, "cifar100_source", (), 4),
    "svhn": ModelCase("svhn_batchnorm", 32, "digits_svhn", 0, "digits_svhn_source", ("digits_mnist", *_DIGITS), 5),
    "svhn-groupnorm": ModelCase(
        "svhn_groupnorm", 32, "digits_svhn", 0, "digits_svhn_source", ("digits_mnist", *_DIGITS), 5
    ),
    "mnist": ModelCase("mnist_batchnorm", 32, "digits_mnist", 8000, "digits_mnist", ("digits_svhn", *_DIGITS), 2),
    "pacs-tuned": ModelCase("pacs_tuned_mobilenet", TRANSFER_IMAGE_SIZE, "pacs_photo", 290, "pacs_photo", _PACS, 3),
    "pacs-vit": ModelCase("pacs_frozen_vit", TRANSFER_IMAGE_SIZE, "pacs_photo", 290, "pacs_photo", _PACS, 2),
    "office-frozen": ModelCase(
        "office_frozen_mobilenet",
        TRANSFER_IMAGE_SIZE,
        "office_amazon",
        300,
        "office_amazon",
        ("office_caltech", "office_webcam"),
        3,
    ),
}


@dataclass(frozen=True)
class SuiteStream:
    """`indices` identify the images, which an imbalanced stream draws with replacement."""

    name: str
    model: nn.Module
    images: Tensor
    labels: Tensor
    indices: Tensor
    batch_size: int


def _sample_indices(labels: Tensor, class_count: int, distribution: str) -> Tensor:
    if distribution == "iid":
        return torch.randperm(len(labels))[:STREAM_LENGTH]
    weights = CLASS_WEIGHTS[distribution](class_count)[torch.randperm(class_count)]
    weights /= labels.bincount(minlength=class_count).clamp(min=1)
    indices = torch.multinomial(weights[labels], STREAM_LENGTH, replacement=True)
    if distribution != "runs":
        return indices
    runs = indices[labels[indices].argsort(stable=True)].view(-1, RUN_LENGTH)
    return runs[torch.randperm(len(runs))].flatten()


def _build_stream(name: str, seed: int) -> SuiteStream:
    case_name, shift_type, domain, distribution, batch_size = name.split()
    case = MODEL_CASES[case_name]
    model = load_model(case.model_name)
    images, labels = (each[case.first_clean_index :] for each in load_domain(case.clean_domain, case.image_size))
    class_count = int(labels.max()) + 1
    if shift_type == "real":
        images, labels = load_domain(domain, case.image_size)
    torch.manual_seed(zlib.crc32(name.encode()) + seed)
    indices = _sample_indices(labels, class_count, distribution)
    images = images[indices]
    if shift_type == "synthetic":
        images = (255 * SHIFTS[domain](images).clamp(0, 1)).round() / 255
    return SuiteStream(name, model, images, labels[indices], indices, int(batch_size.removeprefix("batch")))


def load_source_data(case_name: str) -> tuple[Tensor, Tensor]:
    """Return up to 1,000 of the images that a model was trained on, with their labels."""
    case = MODEL_CASES[case_name]
    images, labels = load_domain(case.source_domain, case.image_size)
    count = min(1000, case.first_clean_index or 1000)
    return images[:count], labels[:count]


def list_stream_names(seed: int) -> Iterator[str]:
    """Yield three streams for each domain. Shifts, distributions and batch sizes rotate, from an offset of `seed`."""
    shifts, distributions, index = islice(cycle(SHIFTS), seed, None), list(CLASS_WEIGHTS), seed
    for case_name, case in MODEL_CASES.items():
        synthetic = [f"synthetic {shift}" for shift in islice(shifts, case.synthetic_shift_count)]
        for domain in ("clean clean", *(f"real {name}" for name in case.real_domains), *synthetic):
            index += 1
            first, second = distributions[index % 4], distributions[(index + 1 + index // 4 % 3) % 4]
            for ending in ("iid batch32", f"{first} batch32", f"{second} batch{(1, 4, 8)[index % 3]}"):
                yield f"{case_name} {domain} {ending}"


def generate_streams(seed: int, match: Sequence[str] = ()) -> Iterator[SuiteStream]:
    """Yield the streams whose names contain every word of `match`. A word may list alternatives with commas."""
    names = [
        name for name in list_stream_names(seed) if all(set(word.split(",")) & set(name.split()) for word in match)
    ]
    return (_build_stream(name, seed) for name in names)
