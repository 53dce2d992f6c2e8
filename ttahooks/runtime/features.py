"""Recording the head's input, and the outputs of named layers, during one pass."""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

from torch import Tensor

from ttahooks import trees
from ttahooks.errors import AdaptationError
from ttahooks.runtime.runner import Runner
from ttahooks.runtime.taps import LastLinearRecorder
from ttahooks.runtime.weights import as_plain_tensor, full_precision


class FeatureRecorder:
    """A context for `Runner.run`, whose end removes the patches. The layer None stands for the head's input.

    Attributes:
        layers: What is recorded.
        linear: Has the last linear layer that gives `class_count` channels.
    """

    def __init__(self, runner: Runner, layers: Collection[str | None], class_count: int) -> None:
        self.runner, self.layers, self.linear = runner, layers, LastLinearRecorder(class_count)
        self._outputs: dict[str, Tensor] = {}

    def __enter__(self) -> None:
        model, names = self.runner.model, [name for name in self.layers if name is not None]
        modules = dict(model.named_modules(remove_duplicate=False)) if names else {}
        for name in names:
            if not name or name not in modules:
                raise AdaptationError(
                    f"layer={name!r} is not a submodule of this {type(model).__name__}: pass a name from "
                    f"model.named_modules(), such as {', '.join(map(repr, list(modules)[1:5]))}."
                )
            module = modules[name]
            self.runner.patches.apply([(vars(module), "forward", partial(self._record, name, module.forward))])
        if None in self.layers:
            self.linear.__enter__()

    def __exit__(self, *exception: Any) -> None:
        if None in self.layers:
            self.linear.__exit__(*exception)

    def _record(self, name: str, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        output = forward(*args, **kwargs)
        if found := next(trees.tensors(output), None):
            self._outputs[name] = found[1].clone()  # An in-place activation may follow.
        return output

    def find_features(self, layer: str | None, sample_count: int) -> Tensor | None:
        """Return the layer's last output or the head's input, in at least fp32, or None if the pass had none."""
        features = next(iter(self.linear.last), None) if layer is None else self._outputs.get(layer)
        if features is None or (layer is None and len(features) != sample_count):
            return None
        return full_precision(as_plain_tensor(features))

    def get_features(self, layer: str | None, sample_count: int) -> Tensor:
        """Return what `find_features` does, or raise `AdaptationError`."""
        if (features := self.find_features(layer, sample_count)) is not None:
            return features
        if layer is not None:
            raise AdaptationError(f"layer={layer!r} gave no tensor in the forward pass: name a layer that runs.")
        raise AdaptationError(
            "This recipe works on the features before the model's last linear layer, and no such layer gives its "
            "logits. Use 'lite', which needs none."
        )
