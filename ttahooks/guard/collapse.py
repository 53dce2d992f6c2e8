"""Recovery from learning that went wrong."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ttahooks.control.monitor import StreamMonitor
from ttahooks.estimators.running import advance_window, update_mean
from ttahooks.policy.thresholds import MIN_BATCH_SIZE_FOR_STATISTICS
from ttahooks.protocol import Step

_INTERVAL = 8
_NARROWING, _DISSENT = 0.1, 0.25


@dataclass(eq=False)
class CollapseGuard(StreamMonitor):
    """Restarts the method from the source, at a quarter of its pace, when its predictions have gone bad.

    Every 8th call it compares them with the source weights' under the same statistics. They have gone bad if they
    are not finite, if they crowd into fewer classes, or if they overturn a quarter of the source's confident ones
    without being any more varied. The pace creeps back while all is well.
    """

    def initial_state(self) -> dict[str, Any]:
        return {"wait": _INTERVAL, "seen": 0, "pace": 1.0, "restarts": 0}

    def predict(self, step: Step) -> None:
        if not step.first or self.state["wait"] > 1 or not (step.learning and self.context.task.scores):
            return
        adapted, source = step.logits_of(self.context.predictor), step.logits_of(self.context.anchor)
        if not step.call.patient and not source.isfinite().all():
            return
        size = step.worth
        seen, weight = advance_window(self.state["seen"], size, 2 * MIN_BATCH_SIZE_FOR_STATISTICS)
        summary = update_mean(self.state.get("summary"), _summary(adapted, source), weight)
        step.call.notes[self] = {"seen": seen, "summary": summary, "due": True}
        if not step.call.patient:
            step.call.notes[self] |= self._verdict(step, _signs(summary).tolist(), seen, bool(adapted.isfinite().all()))
            step.prediction = source if step.call.restart and not step.call.notes[self]["seen"] else step.prediction

    def measure(self, step: Step) -> Tensor | None:
        return _signs(self.state["summary"]) if self.state.get("due") else None

    def begin(self, step: Step) -> None:
        if self in step.call.readings and not step.call.paused:
            self.state |= self._verdict(step, step.call.readings[self], self.state["seen"], finite=True)

    def _verdict(self, step: Step, signs: list[float], seen: int, finite: bool) -> dict[str, Any]:
        narrowing, dissent = signs
        step.call.metrics |= {"guard/narrowing": narrowing, "guard/dissent": dissent}
        bad = narrowing > _NARROWING or (dissent > _DISSENT and narrowing > -0.02)
        if (bad and seen >= MIN_BATCH_SIZE_FOR_STATISTICS) or not finite:
            step.call.restart = True
            return {"due": False, "seen": 0, "pace": self.state["pace"] / 4, "restarts": self.state["restarts"] + 1}
        return {"due": False, "pace": min(1.0, 1.02 * self.state["pace"])}

    def weigh(self, step: Step) -> None:
        step.pace *= self.state["pace"]

    def finish(self, step: Step) -> None:
        verdict = step.call.notes.get(self)
        wait = _INTERVAL if verdict else max(0, self.state["wait"] - 1) if step.call.sound else 0
        self.state |= {**(verdict or {}), "wait": wait}
        if "optimizer" in self.context.provided:
            step.call.metrics["guard/restarts"] = self.state["restarts"]


def _signs(summary: Tensor) -> Tensor:
    """How much more crowded the classes are than the source's, and the share of its confident ones overturned."""
    ours, theirs = summary[2:].view(2, -1).square().sum(1)
    return torch.stack([ours - theirs, summary[0] / (summary[1] + 0.05)])


def _summary(adapted: Tensor, source: Tensor) -> Tensor:
    """The confident mass overturned, all confident mass, and both class histograms."""
    top, theirs = source.softmax(1).max(1)
    ours, sure = adapted.max(1).indices, top**4
    each = top.new_full((top.numel(),), 1 / top.numel())
    histograms = [top.new_zeros(source.shape[1]).index_add(0, classes.flatten(), each) for classes in (ours, theirs)]
    return torch.cat([torch.stack([(sure * (ours != theirs)).mean(), sure.mean()]), *histograms])
