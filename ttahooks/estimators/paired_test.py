"""An anytime-valid sign test: whether one of two predictors loses more often than it wins."""

from __future__ import annotations

import math
from dataclasses import dataclass

SIGNIFICANCE_LEVEL = 0.05
BET_FRACTIONS = (0.3, 0.6, 0.85)
FIRST_START_WEIGHT = 0.7


def _compute_reserve(pair_count: int) -> float:
    """Return the part of the initial wealth that is kept for bets that start after so many discordant pairs."""
    return (1 - FIRST_START_WEIGHT) / (1 + math.log(pair_count)) if pair_count else 1.0


@dataclass(frozen=True)
class PairedTest:
    """A betting martingale on the pairs in which exactly one predictor is right.

    Unless the challenged predictor loses more often than it wins, its expected value never rises, so by Ville's
    inequality it reaches 1 / α with a probability of at most α, however often it is read. A part of the wealth starts
    to bet at each pair, so that harm is still found after a long run of wins.

    Attributes:
        pair_count: The discordant pairs so far.
        wealths: For each of `BET_FRACTIONS`.
    """

    pair_count: int = 0
    wealths: tuple[float, ...] = (0.0,) * len(BET_FRACTIONS)

    @property
    def is_rejected(self) -> bool:
        """Whether the challenged predictor has been shown to be worse."""
        return sum(self.wealths) / len(self.wealths) + _compute_reserve(self.pair_count) >= 1 / SIGNIFICANCE_LEVEL

    def update(self, difference: float) -> PairedTest:
        """Return the test after a pair in which the challenged predictor scored `difference` more than the other."""
        if not difference:
            return self
        stake, sign = (
            _compute_reserve(self.pair_count) - _compute_reserve(self.pair_count + 1),
            math.copysign(1, difference),
        )
        bets = zip(self.wealths, BET_FRACTIONS, strict=True)
        return PairedTest(
            self.pair_count + 1, tuple((wealth + stake) * (1 - sign * fraction) for wealth, fraction in bets)
        )
