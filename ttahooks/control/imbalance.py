"""Whether a few classes fill the stream, from its predictions or from a probe where batch statistics would hide it."""

import math
from typing import NotRequired, TypedDict

import torch
from torch import Tensor

from ttahooks.estimators import imbalance
from ttahooks.estimators.imbalance import (
    IMBALANCE_ENTER_THRESHOLD,
    IMBALANCE_EXIT_THRESHOLD,
    IMBALANCE_RECHECK_THRESHOLD,
    IMBALANCE_WARNING_THRESHOLD,
    WINDOW,
)
from ttahooks.estimators.shift import ShiftEstimator
from ttahooks.policy.thresholds import CLASS_MIX_DISTANCE, CONVERGED_SAMPLES, SIGNAL_INTERVAL_CALLS
from ttahooks.protocol import Step

CORRELATION_MEMORY_SAMPLES, MAX_SCREENED_SAMPLES, SAMPLES_BETWEEN_SIGNALS = 2000, 16, 4


class ImbalanceState(TypedDict):
    """What is saved.

    Attributes:
        score: How much more often than by chance two predictions agree.
        bias: The mean logits' square, against the variance about them.
        is_imbalanced: Whether the score is high, with hysteresis.
        is_covariate_shift: Whether a new style of image explains that.
        is_shift_check_due: Whether that has yet to be tested for this domain.
        correlated_samples: For how many more samples the labels count as temporally correlated.
        recent_logits: The latest window of them.
        pending_logits: Those of the calls since, while the stream is stationary.
        pending_signals: Those of the last call, which have yet to be read from the device.
    """

    score: float
    bias: float
    is_imbalanced: bool
    is_covariate_shift: bool
    is_shift_check_due: bool
    correlated_samples: int
    recent_logits: NotRequired[Tensor]
    pending_logits: NotRequired[list[Tensor]]
    pending_signals: NotRequired[Tensor]


class ImbalanceTracker:
    """Works on a copy of its state, which the controller takes back."""

    def __init__(self, state: ImbalanceState) -> None:
        self.state = state.copy()

    @staticmethod
    def create_state() -> ImbalanceState:
        """Return the state at the start of a stream."""
        return ImbalanceState(
            score=0.0,
            bias=0.0,
            is_imbalanced=False,
            is_covariate_shift=False,
            is_shift_check_due=True,
            correlated_samples=0,
        )

    @property
    def is_imbalanced(self) -> bool:
        """Whether the predictions concentrate, and no new style of image explains that."""
        return self.state["is_imbalanced"] and not self.state["is_covariate_shift"]

    def is_balanced(self, class_count: int) -> bool:
        """Whether the stream is so far from imbalanced that its mean prediction says something about the shift."""
        return (
            self.state["score"]
            < (IMBALANCE_WARNING_THRESHOLD if class_count < 100 else IMBALANCE_WARNING_THRESHOLD / 2)
            and self.state["bias"] < 2
        )

    def has_correlation_in_domain(self, samples_since_change: int, batch_size: int) -> bool:
        """Whether labels were found correlated in a window after the last change. Any window across one looks so."""
        samples_since_correlation = CORRELATION_MEMORY_SAMPLES - self.state["correlated_samples"]
        is_after_change = samples_since_change - samples_since_correlation > 2 * batch_size + WINDOW
        return self.state["correlated_samples"] > 0 and is_after_change

    def advance(self, sample_count: int, *, has_changed: bool) -> None:
        """Note another batch."""
        self.state["correlated_samples"] = max(0, self.state["correlated_samples"] - sample_count)
        if has_changed:
            self.state |= {"is_covariate_shift": False, "is_shift_check_due": True}

    def add_signals(self, score: float, correlation: float, bias: float) -> None:
        """Take in what `imbalance.compute_imbalance_signals` gave."""
        state = self.state
        score = max(score, (state["score"] + score) / 2)  # Quick to rise and slower to fall.
        state |= {
            "score": score,
            "is_imbalanced": score
            > (IMBALANCE_EXIT_THRESHOLD if state["is_imbalanced"] else IMBALANCE_ENTER_THRESHOLD),
            "bias": bias,
        }
        if correlation > 3.5:
            state |= {"correlated_samples": CORRELATION_MEMORY_SAMPLES, "is_covariate_shift": False}

    def start(self, logits: Tensor) -> None:
        """Take a first estimate from the search's logits, since the recipe's own arrive one call later."""
        self.add_signals(*imbalance.compute_imbalance_signals(logits[:0], logits).tolist())

    def observe(self, step: Step, logits: Tensor) -> None:
        """Note the recipe's own logits. Their signals stay on the device until the next call reads them."""
        plan, state = step.plan, self.state
        interval = math.ceil(SAMPLES_BETWEEN_SIGNALS / step.size) if plan.age > WINDOW else 1
        interval = SIGNAL_INTERVAL_CALLS if plan.varied and plan.age > CONVERGED_SAMPLES else interval
        if step.context.steps % interval:
            state["pending_logits"] = [*state.get("pending_logits", [])[1 - SIGNAL_INTERVAL_CALLS :], logits]
            return
        if pending := state.pop("pending_logits", None):
            self._remember(imbalance.flatten_scores(torch.cat([each.to(logits) for each in pending])))
        state["pending_signals"] = self._compute_signals(step, imbalance.flatten_scores(logits))

    def probe(self, step: Step) -> None:
        """Run the source with batch statistics in the first half of the layers only."""
        state, anchor = self.state, step.context.anchor

        def run_probe(rows: slice | None) -> Tensor:
            return imbalance.flatten_scores(
                step.run(anchor, label="probe", then=imbalance.early_layers_only, rows=rows)
            )

        is_calm = "recent_logits" in state and state["score"] < IMBALANCE_WARNING_THRESHOLD
        is_clear = state["score"] > 2 * IMBALANCE_RECHECK_THRESHOLD if state["is_imbalanced"] else is_calm
        if is_clear and step.size < MAX_SCREENED_SAMPLES and step.plan.age > WINDOW and step.context.steps % 3:
            return  # The window of small batches turns over slowly anyway.
        if is_calm and step.size >= WINDOW and step.inputs.rows:
            # So few samples give a noisy reading, which counts in full only if it is alarming.
            rows = slice(None, None, math.ceil(step.size / MAX_SCREENED_SAMPLES))
            score = float(step.context.graphs.call(imbalance.compute_imbalance_score, run_probe(rows)))
            if score < IMBALANCE_RECHECK_THRESHOLD:
                state |= {"score": (3 * state["score"] + score) / 4, "is_imbalanced": False}
                state["recent_logits"] = state["recent_logits"][:0]
                return
        # On an imbalanced stream every pass has the probe's statistics or the running ones, and may be needed anyway.
        logits = imbalance.flatten_scores(step.logits_of(anchor)) if step.plan.skewed else run_probe(None)
        self.add_signals(*self._compute_signals(step, logits).tolist())
        self._check_for_covariate_shift(step, logits)

    def _check_for_covariate_shift(self, step: Step, probe: Tensor) -> None:
        state = self.state
        if (
            not (state["is_imbalanced"] and state["is_shift_check_due"] and step.size >= 16)
            or state["correlated_samples"]
        ):
            return
        estimator = ShiftEstimator({}, step.size, step.context.get_expected_moments)
        source = imbalance.flatten_scores(step.bare(step.raw, estimator.observe))
        is_far = estimator.get_state()["distances"][1] > CLASS_MIX_DISTANCE
        state |= {
            "is_covariate_shift": is_far and imbalance.is_covariate_shift(source, probe),
            "is_shift_check_due": False,
        }

    def _compute_signals(self, step: Step, logits: Tensor) -> Tensor:
        return step.context.graphs.call(imbalance.compute_imbalance_signals, self._remember(logits), logits)

    def _remember(self, logits: Tensor) -> Tensor:
        """Add to the window of recent logits, and return it as it was."""
        earlier = self.state["recent_logits"].to(logits) if "recent_logits" in self.state else logits[:0]
        kept_count = WINDOW - len(logits)
        latest = torch.cat([earlier[-kept_count:], logits]) if kept_count > 0 else logits[-WINDOW:].clone()
        self.state["recent_logits"] = latest
        return earlier
