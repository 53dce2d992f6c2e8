"""What depends on the way in which the model is called: which arguments are per sample, and what the output holds."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from itertools import combinations
from typing import Any

import torch
from torch import Tensor

from ttahooks import trees
from ttahooks.runtime.inputs import Inputs
from ttahooks.runtime.inspection import FAILED, ModelInspector, outputs_allclose
from ttahooks.runtime.runner import Runner
from ttahooks.runtime.taps import ACTIVATIONS, OpRecorder, OutputInjector, Tap

Finder = Callable[[Any], tuple[trees.Path, Tensor] | None]
_MOST_TRIALS = 8


def signature(inputs: Inputs) -> Hashable:
    """Equal for calls that the model treats alike."""
    args, kwargs = inputs.tree
    if len(args) == 1 and not kwargs and inputs.path == (0, 0) and inputs.main is not None:
        return ()
    size = inputs.size
    leaves = [(path, leaf) for path, leaf in trees.leaves(inputs.tree) if len(path) == 2 or isinstance(leaf, Tensor)]
    return frozenset(
        (_general(path), leaf.shape[:1] == (size,) if isinstance(leaf, Tensor) else leaf is True)
        for path, leaf in leaves
    )


def _general(path: trees.Path) -> trees.Path:
    """Without the places in lists, whose length may vary."""
    return (*path[:2], *(key for key in path[2:] if not isinstance(key, int)))


class CallSpec:
    """One way of calling the model.

    Attributes:
        producer_op: The name of the operation that made the scores.
        tap: Where other scores can be put in, if the model derives other fields from them.
        activated: Whether `tap` lies before a last softmax or sigmoid.
        fields: How many entries the output has.
    """

    def __init__(self, inspector: ModelInspector, output: Any, recording: OpRecorder, find: Finder) -> None:
        found = find(output)
        self.fields, self.find = len(list(trees.leaves(output))), find
        made_by = recording.tap_of(found[1]) if found else None
        self.producer_op = made_by.producer_op.name if made_by else None
        self.tap: Tap | None = None
        self.activated = False
        self._rows: list[tuple[trees.Path, ...] | None] = []
        if found and self.fields > 1:
            self._find_tap(inspector)

    def _find_tap(self, inspector: ModelInspector) -> None:
        recording = OpRecorder()  # Anew, since the survey's own operations must not be counted.
        output = inspector.run(inspector.inputs, within=recording)
        found = self.find(output)
        if found and (tap := recording.tap_of(found[1])):
            if tap.name in ACTIVATIONS and tap.parent:
                tap, self.activated = tap.parent, True
            other = inspector.attempt(inspector.inputs, within=OutputInjector(tap, _disturbed))
            if other is not FAILED and not outputs_allclose(
                _without(other, found[0]), _without(output, found[0]), 1e-6
            ):
                self.tap = tap

    def enable_batch_slicing(self, runner: Runner, inputs: Inputs) -> Inputs:
        """The inputs, able to tell their rows. The trial for that is made when a piece first asks."""
        return replace(inputs, row_paths=partial(self._row_paths, runner, inputs))

    def _row_paths(self, runner: Runner, inputs: Inputs) -> tuple[trees.Path, ...] | None:
        if not self._rows:
            self._rows.append(None if inputs.main is None else self._try_rows(ModelInspector(runner, inputs)))
        return self._rows[0]

    def _try_rows(self, inspector: ModelInspector) -> tuple[trees.Path, ...] | None:
        """The arguments that, cut together, give the same rows as the whole batch."""
        inputs, size = inspector.inputs, inspector.inputs.size
        assert inputs.path and inputs.main is not None
        # Rows that differ, in another number and order, so that nothing can fit by chance.
        base = inspector.variant() if size == 1 else inputs
        index = torch.tensor([size - 1, 0] if size != 2 else [1, 0, 1], device=inputs.main.device)
        whole = self._scores(inspector.attempt(base))
        if whole is FAILED or (size > 1 and whole.shape[:1] != (size,)):
            return None
        expected = (whole if whole.shape[:1] == (size,) else whole[None])[index]
        for choice in _list_row_choices(inputs):
            paths = (inputs.path, *choice)
            trial = replace(base, row_paths=partial(tuple, paths)).select(index)
            if outputs_allclose(self._scores(inspector.attempt(trial)), expected, inspector.tolerance):
                return tuple(path for path in inputs.tensors if path in paths)
        return None

    def _scores(self, output: Any) -> Any:
        found = None if output is FAILED else self.find(output)
        return found[1] if found else FAILED


def _list_row_choices(inputs: Inputs) -> list[tuple[trees.Path, ...]]:
    """Return sets of the other arguments that may have a row for each sample, the largest first."""
    others = [p for p, tensor in inputs.tensors.items() if tensor.shape[:1] == (inputs.size,) and p != inputs.path]
    choices = [c for count in range(len(others), -1, -1) for c in combinations(others, count)][:_MOST_TRIALS]
    return list(dict.fromkeys([*choices, ()]))


def _disturbed(scores: Tensor) -> Tensor:
    return 1 - 2 * scores.flip(list(range(scores.ndim)))


def _without(output: Any, path: trees.Path) -> dict[trees.Path, Any]:
    return {place: leaf for place, leaf in trees.leaves(output) if place != path}


class CallSpecs:
    """The forms seen so far. The first call also has the model's habits surveyed."""

    def __init__(self, runner: Runner, find: Finder, *, tune: bool, trains: bool) -> None:
        self.runner, self.find, self.tune, self.trains = runner, find, tune, trains
        self._forms: dict[Hashable, CallSpec] = {}
        self._trained = self.mutes_hooks = False
        self._surveyed: Hashable = None

    def known(self, inputs: Inputs) -> CallSpec | None:
        """The form of this call, if it has been seen."""
        return self._forms.get(signature(inputs)) if self.is_inspected else None

    def inspector(self, inputs: Inputs) -> tuple[CallSpec, Any]:
        """The form of this call, and the source's output."""
        inspector, recording = ModelInspector(self.runner, inputs), OpRecorder()
        if form := self.known(inputs):
            return form, inspector.run(inputs)
        if self.is_inspected:
            plain = inspector.run(inputs, within=recording)
        else:
            plain = inspector.inspect_model(recording, tune=self.tune, trains=self.trains, mutes_hooks=self.mutes_hooks)
            self._forms, self._surveyed = {}, self._model()
        form = self._forms[signature(inputs)] = CallSpec(inspector, plain, recording, self.find)
        return form, plain

    @property
    def is_inspected(self) -> bool:
        """Whether the model, as it is now, has been surveyed."""
        return self._surveyed == self._model()

    def reset(self) -> None:
        """Have the next call survey the model again."""
        self._forms, self._surveyed = {}, None

    def clear_cache(self) -> None:
        """Look at the output again, since it has gained fields."""
        self._forms = {}

    def _model(self) -> Hashable:
        runner = self.runner
        self._trained |= runner.overrides_train and runner.model.training
        return runner.source.layout, self._trained
