"""What a snapshot does around the model's own `forward`: the input filter, and the correction of the scores."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import astuple, dataclass, field
from functools import partial, wraps
from typing import Any

from torch import Tensor, nn
from torch.fx import Proxy

from ttahooks import trees
from ttahooks.errors import AdaptationError
from ttahooks.outputs.kinds import kind_of
from ttahooks.outputs.locating import OutputLocator, find_logits
from ttahooks.outputs.task import Task
from ttahooks.runtime.inputs import InputLocator, Inputs, has_channels_last
from ttahooks.runtime.taps import OutputInjector, Tap
from ttahooks.views.filters import Repair

SCALE_BUFFER, OFFSET_BUFFER = "ttahooks_scale", "ttahooks_offset"
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass(eq=False)
class Corrections:
    """The settings. The scale and the offset of the logits are buffers of the module, so that they move with it.

    Attributes:
        input_filter: Applied to the images.
        inputs: The caller's `inputs=`.
        task: What the output is, if its scores are corrected.
        logits: The caller's `logits=`.
        tap: Where the scores are corrected, if the model derives other fields from them.
        is_tap_known: False if no call has shown whether it does.
        reused_layers: The layers that have other statistics at each use.
        instance_forward: The `forward` that the source model had as an attribute, if any.
    """

    input_filter: nn.Module | None = None
    inputs: InputLocator = None
    task: Task | None = None
    logits: OutputLocator = None
    tap: Tap | None = None
    is_tap_known: bool = True
    reused_layers: list[Any] = field(default_factory=list)
    instance_forward: Callable[..., Any] | None = None

    def run(self, module: nn.Module, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call the model's `forward` between the corrections."""
        forward = self.instance_forward or forward
        scale, offset = getattr(module, SCALE_BUFFER, None), getattr(module, OFFSET_BUFFER, None)
        if _find_proxy((args, kwargs)) is not None:
            return self._trace(forward, args, kwargs, scale, offset)
        if self.input_filter is not None:
            args, kwargs = _filter_arguments(self.input_filter, self.inputs, forward, args, kwargs)
        for layer in self.reused_layers:
            layer.use_index = 0
        if self.task is None or (scale is None and offset is None):
            return forward(*args, **kwargs)
        size = Inputs.locate(args, kwargs, self.inputs, forward).size if self.task.dense else 0
        if self.tap is None:
            output = forward(*args, **kwargs)
            if not self.is_tap_known and len(list(trees.leaves(output))) > 1:
                raise AdaptationError(
                    "This snapshot was taken from loaded state that does not say whether the output's other fields "
                    "derive from its scores. Call the adapted model once, and then take the snapshot."
                )
            return _correct_output(self.task, self.logits, scale, offset, size, output)
        with OutputInjector(self.tap, partial(_correct_scores, self.task, scale, offset, size)) as injection:
            output = forward(*args, **kwargs)
        if injection.wait >= 0:
            raise AdaptationError(
                "The snapshot corrects the scores within the model, which derives other fields from them, and this "
                "call did not reach that operation. Adapt a module that returns the scores alone."
            )
        return output

    def _trace(self, forward: Any, args: tuple[Any, ...], kwargs: dict[str, Any], scale: Any, offset: Any) -> Any:
        """Put the corrections into an FX graph as calls of functions, whose arguments must be plain values."""
        self._check_traceable(args, kwargs)
        names = list(inspect.signature(forward).parameters)[: len(args)]
        where = names.index(self.inputs) if self.inputs in names else self.inputs
        if isinstance(repair := self.input_filter, Repair):
            new = filter_traced_arguments((repair.name, repair.low, repair.high), where, args, kwargs)
            args = tuple(new[0][index] if isinstance(arg, Proxy) else arg for index, arg in enumerate(args))
            kwargs = {key: new[1][key] if isinstance(arg, Proxy) else arg for key, arg in kwargs.items()}
        output = forward(*args, **kwargs)
        if self.task is None or (scale is None and offset is None):
            return output
        return correct_traced_output(astuple(self.task), self.logits, scale, offset, output)

    def _check_traceable(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        has_nested_proxies = any(
            len(path) > 2 for path, leaf in trees.leaves((args, kwargs)) if isinstance(leaf, Proxy)
        )
        obstacles = {
            "corrects scores from which the model derives other fields": self.tap,
            "has other statistics for each use of one layer": self.reused_layers,
            "has an input filter of your own": self.input_filter is not None and type(self.input_filter) is not Repair,
            "locates its images or scores with a function": callable(self.inputs) or callable(self.logits),
            "takes *args or **kwargs": isinstance(args, Proxy) or isinstance(kwargs, Proxy),
            "takes its tensors within containers": has_nested_proxies,
            "has a forward that is an attribute of the instance": self.instance_forward,
        }
        for obstacle in (text for text, applies in obstacles.items() if applies):
            raise AdaptationError(f"torch.fx cannot trace this snapshot, because it {obstacle}. Use torch.export.")


def _filter_arguments(
    input_filter: nn.Module, where: InputLocator, forward: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Arguments:
    if len(args) == 1 and not kwargs and isinstance(args[0], Tensor) and not has_channels_last(args[0]):
        return (input_filter(args[0]),), {}
    return Inputs.locate(args, kwargs, where, forward).filtered(input_filter).tree


def _correct_scores(task: Task, scale: Tensor | None, offset: Tensor | None, size: int, scores: Tensor) -> Tensor:
    kind: Any = kind_of(task, None)
    logits = kind.canonical(scores, size)
    logits = logits if scale is None else apply_scale(task, scale, logits)
    if offset is not None:
        logits = logits - (
            offset.view(-1, *[1] * (logits.ndim - 2)) if offset.ndim == 1 and task.sigmoids < 2 else offset
        )
    return kind.replace_scores(scores, logits)


def is_matrix(task: Task, scale: Tensor) -> bool:
    """Whether `scale` mixes the classes. For several sigmoids, two axes are a factor for each logit."""
    return scale.ndim == 2 and task.sigmoids < 2


def apply_scale(task: Task, scale: Tensor, logits: Tensor) -> Tensor:
    """Return `logits`, (N, K, ...), times a `Plan.scale`."""
    return (logits.movedim(1, -1) @ scale.T).movedim(-1, 1) if is_matrix(task, scale) else logits * scale


def _correct_output(
    task: Task, where: OutputLocator, scale: Tensor | None, offset: Tensor | None, size: int, output: Any
) -> Any:
    if isinstance(output, Tensor):
        return _correct_scores(task, scale, offset, size, output)
    scores_path, scores = find_logits(output, where)
    corrected = _correct_scores(task, scale, offset, size, scores)
    return trees.tree_map_with_path(lambda path, tensor: corrected if path == scores_path else tensor, output)


def _find_proxy(tree: Any) -> Proxy | None:
    for _, leaf in trees.leaves(tree):
        if isinstance(leaf, Proxy):
            return leaf
    return None


def _trace_as_leaf(function: Callable[..., Any]) -> Callable[..., Any]:
    """Make a function one node of an FX graph. Unlike `torch.fx.wrap`, this holds when the graph is traced again."""

    @wraps(function)
    def call(*args: Any) -> Any:
        proxy = _find_proxy(args)
        return function(*args) if proxy is None else proxy.tracer.create_proxy("call_function", call, args, {})

    return call


@_trace_as_leaf
def filter_traced_arguments(settings: tuple[Any, ...], where: InputLocator, args: Any, kwargs: Any) -> Arguments:
    """The input filter as a node of an FX graph. Saved graphs refer to it by name."""
    return _filter_arguments(Repair(*settings), where, lambda: None, tuple(args), dict(kwargs))


@_trace_as_leaf
def correct_traced_output(task: tuple[Any, ...], where: OutputLocator, scale: Any, offset: Any, output: Any) -> Any:
    """The correction of the scores as a node of an FX graph. Saved graphs refer to it by name."""
    return _correct_output(Task(*task), where, scale, offset, 0, output)
