"""The labelled streams on which accuracy is measured, each with its model and `evaluate`'s options for it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import timm
import torch
import torch.nn.functional as F
import transformers
from sklearn.linear_model import LogisticRegression
from torch import nn

import ttahooks

from benchmarks import reference
from benchmarks.reference.suite_models import load_domain
from benchmarks.reference.suite_models import load_model as load_suite_model
from support.models import load_model
from support.stand_ins import digit_task

IMAGENET_MODELS = {
    "mobilenet": reference.MOBILENET,
    "vit-tiny": reference.VIT_TINY,
    "resnet18": "resnet18.a1_in1k",
    "efficientnet": "efficientnet_b0.ra_in1k",
    "deit-tiny": "deit_tiny_patch16_224.fb_in1k",
}
COCO_SHIFTS = ("gaussian_noise", "defocus_blur", "fog", "contrast", "snow")


@dataclass
class Case:
    model: nn.Module
    stream: dict
    batch_size: int
    options: dict = field(default_factory=dict)
    load_source_data: Callable[[], object] | None = None


def noisy(images, deviation):
    return images + deviation * torch.randn(images.shape, generator=torch.Generator().manual_seed(0))


def cifar(name, count=None, depth=20):
    domains = {"clean": reference.cifar10_clean()} if name.startswith("clean") else reference.cifar10c()
    generator, stream = torch.Generator().manual_seed(0), {}
    for domain, (images, labels) in domains.items():
        images, labels = images[:count], labels[:count]
        rows = labels.argsort(stable=True) if name.endswith(("sorted", "bursty")) else torch.arange(len(labels))
        if name == "bursty":  # Runs of 20 images of one class, in random order.
            runs = rows.split(20)
            rows = torch.cat([runs[index] for index in torch.randperm(len(runs), generator=generator)])
        if name == "long-tailed":  # Each class is 0.6 times as frequent as the one before.
            rows = rows[torch.rand(len(labels), generator=generator) < 0.6**labels]
        stream[domain] = images[rows], labels[rows]
    return Case(reference.CifarResNet(depth), stream, 50, load_source_data=reference.cifar10_source)


def _for_timm(model, domains, count, batch_size=32):
    stream = {name: (reference.as_input(model, x[:count]), y[:count]) for name, (x, y) in domains.items()}
    return Case(model, stream, batch_size)


def imagenet_corrupted(name, count=None):
    return _for_timm(reference.hub_model(name), reference.imagenet_stream(), count)


def imagenet_clean(name, count=None):
    return _for_timm(reference.hub_model(name), {"clean": reference.imagenet(count)}, count)


def fixed_camera(count=None):
    """Eight scenes, each 32 times in a row with sensor noise."""
    images, labels = (part.repeat_interleave(32, 0) for part in reference.imagenet(8))
    domains = {"fixed": (noisy(images, 0.05).clamp(0, 1), labels)}
    return _for_timm(reference.hub_model(reference.VIT_TINY), domains, count, 16)


def pacs(domain, by_class, count=None, load=reference.pacs_model):
    case = _for_timm(load(), {domain: reference.pacs(domain, count or 192)}, None)
    case.stream = dict(ttahooks.class_sorted(case.stream)) if by_class else case.stream
    return case


def fitted_head():
    """A frozen MobileNet with a linear head that is fitted to the cartoons after the stream's 192."""
    model, (images, labels) = reference.hub_model(reference.MOBILENET), reference.pacs("cartoon")
    model.reset_classifier(0)
    with torch.no_grad():
        features = torch.cat([model(batch) for batch in reference.as_input(model, images[192:]).split(32)])
    head = LogisticRegression(max_iter=500).fit(features, labels[192:])
    model.reset_classifier(len(head.classes_))
    model.get_classifier().load_state_dict({"weight": torch.tensor(head.coef_), "bias": torch.tensor(head.intercept_)})
    return model.eval()


def own_cartoons(by_class, count=None):
    return pacs("cartoon", by_class, min(count or 192, 192), fitted_head)


def simple_shifts(name, count=None):
    loaded, (images, labels) = load_model(name), reference.imagenet(count)
    mean, std = (torch.tensor(values).view(3, 1, 1) for values in loaded.normalize)
    faded = images.mean((2, 3), keepdim=True).lerp(images, 0.1)
    shifted = {"clean": images, "noisy": noisy(images, 0.18).clamp(0, 1), "low contrast": faded}
    return Case(loaded.model, {name: ((pixels - mean) / std, labels) for name, pixels in shifted.items()}, 32)


def camvid(count=None):
    stream = {time: reference.camvid(time, count) for time in ("day", "dusk")}
    options = {"class_map": reference.CITYSCAPES_TO_CAMVID, "ignore_index": reference.CAMVID_VOID}
    return Case(reference.CityscapesESPNet(), stream, 1, options, lambda: reference.camvid("day", 32)[0].split(1))


def retina(count=None):
    """A vessel segmenter that was trained on 28 images of DRIVE, on STARE."""
    stream = {"stare": tuple(part[:count] for part in load_domain("retina_stare", 256))}
    return Case(
        load_suite_model("drive_unet"),
        stream,
        1,
        {"metric": "Dice"},
        lambda: load_domain("retina_drive", 256)[0][:28].split(4),
    )


def fastestdet(shifts, count=None):
    images, targets = reference.coco(count)
    stream = {name: (reference.corrupted(images, name, 3), targets) for name in shifts} or {"clean": (images, targets)}
    options = {"predict": lambda model, images: [model.detections(output) for output in model(images)]}
    return Case(reference.CocoFastestDet(), stream, 16, options)


def detr(count=None):
    images, targets = reference.coco(count or 64)
    model = transformers.DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50").eval()

    def predict(model, images):
        output, sizes = model(pixel_values=images), [images.shape[-2:]] * len(images)
        return transformers.DetrImageProcessor().post_process_object_detection(output, 0.05, sizes)

    shifted = {"clean": images, "noisy": reference.corrupted(images, "gaussian_noise", 4)}
    stream = {name: (reference.normalize(pixels), targets) for name, pixels in shifted.items()}
    return Case(model, stream, 8, {"predict": predict})


def volumes(count=None):
    scans, masks = (part[40:][:count] for part in reference.hippocampus())
    return Case(reference.VolumeNet(), {"clean": (scans, masks), "noisy": (noisy(scans, 0.5), masks)}, 1)


def embeddings(count=None):
    """How often an image's nearest neighbour by cosine, among the clean images, is not its own clean self."""
    model = timm.create_model(IMAGENET_MODELS["resnet18"], pretrained=True, num_classes=0).eval()
    images = reference.imagenet(count or 256)[0]
    with torch.no_grad():
        gallery = F.normalize(torch.cat([model(reference.as_input(model, batch)) for batch in images.split(32)]))

    def missed(features, own):
        return 100 * ((features @ gallery.T).argmax(1) != own).float()

    shifted = {"clean": images} | {
        name: reference.corrupted(images, name, 5) for name in ("gaussian_noise", "contrast")
    }
    case = _for_timm(model, {name: (x, torch.arange(len(x))) for name, x in shifted.items()}, None)
    case.options = {"metric": missed}
    return case


CIFAR = ("standard", "sorted", "bursty", "long-tailed", "clean", "clean-sorted")
CASES: dict[str, Callable[..., Case]] = {
    **{name: partial(cifar, name) for name in CIFAR},
    **{f"{short}-corrupted": partial(imagenet_corrupted, name) for short, name in IMAGENET_MODELS.items()},
    **{f"{short}-clean": partial(imagenet_clean, name) for short, name in IMAGENET_MODELS.items()},
    "fixed-camera": fixed_camera,
    "cartoons": partial(pacs, "cartoon", False),
    "cartoons-sorted": partial(pacs, "cartoon", True),
    "paintings": partial(pacs, "art_painting", False),
    "paintings-sorted": partial(pacs, "art_painting", True),
    "fitted-head": partial(own_cartoons, False),
    "fitted-head-sorted": partial(own_cartoons, True),
    "resnet18": partial(simple_shifts, "timm/resnet18.a1_in1k"),
    "resnet50": partial(simple_shifts, "timm/resnet50.a1_in1k"),
    "vit": partial(simple_shifts, "google/vit-base-patch16-224"),
    "camvid": camvid,
    "retina": retina,
    "coco": partial(fastestdet, COCO_SHIFTS),
    "coco-clean": partial(fastestdet, ()),
    "detr": detr,
    "volumes": volumes,
    "embeddings": embeddings,
    "digits": lambda count=None: Case(*digit_task(), 50),
}
