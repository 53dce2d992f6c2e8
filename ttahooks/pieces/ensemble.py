"""Predictions averaged over a few fixed views."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import KW_ONLY, dataclass
from itertools import islice
from typing import Any, Literal

from torch import Tensor, nn

from ttahooks.estimators.running import advance_window
from ttahooks.pieces.budget import select_lowest_margin_indices
from ttahooks.protocol import Correction, Kind, Moments, Network, Piece, Site, Step, View
from ttahooks.tools import (
    Augment,
    DrawnViews,
    averaged,
    check_augment,
    check_choice,
    check_count,
    check_range,
    fixed_views,
)

# (mirror, altered). The unmirrored view goes first, as the yardstick by which the guard judges mirrors.
_KINDS = ((False, True), (True, False), (True, True))
_WINDOW, _LEARNED, _REFRESH = 128, 192, 16
_WHOLE, _AUGMENTED_FRACTION = 4, 0.7
VIEW_COST = 1.0


@dataclass(eq=False)
class ViewEnsemble(Piece):
    """Target and prediction: the mean of the predictor's logits for the batch and a few fixed views of it.

    The views are the batch slightly altered, its mirror image, and both at once. A view that has lately raised the
    entropy by a factor r gets the weight r⁻⁸. Dense outputs take the first multi-scale views instead, and volumes
    only the mirror image. Input that is not a batch of images gets views only from `augment`.

    Args:
        views: How many beside the batch itself: up to 3, or 13 if dense.
        alter: `"smooth"` by a 2×2 box, which helps under noise, or `"shift"` by a 32nd of the side, which leaves
            the statistics as they are and suits images that are filtered already. The mirror image then goes
            through the second-best filter. Once the stream has settled, three batches in four get views only for
            the 70% of their images that are most in doubt.
        augment: A function that gives random views in place of these, for signals of any shape.
    """

    views: int = 3
    _: KW_ONLY
    alter: Literal["smooth", "shift"] = "smooth"
    augment: Augment | None = None

    provides = ("target",)

    def __post_init__(self) -> None:
        check_count("views", self.views, 0)
        check_choice("alter", self.alter, ["smooth", "shift"])
        check_augment(self.augment)

    def setup(self) -> None:
        check_range("views", self.views, 0, 13 if self.context.task.dense else len(_KINDS))
        self.drawn = DrawnViews(self.context.task, self.views + (self.augment is None), self.augment)

    def predict(self, step: Step) -> None:
        network, task = self.context.predictor, self.context.task
        has_default_views = step.inputs.has_images and not task.is_sequence
        if not ((self.augment or has_default_views) and self.views and step.plan.views):
            return
        count = sum(step.call.spend(VIEW_COST) for _ in range(self.views))
        if not count:
            return
        plain = step.logits_of(network)
        rows = None if task.dense or self.augment else self._doubtful(step, plain)
        views = self._generate_views(step, network, rows, count)
        weighted = self._weighted(plain, views, whole=rows is None)
        step.target = step.prediction = averaged(step, network, weighted, with_plain=True)

    def _generate_views(self, step: Step, network: Network, rows: Tensor | None, count: int) -> Iterable[View]:
        if self.augment:
            return islice(self.drawn(step, network), count)
        if not self.context.task.dense:
            return self._fixed(step, network, rows, count)
        # A volume's scale is physical, and its model has rarely seen another.
        return islice(self.drawn(step, network), 1, 2 if step.inputs.images.ndim > 4 else 1 + count)

    def _fixed(self, step: Step, network: Network, rows: Tensor | None, count: int) -> list[View]:
        smooth, runner_up = self.alter == "smooth", step.plan.runner_up
        if not (smooth or step.inputs.movable(dense=False)):
            return []
        # Weights that have had time to learn the stream make up for one view, which pays for their backward pass.
        spared = not smooth and self.context.updates > 0 and step.plan.age > _LEARNED and count == len(_KINDS)
        choices: list[dict[str, Any]] = []
        for mirror, altered in _KINDS[::2] if spared else _KINDS[:count]:
            choices.append({"mirror": mirror, self.alter: altered} | ({} if rows is None else {"rows": rows}))
            # Two filters' mistakes differ more than those of two views do.
            if runner_up is not None and not (altered or smooth):
                choices[-1] |= {"inputs": step.filter_inputs(runner_up), "then": self._statistics_of(runner_up, step)}
        return fixed_views(step, network, *choices)

    def _doubtful(self, step: Step, plain: Tensor) -> Tensor | None:
        """The rows whose class a view may change, or None for all. Whole batches keep the views under review."""
        settled = self.alter == "shift" and step.plan.age > _LEARNED and not self.context.stage("normalize")
        if not (settled and step.size >= 16 and self.context.steps % _WHOLE and step.inputs.rows) or step.plan.routing:
            return None
        return select_lowest_margin_indices(plain, math.ceil(_AUGMENTED_FRACTION * step.size))

    def _statistics_of(self, runner_up: nn.Module, step: Step) -> Callable[[Site], None] | dict[str, Moments]:
        """Another filter needs statistics of its own. They are fixed once enough samples have gone into them."""
        state, name, candidate = self.state, repr(runner_up), step.plan.decision.candidate
        if not candidate.blend_weight:
            return {}
        if step.plan.correction is not None or step.plan.changed or state.get("filter") != name:
            state |= {"filter": name, "seen": 0, "sites": {}}
        past = {site: Moments(*moments) for site, moments in state["sites"].items()}
        if state["seen"] >= _WINDOW and self.context.steps % _REFRESH:
            return past
        state["seen"], weight = advance_window(state["seen"], step.size, 4 * _WINDOW)
        sites = state["sites"] = {}
        correction = Correction(image_count=step.size)
        if candidate.target == "matched" and self.context.reference:
            correction["class_mix"] = self.context.reference.compute_class_mix(step.logits_of(self.context.predictor))

        def measure(site: Site) -> None:
            if site.depth >= candidate.max_depth or not self.context.is_measurable(site):
                return
            mixed = (
                self.context.blend_site(site.name, candidate, site.batch, correction)
                if site.values > 1
                else site.stored
            )
            site.moments, site.share = past.get(site.name, mixed).towards(mixed, weight), 1.0
            sites[site.name] = list(site.moments)

        return measure

    def _weighted(self, plain: Tensor, views: Iterable[View], *, whole: bool) -> Iterator[View]:
        """Only `whole` batches count, since rows that were picked for their doubt make any view look surer."""
        kind, graphs, zero = self.context.kind, self.context.graphs, plain.new_zeros(())
        decay = math.exp(-len(plain) * kind.worth / _WINDOW)

        def update_entropy(key: str, logits: Tensor) -> Tensor:
            if whole:
                self.state[key] = graphs.call(_accumulate_entropy, kind, decay, self.state.get(key, zero), logits)
            return self.state.get(key, zero)

        plain_entropy = update_entropy("plain", plain)
        for index, view in enumerate(views):
            view_entropy = update_entropy(f"view {index}", view.logits)
            view.weight = view.weight * ((plain_entropy + 1e-6) / (view_entropy + 1e-6)).clamp(max=1) ** 8
            yield view


def _accumulate_entropy(kind: Kind, decay: float, total: Tensor, logits: Tensor) -> Tensor:
    return decay * total + kind.tally(logits)[0] * len(logits)
