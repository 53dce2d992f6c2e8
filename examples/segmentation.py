"""Adapt a segmentation model, and draw each domain's last frame with the source and adapted masks.

With no arguments: a small network, trained on the spot, that tells brick from grass and gravel in changing weather.
"""

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import Tensor

import ttahooks

from support import command_line, models, stand_ins


def mask_of(model: torch.nn.Module, frame: Tensor) -> Tensor:
    output = model(frame.unsqueeze(0).to(next(model.parameters()).device))
    logits = output.get("logits", output.get("out")) if isinstance(output, dict) else output
    logits = logits[0] if isinstance(logits, tuple) else logits
    logits = F.interpolate(logits.cpu(), frame.shape[-2:], mode="bilinear")[0]
    return logits.argmax(0) if len(logits) > 1 else (logits[0] > 0).long()


@torch.no_grad()
def picture(model: torch.nn.Module, stream: list, recipe: str, normalize=None) -> Figure:
    """A row per domain: its last frame, and the true, source and adapted masks."""
    last = {name: data[len(data) - 1] for name, data in stream}
    source = {name: mask_of(model, frame) for name, (frame, _) in last.items()}
    adapted = {}
    with ttahooks.adapt(model, recipe, normalize=normalize):
        for name, data in stream:
            for index in range(len(data)):
                adapted[name] = mask_of(model, data[index][0])

    figure = Figure(figsize=(10, 2.4 * len(last)), layout="constrained")
    mean, std = (torch.tensor(values) for values in normalize or (0, 1))
    for axes, (name, (frame, truth)) in zip(figure.subplots(len(last), 4, squeeze=False), last.items(), strict=True):
        axes[0].imshow((frame.permute(1, 2, 0) * std + mean).clamp(0, 1).numpy())
        for axis, mask in zip(axes[1:], (truth, source[name], adapted[name]), strict=True):
            axis.imshow((2 * mask + mask // 10).numpy() % 20, cmap="tab20", vmin=0, vmax=19, interpolation="nearest")
        for axis, title in zip(axes, (name, "truth", "source", f"adapted ({recipe})"), strict=True):
            axis.set_title(title)
            axis.axis("off")
    return figure


def main() -> None:
    parser = command_line.parser_for(__doc__, batch_size=1)
    parser.add_argument("--recipe", default="auto", choices=ttahooks.Recipe.names())
    parser.add_argument("--picture", default="segmentation.png")
    args = parser.parse_args()
    if bool(args.model) != bool(args.data):
        parser.error("--model and --data go together")

    if args.model:
        loaded, stand_in = models.load_model(args.model, dense=True), None
    else:
        model, stand_in = stand_ins.texture_task(args.images or 16)
        loaded = models.Loaded(model)
    stream = command_line.stream_for(args, loaded, stand_in)
    recipes = ["source", args.recipe]
    print(ttahooks.evaluate(loaded.model, recipes, stream, batch_size=args.batch_size, normalize=loaded.normalize))
    picture(loaded.model, stream, args.recipe, loaded.normalize).savefig(args.picture)
    print(f"Wrote {args.picture}")


if __name__ == "__main__":
    command_line.run(main)
