"""Trials that show a model's habits, so that none has to be assumed."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from ttahooks import trees
from ttahooks.runtime.batchnorm import Site
from ttahooks.runtime.hooks import explain_gradient_hook_errors
from ttahooks.runtime.inputs import Inputs
from ttahooks.runtime.moments import Moments
from ttahooks.runtime.norm_layers import Layer
from ttahooks.runtime.patches import Entry
from ttahooks.runtime.randomness import LocalGenerators
from ttahooks.runtime.runner import Runner, Statistics
from ttahooks.runtime.traces import AttributeDiff, attributes, reachable

FAILED: Any = object()


def outputs_allclose(one: Any, other: Any, tolerance: float) -> bool:
    """Whether two outputs are the same, to within `tolerance` of each tensor's largest value."""
    return one is not FAILED and other is not FAILED and trees.are_close(one, other, tolerance)


class ModelInspector:
    """Runs the source model on one batch in several ways, and tells the runner what it found."""

    def __init__(self, runner: Runner, inputs: Inputs) -> None:
        self.runner, self.inputs, self.network = runner, inputs, runner.network("survey", {})
        half = runner.autocast or any(t.element_size() < 4 for t in runner.model.parameters())
        self.tolerance = 5e-2 if half else 1e-3 if runner.device.type == "cpu" else 1e-2
        self._variants = 0

    def run(
        self,
        inputs: Inputs,
        statistics: Statistics = None,
        *,
        muted: Collection[int] | None = None,
        patches: list[Entry] | None = None,
        channels_last: bool = False,
        within: AbstractContextManager[Any] | None = None,
        read: Callable[[Any], Any] = lambda output: output,
    ) -> Any:
        """One extra pass, with the same random draws as every other. `read` sees the model before it is put back."""
        runner = self.runner
        with (
            LocalGenerators(0) if runner.draws else nullcontext(),
            runner.holding(self.network, statistics, muted=muted),
        ):
            runner.patches.apply(patches or [])
            with within or nullcontext():
                output = runner.call(inputs, channels_last=channels_last)
            return read(output)

    def attempt(self, inputs: Inputs, statistics: Statistics = None, **options: Any) -> Any:
        """The same, but `FAILED` if the model cannot be run in this way."""
        try:
            return self.run(inputs, statistics, **options)
        except torch.OutOfMemoryError:
            raise
        except Exception:
            return FAILED

    def inspect_model(self, within: AbstractContextManager[Any], *, tune: bool, trains: bool, mutes_hooks: bool) -> Any:
        """Find out all that does not depend on the form of the arguments, and return the plain output.

        With `mutes_hooks`, the hooks are assumed to only watch, and none fires.
        """
        runner, hooks = self.runner, self.runner.hooks
        order: dict[str, bool] = {}

        def note(site: Site) -> None:
            order[site.name] = _is_known_layer(site._holder) or self._normalizes(site._holder, site.input)

        # Those that have fired without a sign of changing anything need no trial.
        untested = [] if mutes_hooks else [k for k in hooks.watching if k in hooks.suspects or k not in hooks.fired]
        muted = [key for key in hooks.watching if key not in untested]
        with explain_gradient_hook_errors():
            output, changes = self._first_pass(note, within, muted)
        self._register_sites(order)
        self._register_changes(changes, untested, muted, trains=trains)
        if tune and runner.device.type == "cpu" and self.inputs.has_images:
            runner.channels_last = self._accepts_channels_last(output)
        return output

    def _register_sites(self, order: dict[str, bool]) -> None:
        """`order` has the sites in running order, and whether each one normalizes."""
        sites, uses = self.runner.sites, Counter(name.partition("#")[0] for name in order)
        sites.layers = {name: layer for name, layer in sites.layers.items() if order.get(name, _is_known_layer(layer))}
        sites.uses = {name: count for name, count in uses.items() if count > 1 and name in sites.layers}
        used = [name for name in order if name.partition("#")[0] in sites.layers]
        sites.depths = {name: index / len(used) for index, name in enumerate(used)}

    def _register_changes(self, changes: AttributeDiff, untested: list[int], muted: list[int], *, trains: bool) -> None:
        runner, hooks = self.runner, self.runner.hooks
        written = {id(tensor) for tensor, _ in changes.tensors}
        touched = {name for name, tensor in runner.source.tensors.items() if id(tensor) in written}
        runner.written = touched & dict(runner.model.named_parameters()).keys()
        runner.forward_mutates_state = bool(changes)
        hooks.needed |= set(self._needed(untested, muted))
        hooks.watching, hooks.suspects = [key for key in hooks.watching if key not in hooks.needed], set()
        if trains:
            runner.caches = self._caches(changes)
        if changes and not touched:
            runner.forward_mutates_state = self._keeps_changing()
        runner.source.always_touched = touched

    def _accepts_channels_last(self, output: Any) -> bool:
        has_convolutions = any(isinstance(module, torch.nn.Conv2d) for module in self.runner.source.modules)
        return has_convolutions and outputs_allclose(
            self.attempt(self.inputs, channels_last=True), output, self.tolerance
        )

    def _first_pass(
        self, statistics: Statistics, within: AbstractContextManager[Any], muted: list[int]
    ) -> tuple[Any, AttributeDiff]:
        """The output with all hooks but the `muted` ones, and all that the pass and the model's `train()` changed."""
        runner, parameters = self.runner, dict(self.runner.model.named_parameters())
        mark, runner.forward_mutates_state = len(runner.patches.log), False
        whole = runner.trace(wide=True, parameters=parameters)
        try:
            runner.patches.defer(whole.undo)
            with LocalGenerators(0) as draws, runner.holding(self.network, statistics, muted=muted):
                trace = runner.trace(wide=True)
                with within:
                    output = runner.call(self.inputs)
                runner.draws = bool(draws.generators)
                changes = trace.changes()
            changes.tensors += whole.changes().tensors
            return output, changes
        finally:
            runner.patches.undo(mark)

    def _normalizes(self, layer: Layer, features: Tensor) -> bool:
        """Whether the layer acts as a frozen BatchNorm: moving its input and its mean alike then changes nothing."""
        patches, (mean, var) = self.runner.patches, layer.stored
        if features.ndim < 2 or features.shape[1] != len(mean):
            return False
        mark, forward = len(patches.log), type(layer.module).forward
        shift = torch.linspace(1, 2, len(mean), device=mean.device) * (var + 1e-3).sqrt()
        moved = features[:2] + shift.view(-1, *[1] * (features.ndim - 2)).to(features)
        try:
            plain, disturbed = forward(layer.module, features[:2].clone()), forward(layer.module, moved.clone())
            patches.apply(layer.holding(Moments(mean + shift, var)))
            followed = forward(layer.module, moved)
            return outputs_allclose(followed, plain, 10 * self.tolerance) and not outputs_allclose(
                disturbed, followed, 1e-6
            )
        except (TypeError, RuntimeError):
            return False
        finally:
            patches.undo(mark)

    def variant(self) -> Inputs:
        """A batch that the model has not seen, so that nothing left over from an earlier pass can be right for it."""
        self._variants += 1
        parts = self.inputs.parts
        changed = [p * (1 - 0.5 / (1 + self._variants)) if p.is_floating_point() else p.flip(-1) for p in parts]
        return self.inputs.with_parts([part.flip(0) for part in changed]) if parts else self.inputs

    def _needed(self, hooks: list[int], muted: list[int]) -> list[int]:
        """The `hooks` without which the output is another, found by halving. The `muted` ones never fire."""
        if not hooks:
            return []
        inputs = self.variant()
        if outputs_allclose(
            self.attempt(inputs, muted=hooks + muted), self.attempt(inputs, muted=muted), self.tolerance / 100
        ):
            return []
        return hooks if len(hooks) == 1 else self._needed(hooks[::2], muted) + self._needed(hooks[1::2], muted)

    def _caches(self, changes: AttributeDiff) -> list[Entry]:
        """Attributes that the model fills again when they are emptied, with the same values for any input."""
        groups: dict[tuple[type, str], list[Entry]] = {}
        filled = {(id(table), key) for table, key, _ in changes.entries}
        for module in self.runner.source.modules:
            for key, value in attributes(module).items():
                if (id(vars(module)), key) in filled or isinstance(value, dict | Tensor):
                    empty: Any = type(value)() if type(value) is dict else None
                    grew = any(table is value for table, _, _ in changes.entries)
                    if _has_floating_tensor(value) or grew or value is None:
                        groups.setdefault((type(module), key), []).append((vars(module), key, empty))
        return [entry for group in groups.values() if self._refills(group) for entry in group]

    def _refills(self, group: list[Entry]) -> bool:
        def contents(_: Any) -> Any:
            return trees.tree_map_with_path(lambda _, tensor: tensor.clone(), [table[key] for table, key, _ in group])

        def twice(_: Any) -> Any:
            return contents(self.runner.call(self.inputs))

        def emptied() -> list[Entry]:
            return [(table, key, None if empty is None else {}) for table, key, empty in group]

        refilled = self.attempt(self.variant(), patches=emptied(), read=contents)
        if refilled is FAILED or not list(trees.tensors(refilled)):
            return False
        return outputs_allclose(refilled, self.attempt(self.inputs, patches=emptied(), read=twice), 1e-6)

    def _keeps_changing(self) -> bool:
        """Whether a second pass changes more than caches. What is only set up once does not make a model restless."""
        caches = {(id(table), key) for table, key, _ in self.runner.caches}

        def second(_: Any) -> bool:
            trace = self.runner.trace(wide=True)
            self.runner.call(self.variant())
            changes = trace.changes()
            changes.entries = [entry for entry in changes.entries if (id(entry[0]), entry[1]) not in caches]
            return bool(changes)

        return self.attempt(self.inputs, read=second) is not False


def _is_known_layer(layer: Layer) -> bool:
    return isinstance(layer.module, _BatchNorm) or not layer.has_running_statistics


def _has_floating_tensor(value: Any) -> bool:
    return any(isinstance(item, Tensor) and item.is_floating_point() for item in reachable([value], 1))
