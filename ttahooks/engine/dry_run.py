"""A batch as a paused call that no hook sees."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ttahooks.engine.stages import Stages
from ttahooks.engine.stream import Stream
from ttahooks.runtime.inputs import Inputs
from ttahooks.runtime.scope import call_scope


@contextmanager
def open_dry_run(stream: Stream, inputs: Inputs | None = None) -> Iterator[Stages]:
    """Yield the stages after `measure`, for `inputs` or the latest batch, under the latter's autocast settings."""
    inputs, runner = inputs or stream.latest, stream.setup.runner
    assert inputs
    with call_scope(runner), stream.seed_model_draws():
        runner.autocast = stream.latest_autocast if stream.latest else runner.autocast
        form = stream.prepare(inputs, paused=True)
        stages = Stages(stream, form.enable_batch_slicing(runner, inputs), paused=True)
        try:
            stages.measure(torch.zeros(0))
            yield stages
        finally:
            stages.roll_back()
            stages.call.plan.observe = None
