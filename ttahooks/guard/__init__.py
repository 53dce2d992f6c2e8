"""The guard: pieces that keep any recipe from doing harm, judging from the stream alone."""

from ttahooks.guard.collapse import CollapseGuard
from ttahooks.guard.imbalance import SkewGuard
from ttahooks.guard.mild_shift import MildShiftGuard
from ttahooks.guard.small_batch import SmallBatchGuard
from ttahooks.guard.views import ViewGuard
from ttahooks.protocol import Piece

__all__ = ["CollapseGuard", "MildShiftGuard", "SkewGuard", "SmallBatchGuard", "ViewGuard", "guard_pieces"]


def guard_pieces() -> list[Piece]:
    """What `guard=True` appends. Where two choose statistics, the later one decides."""
    return [SmallBatchGuard(), MildShiftGuard(), SkewGuard(), ViewGuard(), CollapseGuard()]
