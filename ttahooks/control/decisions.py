"""A `Decision` as plain tuples, which `torch.load(weights_only=True)` accepts."""

from dataclasses import astuple
from functools import lru_cache
from typing import Any

from ttahooks.policy.records import Candidate, Decision

SavedDecision = tuple[Any, ...]


def pack_decision(decision: Decision) -> SavedDecision:
    """Return the decision's fields."""
    return tuple(decision.candidate), *astuple(decision)[1:]


@lru_cache(64)
def unpack_decision(fields: SavedDecision) -> Decision:
    """Return the decision with these fields."""
    return Decision(Candidate(*fields[0]), *fields[1:])
