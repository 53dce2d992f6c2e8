"""RoTTA's class-balanced memory."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from einops import reduce

from ttahooks.protocol import AdaptationError, Piece, Step
from ttahooks.tools import check_count, entropy

Item = dict[str, Any]


@dataclass(eq=False)
class ClassBalancedMemory(Piece):
    """Trains on a bank of recent, certain samples, balanced by predicted class, in place of the incoming batch.

    An item's weight is `sigmoid(−age / size)`. The bank holds inputs, so saved state contains some of your data.
    It starts anew when the inputs change shape.

    Args:
        size: How many samples it holds.
        every: How many samples arrive between updates. None means one update after each call, which an
            episode gets in any case.
        age_weighted: False gives all items the same weight, as PeTTA does.
    """

    size: int = 64
    _: KW_ONLY
    every: int | None = 64
    age_weighted: bool = True

    requires = ("loss",)
    provides = ("memory",)

    def __post_init__(self) -> None:
        check_count("size", self.size)
        check_count("every", self.every, optional=True)

    def setup(self) -> None:
        self.refuse_dense("it files each image under one class")
        task = self.context.task
        self.classes = max(task.classes, task.sigmoids)

    def initial_state(self) -> dict[str, Any]:
        return {"items": [], "arrivals": 0}

    def batches(self, step: Step, batches: Iterable[Step]) -> Iterator[Step]:
        rows, logits = step.inputs.rows, step.prediction
        if not rows:
            raise AdaptationError(
                "ClassBalancedMemory stores single samples, but this model cannot be run on a batch made of them. Name "
                "the images with inputs=, or use a recipe without a memory, such as 'auto'."
            )
        # Several independent labels have no single class, so the strongest one stands for it.
        labels = (logits[:, 1] if logits.ndim > 2 else logits).argmax(1).tolist()
        doubts = (reduce(entropy(logits), "n ... -> n", "mean") / math.log(logits.shape[1])).tolist()
        shapes = [row.shape[1:] for row in rows]
        self.state["items"] = [item for item in self.state["items"] if [row.shape for row in item["rows"]] == shapes]
        every = None if "episodes" in self.context.provided else self.every
        for index, (label, doubt) in enumerate(zip(labels, doubts, strict=True)):
            arrival = self.state["arrivals"]
            self._offer({"rows": [row[index].clone() for row in rows], "label": label, "doubt": doubt, "born": arrival})
            self.state["arrivals"] = arrival + 1
            if (index == len(labels) - 1) if every is None else (arrival + 1) % every == 0:
                yield self._replay(step)

    def _age(self, item: Item) -> float:
        return (self.state["arrivals"] - item["born"]) / self.size

    def _staleness(self, item: Item) -> float:
        return 1 / (1 + math.exp(-self._age(item))) + item["doubt"]

    def _offer(self, candidate: Item) -> None:
        items: list[Item] = self.state["items"]
        counts = Counter(item["label"] for item in items)
        under_quota = counts[candidate["label"]] < self.size / self.classes
        if under_quota and len(items) < self.size:
            self.state["items"] = [*items, candidate]
            return
        largest = max(counts.values())
        contested = (
            {label for label, count in counts.items() if count == largest} if under_quota else {candidate["label"]}
        )
        worst = max((item for item in items if item["label"] in contested), key=self._staleness)
        if self._staleness(worst) > self._staleness(candidate):
            self.state["items"] = [*(item for item in items if item is not worst), candidate]

    def _replay(self, step: Step) -> Step:
        items, logits = self.state["items"], step.prediction
        columns = zip(*(item["rows"] for item in items), strict=True)
        rows = [torch.stack(column).to(like) for column, like in zip(columns, step.inputs.rows, strict=True)]
        if not self.age_weighted:
            return step.replay(step.inputs.with_rows(rows))
        weight = torch.sigmoid(-logits.new_tensor([self._age(item) for item in items]))
        weight = weight.view(-1, *[1] * (logits.ndim - 2)).expand(-1, *logits.shape[2:])
        return step.replay(step.inputs.with_rows(rows), weight=weight)
