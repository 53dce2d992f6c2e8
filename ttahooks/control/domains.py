"""The corrections of a few domains: reused when a domain returns, and routed by image where domains are interleaved."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypedDict

import numpy as np
import torch

from ttahooks.control.decisions import SavedDecision, pack_decision, unpack_decision
from ttahooks.control.finalists import LabelScorer
from ttahooks.control.search import Search, SearchState, start_search
from ttahooks.control.trials import extract_correction
from ttahooks.estimators import change, clusters
from ttahooks.policy.labels import prefers_routing
from ttahooks.policy.records import Candidate, Decision
from ttahooks.policy.thresholds import MAX_SELECTION_LABELS
from ttahooks.protocol import Correction, Inputs, Routing

MAX_DOMAIN_COUNT = 8
CLUSTERING_SAMPLE_COUNTS = (48, 96, 192)
"""After each change, the images so far are clustered whenever their number passes one of these."""


class Domain(TypedDict):
    """One domain. It is replaced, never changed.

    Attributes:
        sums: Those of its pixel features.
        decision: How it is corrected.
        correction: What applies that.
        search: Its own search, while that is in progress.
    """

    sums: change.Sums
    decision: SavedDecision
    correction: Correction
    search: SearchState | None


class BankState(TypedDict):
    """What is saved.

    Attributes:
        known: The domains that are not current, the most recent last.
        routed: The interleaved domains of the current stream, if it has any.
        router: Their linear discriminants.
        features: The pixel features of the first images since the last change. None once enough have been clustered.
        label_evidence: The number of labels that have scored the routing, and its gain over the stream's decision.
    """

    known: list[Domain]
    routed: list[Domain]
    router: list[list[float]]
    features: list[list[float]] | None
    label_evidence: tuple[float, float]


def create_bank_state() -> BankState:
    """Return the state at the start of a stream."""
    return {"known": [], "routed": [], "router": [], "features": [], "label_evidence": (0.0, 0.0)}


class DomainBank:
    """Works on a copy of its state, which the controller takes back."""

    def __init__(self, state: BankState) -> None:
        self.state = state.copy()

    @property
    def is_searching(self) -> bool:
        """Whether an interleaved domain's search is in progress."""
        return any(each["search"] for each in self.state["routed"])

    @property
    def is_routing_preferred(self) -> bool:
        """Whether images get their domains' corrections, which labels may speak against."""
        return prefers_routing(*self.state["label_evidence"])

    def add_labels(self, features: np.ndarray, scorer: LabelScorer, alternative: tuple[Candidate, Correction]) -> None:
        """Compare the routing with the whole stream's correction on the labelled images that have these `features`."""
        (count, gain), routing = self.state["label_evidence"], self.route(features)
        if routing and count < MAX_SELECTION_LABELS:
            self.state["label_evidence"] = count + scorer.label_count, gain + scorer.score_routing(routing, alternative)

    def leave_domain(self, domain: Domain | None) -> None:
        """Store what the stream has just left: its interleaved domains, or else `domain`."""
        state = self.state
        self._store(state["routed"] or ([domain] if domain else []))
        state |= {"routed": [], "router": [], "features": [], "label_evidence": (0.0, 0.0)}

    def restart_clustering(self) -> None:
        """Collect features again. The current routing stays until they are clustered."""
        self.state["features"] = []

    def take_domain(self, sums: change.Sums) -> Domain | None:
        """Remove and return the latest known domain whose images are like those with these `sums`."""
        known = self.state["known"]
        match = next((each for each in reversed(known) if change.is_same_domain(each["sums"], sums)), None)
        self.state["known"] = [each for each in known if each is not match]
        return match

    def update_clusters(self, features: np.ndarray, default: Decision, correction: Correction) -> None:
        """Add a batch's features, and cluster if that is due. A new domain starts with the `default` decision."""
        state, earlier = self.state, self.state["features"]
        if earlier is None:
            return
        rows = (earlier + features.tolist())[: CLUSTERING_SAMPLE_COUNTS[-1]]
        state["features"] = rows if len(rows) < CLUSTERING_SAMPLE_COUNTS[-1] else None
        if not any(len(earlier) < count <= len(rows) for count in CLUSTERING_SAMPLE_COUNTS):
            return
        table = np.array(rows)
        found = clusters.find_clusters(table[:, : change.FEATURES])
        if len(found) < len(state["routed"]) and state["features"] is not None:
            return  # Few samples miss a domain more often than they invent one.
        self._store(state["routed"], is_search_kept=True)
        state |= {"routed": [], "router": []}
        for sums in [change.compute_sums(table[each]) for each in found] if len(found) > 1 else []:
            new: Domain = {
                "sums": sums,
                "decision": pack_decision(default),
                "correction": correction,
                "search": start_search(),
            }
            state["routed"].append((self.take_domain(sums) or new) | {"sums": sums})
        state["router"] = clusters.fit_router(table[:, : change.FEATURES], found) if state["routed"] else []
        state["known"] = [each for each in state["known"] if each["search"] is None]

    def route(self, features: np.ndarray) -> Routing | None:
        """Return each image's correction, or None if the stream has one domain."""
        if not self.state["routed"]:
            return None
        indices = clusters.route_images(self.state["router"], features[:, : change.FEATURES]).tolist()
        return Routing(
            indices,
            [(unpack_decision(each["decision"]).candidate, each["correction"]) for each in self.state["routed"]],
        )

    def advance_searches(
        self, samples: Inputs, features: np.ndarray, create_search: Callable[[SearchState, Decision], Search | None]
    ) -> None:
        """Continue each domain's search with its images. `create_search` returns None once the budget is spent."""
        routed = self.state["routed"] = list(self.state["routed"])
        indices = clusters.route_images(self.state["router"], features[:, : change.FEATURES])
        for index, domain in enumerate(routed):
            rows = np.flatnonzero(indices == index).tolist()
            if not (
                rows
                and domain["search"]
                and (search := create_search(domain["search"], unpack_decision(domain["decision"])))
            ):
                continue
            routed[index] = domain | {
                "search": search.advance(samples.select(torch.tensor(rows, device=samples.rows[0].device)))
            }
            if trial := search.finished_trials.get(search.decision.candidate.uncentered):
                routed[index] |= {"decision": pack_decision(search.decision), "correction": extract_correction(trial)}

    def _store(self, domains: list[Domain], *, is_search_kept: bool = False) -> None:
        finished = [each for each in domains if is_search_kept or each["search"] is None]
        self.state["known"] = [*self.state["known"], *finished][-MAX_DOMAIN_COUNT:]
