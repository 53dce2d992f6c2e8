"""A correction of the head, fitted to the labels of `tta.feedback`."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, TypedDict

import torch
from torch import Tensor

from ttahooks.estimators.labels import fit_head_update
from ttahooks.protocol import Inputs, Piece, Plan, Step
from ttahooks.tools import center_logits, check_count

MIN_LABEL_COUNT, PIXELS_PER_FRAME, MAX_STORED_SAMPLES, MAX_STORED_VALUES = 4, 128, 64, 2**22
CHUNK_SIZE = 32


class HeadState(TypedDict, total=False):
    """Empty until labels arrive.

    Attributes:
        candidate: The correction under which the examples were computed.
        uses_logits: Whether the logits stand in for the head's input.
        examples: The features, logits and labels that the update is fitted to.
        samples: The rows of the latest labelled arguments, followed by their labels.
        update: The weight and the bias to add.
    """

    candidate: tuple[Any, ...]
    uses_logits: bool
    examples: list[Tensor]
    samples: list[Tensor]
    update: list[Tensor]


@dataclass(eq=False)
class HeadCorrection(Piece):
    """Adds a linear function of the head's input to the logits, fitted to the labels that `tta.feedback` brings.

    It does nothing without labels. For a segmenter, or a classifier whose logits are not those of a linear layer, the
    function is one of the logits. It starts anew with each domain. To refit when
    the correction of the stream changes, it keeps up to 64 labelled inputs, so saved state contains those.

    Args:
        size: How many of the latest labels it is fitted to. A frame gives 128 of its pixels.
    """

    _: KW_ONLY
    size: int = 512

    needs_scores = False

    def __post_init__(self) -> None:
        check_count("size", self.size, MIN_LABEL_COUNT)

    def forget(self) -> None:
        """The labels stay, but what was computed from them belongs to other weights."""
        self.state = self.state and self.state | {"candidate": ()}

    def begin(self, step: Step) -> None:
        if step.plan.has_new_domain:
            self.state = {}
        if self.state and not self.state["uses_logits"]:
            step.request_features()

    def feedback(self, step: Step, labels: Tensor) -> None:
        state: HeadState = self.state
        labels = labels if step.weight is None else torch.where(step.weight > 0, labels, -1)
        is_labelled = (labels >= 0).reshape(len(labels), -1).any(1)
        if self.context.task.sigmoids > 1 or not is_labelled.any():
            return
        if not state:
            step.request_features()
            state |= {"uses_logits": not step.list_head_parameters(), "candidate": _describe_correction(step.plan)}
        if state["candidate"] != _describe_correction(step.plan):
            self._recompute_examples(step)
        self._add_examples(step, step.raw, labels)
        if step.raw.rows and step.size == len(labels):
            samples = [tensor[is_labelled] for tensor in (*step.raw.rows, labels)]
            count = min(MAX_STORED_SAMPLES, max(1, MAX_STORED_VALUES // samples[0][0].numel()))
            state["samples"] = _append_rows(state.get("samples"), samples, count)
        self._fit_update()

    def output(self, step: Step) -> None:
        state: HeadState = self.state
        if not state:
            return
        if state["candidate"] != _describe_correction(step.plan):
            stored_count = len(state["samples"][0]) if "samples" in state else 0
            if step.call.paused or not step.call.spend(stored_count / step.size):
                return
            self._recompute_examples(step)
            self._fit_update()
        if "update" in state:
            features = center_logits(step.prediction) if state["uses_logits"] else step.head[0]
            step.prediction = step.prediction + torch.nn.functional.linear(
                features.movedim(1, -1), *state["update"]
            ).movedim(-1, 1)

    def standing(self, plan: Plan) -> None:
        state: HeadState = self.state
        if "update" not in state or state["candidate"] != _describe_correction(plan):
            return
        weight, bias = state["update"]
        plan.offset = -bias
        if state["uses_logits"]:
            plan.scale = weight - weight.mean(1, keepdim=True) + torch.eye(len(weight), device=weight.device)
        else:
            plan.head_update = weight

    def _recompute_examples(self, step: Step) -> None:
        state: HeadState = self.state
        state["candidate"] = _describe_correction(step.plan)
        if step.plan.routing:  # The routing is that of this call's images alone.
            return
        state.pop("examples", None)
        *rows, labels = state.get("samples") or [torch.zeros(0)]
        if rows and [row.ndim for row in rows] == [row.ndim for row in step.raw.rows]:
            size = max(1, CHUNK_SIZE // self.context.kind.worth)
            for *chunk, chunk_labels in zip(*(tensor.split(size) for tensor in (*rows, labels)), strict=True):
                inputs = step.raw.with_rows([row.to(like) for row, like in zip(chunk, step.raw.rows, strict=True)])
                self._add_examples(step, inputs, chunk_labels)

    def _add_examples(self, step: Step, inputs: Inputs, labels: Tensor) -> None:
        state: HeadState = self.state
        plan, predictor = step.plan, self.context.predictor
        inputs = inputs if plan.repair is None else inputs.filtered(plan.repair)
        if state["uses_logits"]:
            logits, features = step.run(predictor, inputs, label="labelled"), None
        else:
            logits, features = step.run_with_features(predictor, inputs, label="labelled")
        logits = logits if plan.offset is None else logits - plan.offset
        logits, labels = logits.movedim(1, -1).flatten(0, -2), labels.flatten()
        indices = ((labels >= 0) & logits.isfinite().all(1)).nonzero().flatten()
        if self.context.task.dense:
            order = torch.randperm(len(indices), generator=step.call.generator, device=indices.device)
            indices = indices[order[: PIXELS_PER_FRAME * inputs.size]]
        examples = [
            center_logits(logits[indices]) if features is None else features[indices],
            logits[indices],
            labels[indices],
        ]
        state["examples"] = _append_rows(state.get("examples"), examples, self.size)

    def _fit_update(self) -> None:
        state: HeadState = self.state
        state.pop("update", None)
        if "examples" in state and len(state["examples"][0]) >= MIN_LABEL_COUNT:
            state["update"] = list(fit_head_update(*state["examples"]))


def _describe_correction(plan: Plan) -> tuple[Any, ...]:
    return ("routed",) if plan.routing else tuple(plan.decision.candidate)


def _append_rows(earlier: list[Tensor] | None, latest: list[Tensor], count: int) -> list[Tensor]:
    """Return the last `count` rows of each pair of tensors. Rows of another shape replace the `earlier` ones."""
    if earlier and [tensor.shape[1:] for tensor in earlier] == [tensor.shape[1:] for tensor in latest]:
        latest = [torch.cat([old.to(new), new]) for old, new in zip(earlier, latest, strict=True)]
    return [tensor[-count:].detach().clone() for tensor in latest]
