"""The search for a correction: rounds of trials on windows of the stream, for as long as the policy asks for more."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, TypedDict

import torch
from torch import Tensor, nn

from ttahooks.control.evidence import compute_proxy_evidence, compute_score_evidence, finish_round
from ttahooks.control.trials import Trial, run_trial
from ttahooks.estimators.shift import ShiftEstimator
from ttahooks.policy import rules
from ttahooks.policy.class_scores import EARLY_ALIGNMENT
from ttahooks.policy.records import SOURCE, Candidate, Decision, SearchSpace, Shift, Signals
from ttahooks.policy.thresholds import MIN_ROUND_SAMPLES
from ttahooks.protocol import Inputs, Step
from ttahooks.protocol.call import MEASURING_PASS_COST

MAX_WINDOW_IMAGES = 32


class SearchState(TypedDict):
    """A search in progress, as it is saved. It is empty once the search has ended.

    Attributes:
        window: The rows of the arguments that wait for a round, or that the budget has kept a round from finishing.
        is_in_round: Whether it is the second.
        trials: By candidate, as a plain tuple.
        shift: The state of the `ShiftEstimator`.
        sample_count: The effective number of samples in the finished rounds.
    """

    window: list[Tensor]
    is_in_round: bool
    trials: dict[Any, Trial]
    shift: dict[str, Any]
    sample_count: int


def start_search() -> SearchState:
    """Return the state of a search that has seen nothing."""
    return {"window": [], "is_in_round": False, "trials": {}, "shift": {}, "sample_count": 0}


class Search:
    """Continues a search with one call's batch, within that call's budget of passes.

    Attributes:
        decision: The best so far.
        trials: The latest of each candidate.
        has_decided: Whether this call has given the policy anything to decide on.
        logits: The class scores of the decision's candidate in the last round that this call finished.
        finished_trials: The latest of each candidate in the rounds that this call finished.
        gains: Their gains in score.
    """

    def __init__(
        self,
        step: Step,
        state: SearchState,
        space: SearchSpace,
        decision: Decision,
        get_filter: Callable[[str], nn.Module | None],
    ) -> None:
        self.step, self.state, self.space, self.get_filter = step, state.copy(), space, get_filter
        self.decision, self.has_decided, self._has_run = decision, False, False
        self.logits: Tensor | None = None
        self.gains: dict[Candidate, float] = {}
        self.finished_trials: dict[Candidate, Trial] = {}
        self.trials = {Candidate(*key): trial for key, trial in state["trials"].items()}

    def advance(self, samples: Inputs) -> SearchState | None:
        """Run rounds on `samples`, and return the new state, or None if the search has ended."""
        survivors = list(self.trials)
        for window in self._generate_windows(samples):
            if not self._run_round(window, survivors):
                self.state["window"] = [tensor.clone() for tensor in window.tensors.values()]
                self.state["is_in_round"], survivors = True, list(self.trials)
                break
            self.state["window"], self.state["is_in_round"] = [], False
            survivors = self._conclude_round(window)
            if not survivors:
                return None
        self.state["trials"] = {tuple(each): self.trials[each] for each in survivors if each in self.trials}
        return self.state

    def _generate_windows(self, samples: Inputs) -> Iterator[Inputs]:
        """Small batches are collected into one window. A large one is split, so that poor candidates drop out early."""
        held = self.state["window"]
        if self.state["is_in_round"]:
            if _fits_call(held, samples):
                yield samples.with_tensors(
                    {p: t.to(like) for (p, like), t in zip(samples.tensors.items(), held, strict=True)}
                )
                return
            self.state, self.trials, held = start_search(), {}, []
        collected = self._collect_samples(held, samples)
        if collected is None:
            return
        samples = collected
        count = math.ceil(samples.size / MAX_WINDOW_IMAGES)
        if count == 1 or not samples.rows:
            yield samples
        else:
            yield from (samples.select(slice(first, None, count)) for first in range(count))

    def _collect_samples(self, held: list[Tensor], samples: Inputs) -> Inputs | None:
        """Return the `held` rows followed by `samples`, or hold all and return None if a round needs more."""
        min_size = MIN_ROUND_SAMPLES / self.step.context.kind.worth
        if not ((held or samples.size < min_size) and (rows := samples.rows)):
            return samples
        if [tensor.shape[1:] for tensor in held] == [tensor.shape[1:] for tensor in rows]:
            samples = samples.with_rows([torch.cat([old.to(new), new]) for old, new in zip(held, rows, strict=True)])
        if samples.size < min_size and (not held or samples.size > len(rows[0])):
            self.state["window"] = [tensor.clone() for tensor in samples.rows]
            return None
        return samples

    def _run_round(self, window: Inputs, survivors: list[Candidate]) -> bool:
        """Run the survivors and whatever the policy proposes next. Return False if the budget ends first."""
        self.trials, pending = {each: self.trials.get(each, {}) for each in survivors}, survivors or [SOURCE]
        while pending:
            for candidate in pending:
                if not self._complete_trial(window, candidate):
                    if not self.state["sample_count"]:
                        self._decide(self._read_signals(window))
                    return False
            pending = rules.propose_candidates(self._read_signals(window))
        return True

    def _complete_trial(self, window: Inputs, candidate: Candidate) -> bool:
        while (done := self.trials.get(candidate, {}).get("window_count", 0)) < window.size:
            count = self._take_from_budget(window, window.size - done)
            if not count:
                return False
            inputs = window if count == window.size else window.select(slice(done, done + count))
            # The first round is enough for class scores, whose search the shift only starts.
            is_estimating = candidate == SOURCE and not (self.space.output == "classes" and self.state["sample_count"])
            context, estimator = self.step.context, None
            if is_estimating and context.has_sites:
                reference = context.reference if self.space.output != "classes" else None
                estimator = ShiftEstimator(self.state["shift"], count, context.get_expected_moments, reference)
            input_filter, observe = self.get_filter(candidate.input_filter), estimator.observe if estimator else None
            trial = self.trials.get(candidate, {})
            class_mix = (
                self._estimate_class_mix(slice(done, done + count), window) if candidate.target == "matched" else None
            )
            self.trials[candidate] = run_trial(self.step, inputs, candidate, trial, input_filter, observe, class_mix)
            if estimator:
                self.state["shift"] = estimator.get_state()
        return True

    def _estimate_class_mix(self, rows: slice, window: Inputs) -> Tensor:
        """Return the frequencies of the reference's classes in these rows, from a trial that has finished the round."""
        reference, probe = self.step.context.reference, self.trials.get(EARLY_ALIGNMENT, {})
        assert reference
        trials = [probe] if probe.get("window_count") == window.size else []
        # Without BatchNorm, aligning the first layers alone is less reliable.
        trials += [] if trials and self.space.has_running_statistics else [self.trials[SOURCE]]
        logits = [trial["logits"][rows] if len(trial["logits"]) == window.size else trial["logits"] for trial in trials]
        return reference.compute_class_mix(torch.cat(logits))

    def _take_from_budget(self, window: Inputs, count: int) -> int:
        """Return how many of `count` images the call can still run. Each call runs some, so that every search ends."""
        call, image_cost = self.step.call, MEASURING_PASS_COST / self.step.size
        if count * image_cost > call.budget:
            affordable = math.floor(call.budget / image_cost + 1e-9)
            if window.size == 1 or not window.rows:
                count *= not self._has_run
            else:
                # A few images are worth a pass of their own only if nothing else has run.
                count = affordable * (4 * affordable >= self.step.size) if self._has_run else max(1, affordable)
        call.budget -= count * image_cost
        self._has_run = True
        return count

    def _read_signals(self, window: Inputs) -> Signals[Any]:
        complete = {each: trial for each, trial in self.trials.items() if trial.get("window_count") == window.size}
        if SOURCE not in complete:
            return Signals(self.space, previous=self.decision)
        self._finished = finish_round(complete, self.space, self.step.context.reference)
        if self.space.output == "classes":
            evidence: Any = compute_score_evidence(self._finished, self.space)
        else:
            evidence = compute_proxy_evidence(self._finished, self.step.context.kind)
        shift = self.state["shift"]
        estimate = Shift(*shift["distances"], shift["image_count"]) if shift else None  # type: ignore[call-arg]
        self._signals = Signals(self.space, evidence, estimate, self.state["sample_count"], self.decision)
        return self._signals

    def _decide(self, signals: Signals[Any]) -> None:
        self.decision = rules.decide(signals)
        self.has_decided |= bool(signals.evidence)

    def _conclude_round(self, window: Inputs) -> list[Candidate]:
        self._decide(self._signals)
        self.logits = self.trials.get(self.decision.candidate.uncentered, {}).get("logits")
        self.trials = self._finished
        self.finished_trials |= self._finished
        self.gains |= rules.estimate_gains(self._signals)
        # While only the source has run, the search proper has not begun.
        if len(self.trials) > 1 or self.space.output == "classes":
            self.state["sample_count"] += window.size * self.step.context.kind.worth
        return rules.select_survivors(replace(self._signals, sample_count=self.state["sample_count"]), self.decision)


def _fits_call(held: list[Tensor], samples: Inputs) -> bool:
    """Whether a held window's tensors can take the place of this call's."""
    current = list(samples.tensors.values())
    if [tensor.ndim for tensor in held] != [tensor.ndim for tensor in current]:
        return False
    return (
        samples.path is None
        or samples.main is None
        or len(held[list(samples.tensors).index(samples.path)]) == samples.size
        or bool(samples.rows)
    )
