"""The statistics that `keep=True` leaves in the model."""

from dataclasses import KW_ONLY, dataclass
from functools import partial

import torch
from torch import Tensor

from ttahooks.estimators.running import advance_window, are_variances_finite, update_moments
from ttahooks.protocol import Moments, Piece, Site, Step, replayable
from ttahooks.tools import statistics_layers


@dataclass(eq=False)
class KeepStatistics(Piece):
    """Remembers the statistics that the predictor has recently used. `keep=True` adds it.

    Args:
        window: About how many of the latest samples count.
    """

    _: KW_ONLY
    window: int = 128

    optional, needs_scores = True, False

    def predict(self, step: Step) -> None:
        context, plan = self.context, step.plan
        if not step.first or not context.student.layers:
            return
        if plan.repair is None:
            step.logits_of(context.predictor)  # A teacher may otherwise see nothing but views.
        elif not step.call.paused and (self._seen(step) < self.window or context.steps % 8 == 0):
            if not step.call.spend(1.5):
                return
            if not self._seen(step):
                self.state["share"] = self._share(step)
            step.bare(step.raw, partial(self._unfiltered, step), context.predictor)

    def _share(self, step: Step) -> float:
        """The plain model will have no filter, so it may need more of the stream's statistics than was in use."""
        kind = self.context.kind
        if not self.context.task.scores or step.worth < 16 or step.plan.skewed or not step.call.spend(2):
            return 0.85
        whole, most = (kind.merit(step.tally_at(share, step.raw, self.context.predictor)[1:]) for share in (1.0, 0.6))
        return 1.0 if whole > 1.1 * most else 0.6

    @replayable(lambda piece, step, label: [step.first, step.plan.repair is None])
    def normalize(self, step: Step, site: Site) -> None:
        if step.first and site.label == self.context.predictor.name and step.plan.repair is None:
            self._note(step, site)

    def _unfiltered(self, step: Step, site: Site) -> None:
        if not site.has_running_statistics:
            return
        # Small batches' statistics vary less than the stream's, unless they are pooled.
        pools = step.call.notes.setdefault((self, "pools"), {})
        past = self.state.get("pools", {}).get(site.name) if self._seen(step) else None
        site.moments = update_moments(past, site.batch, advance_window(self._seen(step), step.size, self.window)[1])
        site.share = self.state["share"] * (site.depth < 0.5 or not step.plan.skewed)
        pools[site.name] = list(site.moments)
        self._note(step, site)

    def _note(self, step: Step, site: Site) -> None:
        with torch.no_grad():
            step.call.notes.setdefault(self, {})[site.name] = [moment.detach() for moment in site.chosen()]

    def _seen(self, step: Step) -> int:
        """What was measured under a filter, or without one, says nothing about the other."""
        return self.state.get("seen", 0) * (bool(self.state.get("pools")) == (step.plan.repair is not None))

    def finish(self, step: Step) -> None:
        used, pools = step.call.notes.get(self, {}), step.call.notes.get((self, "pools"), {})
        if step.plan.changed and self.state.get("pools"):
            self.state["seen"] = 0
        if not used or not step.call.sound:
            return
        size = step.size + step.worth // 2 if step.worth > step.size else step.size
        seen, weight = advance_window(self._seen(step), size, self.window)
        layers, weight = self.state.get("layers", {}), 1.0 if pools else weight
        moved = {name: list(Moments(*layers.get(name, m)).towards(Moments(*m), weight)) for name, m in used.items()}
        if are_variances_finite(moved):
            self.state |= {"seen": seen, "layers": layers | moved, "pools": pools}

    def forget(self) -> None:
        """Statistics describe the stream, which a restart does not change."""

    def kept(self) -> dict[str, Tensor]:
        kept: dict[str, Tensor] = {}
        recent = self.state.get("layers", {})
        for name, layer in statistics_layers(self.context.student.model).items():
            # A plain model has one set for a layer, however often it runs.
            if uses := [torch.stack(moments) for site, moments in recent.items() if site.partition("#")[0] == name]:
                kept |= zip(layer.names(name), torch.stack(uses).mean(0), strict=True)
        return kept
