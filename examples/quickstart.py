"""Train a small network on handwritten digits, let its input drift, and adapt it without labels.

Run it with `python quickstart.py`. It downloads nothing: the digits (Alpaydin and Kaynak, UCI) ship with scikit-learn.
"""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import Tensor, nn
from tqdm import tqdm

import ttahooks

DRIFTS = {
    "clean": lambda x: x,
    "noise": lambda x: (x + 0.3 * torch.randn_like(x)).clamp(0, 1),
    "faded": lambda x: 0.3 * x + 0.2,
    "blurred": lambda x: F.avg_pool2d(x, 5, 1, 2),
    "glare": lambda x: (x + torch.linspace(0, 0.6, x.shape[-1])).clamp(0, 1),
    "clean again": lambda x: x,
}


def digits() -> tuple[Tensor, Tensor]:
    images, labels = load_digits(return_X_y=True)
    images = F.interpolate(torch.tensor(images).float().view(-1, 1, 8, 8) / 16, 16, mode="bilinear")
    order = torch.randperm(len(labels))
    return images[order], torch.tensor(labels)[order]


def block(inputs: int, outputs: int, stride: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1), nn.BatchNorm2d(outputs), nn.ReLU())


def train(images: Tensor, labels: Tensor, epochs: int = 12) -> nn.Module:
    blocks = [block(images.shape[1], 16, 1), block(16, 32, 2), block(32, 32, 1), block(32, 64, 2)]
    model = nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=epochs * -(-len(labels) // 50))
    for _ in tqdm(range(epochs), "training", leave=False):
        for rows in torch.randperm(len(labels)).split(50):
            optimizer.zero_grad()
            F.cross_entropy(model(images[rows]), labels[rows]).backward()
            optimizer.step()
            schedule.step()
    return model.eval()


@torch.no_grad()
def errors(model: nn.Module, stream: dict[str, Tensor], labels: Tensor, title: str) -> list[float]:
    """An ordinary prediction loop. It knows nothing of adaptation, and the model never sees a label."""
    percent = []
    for images in tqdm(stream.values(), title, leave=False):
        predicted = torch.cat([model(batch).argmax(1) for batch in images.split(50)])
        percent.append(100 * (predicted != labels).float().mean().item())
    return percent


def main() -> None:
    torch.manual_seed(0)
    images, labels = digits()
    model = train(images[:1000], labels[:1000])
    stream, labels = {name: drift(images[1000:]) for name, drift in DRIFTS.items()}, labels[1000:]

    columns = {"before": errors(model, stream, labels, "before")}
    for recipe in ("cotta", "auto"):
        with ttahooks.adapt(model, recipe=recipe):  # The one new line.
            columns[recipe] = errors(model, stream, labels, recipe)

    print(f"{'error (%)':12}" + "".join(f"{title:>9}" for title in columns))
    for row, domain in enumerate(stream):
        print(f"{domain:12}" + "".join(f"{column[row]:9.1f}" for column in columns.values()))
    print(f"{'mean':12}" + "".join(f"{sum(column) / len(column):9.1f}" for column in columns.values()))


if __name__ == "__main__":
    main()
