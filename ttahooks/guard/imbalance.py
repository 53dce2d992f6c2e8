"""Class-sorted, bursty and long-tailed streams, and scans that are mostly empty."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ttahooks.control.monitor import StreamMonitor
from ttahooks.estimators.imbalance import early_layers_only, has_lost_class_separation
from ttahooks.estimators.label_prior import NEIGHBOR_COUNT, apply_local_prior
from ttahooks.estimators.running import update_mean
from ttahooks.policy.thresholds import REDUCED_LR_SCALE
from ttahooks.protocol import Capability, Plan, Site, Step, repeatable, replayable

SPARSE_SCAN_CALLS, PRIOR_SAMPLE_COUNT, MAX_PRIOR_SAMPLES = 32, 1000, 5000

ERASURE_WINDOW_CALLS, MIN_ERASED_FRACTION = 16, 1 / 3
"""If batch statistics removed the class separation in this fraction of recent calls, they are left out of all."""


@dataclass(eq=False)
class SkewGuard(StreamMonitor):
    """Acts when the `Controller` finds that a few classes fill the batch, whose statistics would erase them.

    Batch statistics are then used in the first half of the layers only, the logits are mixed two to one with the
    source's, and learning slows to a tenth. Where even those statistics erase the classes, the stored ones stay. If the
    classes also come in runs, a softmax is weighted by those that are frequent just now. The logits keep their scale.

    A dense output's classes are always uneven, but batch statistics turn a batch of empty frames into speckle.
    Where they do and the source does not, the source's prediction is returned, and the next 32 calls keep the
    stored statistics and learn nothing.
    """

    requires = (Capability.STREAM_SIGNALS,)
    provides = (Capability.IMBALANCE_GUARD,)

    def initial_state(self) -> dict[str, Any]:
        return {"seen": 0, "sparse": 0, "erased_fraction": 0.0, "judged_count": 0}

    def setup(self) -> None:
        self._is_erased = False  # Whether batch statistics remove the class separation in the current call.

    def decide(self, step: Step) -> None:
        self._is_erased = False

    def begin(self, step: Step) -> None:
        task, state = self.context.task, self.state
        if step.plan.varied:
            state |= {"erased_fraction": 0.0, "judged_count": 0}
        elif step.plan.skewed and task.scores and not task.dense and self.uses_batch_statistics and step.size >= 16:
            probe = step.logits_of(self.context.anchor)
            self._is_erased = bool(has_lost_class_separation(self._source(step), probe))
            count = state["judged_count"] = min(state["judged_count"] + 1, ERASURE_WINDOW_CALLS)
            state["erased_fraction"] += (self._is_erased - state["erased_fraction"]) / count
        # The cause lies in the model, and only some of the classes show it.
        self._is_erased |= state["erased_fraction"] > MIN_ERASED_FRACTION

    def _source(self, step: Step) -> Tensor:
        """Where no layer has taken batch statistics, the anchor's pass is the source's, and may be there already."""
        notes = step.call.notes
        if (self, "mixed") not in notes:
            return step.logits_of(self.context.anchor)
        if (self, "source") not in notes:
            notes[self, "source"] = step.bare(step.inputs)
        return notes[self, "source"]

    @replayable(lambda piece, step, label: [step.plan.skewed, bool(piece.state["sparse"]), piece._is_erased])
    @repeatable
    def normalize(self, step: Step, site: Site) -> None:
        if step.plan.skewed and site.share:  # Where a trial has found any share harmful, that holds.
            early_layers_only(site)
            step.call.notes[self, "mixed"] = True
        if self.state["sparse"] or self._is_erased:
            site.share = 0.0

    def predict(self, step: Step) -> None:
        kind, state = self.context.kind, self.state
        if not (step.first and self.context.task.dense and self.context.task.scores and self.uses_batch_statistics):
            return
        if not state["sparse"]:
            ours = torch.stack([kind.speckle(frame) for frame in step.logits_of(self.context.student).split(1)])
            if kind.garbled(ours, 0 * ours).any():
                source = step.bare(step.raw)
                if kind.garbled(ours, torch.stack([kind.speckle(frame) for frame in source.split(1)])).any():
                    step.call.notes[self], state["sparse"] = source, SPARSE_SCAN_CALLS + 1
        step.plan.learn &= not state["sparse"]
        step.call.metrics["guard/skewed"] = float(state["sparse"] > 0)

    def finish(self, step: Step) -> None:
        self.state["sparse"] = max(0, self.state["sparse"] - 1)

    def weigh(self, step: Step) -> None:
        if step.plan.skewed and not step.replayed:
            step.pace *= REDUCED_LR_SCALE

    def standing(self, plan: Plan) -> None:
        """A snapshot has neither a second pass to mix in nor neighbouring samples, so it omits the `output` stage."""

    def output(self, step: Step) -> None:
        plan, task = step.plan, self.context.task
        if self in step.call.notes:
            step.prediction = step.call.notes[self]
        if not plan.skewed or not task.scores:
            return
        if self.uses_batch_statistics:
            step.prediction = step.prediction.lerp(self._source(step), 1 / 3)
        has_label_prior = self.uses_batch_statistics or Capability.OPTIONAL_LEARNING in self.context.provided
        if plan.runs and task.exclusive and not task.sigmoids and has_label_prior:
            logits = step.prediction
            step.prediction = self._apply_label_prior(logits.softmax(1)).log() + logits.logsumexp(1, keepdim=True)

    def _apply_label_prior(self, probabilities: Tensor) -> Tensor:
        """The long-run class frequencies start as a reference's, or uniform, with the weight of 1,000 samples."""
        state, reference, (size, class_count) = self.state, self.context.reference, probabilities.shape
        recent, count = (
            state.get("recent", probabilities[:0]).to(probabilities),
            min(state["seen"] + size, MAX_PRIOR_SAMPLES),
        )
        initial = probabilities.new_full([class_count], 1 / class_count)
        initial = initial if reference is None or reference.class_prior is None else reference.class_prior
        long_run = update_mean(
            state.get("usual", initial), probabilities.mean(0), min(1, size / (count + PRIOR_SAMPLE_COUNT))
        )
        state |= {
            "seen": count,
            "usual": long_run,
            "recent": torch.cat([recent, probabilities])[-NEIGHBOR_COUNT:].clone(),
        }
        return apply_local_prior(probabilities, recent, long_run)
