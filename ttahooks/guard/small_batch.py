"""Sound statistics for batches that are too small for their own."""

from dataclasses import dataclass
from itertools import chain
from typing import Any

from ttahooks.control.monitor import StreamMonitor
from ttahooks.estimators.running import are_variances_finite
from ttahooks.policy.thresholds import MIN_BATCH_SIZE_FOR_STATISTICS
from ttahooks.protocol import Moments, Site, Step, repeatable, replayable


@dataclass(eq=False)
class SmallBatchGuard(StreamMonitor):
    """Pools the statistics of a batch of under 32 with the latest samples', and mixes them with the stored ones.

    The learning rate shrinks with the batch, so that the weights move no further per image. In dense models it
    steps in only for layers with under 32 values per channel, such as one after global pooling.
    """

    def _get_history(self, label: str) -> dict[str, Any]:
        """Each kind of pass has its own, since views and networks differ in their statistics."""
        return self.state.get(label) or self.state.get("student", {})

    def _list_dependencies(self, step: Step, label: str) -> list[Any]:
        history = self._get_history(label)
        moments = chain.from_iterable(history.get("moments", {}).values())
        return [step.size, step.first, step.plan.skewed, tuple(history.get("seen", {}).items()), *moments]

    @replayable(_list_dependencies)
    @repeatable
    def normalize(self, step: Step, site: Site) -> None:
        size = site.values if step.worth > step.size else step.size
        if size >= MIN_BATCH_SIZE_FOR_STATISTICS or site.moments is not None or not self.uses_batch_statistics:
            return
        if step.plan.skewed and site.depth >= 1 / 2 and site.label in ("teacher", "anchor", "view"):
            return  # The later layers keep their stored statistics.
        past = self._get_history(site.label)
        seen = min(size + past.get("seen", {}).get(site.name, 0), MIN_BATCH_SIZE_FOR_STATISTICS)
        site.moments = site.batch
        if seen > size:
            site.moments = Moments(*past["moments"][site.name]).pooled(site.batch, size / seen)
        site.share = min(site.share, (1 + size / MIN_BATCH_SIZE_FOR_STATISTICS) / 2, seen / 16)
        if step.first:
            latest = step.call.notes.setdefault((self, site.label), {"seen": {}, "moments": {}})
            latest["seen"][site.name], latest["moments"][site.name] = seen, list(site.moments)

    def weigh(self, step: Step) -> None:
        step.pace *= min(1, step.worth / MIN_BATCH_SIZE_FOR_STATISTICS)

    def finish(self, step: Step) -> None:
        latest = {
            key[1]: note for key, note in step.call.notes.items() if isinstance(key, tuple) and key[:1] == (self,)
        }
        step.call.metrics["guard/small_batch"] = float(step.worth < MIN_BATCH_SIZE_FOR_STATISTICS)
        if step.call.sound and are_variances_finite(latest.get("student", {}).get("moments", {})):
            self.state = latest  # A pass that did not run loses its history, which would be stale.
