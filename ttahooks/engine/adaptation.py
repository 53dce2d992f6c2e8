"""The `with` block that `adapt` opens."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from types import MappingProxyType, TracebackType
from typing import Any

from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from ttahooks import trees
from ttahooks.engine import distributed as ranks
from ttahooks.engine import readout, serialization
from ttahooks.engine.communicators import LocalCommunicator, ProcessGroupCommunicator
from ttahooks.engine.config import AdaptationConfig
from ttahooks.engine.feedback import apply_feedback
from ttahooks.engine.interception import ForwardInterceptor
from ttahooks.engine.pipeline import serve
from ttahooks.engine.snapshot import build_snapshot
from ttahooks.engine.stream import Stream
from ttahooks.engine.targets import check_model, check_ranks, claimed, find_input_device
from ttahooks.errors import AdaptationError
from ttahooks.protocol import Capability, Health, Piece, Task
from ttahooks.runtime.runner import is_compiled_wrapper
from ttahooks.runtime.scope import outside_inference
from ttahooks.runtime.weights import device_of

# For this thread or asyncio task: each adaptation's current stream, and the adaptations that are paused.
_keys: ContextVar[Mapping[int, str | int]] = ContextVar("streams", default=MappingProxyType({}))
_paused: ContextVar[frozenset[int]] = ContextVar("paused", default=frozenset())


class Adaptation:
    """What `adapt` returns: a context manager that can be entered again to continue.

    Between calls the model holds its source weights. If you change them, or its layers, every stream starts afresh.
    """

    def __init__(self, model: nn.Module, setup: AdaptationConfig, *, keep: bool) -> None:
        self._model, self._setup, self._keep, self._distributed = (
            model,
            setup,
            keep,
            Capability.RANKS in setup.engine_capabilities,
        )
        self._streams: dict[serialization.Key, Stream] = {None: Stream(setup)}
        self._lock = threading.RLock()
        self._block: ExitStack | None = None
        self._calls = 0
        self._retained_tensors: dict[str, Tensor] = {}  # What `keep=True` has put in the source's place.

    @property
    def steps(self) -> int:
        """How many batches the current stream has adapted to."""
        context = self._current().context
        return context.steps if context else 0

    @property
    def streams(self) -> list[str | int]:
        """The keys of the named streams, in the order of their first calls."""
        with self._lock:
            return [key for key in self._streams if key is not None]

    @property
    def metrics(self) -> dict[str, float]:
        """The last step's numbers, such as `loss`, `confidence` and what the guard did."""
        return {name: float(value) for name, value in self._current().metrics.items()}

    @property
    def pieces(self) -> list[Piece]:
        """The pieces at work. Before the first call, those that ten classes would get."""
        context = self._current().context
        return list(context.pieces) if context else self._setup.recipe.build_pieces(Task())

    def __enter__(self) -> Adaptation:
        setup, model, inner = self._setup, self._model, self._setup.model
        check_model(inner)
        check_ranks(model, self._distributed)
        with self._lock, ExitStack() as block, outside_inference():
            block.enter_context(claimed(inner))
            self._restore_source_weights()
            setup.load_reference()
            # A wrapper's own forward is bypassed, but not the hooks of the model inside it.
            setup.runner.forward = inner.forward if inner is model else inner
            self._compiled = model.forward if is_compiled_wrapper(model) and model._orig_mod is inner else None
            setup.team = (
                ProcessGroupCommunicator(partial(device_of, inner)) if self._distributed else LocalCommunicator()
            )
            entry = ForwardInterceptor(model, inner, self._lock, self._drive)
            block.callback(self._leave)
            block.callback(entry.remove)
            entry.install()
            block.enter_context(register_optimizer_step_post_hook(setup.runner.source.note_optimizer_step))
            self._input_device = find_input_device(model)
            self._block, self._calls = block.pop_all(), 0
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        assert self._block
        team = self._setup.team
        with self._lock, self._block:
            try:
                if kind is None and not team.broken:
                    self.join()
                elif kind is not None:
                    team.abort(self._streams[None].trained)
            finally:
                self._block = None
                for stream in self._streams.values():
                    if stream.context:
                        stream.context.run("teardown")
        if kind is None:
            self._warn_on_exit()

    @contextmanager
    def stream(self, key: str | int) -> Iterator[None]:
        """Within this block, calls from this thread belong to the stream `key`, which has its own state.

        `steps`, `metrics`, `reset`, `snapshot`, `health` and `feedback` refer to it too. Every stream starts from
        the same seed.
        """
        if type(key) not in (str, int):
            raise AdaptationError(f"A stream's key must be a str or an int, so that it can be saved; got {key!r}.")
        if self._distributed:
            raise AdaptationError("Ranks that adapt together share one stream: drop distributed=True to have several.")
        token = _keys.set({**_keys.get(), id(self): key})
        try:
            yield
        finally:
            _keys.reset(token)

    def drop(self, key: str | int) -> None:
        """Free the stream `key`, if there is one. Using the key again starts a new stream."""
        with self._lock:
            stream = self._streams.pop(key, None) if key is not None else None
            if stream and stream.context and self._block:
                stream.context.run("teardown")
                if stream.trained:  # Graphs keep its weights alive.
                    self._setup.runner.graphs.clear()

    def reset(self) -> None:
        """Return the current stream to its start, random draws included. Every rank must call it."""
        self.join()
        with self._at_source():
            self._current().reset()

    def join(self) -> None:
        """Keep applying the other ranks' updates until all have called this. Without `distributed` it does nothing.

        Exit does it too. Call it before a collective operation of your own, if ranks may have unequal numbers of
        batches.
        """
        if self._block and self._distributed:
            with self._at_source():
                ranks.join(self._current())

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Within this block, calls from this thread or asyncio task give adapted predictions and change no state."""
        token = _paused.set(_paused.get() | {id(self)})
        try:
            yield
        finally:
            _paused.reset(token)

    def snapshot(self) -> nn.Module:
        """An independent copy of the model that predicts as the current stream does just now, in one pass.

        It has the stream's weights, statistics, input filter and correction of the scores, and no state, so each row
        depends on its own image alone. It averages no views. It can be pickled, traced and exported.

        Raises:
            AdaptationError: If a piece changes the predictions in a way that no such module can.
        """
        with self._at_source():
            return build_snapshot(self._current())

    def health(self) -> Health:
        """Whether adapting helps the current stream. It runs the source on the window's samples that are new to it."""
        with self._at_source():
            return readout.health(self._current())

    def feedback(self, inputs: Any, labels: Any) -> None:
        """Give the current stream labelled samples, at any delay and in batches of any size. It is not a step.

        The labels test the adapted predictions against the source's. If those are shown to be worse, calls return the
        source's output until labels show the opposite or the domain changes. Under `lite` and `auto` the labels also
        choose among the search's best candidates, and train a `HeadCorrection`.

        Args:
            inputs: What the model was called with: a tensor, a tuple of arguments or a dict of keywords.
            labels: A class index for each sample or pixel, or 0 and 1 for sigmoids. Negative ones are ignored, and so
                is 255 unless it is a class.

        Raises:
            AdaptationError: If the output has no class scores, or the labels do not fit them. Nothing has changed then.
        """
        with self._at_source():
            key = _keys.get().get(id(self))
            stream = self._streams.get(key) or Stream(self._setup, key=key)
            apply_feedback(stream, inputs, labels)
            self._streams[key] = stream

    def state_dict(self) -> dict[str, Any]:
        """A copy of every stream's state, for `torch.save`. It loads with `weights_only=True`."""
        with self._at_source():
            for stream in self._streams.values():
                readout.prepare_for_saving(stream)
            return serialization.pack(self._streams, self._setup.list_model_digests()[0])

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from saved state, inside the block or before it. Its streams replace those there are.

        Raises:
            AdaptationError: If the state belongs to another model or recipe. Nothing has changed then.
        """
        with self._at_source():
            state = serialization.open_state(state, self._setup.list_model_digests())
            entries = {None: state, **state["streams"]}
            current = {key: self._streams.get(key) or Stream(self._setup, key=key) for key in entries}
            self._streams = {key: serialization.unpack(entry, current[key]) for key, entry in entries.items()}

    def __repr__(self) -> str:
        stream = self._current()
        return readout.describe("Adaptation", stream, [repr(self.health())] if stream.latest or stream.readout else [])

    def _current(self) -> Stream:
        key = _keys.get().get(id(self))
        return self._streams.get(key) or Stream(self._setup)

    def _drive(self, args: tuple[Any, ...], kwargs: dict[str, Any], compiled: Callable[..., Any] | None) -> Any:
        self._setup.runner.compiled = self._compiled or compiled
        key = _keys.get().get(id(self))
        if not self._calls:
            check_model(self._setup.model)
        self._calls += 1
        stream = self._streams.get(key) or self._streams.setdefault(key, Stream(self._setup, key=key))
        runner = self._setup.runner
        try:
            with outside_inference():
                if (device := self._input_device) is not None:
                    args, kwargs = trees.tree_map_with_path(lambda _, tensor: tensor.to(device), (args, kwargs))
                inputs = self._setup.find(args, kwargs)
                runner.graphs.begin_call(list(inputs.tensors.values()), key)
                runner.sync_with_model(thorough=self._calls == 1)
                stream.sync_with_model()
                if runner.graphs.is_active:
                    runner.graph_validator.validate_graphs()
            return serve(stream, inputs, paused=id(self) in _paused.get())
        finally:
            runner.graphs.end_call()

    def _follow(self, *, thorough: bool) -> None:
        self._setup.runner.sync_with_model(thorough=thorough)
        for stream in self._streams.values():
            stream.sync_with_model()

    def _restore_source_weights(self) -> dict[str, Tensor]:
        """Between blocks, put the source back where `keep=True` left other values, and return those."""
        left, self._retained_tensors = self._retained_tensors, {}
        if left and not self._setup.runner.source.take_back(left):
            left = {}
        self._follow(thorough=True)
        return left

    def _leave(self) -> None:
        runner = self._setup.runner
        runner.patches.undo()
        runner.graphs.clear()
        with outside_inference():
            runner.source.restore()
            self._follow(thorough=False)
            if self._keep and not self._setup.team.broken:
                self._retained_tensors = runner.source.leave(readout.kept(self._select_kept_stream()))

    def _list_started_keys(self) -> list[serialization.Key]:
        return [key for key, stream in self._streams.items() if stream.context and stream.context.steps]

    def _select_kept_stream(self) -> Stream:
        """The stream within which the block is left, or else the only one that ran, or else the default one."""
        keys = self._list_started_keys()
        return self._streams[keys[0]] if len(keys) == 1 and id(self) not in _keys.get() else self._current()

    def _warn_on_exit(self) -> None:
        keys, is_in_stream = self._list_started_keys(), id(self) in _keys.get()
        for stream in list(self._streams.values()):
            stream.warn_if_not_adaptable(leaving=True)
        if self._keep and len(keys) > 1 and not is_in_stream:
            warnings.warn(
                f"keep=True can leave one stream in the model, and {len(keys)} ran, so the model holds "
                f"{'the default stream' if None in keys else 'its source weights'}. To choose one, run "
                "`with tta.stream(key), tta: pass`. To get each of them, call tta.snapshot() inside tta.stream(key).",
                stacklevel=3,
            )
        if not (self._calls or self._distributed or (self._keep and keys)):
            warnings.warn(
                f"Nothing was adapted: no call reached this {type(self._model).__name__} inside the block. If your "
                "code calls only a part of it, adapt that part; if it runs within a compiled model, adapt that model.",
                stacklevel=3,
            )

    @contextmanager
    def _at_source(self) -> Iterator[None]:
        """Have the model be the source, and the streams up to date with it, even between blocks."""
        with self._lock, outside_inference():
            left = self._restore_source_weights()
            try:
                yield
            finally:
                self._retained_tensors = self._setup.runner.source.leave(left)
