"""The one piece that measures the stream, and the only writer of a `Decision`."""

import math
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, TypedDict

import numpy as np
import torch
from torch import Tensor

from ttahooks.control import finalists
from ttahooks.control.decisions import SavedDecision, pack_decision, unpack_decision
from ttahooks.control.domains import BankState, Domain, DomainBank, create_bank_state
from ttahooks.control.imbalance import ImbalanceState, ImbalanceTracker
from ttahooks.control.monitor import StreamMonitor
from ttahooks.control.search import Search, SearchState, start_search
from ttahooks.control.space import describe_search_space
from ttahooks.control.trials import extract_correction
from ttahooks.control.value_range import find_value_range
from ttahooks.estimators import change
from ttahooks.estimators.imbalance import flatten_scores
from ttahooks.policy import labels as label_rules
from ttahooks.policy.records import NO_FILTER, SOURCE, Decision
from ttahooks.policy.thresholds import CONVERGED_SAMPLES, REVIEW_INTERVAL_SAMPLES
from ttahooks.protocol import Capability, Correction, Inputs, Plan, Step
from ttahooks.protocol.call import MEASURING_PASS_COST
from ttahooks.views.filters import Repair, get_repair


class ControllerState(TypedDict):
    """What is saved.

    Attributes:
        decision: The one in force.
        search: The search in progress, if any.
        finalists: The candidates that labels score, which include the decision's.
        distance: That of all layers, when the search measured it.
        value_range: The limits for filtered images: None before the first filter, and empty if the model needs none.
        has_labels: Whether the stream has had feedback, from when on every finalist keeps its statistics.
        is_active: Whether views and learning are on.
        is_static_scene: Whether the latest images show one scene.
        samples_since_change: Or since the last review.
        change: The change detector's.
        imbalance: The `ImbalanceTracker`'s.
        domains: The `DomainBank`'s.
        reused_sums: The pixel features of the known domain that this one was taken for, until that is confirmed.
    """

    decision: SavedDecision
    search: SearchState | None
    finalists: finalists.Finalists
    distance: float
    value_range: list[float] | None
    has_labels: bool
    is_active: bool
    is_static_scene: bool
    samples_since_change: int
    change: dict[str, Any]
    imbalance: ImbalanceState
    domains: BankState
    reused_sums: change.Sums | None


@dataclass(eq=False)
class Controller(StreamMonitor):
    """Finds out whether the stream has changed or is class-imbalanced, and which correction suits it.

    A change shows in the pixels. After one, and every 4,096 samples, it searches the input filters, normalization
    statistics and centering that the recipe's pieces can apply, and puts the policy's `Decision` in the call's `Plan`.
    A reference adds candidates, and labels score the best ones. Imbalance is how much more often than by chance two
    predictions agree. A batch of constant images changes no state. It is added wherever a piece requires `"evidence"`.

    Args:
        frugal: Whether it also turns off views and learning while the decision is to leave the source as it is. For a
            classifier it then reuses the correction of a domain that returns, and gives interleaved domains one each.
    """

    frugal: bool = False
    if TYPE_CHECKING:  # As a field, it would count among the settings.
        state: ControllerState = field(init=False)

    @property
    def provides(self) -> tuple[str, ...]:  # type: ignore[override]
        return (
            (Capability.STREAM_SIGNALS, Capability.OPTIONAL_LEARNING) if self.frugal else (Capability.STREAM_SIGNALS,)
        )

    def setup(self) -> None:
        context, task, provided = self.context, self.context.task, self.context.provided
        self.has_class_scores = task.scores and not task.dense
        self.is_probing = (
            self.has_class_scores and self.uses_batch_statistics and Capability.IMBALANCE_GUARD in provided
        )
        can_correct = {Capability.INPUT_FILTER, Capability.CENTERING} & provided and context.kind.judges
        self.is_searching = bool(context.has_sites or can_correct)
        can_route = {
            Capability.INPUT_FILTER,
            Capability.STREAM_STATISTICS,
        } <= provided and not self.uses_batch_statistics
        self.has_domain_bank = self.frugal and self.has_class_scores and can_route

    def initial_state(self) -> ControllerState:
        return ControllerState(
            decision=pack_decision(Decision()),
            search=None,
            finalists={},
            distance=0.0,
            value_range=None,
            has_labels=False,
            is_active=False,
            is_static_scene=False,
            samples_since_change=0,
            change={},
            imbalance=ImbalanceTracker.create_state(),
            domains=create_bank_state(),
            reused_sums=None,
        )

    @property
    def decision(self) -> Decision:
        """The decision in force."""
        return unpack_decision(self.state["decision"])

    def standing(self, plan: Plan) -> None:
        plan.decision, plan.value_range = self.decision, tuple(self.state["value_range"] or ())

    def measure(self, step: Step) -> Tensor | None:
        pending = self.state["imbalance"].get("pending_signals")
        if not step.raw.parts:
            return pending
        numbers = change.compute_image_features(step.raw, self.context.graphs)
        return numbers if pending is None else torch.cat([numbers, pending.to(numbers)])

    def decide(self, step: Step) -> None:
        state, readings = self.state, step.call.readings.get(self, [])
        tracker = ImbalanceTracker(state["imbalance"])
        if tracker.state.pop("pending_signals", None) is not None:
            tracker.add_signals(*readings[-3:])
            readings = readings[:-3]
        signatures = np.array(readings).reshape(-1, change.FEATURES)
        is_informative = (
            change.find_informative_rows(signatures) if step.raw.has_pixels else np.ones(len(signatures), bool)
        )
        if len(signatures) and not is_informative.any():
            step.call.paused = True
        if not step.call.paused:
            self._detect_change(step, signatures[is_informative], tracker)
            # The scores of one scene say nothing about a correction.
            if state["search"] is not None and not state["is_static_scene"]:
                self._advance_search(step, _select_rows(step.raw, is_informative), tracker)
        state["imbalance"] = tracker.state
        if self.has_domain_bank and step.raw.has_images:
            self._route_images(step, signatures, is_informative)
        self._publish(step, tracker)

    def _detect_change(self, step: Step, signatures: np.ndarray, tracker: ImbalanceTracker) -> None:
        state, plan, earlier = self.state, step.plan, self.state["change"]
        if len(signatures):
            are_frames, is_correlated = step.worth > step.size, tracker.state["correlated_samples"] > 0
            plan.has_new_domain, state["change"] = change.detect_change(earlier, signatures, are_frames, is_correlated)
            state["is_static_scene"] = self.has_class_scores and state["change"]["still"]
        plan.changed = plan.has_new_domain or not 0 < state["samples_since_change"] <= REVIEW_INTERVAL_SAMPLES
        if state["reused_sums"] and len(signatures):  # Further images may show that the domain only looked alike.
            plan.changed |= not change.is_same_domain(state["reused_sums"], state["change"]["usual"])
            state["reused_sums"] = state["reused_sums"] if state["samples_since_change"] < CONVERGED_SAMPLES else None
        if plan.changed:
            self._restart_search(plan, earlier.get("usual"))
        state["samples_since_change"] += step.size
        tracker.advance(step.size, has_changed=plan.changed)

    def _restart_search(self, plan: Plan, earlier_sums: change.Sums | None) -> None:
        state, bank, known = self.state, DomainBank(self.state["domains"]), None
        bank.restart_clustering()
        state["reused_sums"] = None
        if plan.has_new_domain and self.has_domain_bank:
            known = bank.take_domain(state["change"]["usual"])
            is_known = earlier_sums and state["search"] is None and state["finalists"]
            bank.leave_domain(
                Domain(
                    sums=earlier_sums or [], decision=state["decision"], correction=self._get_correction(), search=None
                )
                if is_known
                else None
            )
        state["finalists"] = {} if plan.has_new_domain else finalists.discount_labels(state["finalists"])
        state |= {
            "samples_since_change": 0,
            "search": start_search() if self.is_searching else None,
            "domains": bank.state,
        }
        if known and not state["has_labels"]:  # Labels need a search's finalists to score.
            state |= {"search": None, "decision": known["decision"], "reused_sums": known["sums"]}
            state["finalists"] = finalists.create_sole_finalist(self.decision.candidate, known["correction"])
            plan.correction = known["correction"] | {"image_count": CONVERGED_SAMPLES}

    def _get_correction(self) -> Correction:
        finalist = self.state["finalists"].get(tuple(self.decision.candidate.uncentered))
        return finalist["correction"] if finalist else {}

    def _create_search(self, step: Step, state: SearchState, previous: Decision) -> Search:
        space = describe_search_space(
            self.context, has_pixels=step.raw.has_pixels, uses_batch_statistics=self.uses_batch_statistics
        )
        return Search(step, state, space, previous, partial(self._get_filter, step))

    def _advance_search(self, step: Step, samples: Inputs, tracker: ImbalanceTracker) -> None:
        state, previous = self.state, self.decision
        assert state["search"]
        search, is_first_round = (
            self._create_search(step, state["search"], previous),
            not state["search"]["sample_count"],
        )
        if step.call.budget_applies_later and search.space.input_filters:  # Later calls cannot afford these trials.
            self._get_filter(step, search.space.input_filters[0])
            samples.row_paths()
        state["search"] = search.advance(samples)
        if search.logits is not None and self.frugal and not (self.context.steps or self.is_probing):
            tracker.start(flatten_scores(search.logits))
        if not search.has_decided:
            return
        if self.frugal:
            state["finalists"] = finalists.update_finalists(state["finalists"], search, previous.candidate)
        decision = label_rules.decide(finalists.compute_label_evidence(state["finalists"]), search.decision)
        state |= {"decision": pack_decision(decision), "distance": search.state["shift"].get("distances", [0.0] * 4)[2]}
        if not state["has_labels"]:
            state["finalists"] = finalists.drop_statistics(state["finalists"], decision.candidate)
        if is_first_round or decision.candidate.uncentered != previous.candidate.uncentered:
            trial = search.trials.get(decision.candidate.uncentered, {})
            step.plan.correction = (
                extract_correction(trial) if trial.get("image_count") else self._get_correction() or None
            )

    def _route_images(self, step: Step, signatures: np.ndarray, is_informative: np.ndarray) -> None:
        state, call = self.state["domains"], step.call
        is_clustering = state["features"] is not None and not (call.paused or self.state["is_static_scene"])
        if not (state["routed"] or is_clustering):
            return
        bank, features = DomainBank(state), change.compute_features(signatures)
        if is_clustering and (self._may_have_domains() or state["routed"]):
            bank.update_clusters(features[is_informative], self.decision, self._get_correction())
        if bank.state["routed"] and step.raw.rows:
            if bank.is_searching and not call.paused:
                create_search = partial(self._create_affordable_search, step)
                bank.advance_searches(_select_rows(step.raw, is_informative), features[is_informative], create_search)
            step.plan.routing = bank.route(features) if call.is_routable and bank.is_routing_preferred else None
        self.state["domains"] = bank.state

    def _may_have_domains(self) -> bool:
        """An unshifted stream is one domain."""
        return self.decision.is_shifted or len(self.state["finalists"]) > 1 or not self.context.has_sites

    def _create_affordable_search(self, step: Step, state: SearchState, previous: Decision) -> Search | None:
        return self._create_search(step, state, previous) if step.call.budget >= MEASURING_PASS_COST else None

    def _get_filter(self, step: Step, name: str) -> Repair | None:
        if name != NO_FILTER and self.state["value_range"] is None:
            self.state["value_range"] = find_value_range(step)
        return get_repair(name, *self.state["value_range"] or ())

    def _publish(self, step: Step, tracker: ImbalanceTracker) -> None:
        plan, state = step.plan, self.state
        self.standing(plan)
        plan.shifted, plan.distance = plan.decision.is_shifted, state["distance"]
        plan.age, plan.still = state["samples_since_change"], state["is_static_scene"]
        plan.skewed = tracker.is_imbalanced or plan.still or plan.decision.may_be_imbalanced
        plan.runs = tracker.state["correlated_samples"] > 0
        plan.has_correlation_in_domain = tracker.has_correlation_in_domain(plan.age, step.size)
        plan.varied = not plan.skewed and tracker.is_balanced(self.context.task.classes)
        if self.has_class_scores:
            step.call.metrics |= {"guard/skew": tracker.state["score"], "guard/skewed": float(plan.skewed)}
        if self.has_domain_bank:
            step.call.metrics["domain_count"] = float(len(plan.routing.domains) if plan.routing else 1)

    def begin(self, step: Step) -> None:
        plan, state, context = step.plan, self.state, self.context
        if self.is_probing and not plan.still:
            tracker = ImbalanceTracker(state["imbalance"])
            tracker.probe(step)
            state["imbalance"] = tracker.state
            self._publish(step, tracker)
        if self.frugal:
            is_active = plan.decision.candidate != SOURCE or (plan.decision.is_shifted and not context.has_sites)
            plan.views, plan.learn = is_active, is_active and step.worth >= 8
            # What was learned under a shift would only harm a stream that has none.
            if state["is_active"] and not is_active and context.updates and not step.call.paused:
                context.forget()
            state["is_active"] = is_active
        step.call.metrics |= {"guard/changed": float(plan.changed), "guard/shifted": float(bool(plan.shifted))}

    def finish(self, step: Step) -> None:
        if self.has_class_scores and not (self.is_probing or step.plan.still) and step.call.sound:
            tracker = ImbalanceTracker(self.state["imbalance"])
            tracker.observe(step, step.logits_of(self.context.student))
            self.state["imbalance"] = tracker.state

    def feedback(self, step: Step, labels: Tensor) -> None:
        state, previous, members, signatures = self.state, self.decision, np.ones(step.size, bool), None
        if step.raw.parts and step.size == len(labels):
            signatures = (
                change.compute_image_features(step.raw, self.context.graphs)
                .cpu()
                .double()
                .numpy()
                .reshape(-1, change.FEATURES)
            )
            members = np.array(change.find_domain_members(state["change"], signatures, step.worth > step.size))
            step.scale(torch.from_numpy(members).to(labels.device).view(-1, *[1] * (labels.ndim - 1)))
        if not (self.frugal and self.is_searching and members.any()):
            return
        if not state["has_labels"]:  # Search again, and keep the finalists.
            state |= {"has_labels": True, "finalists": {}, "search": start_search()}
            step.call.budget = math.inf
            self._advance_search(step, _select_rows(step.raw, members), ImbalanceTracker(state["imbalance"]))
        scorer = finalists.LabelScorer(step, labels, partial(self._get_filter, step))
        state["finalists"] = scorer.score_finalists(state["finalists"])
        state["decision"] = pack_decision(
            label_rules.decide(finalists.compute_label_evidence(state["finalists"]), self.decision)
        )
        if self.decision.candidate != previous.candidate:
            step.plan.correction = self._get_correction()
        if signatures is not None and state["domains"]["routed"]:
            bank, features = DomainBank(state["domains"]), change.compute_features(signatures)
            bank.add_labels(features, scorer, (self.decision.candidate, self._get_correction()))
            state["domains"], step.plan.routing = (
                bank.state,
                bank.route(features) if bank.is_routing_preferred else None,
            )


def _select_rows(inputs: Inputs, mask: np.ndarray) -> Inputs:
    """Return the call for the samples of `mask`, or for all if the model cannot be run on some alone."""
    return inputs if mask.all() or not inputs.rows else inputs.select(torch.from_numpy(mask).to(inputs.rows[0].device))
