"""The piece that applies the decision's normalization statistics."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NotRequired, TypedDict

import torch
from torch import Tensor

from ttahooks.estimators.running import advance_window, clip_moments, update_mean, update_moments
from ttahooks.policy.thresholds import CONVERGED_SAMPLES
from ttahooks.protocol import Candidate, Capability, Correction, Moments, Piece, Plan, Routing, Site, Step

WINDOW_SAMPLES, REFRESH_INTERVAL_CALLS, MAX_SAMPLES_PER_FRAME = 512, 16, 8
MEASUREMENT_COST = 0.5
"""What measuring adds to a pass, in plain passes."""


class StatisticsState(TypedDict):
    """The pooled moments by site, their effective sample count, and for a matched target the class mix behind them."""

    sites: dict[str, list[Tensor]]
    sample_count: int
    calls_until_refresh: int
    class_mix: NotRequired[Tensor]


@dataclass(eq=False)
class SettledStats(Piece):
    """Moves each normalization layer's input towards the source's, with the weight, depth and target of the `Decision`.

    The stream's statistics start from what the search measured, are pooled over the first 192 samples, and are then
    refreshed by every 16th batch, so that most passes cost no more than the model's own. At a weight of 1, a
    segmenter's are those of each call. It acts on BatchNorm, and with a reference also on GroupNorm and LayerNorm.
    """

    requires = (Capability.STREAM_SIGNALS,)
    provides = (Capability.STREAM_STATISTICS,)

    def setup(self) -> None:
        self._blend: tuple[Any, Any, dict[str, Moments]] = (None, None, {})
        self._tables: tuple[list[Any], dict[str, int], Tensor | None] = ([], {}, None)

    def initial_state(self) -> StatisticsState:
        return {"sites": {}, "sample_count": 0, "calls_until_refresh": 0}

    def forget(self) -> None:
        """Statistics describe the stream, which a restart does not change."""

    def standing(self, plan: Plan) -> None:
        state: StatisticsState = self.state
        sites, candidate = state["sites"], plan.decision.candidate
        if plan.routing:
            plan.moments = self._route_statistics(plan.routing)
        elif candidate.blend_weight and sites and (candidate.target != "matched" or "class_mix" in state):
            if self._blend[0] is not sites or self._blend[1] != candidate:
                correction = Correction(sites=sites, image_count=state["sample_count"])
                if "class_mix" in state:
                    correction["class_mix"] = state["class_mix"]
                self._blend = sites, candidate, self.context.blend_statistics(candidate, correction)
            plan.moments = self._blend[2]

    def feedback(self, step: Step, labels: Tensor) -> None:
        self._adopt_correction(step.plan.correction)

    def decide(self, step: Step) -> None:
        plan = step.plan
        self._adopt_correction(plan.correction)
        self.standing(plan)
        step.call.metrics["share"] = plan.decision.candidate.blend_weight if plan.moments else 0.0
        if plan.moments and plan.correction is None and not (step.call.paused or plan.routing):
            self._schedule_measurement(step)

    def _adopt_correction(self, correction: Correction | None) -> None:
        if correction:
            count = correction["image_count"] * min(self.context.kind.worth, MAX_SAMPLES_PER_FRAME)
            state = StatisticsState(
                sites=correction.get("sites", {}), sample_count=count, calls_until_refresh=REFRESH_INTERVAL_CALLS
            )
            self.state = state | ({"class_mix": correction["class_mix"]} if "class_mix" in correction else {})

    def _schedule_measurement(self, step: Step) -> None:
        state: StatisticsState = self.state
        plan, task, candidate = step.plan, self.context.task, step.plan.decision.candidate
        state["calls_until_refresh"] -= 1
        # Later layers that were measured on a balanced stream stay right when it turns imbalanced.
        may_refresh = not plan.skewed or candidate.max_depth < 1 or candidate.target == "matched"
        is_per_call = task.scores and task.dense and candidate.blend_weight == 1
        is_due = (
            is_per_call
            or state["sample_count"] < CONVERGED_SAMPLES
            or (state["calls_until_refresh"] <= 0 and may_refresh)
        )
        if is_due and step.call.spend(MEASUREMENT_COST):
            size = step.size * min(self.context.kind.worth, MAX_SAMPLES_PER_FRAME)
            count, weight = advance_window(state["sample_count"], size, WINDOW_SAMPLES)
            state |= {"sample_count": count, "calls_until_refresh": REFRESH_INTERVAL_CALLS}
            sites: dict[str, list[Tensor]] = {}
            step.call.notes[self] = sites, weight
            used = plan.moments = dict(plan.moments or {})
            plan.observe = partial(self._observe, sites, used, weight, candidate, is_per_call)

    def _observe(
        self,
        sites: dict[str, Any],
        used: dict[str, Moments],
        weight: float,
        candidate: Candidate,
        is_per_call: bool,
        site: Site,
    ) -> None:
        if not (earlier := self.state["sites"].get(site.name)):
            return
        pooled = update_moments(earlier, clip_moments(site.batch, Moments(*earlier)), weight)
        sites[site.name] = list(pooled)
        if candidate.target != "matched":  # A matched target needs this batch's predictions, so it waits for the next.
            observed = site.batch if is_per_call and site.values >= 4 * MAX_SAMPLES_PER_FRAME else pooled
            site.moments = used[site.name] = self.context.blend_site(site.name, candidate, observed, {})
            site.share = 1.0

    def _route_statistics(self, routing: Routing) -> dict[str, Moments] | None:
        """Return each image's statistics, (N, C), from a table that is cached while the domains stay the same."""
        known, widths, table = self._tables
        if len(known) != len(routing.domains) or any(
            old[0] != new[0] or old[1] is not new[1] for old, new in zip(known, routing.domains, strict=True)
        ):
            widths, table = self._build_table(routing)
            self._tables = routing.domains, widths, table
        if table is None:
            return None
        means, variances = (each.split(list(widths.values()), 1) for each in table[:, routing.indices])
        return {name: Moments(*pair) for name, *pair in zip(widths, means, variances, strict=True)}

    def _build_table(self, routing: Routing) -> tuple[dict[str, int], Tensor | None]:
        """Return the channel count of each site that a domain changes, and the moments, (2, domains, channels)."""
        blends = [self.context.blend_statistics(*domain) for domain in routing.domains]
        stored = {name: self.context.stored(name) for blend in blends for name in blend}
        rows = [
            torch.cat([torch.stack(list(blend.get(name, each))) for name, each in stored.items()], 1)
            for blend in blends
            if stored
        ]
        return {name: len(each.mean) for name, each in stored.items()}, torch.stack(rows, 1) if rows else None

    def finish(self, step: Step) -> None:
        state: StatisticsState = self.state
        if step.plan.moments and state["calls_until_refresh"] == 1:  # The next call measures, which no graph does.
            self.context.graphs.cancel_prefetch()
        sites, weight = step.call.notes.get(self, ({}, 0.0))
        if sites and step.call.sound:
            state["sites"] = state["sites"] | sites
            step.call.watch(torch.cat([variance for _, variance in sites.values()]))
            if "class_mix" in state and self.context.reference:
                state["class_mix"] = update_mean(
                    state["class_mix"], self.context.reference.compute_class_mix(step.logits), weight
                )
