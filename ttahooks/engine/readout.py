"""What can be read off a stream without changing it: a description, its health, and the tensors to keep."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict

from torch import Tensor

from ttahooks.engine.dry_run import open_dry_run
from ttahooks.engine.snapshot import inspect_latest_batch
from ttahooks.engine.stream import Stream
from ttahooks.protocol import Health, Task


def describe(title: str, stream: Stream, more: Sequence[str] = ()) -> str:
    """The verdict, the pieces with their settings, and what is trained."""
    model, context = stream.setup.model, stream.context
    pieces = context.pieces if context else stream.setup.recipe.build_pieces(Task())
    names = context.weights.trained if context else {name for piece in pieces for name in piece.select(model)}
    sizes = {name: parameter.numel() for name, parameter in model.named_parameters()}
    progress = f"{context.task}; steps={context.steps}" if context else "no call yet, shown for 10 classes"
    trained = sum(sizes.get(name, 0) for name in names)
    lines = [
        f"{type(model).__name__}: {progress}",
        f"trains {trained:,} of {sum(sizes.values()):,} parameters, in {len(names)} tensors",
        *more,
        *map(repr, pieces),
    ]
    return f"{title}(\n" + "".join(f"  {line}\n" for line in lines) + ")"


def health(stream: Stream) -> Health:
    """See `Adaptation.health`."""
    if stream.latest is None:
        saved = Health(**stream.readout["health"]) if stream.readout else Health()
        return saved.add_labels(stream.context) if stream.context else saved
    with open_dry_run(stream) as stages:
        if not stages.context.window.entries:  # The latest call changed the inferred output type.
            stages.open()
            stages.predict()
            stages.remember_batch()
        return Health.of(stages.step)


def prepare_for_saving(stream: Stream) -> None:
    """Note what `health` and `snapshot` take from the latest samples, which are not saved."""
    if stream.latest is not None and stream.readout is None:
        with suppress(RuntimeError):  # Lack of memory for these passes must not keep the state from being saved.
            stream.readout = {"health": asdict(health(stream)), "snapshot": inspect_latest_batch(stream)}


def kept(stream: Stream) -> dict[str, Tensor]:
    """What `keep=True` leaves in the model."""
    stream.reset_if_non_finite()
    if stream.is_serving_source:
        return {}
    pieces = stream.context.pieces if stream.context else []
    return stream.trained | {name: tensor for piece in pieces for name, tensor in piece.kept().items()}
