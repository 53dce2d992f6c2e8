"""Other statistics for each BatchNorm layer, for one pass and without writing to its buffers."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from ttahooks.runtime.moments import Moments
from ttahooks.runtime.norm_layers import Layer
from ttahooks.runtime.patches import Entry, Patches


@dataclass
class Site:
    """One use of a BatchNorm layer in one pass. Pieces choose its statistics in the `normalize` stage.

    The layer normalises with `(1 - share) * stored + share * moments`.

    Attributes:
        name: The layer's name in the model, followed by `#2` at its second use in a pass, and so on.
        layer: The layer.
        input: What it is about to normalise.
        depth: Its place among the BatchNorm layers in running order, in [0, 1).
        network: Whose layer it is, such as `"student"`, `"teacher"` or `"anchor"`.
        label: Which pass this is: the network's name for its plain pass, or a word such as `"view"`.
        share: The weight of the test statistics. It starts at 0.
        moments: The test statistics. None means those of `input`.
        unbiased: Whether the variance of `input` gets Bessel's correction in a blend.
    """

    name: str
    layer: Any
    input: Tensor
    depth: float
    network: str
    label: str
    _holder: Layer = field(repr=False)
    share: float = 0.0
    moments: Moments | None = None
    unbiased: bool = False

    @cached_property
    def values(self) -> int:
        """How many values the input has per channel."""
        return self.input.numel() // self.input.shape[1]

    @property
    def in_front(self) -> bool:
        """Whether it is in the first fifth, as a ResNet's first stage is, and so sees little but the pixels."""
        return self.depth < 0.2

    @property
    def frozen(self) -> bool:
        """Whether the layer is of a class other than torch's, which as a rule never updates its statistics."""
        return not isinstance(self.layer, _BatchNorm)

    @property
    def eps(self) -> float:
        """What the layer adds to the variance."""
        return self._holder.eps

    @property
    def has_running_statistics(self) -> bool:
        """False for GroupNorm and LayerNorm, which only a reference makes sites of. `normalize` never sees those."""
        return self._holder.has_running_statistics

    @cached_property
    def stored(self) -> Moments:
        """The statistics from training."""
        return self._holder.stored

    @cached_property
    def batch(self) -> Moments:
        """The input's mean and biased variance, detached."""
        return Moments.of(self.input)

    def chosen(self) -> Moments:
        """The statistics that the layer ends up using."""
        if self.share == 0 or (self.moments is None and self.values == 1):
            return self.stored
        moments = self.moments or self.batch
        if self.unbiased and self.moments is None and self.share < 1:
            moments = Moments(moments.mean, moments.var * (self.values / (self.values - 1)))
        return moments if self.share == 1 else self.stored.towards(moments, self.share)

    def _patches(self) -> list[Entry]:
        layer = self.layer
        if self.share == 0:
            return []
        native = not self.frozen
        if native and self.share == 1 and self.moments is None and self.values > 1:
            return [(layer._buffers, key, None) for key in self._holder.keys]  # Its fused and differentiable path.
        mean, var = moments = self.chosen()
        entries = self._holder.holding(moments)
        if native and mean.requires_grad:
            # batch_norm does not differentiate its statistics, so their gradient travels through scale and shift.
            scale = (1.0 if layer.weight is None else layer.weight) * (var + layer.eps).rsqrt()
            bias = (0.0 if layer.bias is None else layer.bias) - (mean - mean.detach()) * scale
            dtype = entries[0][2].dtype
            entries.append((vars(layer), "weight", (scale * (var.detach() + layer.eps).sqrt()).to(dtype)))
            entries.append((vars(layer), "bias", bias.to(dtype)))
        return entries


@dataclass(frozen=True)
class FixedBlend:
    """A choice of statistics for `Step.run` or `Step.bare` that a CUDA graph can replay, unlike other functions.

    Attributes:
        blend_weight: That of the test-time statistics, in the layers before `max_depth`. It is 0 in the others.
        max_depth: A fraction of the layers in running order.
    """

    blend_weight: float
    max_depth: float = 1.0

    def __call__(self, site: Site) -> None:
        site.share = self.blend_weight if site.depth < self.max_depth else 0.0


class BatchNormPatcher:
    """Asks a function for the statistics of each layer as it runs.

    Attributes:
        depths: Each site's place in running order, in [0, 1).
        uses: How often each layer runs in one pass, where that is known to be more than once.
        chosen: While a choice may be repeated, the patches of each site for which it did not rest on the images.
    """

    def __init__(self, layers: Mapping[str, Layer], patches: Patches) -> None:
        self.layers, self.patches = dict(layers), patches
        self.depths: dict[str, float] = {}
        self.uses: dict[str, int] = {}
        self.chosen: dict[str, list[Entry]] | None = None

    def holding(self, moments: Mapping[str, Moments]) -> list[Entry]:
        """The patches under which layers that run once use fixed statistics, with no choice made in the pass."""
        entries = []
        for name, fixed in moments.items():
            if layer := self.layers.get(name):
                entries += layer.holding(fixed)
                if layer.needs_input_transform(fixed):
                    entries.append((vars(layer.module), "forward", partial(layer.run, layer.module.forward)))
        return entries

    def get_layer(self, site: str) -> Layer:
        """Return the layer of a site, whose name may end in `#2` and so on."""
        return self.layers[site.partition("#")[0]]

    def needs_interception(self, moments: Any) -> bool:
        """Whether these fixed statistics cannot simply replace the layers' buffers."""
        return bool(self.uses) or any(
            self.layers[name].needs_input_transform(each) for name, each in moments.items() if name in self.layers
        )

    def begin(self, network: str, label: str, choose: Callable[[Site], None], *, backward: bool = False) -> None:
        """Patch the layers. In a `backward` pass, activation checkpointing runs them once more."""
        counts: Counter[str] = Counter()
        chosen = {} if self.chosen is None else self.chosen

        def forward(name: str, layer: Layer, original: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
            use = counts[name] % self.uses.get(name, 1) if backward else counts[name]
            counts[name] += 1
            name = f"{name}#{use + 1}" if use else name
            if (entries := chosen.get(name)) is None:
                features = layer.select_input(args[0] if args else next(iter(kwargs.values())))
                site = Site(name, layer.module, features, self.depths.get(name, 0.0), network, label, layer)
                choose(site)
                entries = site._patches()
                if chosen is self.chosen and "batch" not in vars(site):
                    chosen[name] = entries
            mark = len(self.patches.log)
            try:
                self.patches.apply(entries)
                return layer.run(original, *args, **kwargs)
            finally:
                self.patches.undo(mark)

        # Registering and running two hooks for each layer costs a small model noticeably more than this.
        self.patches.apply(
            [(vars(v.module), "forward", partial(forward, k, v, v.module.forward)) for k, v in self.layers.items()]
        )
