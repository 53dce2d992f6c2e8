"""The model as the caller wants it, told apart from what calls have done to it."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from operator import attrgetter, is_
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from ttahooks.runtime.patches import ABSENT, put
from ttahooks.runtime.traces import AttributeCheckpoint
from ttahooks.runtime.weights import named_tensors, overwrite, same, snapshot


def _stamp(tensor: Tensor) -> tuple[int, int]:
    return 0 if tensor.is_inference() else tensor._version, 0 if tensor.is_sparse else tensor.data_ptr()


class Source:
    """A copy of the model's tensors that follows the caller's changes and not those of a call.

    Attributes:
        values: The copy, by name.
        modules: The model's modules as they are now.
        tensors: Its tensors as they are now.
        touched: The names of those that calls have written to.
        always_touched: Those that every call writes to, perhaps through `.data`, which leaves no sign.
        adopted: The names of those that the caller has changed.
        revision: Rises when the caller changes weights, statistics or layers.
        layout: Rises when layers or tensors come or go, or are moved or cast.
    """

    def __init__(self, model: nn.Module) -> None:
        self.model, self.values = model, snapshot(named_tensors(model))
        self.touched: set[str] = set()
        self.always_touched: set[str] = set()
        self.adopted: set[str] = set()
        self._stepped: set[str] = set()
        self.revision = self.layout = 0
        self._displaced: dict[tuple[int, str], tuple[dict[str, Any], str, Any, Any]] = {}
        self._calling = self._was_stepped = False
        self._look()

    def note_optimizer_step(self, optimizer: Optimizer, *_: Any) -> None:
        """A hook for every optimizer, since a fused one changes parameters without incrementing their version."""
        parameters = chain.from_iterable(group["params"] for group in optimizer.param_groups)
        self._was_stepped |= not self._tensor_ids.isdisjoint(map(id, parameters))

    def sync_with_model(self, *, thorough: bool = False, stepped: Collection[str] = ()) -> None:
        """Adopt what has changed since the last call.

        Args:
            thorough: Whether to compare values, which alone shows what was written through `.data`.
            stepped: Parameters that an attached optimiser moves, away from their source values.
        """
        if self._calling:
            self._end_call()
        self._stepped.update(stepped)
        thorough, self._was_stepped = thorough or self._was_stepped, False
        if self._unchanged() and not thorough:
            return
        modules, tensors, stamps = self.modules, self.tensors, dict(zip(self.tensors, self._stamps, strict=True))
        self._look()
        revised = modules != self.modules
        rearranged = revised or tensors.keys() != self.tensors.keys()
        for name, tensor in self.tensors.items():
            saved = self.values.get(name)
            written = tensor is not tensors.get(name) or _stamp(tensor) != stamps[name]
            if saved is not None and (saved.device, saved.dtype) != (tensor.device, tensor.dtype):
                saved = self.values[name] = saved.to(tensor)
                rearranged, written = True, name not in self.touched | self._stepped
            if name in stepped or not (written or (thorough and name not in self.touched | self._stepped)):
                continue
            revised |= self._adopt_tensor(name, tensor, saved)
        for name in self.values.keys() - self.tensors.keys():
            del self.values[name]
        self.revision += revised
        self.layout += rearranged

    def _adopt_tensor(self, name: str, tensor: Tensor, saved: Tensor | None) -> bool:
        """Make `tensor` the source's if it differs, and return whether that changes weights or statistics."""
        self.touched.discard(name)
        if saved is not None and same(tensor, saved) and name not in self._stepped:
            return False
        self.values[name] = tensor.detach().clone()
        self._stepped.discard(name)
        self.adopted.add(name)
        return isinstance(tensor, nn.Parameter) or name.endswith(("mean", "var"))

    def _end_call(self) -> None:
        if not self._unchanged():
            tensors, stamps = self.tensors, dict(zip(self.tensors, self._stamps, strict=True))
            for table, key, old in self._trace.changes().entries:
                first = self._displaced.get((id(table), key))
                old = first[2] if first and first[3] is old else old
                self._displaced[id(table), key] = table, key, old, table.get(key, ABSENT)
            self._look()
            self.touched |= {n for n, t in self.tensors.items() if t is not tensors.get(n) or _stamp(t) != stamps[n]}
        self.touched |= self.always_touched
        self._calling = False

    def restore(self) -> None:
        """Take back what calls have changed."""
        self.sync_with_model(thorough=True)
        # A table that the model rebuilt for another size goes with plain attributes, which stay.
        caches = {(id(m._buffers), key) for m in self.modules for key in m._non_persistent_buffers_set}
        for place, (table, key, old, left) in self._displaced.items():
            resized = place in caches and getattr(old, "shape", None) != getattr(left, "shape", None)
            if table.get(key, ABSENT) is left and not resized:
                put([(table, key, old)])
        self._displaced = {}
        self._look()
        persistent = self.model.state_dict(keep_vars=True) if self.touched else {}
        for name in self.touched & self.tensors.keys() & self.values.keys():
            if name in persistent or self.tensors[name].shape == self.values[name].shape:
                overwrite(self.tensors[name], self.values[name])
        self.touched = set()

    def list_identities(self) -> list[dict[str, Tensor]]:
        """The tensors by which saved state knows its model: those of a checkpoint, and for older states all of them.

        A non-persistent buffer may be a cache, which differs between a model that has run and one just loaded.
        """
        transient = {id(m._buffers.get(key)) for m in self.modules for key in m._non_persistent_buffers_set}
        values = {name: self.values[name] for name in self.tensors if name in self.values}
        persistent = {name: value for name, value in values.items() if id(self.tensors[name]) not in transient}
        return [persistent] if len(persistent) == len(values) else [persistent, values]

    def leave(self, values: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Write other values into the model without their becoming the source, and return what it then holds."""
        for name, tensor in values.items():
            overwrite(self.tensors[name], tensor.reshape(self.tensors[name].shape))
        return snapshot({name: self.tensors[name] for name in values})

    def take_back(self, left: Mapping[str, Tensor]) -> bool:
        """Undo `leave`, unless the caller has changed the model since, and tell whether they have not."""
        current = named_tensors(self.model)
        expected = self.values | dict(left)
        if current.keys() != expected.keys() or not all(same(current[name], expected[name]) for name in current):
            return False
        for name in left:
            overwrite(current[name], self.values[name])
        return True

    @contextmanager
    def calling(self) -> Iterator[None]:
        """Changes in here are the model's own doing. If Ctrl-C skips the end, `sync_with_model` completes it."""
        self._calling = True
        try:
            yield
        finally:
            self._end_call()

    def _look(self) -> None:
        self.modules, self.tensors = list(self.model.modules()), named_tensors(self.model)
        self.tables = [table for m in self.modules for table in (m._modules, m._parameters, m._buffers)]
        self._trace, self._tensor_ids = AttributeCheckpoint(self.tables), set(map(id, self.tensors.values()))
        self._items, self._stamps = self._current_items(), [_stamp(tensor) for tensor in self.tensors.values()]
        self._versioned = [tensor for tensor in self.tensors.values() if not tensor.is_inference()]
        self._dense = [tensor for tensor in self.tensors.values() if not tensor.is_sparse]
        self._signs = self._current_signs()

    def _current_signs(self) -> list[int]:
        """All the stamps at once, since every call looks at them twice."""
        return [*map(attrgetter("_version"), self._versioned), *map(Tensor.data_ptr, self._dense)]

    def _current_items(self) -> list[Any]:
        return [item for table in self.tables if table for item in table.values()]

    def _unchanged(self) -> bool:
        items = self._current_items()
        in_place = len(items) == len(self._items) and all(map(is_, items, self._items))
        return in_place and self._signs == self._current_signs()
