"""The hooks on a model's layers, which extra passes must not fire unless the output needs them."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import nn
from torch.nn.modules import module as torch_module
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm
from torch.utils.hooks import RemovableHandle

from ttahooks import trees
from ttahooks.errors import AdaptationError
from ttahooks.runtime.patches import ABSENT, Patches, put
from ttahooks.runtime.traces import are_identical

DERIVING = WeightNorm | SpectralNorm | BasePruningMethod
_FORWARD = ("_forward_pre_hooks", "_forward_hooks")
_BACKWARD = ("_backward_pre_hooks", "_backward_hooks")
_GLOBAL_FORWARD = (torch_module._global_forward_pre_hooks, torch_module._global_forward_hooks)
_GLOBAL_BACKWARD = (torch_module._global_backward_pre_hooks, torch_module._global_backward_hooks)
_GRADIENT_HOOK_ERRORS = ("cannot register a hook on a tensor that", "can't retain_grad on Tensor that")


@dataclass(eq=False)
class _HookOverride:
    """Replaces a hook in one thread. Global hooks fire in other threads meanwhile, which get the original."""

    original: Callable[..., Any]
    replacement: Callable[..., Any]
    thread_id: int | None

    def __call__(self, *args: Any) -> Any:
        return (self.replacement if threading.get_ident() == self.thread_id else self.original)(*args)


def _override_hook(patches: Patches, table: dict[int, Any], key: int, replacement: Callable[..., Any]) -> None:
    override = _HookOverride(table[key], replacement, threading.get_ident())

    def restore_hook() -> None:
        """A hook may have removed itself, and other threads restore a global one in any order."""
        override.thread_id, hook = None, table.get(key)
        while isinstance(hook, _HookOverride) and hook.thread_id is None:
            hook = table[key] = hook.original

    patches.defer(restore_hook)
    table[key] = override


class Hooks:
    """Sorts the hooks, global ones included, into those that are part of the model and those that only watch it.

    Attributes:
        needed: The ids of the first kind.
        watching: The ids of the second kind that are registered now.
        observer_mutated_output: Whether a hook that was taken to watch has changed the pass.
        suspects: The ids of watching hooks that wrote to something that the model's code reads.
        read_model_state: If set, `observe` calls it around each hook to find `suspects`.
        fired: The ids of the watching hooks that have seen this call. If the call is repeated, they are muted.
    """

    def __init__(self) -> None:
        self.needed: set[int] = set()
        self.watching: list[int] = []
        self.suspects: set[int] = set()
        self.read_model_state: Callable[[], list[Any]] | None = None
        self.fired: set[int] = set()
        self.observer_mutated_output = False
        self._hooked: list[nn.Module] = []

    def sync_with_model(self, modules: Iterable[nn.Module]) -> None:
        """Find the hooks as they are now."""
        self._hooked = [
            m for m in modules if m._forward_hooks or m._forward_pre_hooks or m._backward_hooks or m._backward_pre_hooks
        ]
        hooks = [item for table in self._list_forward_tables() for item in list(table.items())]
        self.watching = [key for key, hook in hooks if key not in self.needed and not isinstance(hook, DERIVING)]

    def _list_forward_tables(self) -> list[dict[int, Any]]:
        return [*_GLOBAL_FORWARD, *(vars(module)[kind] for module in self._hooked for kind in _FORWARD)]

    @property
    def has_hooks(self) -> bool:
        """Whether any layer runs a hook of any kind."""
        return bool(self._hooked or any(_GLOBAL_FORWARD) or any(_GLOBAL_BACKWARD))

    def mute(self, patches: Patches, keys: Collection[int]) -> None:
        """Until the patches are undone, mute these forward hooks and every backward hook."""
        if not self.has_hooks:
            return
        patches.apply(
            [
                (vars(m), kind, OrderedDict(item for item in table.items() if kind in _FORWARD and item[0] not in keys))
                for m in self._hooked
                for kind in (_FORWARD if keys else ()) + _BACKWARD
                if (table := vars(m)[kind])
            ]
        )
        muted = [(table, key) for table in _GLOBAL_FORWARD for key in keys if key in table]
        muted += [(table, key) for table in _GLOBAL_BACKWARD for key in list(table)]
        for table, key in muted:
            _override_hook(patches, table, key, lambda *_: None)

    def expect_own(self, patches: Patches, modules: Iterable[nn.Module], *, lasting: bool) -> None:
        """Hooks that the model adds until the patches are undone, as Hugging Face's do at a first call, are its own.

        They go again after an extra pass, as does the attribute by which the model remembers them.
        """
        first = RemovableHandle.next_id

        def settle() -> None:
            added = range(first, RemovableHandle.next_id)
            if lasting:
                self.needed.update(added)
            elif added:
                tables = [table for m in modules for kind, table in vars(m).items() if kind.startswith(_FORWARD)]
                put([(table, key, ABSENT) for table in tables for key in table if key in added])

        patches.defer(settle)

    def observe(self, patches: Patches) -> None:
        """Until the patches are undone, a watching hook that turns out to change the pass counts as needed."""
        for table in self._list_forward_tables():
            for key in (key for key in self.watching if key in table):
                _override_hook(patches, table, key, partial(self._observe, key, table[key]))

    def _observe(self, key: int, hook: Callable[..., Any], module: nn.Module, *seen: Any) -> Any:
        tensors = [tensor for _, tensor in trees.tensors(seen) if not tensor.is_inference()]
        versions = [tensor._version for tensor in tensors]
        self.fired.add(key)
        model_state = self.read_model_state and self.read_model_state()
        with explain_gradient_hook_errors():
            result = hook(module, *seen)
        if not (result is None or result is seen[-1]) or versions != [tensor._version for tensor in tensors]:
            self.needed.add(key)
            self.observer_mutated_output = True
        elif self.read_model_state and not are_identical(model_state, self.read_model_state()):
            self.suspects.add(key)
        return result


@contextmanager
def explain_gradient_hook_errors() -> Iterator[None]:
    """Turn torch's error for a hook that expects gradients, as Grad-CAM's do, into one that gives the remedy."""
    try:
        yield
    except RuntimeError as error:
        if isinstance(error, AdaptationError) or not any(text in str(error) for text in _GRADIENT_HOOK_ERRORS):
            raise
        raise AdaptationError(
            "A forward hook calls register_hook() or retain_grad() on an activation, and adapted outputs have no "
            "autograd graph. Have the hook check requires_grad first, and compute such gradients on tta.snapshot()."
        ) from error
