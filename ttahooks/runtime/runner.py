"""Running the one model with given weights and statistics, leaving no trace."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from ttahooks.replay import backend
from ttahooks.replay.cache import GraphCache
from ttahooks.runtime.batchnorm import BatchNormPatcher, Site
from ttahooks.runtime.fingerprint import GraphValidator
from ttahooks.runtime.hooks import DERIVING, Hooks
from ttahooks.runtime.inputs import Inputs
from ttahooks.runtime.moments import Moments
from ttahooks.runtime.network import Network
from ttahooks.runtime.norm_layers import find_stateless_layers, statistics_layers
from ttahooks.runtime.patches import Entry, Patches
from ttahooks.runtime.source import Source
from ttahooks.runtime.spectral_norm import compute_singular_vectors
from ttahooks.runtime.traces import AttributeCheckpoint, attributes, reachable
from ttahooks.runtime.weights import device_of

Statistics = Callable[[Site], None] | Mapping[str, Moments] | None
"""A function that chooses for each site, fixed moments by site, or None for the stored ones."""


def is_compiled_wrapper(module: nn.Module) -> bool:
    """Whether this is what `torch.compile(model)` returns."""
    return "_orig_mod" in module._modules


def use_fixed(moments: Mapping[str, Moments], site: Site) -> None:
    """Give a site its fixed moments, if it has any."""
    site.moments = moments.get(site.name)
    site.share = float(site.moments is not None)


class Runner:
    """One for a model. Between passes the model is exactly as the caller left it.

    `ModelInspector` fills in the model's habits, which are the attributes from `forward_mutates_state` on.

    Attributes:
        model: The model, without wrappers.
        forward: Runs it past the hooks of the module that the caller calls.
        compiled: Does the same in the caller's compiled graph, if there is one.
        autocast: The device type and dtype of the caller's autocast region, if any.
        is_trained_by_caller: Whether its buffers follow weights that the caller trains, as under `attach`.
        has_stateless_sites: Whether GroupNorm and LayerNorm layers are sites too.
        graphs: Replays passes and other tensor computations, within the calls of an adaptation.
        has_eager_gradients: Whether a pass of this call has built an autograd graph of the model's own layers.
        forward_mutates_state: Whether a pass changes the model's attributes or buffers.
        written: The parameters that a pass, or `train()`, writes to.
        caches: The patches that empty the tables which the model computes from its weights and keeps.
        draws: Whether it draws random numbers even in eval mode.
        channels_last: Whether it is faster, and no different, with images in that memory layout.
    """

    def __init__(
        self, model: nn.Module, *, cuda_graphs: bool, is_trained_by_caller: bool, has_stateless_sites: bool
    ) -> None:
        self.is_trained_by_caller, self.has_stateless_sites = is_trained_by_caller, has_stateless_sites
        self.cuda_graphs, self.graphs, self.has_eager_gradients = cuda_graphs, GraphCache(), False
        self.model, self.source = model, Source(model)
        self.forward: Callable[..., Any] = model
        self.compiled: Callable[..., Any] | None = None
        self.autocast: tuple[str, torch.dtype] | None = None
        self.patches, self.hooks = Patches(), Hooks()
        self._layout = -1
        self._staying: Network | None = None
        self.sync_with_model()

    def sync_with_model(self, *, thorough: bool = False, stepped: Collection[str] = ()) -> None:
        """Catch up with whatever the caller has done to the model."""
        self.patches.undo()
        source = self.source
        source.sync_with_model(thorough=thorough, stepped=stepped)
        self.hooks.sync_with_model(source.modules if self.forward is self.model else source.modules[1:])
        if self._layout == source.layout:
            return
        self.device = device_of(self.model)
        stateless_layers = find_stateless_layers(self.model, self.device) if self.has_stateless_sites else {}
        self.sites = BatchNormPatcher(statistics_layers(self.model) | stateless_layers, self.patches)
        self.graphs.clear()
        self.graphs = GraphCache(backend.create_backend(self.device) if self.cuda_graphs else None)
        self.graph_validator = GraphValidator(source, self.graphs)
        names = {id(tensor): name for name, tensor in source.tensors.items()}
        self._slots: dict[str, list[tuple[dict[str, Any], str]]] = {}
        for table in source.tables:
            for key, item in table.items():
                self._slots.setdefault(names.get(id(item), ""), []).append((table, key))
        self.overrides_train = any(type(module).train is not nn.Module.train for module in source.modules)
        self.forward_mutates_state = self.draws = self.channels_last = False
        self.written: set[str] = set()
        self.caches: list[Entry] = []
        tables = [table for module in source.modules for table in (vars(module), module._buffers)]
        self._inferred: list[tuple[dict[str, Any], str]] = [
            (table, key) for table in tables for key in table if _frozen(table, key)
        ]
        self._layout = source.layout

    @property
    def can_replay(self) -> bool:
        """Whether a pass is nothing but its kernels, so that a graph of them may stand in for it."""
        return self.graphs.is_active and not (self.forward_mutates_state or self.draws or self.hooks.has_hooks)

    def network(self, name: str, weights: Mapping[str, Tensor]) -> Network:
        """The model with these weights."""
        layers = {key: layer.module for key, layer in self.sites.layers.items() if layer.has_running_statistics}
        return Network(name, self.model, weights, layers)

    def run(
        self,
        network: Network,
        inputs: Inputs,
        statistics: Statistics = None,
        *,
        label: str = "",
        grad: bool = False,
        own: bool = False,
        within: AbstractContextManager[Any] | None = None,
    ) -> Any:
        """The whole output of one pass, in eval mode.

        Args:
            network: Gives the weights.
            inputs: The arguments.
            statistics: Those of the BatchNorm layers.
            label: Tells `statistics` which pass this is.
            grad: Whether to build a graph.
            own: Whether this is the caller's own pass, which their hooks see and which advances the model's state.
            within: Held around the model's `forward`.
        """
        self.has_eager_gradients |= grad
        compiled, keeps_layout = (
            self._select_execution(network, statistics, grad or bool(within)) if own else (None, False)
        )
        try:
            with (
                self.holding(network, statistics, label, grad=grad, own=own, eager=not compiled),
                within or nullcontext(),
            ):
                return self.call(
                    inputs, grad=grad, channels_last=self.channels_last and not keeps_layout, forward=compiled
                )
        except RuntimeError as error:
            # A .view() on feature maps can pass the survey and fail at another size or in another branch.
            if keeps_layout or not self.channels_last or "view size is not compatible" not in str(error):
                raise
        self.channels_last, self._staying = False, None
        return self.run(network, inputs, statistics, label=label, grad=grad, own=own, within=within)

    def _select_execution(
        self, network: Network, statistics: Statistics, is_instrumented: bool
    ) -> tuple[Callable[..., Any] | None, bool]:
        """For the user's pass, return their compiled graph if it applies, and whether to keep their layout.

        A pass that changes nothing equals theirs bit for bit.
        """
        has_source_weights = not (is_instrumented or network.weights or callable(statistics))
        is_compilable = has_source_weights and not (statistics and self.sites.needs_interception(statistics))
        compiled = self.compiled if is_compilable else None
        is_observed = self.hooks.watching or self.forward_mutates_state
        return compiled, bool(compiled or is_observed or (has_source_weights and not statistics))

    def call(
        self,
        inputs: Inputs,
        *,
        grad: bool = False,
        channels_last: bool = False,
        forward: Callable[..., Any] | None = None,
    ) -> Any:
        """Call the model as it is held just now."""
        if inputs.main is not None:
            # Always a copy: some models normalise their input in place.
            fits = channels_last and inputs.main.ndim == 4 and not inputs.channels_last
            layout = torch.channels_last if fits else torch.preserve_format
            inputs = inputs.with_main(inputs.main.clone(memory_format=layout))
        elif inputs.parts:
            inputs = inputs.with_parts([part.clone() for part in inputs.parts])
        args, kwargs = inputs.tree
        # The cache of autocast would serve stale weights.
        autocast = torch.autocast(*self.autocast, cache_enabled=False) if self.autocast else nullcontext()
        with torch.set_grad_enabled(grad), autocast:
            for hook in self.model._forward_pre_hooks.values():
                if isinstance(hook, DERIVING):
                    hook(self.model, args)
            return (forward or self.forward)(*args, **kwargs)

    @contextmanager
    def holding(
        self,
        network: Network,
        statistics: Statistics = None,
        label: str = "",
        *,
        grad: bool = False,
        own: bool = False,
        eager: bool = True,
        backward: bool = False,
        muted: Collection[int] | None = None,
    ) -> Iterator[None]:
        """Have the model be `network` for a moment. `muted` names the hooks that an extra pass does without."""
        patches, mark = self.patches, len(self.patches.log)
        put_statistics = partial(self._put_statistics, network.name, label or network.name, statistics, backward)
        try:
            if network is self._staying:
                put_statistics()
                yield
                return
            hooks = self.hooks
            if muted is None:
                muted = [key for key in hooks.watching if not own or key in hooks.fired]
            hooks.mute(patches, muted)
            if own and hooks.watching:
                hooks.observe(patches)
            self.hooks.expect_own(patches, self.source.modules, lasting=own)
            if network.weights or grad:
                self._put_weights(network.weights, grad)
            self._put_mode(refresh=bool(network.weights), eager=eager)
            put_statistics()
            if not own:
                patches.defer(self.trace(wide=self.forward_mutates_state).undo)
            yield
        finally:
            patches.undo(mark)

    @contextmanager
    def patch_model_for_passes(self, network: Network, *, repeat: bool) -> Iterator[None]:
        """Set the model up once for many extra passes without gradients, between which no code of the caller's runs.

        With `repeat`, the first pass's choice of statistics stands for the others, unless it rested on the images.
        """
        # A restless model's pass would start from what the one before has left. A replay needs no set-up.
        if self.forward_mutates_state or self.can_replay:
            yield
            return
        with self.holding(network.copy(network.name, {**network.weights, **self._kernels(network.weights)})):
            self.patches.apply(
                [(vars(self), "_staying", network), (vars(self.sites), "chosen", {} if repeat else None)]
            )
            yield

    def _kernels(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """In the layout into which each pass would convert them. A subclass or a `train()` may rely on their own."""
        if self.overrides_train or not self.channels_last:
            return {}
        kernels = {id(m._parameters.get("weight")) for m in self.source.modules if type(m) is nn.Conv2d}
        names = (name for name in weights if id(self.source.tensors[name]) in kernels)
        return {name: weights[name].contiguous(memory_format=torch.channels_last) for name in names}

    @contextmanager
    def disable_observer_hooks(self) -> Iterator[None]:
        """Have the model without the hooks that only watch it, and with its caches empty, for copying."""
        mark = len(self.patches.log)
        try:
            self.hooks.mute(self.patches, self.hooks.watching)
            self.patches.apply(self._emptied())
            yield
        finally:
            self.patches.undo(mark)

    def _emptied(self) -> list[Entry]:
        return [(table, key, copy.copy(empty)) for table, key, empty in self.caches]

    def trace(self, *, wide: bool, parameters: Collection[str] | None = None) -> AttributeCheckpoint:
        """The model's attributes now. If `wide`, also all that they hold, its buffers and the written parameters."""
        modules = self.source.modules
        if not wide:
            return AttributeCheckpoint(map(vars, modules))
        held = reachable(value for module in modules for value in attributes(module).values())
        buffers = (buffer for module in modules for buffer in module._buffers.values() if buffer is not None)
        weights = self._slotted(self.written if parameters is None else parameters)
        return AttributeCheckpoint([*map(vars, modules), *self.source.tables], [*held, *buffers, *weights])

    def _slotted(self, names: Collection[str]) -> list[Tensor]:
        return [table[key] for name in names for table, key in self._slots[name][:1]]

    def _put_weights(self, weights: Mapping[str, Tensor], grad: bool) -> None:
        own = self.source.tensors
        entries = self._emptied() + self._bypass_parametrization_cache()
        if self.is_trained_by_caller:
            weights = {**weights, **compute_singular_vectors(self.model, own, weights)}
        with torch.set_grad_enabled(grad):
            for name, tensor in weights.items():
                tensor = tensor if tensor.dtype == own[name].dtype else tensor.to(own[name].dtype)
                entries += [(table, key, tensor) for table, key in self._slots[name]]
        if grad:
            others = [tensor for name, tensor in own.items() if name not in weights and tensor.requires_grad]
            self.patches.defer(partial(_require_grad, others, [True] * len(others)))
            _require_grad(others, [False] * len(others))
            # Autograd cannot save what the model cached under inference_mode.
            self.patches.apply([(t, key, t[key].clone()) for t, key in self._inferred if _frozen(t, key)])
        self.patches.apply(entries)

    def _bypass_parametrization_cache(self) -> list[Entry]:
        """Under `parametrize.cached()`, a pass would get the tensors that were derived from another pass's weights."""
        if not parametrize._cache_enabled:
            return []
        modules = [module for module in self.source.modules if parametrize.is_parametrized(module)]
        return [
            (parametrize._cache, (id(m), name), None)
            for m in modules
            for name in m.get_submodule("parametrizations")._modules
        ]

    def _put_mode(self, *, refresh: bool, eager: bool) -> None:
        modules = self.source.modules
        training = [(vars(module), "training", False) for module in modules if module.training]
        if self.overrides_train and (training or refresh):
            self._call_train_method(refresh=refresh)
        self.patches.apply(training)
        if eager:  # A compiled graph would not notice that the statistics change from pass to pass.
            self.patches.apply([(vars(m), "forward", m._orig_mod) for m in modules if is_compiled_wrapper(m)])
            self.patches.apply([(vars(m), "_compiled_call_impl", None) for m in modules[1:] if m._compiled_call_impl])

    def _call_train_method(self, *, refresh: bool) -> None:
        """The model's own `train()` may merge, freeze or precompute something, from the weights that it has then."""
        modules = self.source.modules
        trace = AttributeCheckpoint([*map(vars, modules), *self.source.tables], self._slotted(self.written))
        tensors = [t for module in modules for t in module._parameters.values() if t is not None and t.is_leaf]
        flags, mark = [tensor.requires_grad for tensor in tensors], len(self.patches.log)
        self.patches.defer(trace.undo)
        self.patches.defer(partial(_require_grad, tensors, flags))
        with torch.enable_grad():
            for mode in (True, False) if refresh else (False,):
                self.model.train(mode)
        self.patches.undo(mark + 1)
        self.patches.log[mark] = trace.changes().undo

    def _put_statistics(self, network: str, label: str, statistics: Statistics, backward: bool) -> None:
        if callable(statistics):
            self.sites.begin(network, label, statistics, backward=backward)
        elif statistics and self.sites.uses:
            self.sites.begin(network, label, partial(use_fixed, statistics), backward=backward)
        elif statistics:
            self.patches.apply(self.sites.holding(statistics))


def _require_grad(tensors: Sequence[Tensor], flags: list[bool]) -> None:
    for tensor, flag in zip(tensors, flags, strict=True):
        tensor.requires_grad = flag


def _frozen(table: dict[str, Any], key: str) -> bool:
    return isinstance(table.get(key), Tensor) and table[key].is_inference()
