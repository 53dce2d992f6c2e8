"""Adapt a pretrained detector to noisy photographs, and draw its boxes with and without adaptation.

The photographs ship with scikit-image. They are model-labelled: the true boxes are those that the unadapted model
finds without the noise.
"""

import argparse

import torch
import transformers
from matplotlib.figure import Figure
from skimage import data
from torch import Tensor
from torchvision.transforms import v2
from torchvision.utils import draw_bounding_boxes

import ttahooks

NORMALIZE = v2.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
SURE = 0.7


def photographs(count: int, side: int) -> Tensor:
    photos = [data.astronaut(), data.chelsea(), data.coffee(), data.stereo_motorcycle()[0]]
    crop = v2.Compose([v2.ToImage(), v2.RandomResizedCrop(side, (0.7, 1)), v2.ToDtype(torch.float32, scale=True)])
    return torch.stack([crop(photos[index % len(photos)]) for index in range(count)])


@torch.no_grad()
def detect(model: torch.nn.Module, images: Tensor, threshold: float = 0.05) -> list[dict[str, Tensor]]:
    """Ordinary inference code, which knows nothing of adaptation."""
    output, sizes = model(pixel_values=NORMALIZE(images)), [images.shape[-2:]] * len(images)
    return transformers.DetrImageProcessor().post_process_object_detection(output, threshold, sizes)


def picture(images: Tensor, rows: dict[str, list[dict[str, Tensor]]], names: dict[int, str]) -> Figure:
    figure = Figure(figsize=(2.6 * len(images), 2.8 * len(rows)), layout="constrained")
    for axes, (title, found) in zip(figure.subplots(len(rows), len(images), squeeze=False), rows.items(), strict=True):
        for axis, image, entry in zip(axes, images, found, strict=True):
            if len(entry["boxes"]):
                image = draw_bounding_boxes(image, entry["boxes"], colors="yellow", width=2)
            axis.imshow(image.permute(1, 2, 0).numpy())
            for (left, top, *_), label in zip(entry["boxes"].tolist(), entry["labels"].tolist(), strict=True):
                axis.text(left, top, names[label], va="top", size=8, backgroundcolor="yellow", clip_on=True)
            axis.set_title(title)
            axis.axis("off")
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="facebook/detr-resnet-50", help="a DETR model's hub name or folder")
    parser.add_argument("--images", type=int, default=16)
    parser.add_argument("--side", type=int, default=256)
    parser.add_argument("--picture", default="detection.png")
    args = parser.parse_args()

    torch.manual_seed(0)
    model = transformers.DetrForObjectDetection.from_pretrained(args.model).eval()
    clear = photographs(args.images, args.side)
    truth = [entry for batch in clear.split(4) for entry in detect(model, batch, SURE)]
    noisy = (clear + 0.25 * torch.randn_like(clear)).clamp(0, 1)
    print("Model-labelled photographs: the score is measured against the source model without noise.")
    print(ttahooks.evaluate(model, ["source", "auto"], {"noisy": (noisy, truth)}, predict=detect, batch_size=4))

    shown = noisy[:4]
    rows = {"source": detect(model, shown, SURE)}
    with ttahooks.adapt(model):  # The one new line.
        rows["adapted"] = detect(model, shown, SURE)
    picture(shown, rows, model.config.id2label).savefig(args.picture)
    print(f"Wrote {args.picture}")


if __name__ == "__main__":
    main()
