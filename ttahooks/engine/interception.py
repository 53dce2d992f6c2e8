"""The attributes on the caller's module that turn each of its calls into a step."""

from __future__ import annotations

import inspect
import threading
from collections.abc import Callable
from contextvars import ContextVar, copy_context
from dataclasses import dataclass
from functools import partial, update_wrapper
from typing import Any

import torch
from torch import nn
from torch._C._dynamo.eval_frame import set_eval_frame
from torch._dynamo.decorators import skip
from torch._dynamo.exc import Unsupported

from ttahooks import trees
from ttahooks.errors import AdaptationError
from ttahooks.runtime.patches import ABSENT, put
from ttahooks.runtime.weights import device_of

Driver = Callable[[tuple[Any, ...], dict[str, Any], Callable[..., Any] | None], Any]
"""Takes a call's arguments, and the model's forward under the compiler if the caller has one at work."""

_LOCKED_METHODS = ("state_dict", "load_state_dict")


class _Method:
    """Stands in for a method. The compiler leaves it alone; an export, a trace or a copy gets the method itself."""

    def __init__(self, model: nn.Module, name: str, function: Callable[..., Any]) -> None:
        self.original, self.function = getattr(model, name), function
        earlier = vars(model).get(name)
        self.stand_in = (getattr(type(model), name), model) if earlier is None else (earlier,)
        self.__code__ = getattr(inspect.unwrap(self.original), "__code__", None)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_exporting() or torch.jit.is_tracing():
            return self.original(*args, **kwargs)
        return _uncompiled(self.function, args, kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, self.stand_in


_suspended: ContextVar[Any] = ContextVar("compiler", default=None)


@skip
def _uncompiled(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Like `torch.compiler.disable`, but it remembers the compiler, so that `_compiled` can go back to it."""
    compiler = set_eval_frame(None)
    token = _suspended.set(compiler)
    try:
        return function(*args, **kwargs)
    finally:
        _suspended.reset(token)
        set_eval_frame(compiler)


def _compiled(compiler: Any, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    earlier = set_eval_frame(compiler)
    try:
        return _traced(forward, args, kwargs)
    finally:
        set_eval_frame(earlier)


def _traced(forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The compiler does not start in a frame of torch's own, such as `Sequential.forward`."""
    return forward(*args, **kwargs)


@dataclass
class _CompiledCall:
    """The call of a model that was compiled in place. The compiler meets the adaptation within it."""

    function: Callable[..., Any]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return self.function(*args, **kwargs)
        except Unsupported as error:
            if _uncompiled.__name__ not in str(error):
                raise
            raise AdaptationError(
                "model.compile(fullgraph=True) allows no Python around the forward pass, so it cannot be adapted. Use "
                "compiled = torch.compile(model, fullgraph=True) and adapt `compiled`, or drop fullgraph=True."
            ) from error


class ForwardInterceptor:
    """An instance-level `forward`, which unlike a hook also catches `model.forward(x)`.

    The module's own pre-hooks run before it, and its forward hooks see the adapted output.
    """

    def __init__(self, model: nn.Module, inner: nn.Module, lock: threading.RLock, driver: Driver) -> None:
        self.model, self.inner, self.lock = model, inner, lock
        self.driver: Driver | None = driver
        self.original, self.busy = model.forward, False
        self._installed: list[tuple[str, Any, Any]] = []

    def install(self) -> None:
        """Drive every call through `driver` until `remove`."""
        model = self.model
        methods = {"forward": self._forward, "_replicate_for_data_parallel": self._replica, "__getstate__": self._state}
        methods |= {name: partial(self._call_with_lock, getattr(model, name)) for name in _LOCKED_METHODS}
        for name, function in methods.items():
            method = _Method(model, name, function)
            # Frameworks inspect signatures and code.
            update_wrapper(method, self.inner.forward if name == "forward" else method.original, updated=())
            self._installed.append((name, method, vars(model).get(name, ABSENT)))
            vars(model)[name] = method
        if compiled := vars(model).get("_compiled_call_impl"):  # `model.compile()` has been called.
            checked = _CompiledCall(compiled)
            self._installed.append(("_compiled_call_impl", checked, compiled))
            vars(model)["_compiled_call_impl"] = checked

    def remove(self) -> None:
        """If a framework has wrapped our forward meanwhile, its wrapper stays and ours passes calls on."""
        self.driver, table = None, vars(self.model)
        put((table, name, earlier) for name, method, earlier in self._installed if table.get(name) is method)
        self._installed = []

    def _forward(self, *args: Any, **kwargs: Any) -> Any:
        with self.lock:
            if self.driver and not self.busy:
                try:
                    try:
                        self.busy = True
                        compiler = _suspended.get()
                        return self.driver(
                            args, kwargs, partial(_compiled, compiler, self.original) if compiler else None
                        )
                    finally:
                        self.busy = False
                finally:
                    self.busy = False  # Ctrl-C may have struck in the line above.
        return self.original(*args, **kwargs)

    def _call_with_lock(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """During another thread's call the model holds the student's weights, which are not the caller's."""
        with self.lock:
            return method(*args, **kwargs)

    def _state(self) -> dict[str, Any]:
        """What is copied or pickled is the source, without anything of ours."""
        with self.lock:
            state = dict(type(self.model).__getstate__(self.model))
            put((state, name, earlier) for name, method, earlier in self._installed if state.get(name) is method)
            return state

    def _replica(self) -> nn.Module:
        """`DataParallel`, in which Hugging Face's Trainer wraps a model, gets replicas that take turns on this one."""
        replica = type(self.model)._replicate_for_data_parallel(self.model)
        # Replicas run in threads of their own, which must see the caller's stream and pause.
        vars(replica)["forward"] = partial(copy_context().run, self._from_replica)
        return replica

    def _from_replica(self, *args: Any, **kwargs: Any) -> Any:
        device = device_of(self.inner)
        args, kwargs = trees.tree_map_with_path(lambda _, tensor: tensor.to(device), (args, kwargs))
        return self._forward(*args, **kwargs)
