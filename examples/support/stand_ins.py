"""Models and streams made on the spot, from photographs that scikit-image ships and scikit-learn's digits."""

import torch
import torch.nn.functional as F
from skimage import data
from torch import Tensor, nn
from torchvision.transforms import v2

import quickstart
from quickstart import block

Stream = dict[str, tuple[Tensor, Tensor]]

WEATHER = {
    "clear": lambda x: x,
    "fog": lambda x: 0.35 * x + 0.5,
    "night": lambda x: (0.35 * x + 0.02 * torch.randn_like(x)).clamp(0, 1),
    "noise": lambda x: (x + 0.12 * torch.randn_like(x)).clamp(0, 1),
}


def digit_task() -> tuple[nn.Module, Stream]:
    """The quickstart's classifier and stream."""
    torch.manual_seed(0)
    images, labels = quickstart.digits()
    stream = {name: (drift(images[1000:]), labels[1000:]) for name, drift in quickstart.DRIFTS.items()}
    return quickstart.train(images[:1000], labels[:1000]), stream


def photo_stream(loaded, count: int) -> Stream:
    """Crops of photographs, model-labelled: a crop's label is what the unadapted model says of it in clear weather."""
    torch.manual_seed(0)
    photos = [data.astronaut(), data.chelsea(), data.coffee(), data.rocket(), data.stereo_motorcycle()[0]]
    photos += [data.brick(), data.camera(), data.clock(), data.coins(), data.text()]
    crop = v2.Compose(
        [
            v2.ToImage(),
            v2.RGB(),
            v2.RandomResizedCrop(loaded.side or 224, (0.6, 1)),
            v2.ToDtype(torch.float32, scale=True),
        ]
    )
    crops = torch.stack([crop(photos[index % len(photos)]) for index in range(count)])
    prepare = v2.Normalize(*loaded.normalize) if loaded.normalize else nn.Identity()
    with torch.no_grad():
        output = loaded.model(prepare(crops).to(next(loaded.model.parameters()).device))
    labels = getattr(output, "logits", output).argmax(1).cpu()
    return {name: (prepare(weather(crops)), labels) for name, weather in WEATHER.items()}


def mosaics(count: int, rows: slice, side: int = 96) -> tuple[Tensor, Tensor]:
    """Frames pieced together from some rows of photographs of brick, grass and gravel, with their true masks."""
    textures = torch.stack(
        [torch.from_numpy(photo[rows]) / 255 for photo in (data.brick(), data.grass(), data.gravel())]
    )
    patches = torch.stack([v2.RandomCrop(side)(textures) for _ in range(count)])
    masks = F.interpolate(torch.randn(count, 3, 3, 3), side, mode="bicubic").argmax(1)
    return patches.gather(1, masks.unsqueeze(1)).expand(-1, 3, -1, -1), masks


def texture_task(frames: int, steps: int = 150) -> tuple[nn.Module, Stream]:
    """A small segmenter trained on the top halves of the photographs, and a stream made from the bottom halves."""
    torch.manual_seed(0)
    model = nn.Sequential(block(3, 16, 1), block(16, 24, 2), block(24, 32, 2), block(32, 32, 1), nn.Conv2d(32, 3, 1))
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(steps):
        images, masks = mosaics(8, slice(256), 64)
        optimizer.zero_grad()
        F.cross_entropy(F.interpolate(model(images), 64, mode="bilinear"), masks).backward()
        optimizer.step()
    images, masks = mosaics(frames, slice(256, None))
    return model.eval(), {name: (weather(images), masks) for name, weather in WEATHER.items()}
