"""What labels have shown about a stream's adapted predictions against the source's."""

from __future__ import annotations

from dataclasses import asdict, dataclass, replace
from typing import Any

from ttahooks.estimators.paired_test import PairedTest
from ttahooks.protocol.window import WINDOW_SAMPLES


@dataclass(frozen=True)
class LabelMonitor:
    """Decides whether the caller gets the adapted output or the source's. Adaptation continues either way.

    Attributes:
        is_serving_source: Whether the adapted predictions have been shown to be worse, and not since to be better.
        test: Challenges whichever of the two is being served.
        accuracy_gains: For the latest labelled samples of this domain, the adapted accuracy less the source's.
    """

    is_serving_source: bool = False
    test: PairedTest = PairedTest()  # noqa: RUF009
    accuracy_gains: tuple[float, ...] = ()

    def update(self, accuracy_gains: list[float], score_gains: list[float]) -> LabelMonitor:
        """Return the monitor after more samples. The sign of each `score_gains` says whether adapting won."""
        is_serving_source, test = self.is_serving_source, self.test
        for gain in score_gains:
            test = test.update(-gain if is_serving_source else gain)
            if test.is_rejected:
                is_serving_source, test = not is_serving_source, PairedTest()
        return LabelMonitor(is_serving_source, test, (*self.accuracy_gains, *accuracy_gains)[-WINDOW_SAMPLES:])

    def start_domain(self) -> LabelMonitor:
        """Return the monitor for a new domain. The test for harm continues, which preserves its error rate."""
        return LabelMonitor() if self.is_serving_source else replace(self, accuracy_gains=())

    def state_dict(self) -> dict[str, Any]:
        """Return it as plain values."""
        return asdict(self)

    @classmethod
    def from_state_dict(cls, state: dict[str, Any]) -> LabelMonitor:
        """Return the monitor that `state_dict` described."""
        return cls(state["is_serving_source"], PairedTest(**state["test"]), state["accuracy_gains"])
