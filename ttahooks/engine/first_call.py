"""The first call of a model that has hooks, which must fire once although nothing is known about them yet."""

from collections.abc import Callable
from typing import Any

from ttahooks.engine.stream import Stream
from ttahooks.runtime.fingerprint import ModelFingerprint


def serve_with_unknown_hooks(stream: Stream, serve_call: Callable[[], Any]) -> Any:
    """Assume that the hooks only watch. If the caller's pass shows otherwise, inspect the model and serve again."""
    setup, runner, hooks = stream.setup, stream.setup.runner, stream.setup.runner.hooks
    model_state, restore_stream = runner.trace(wide=True), stream.create_checkpoint()
    try:
        setup.forms.mutes_hooks, hooks.read_model_state = True, ModelFingerprint(runner.source).read_values
        output = serve_call()
        if not (hooks.observer_mutated_output or hooks.suspects):
            return output
    except Exception:
        if stream.context and not (hooks.observer_mutated_output or hooks.suspects):
            raise  # The model ran without its hooks, so they are not the cause.
    finally:
        setup.forms.mutes_hooks, hooks.read_model_state = False, None
    model_state.undo()
    restore_stream()
    hooks.observer_mutated_output = False
    runner.sync_with_model()
    setup.forms.reset()
    return serve_call()
