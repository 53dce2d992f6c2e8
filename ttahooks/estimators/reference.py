"""Statistics of the source data, and their saved form."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ttahooks import trees
from ttahooks.errors import AdaptationError
from ttahooks.estimators.alignment import SiteReference
from ttahooks.estimators.class_moments import ClassSummary
from ttahooks.outputs.task import Task
from ttahooks.runtime.digest import compute_digest
from ttahooks.runtime.moments import Moments

FORMAT = 1
VARIANCE_FLOOR = 0.05
"""Added to each feature's variance, as a fraction of their mean, so that an inactive feature does not dominate."""


@dataclass(frozen=True, eq=False, repr=False)
class Reference:
    """What `fit_reference` returns: statistics of a model on its source data. It holds no image.

    Example:
        ```python
        torch.save(ttahooks.fit_reference(model, loader).state_dict(), "reference.pt")
        reference = ttahooks.Reference.from_state_dict(torch.load("reference.pt", weights_only=True))
        ```

    Attributes:
        model_digest: A checksum of the weights that it was fitted with.
        task: The inferred output type.
        sample_count: How many samples it rests on.
        sites: For each normalization layer, the moments of its input: over all samples, and by class.
        site_classes: The classes that have an entry there.
        features: A classifier's head input by class: `classes`, `counts`, `means` and `variances`. None without a
            linear head.
        class_prior: The frequency of each class, from the labels or else the predictions. None without a softmax.
        confidence: The mean top probability. None without class scores.
        confidence_threshold: CoTTA's p_th: the 5% quantile of the top probability, less 0.05. Likewise.
    """

    model_digest: str
    task: Task
    sample_count: int
    sites: dict[str, SiteReference]
    site_classes: Tensor
    features: ClassSummary | None
    class_prior: Tensor | None
    confidence: float | None
    confidence_threshold: float | None

    def state_dict(self) -> dict[str, Any]:
        """Return a copy as tensors and plain values, for `torch.save`. It loads with `weights_only=True`."""
        return trees.tree_map_with_path(lambda _, tensor: tensor.clone(), self._list_values()) | {
            "checksum": self.checksum
        }

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> Reference:
        """Return the reference that `state_dict` described.

        Raises:
            AdaptationError: If `state` is something else, is damaged, or comes from a later release.
        """
        if not isinstance(state, Mapping) or "reference_format" not in state:
            raise AdaptationError("This is not a saved reference: pass what Reference.state_dict() returned.")
        if state["reference_format"] != FORMAT:
            raise AdaptationError(
                f"The reference has format {state['reference_format']!r}, not {FORMAT}. Upgrade ttahooks."
            )
        if state.get("checksum") != compute_digest({key: value for key, value in state.items() if key != "checksum"}):
            raise AdaptationError("The reference was damaged or edited after it was saved: load an untouched copy.")
        return cls._build(trees.tree_map_with_path(lambda _, tensor: tensor.to("cpu", copy=True), dict(state)))

    @cached_property
    def checksum(self) -> str:
        """Equal for equal references. Saved streams know their reference by it."""
        return compute_digest(self._list_values())

    def to(self, device: torch.device, dtype: torch.dtype) -> Reference:
        """Return it with its tensors on `device`, and the floating ones in `dtype`."""

        def convert(_: trees.Path, tensor: Tensor) -> Tensor:
            return tensor.to(device, dtype if tensor.is_floating_point() else tensor.dtype)

        return self._build(trees.tree_map_with_path(convert, self._list_values()))

    @cached_property
    def moments(self) -> dict[str, Moments]:
        """The mean and variance of each site's input."""
        return {name: site.get_moments() for name, site in self.sites.items()}

    def compute_class_mix(self, logits: Tensor) -> Tensor:
        """Return the mean predicted probability of each of `site_classes`."""
        return logits.detach().softmax(1).mean(0)[self.site_classes].flatten()

    def compute_atypicality(self, features: Tensor, classes: Tensor) -> Tensor:
        """Return the log of the squared distance of head inputs, (..., N, D), from the mean of their classes, (..., N).

        The distance is in standard deviations. It is NaN for a class without an entry.
        """
        summary = self.features
        assert summary is not None
        indices = torch.searchsorted(summary.classes, classes.contiguous()).clamp(max=len(summary.classes) - 1)
        variance = summary.within_variance + VARIANCE_FLOOR * summary.within_variance.mean() + 1e-12
        distance = ((features - summary.means[indices]).square() / variance).mean(-1) / (
            1 + 1 / summary.counts[indices]
        )
        return torch.where(summary.classes[indices] == classes, distance.clamp(min=1e-12).log(), torch.nan)

    def _list_values(self) -> dict[str, Any]:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        values |= {"task": asdict(self.task), "features": self.features and self.features._asdict()}
        return {
            "reference_format": FORMAT,
            **values,
            "sites": {name: site._asdict() for name, site in self.sites.items()},
        }

    @classmethod
    def _build(cls, state: Mapping[str, Any]) -> Reference:
        values = {field.name: state[field.name] for field in fields(cls)}
        values |= {"task": Task(**state["task"]), "features": state["features"] and ClassSummary(**state["features"])}
        values["sites"] = {name: SiteReference(**site) for name, site in state["sites"].items()}
        return cls(**values)

    def __repr__(self) -> str:
        confidence = "" if self.confidence is None else f", confidence {self.confidence:.3f}"
        return (
            f"Reference({self.sample_count} samples, {len(self.sites)} normalization layers{confidence}; {self.task})"
        )
