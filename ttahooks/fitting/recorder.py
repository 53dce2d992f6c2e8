"""The piece that accumulates a reference."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from ttahooks.estimators.alignment import SiteReference, compute_raw_moments
from ttahooks.estimators.class_moments import NO_CLASS, ClassMoments, ClassSummary
from ttahooks.estimators.reference import Reference
from ttahooks.outputs.classification import confidence
from ttahooks.outputs.labels import read_labels
from ttahooks.protocol import AdaptationError, Capability, Moments, Piece, Site, Step, Task

CONFIDENCE_BIN_COUNT, THRESHOLD_QUANTILE, THRESHOLD_MARGIN = 10_000, 0.05, 0.05
MIN_SAMPLE_COUNT = 2


class ReferenceSums:
    """Everything that is accumulated. Its size does not depend on the number of samples.

    Attributes:
        labels: Those of the batch that is about to run, if it has any.
        pivots: For each site, the mean of its input in the first batch.
    """

    def __init__(self) -> None:
        self.labels: object = None
        self.task, self.sample_count, self.pivots = Task(output="other"), 0, dict[str, Tensor]()
        self.sites, self.features = ClassMoments(has_class_variances=False), ClassMoments(has_class_variances=True)
        self.confidence_counts = torch.zeros(CONFIDENCE_BIN_COUNT, dtype=torch.float64)
        self.class_counts = torch.zeros(0, dtype=torch.float64)

    def add_sites(self, moments: dict[str, Moments], classes: Tensor) -> None:
        """Add each sample's moments at each site. A batch that reached other sites than the first did is left out."""
        self.pivots = self.pivots or {name: each.mean.mean(0) for name, each in moments.items()}
        if self.pivots and self.pivots.keys() <= moments.keys():
            rows = torch.cat([compute_raw_moments(moments[name], pivot) for name, pivot in self.pivots.items()], 2)
            self.sites.add(rows.flatten(1), classes)

    def add_predictions(self, logits: Tensor, classes: Tensor) -> None:
        """Add the confidences, and the classes of samples or pixels."""
        bins = (
            (confidence(logits).flatten().nan_to_num(0) * CONFIDENCE_BIN_COUNT)
            .long()
            .clamp(max=CONFIDENCE_BIN_COUNT - 1)
        )
        self.confidence_counts += bins.bincount(minlength=CONFIDENCE_BIN_COUNT).cpu()
        counts = classes[classes >= 0].bincount(minlength=logits.shape[1]).cpu().double()
        self.class_counts = counts + self.class_counts if len(self.class_counts) else counts

    def build_reference(self, model_digest: str) -> Reference:
        """Return the reference for what has been added."""
        if self.sample_count < MIN_SAMPLE_COUNT:
            raise AdaptationError(
                f"fit_reference got {self.sample_count} finite samples: pass a few hundred training images."
            )
        summary, features = (each.summarize() if each.counts else None for each in (self.sites, self.features))
        prior = mean_confidence = threshold = None
        if total := float(self.confidence_counts.sum()):
            centers = (torch.arange(CONFIDENCE_BIN_COUNT, dtype=torch.float64) + 0.5) / CONFIDENCE_BIN_COUNT
            mean_confidence = float(centers @ self.confidence_counts) / total
            quantile = centers[torch.searchsorted(self.confidence_counts.cumsum(0), THRESHOLD_QUANTILE * total)]
            threshold = max(0.0, float(quantile) - THRESHOLD_MARGIN)
            prior = (
                None if self.task.sigmoids else ((self.class_counts + 0.5) / (self.class_counts + 0.5).sum()).float()
            )
        sites, classes = (
            (self._build_sites(summary), summary.classes) if summary else ({}, torch.zeros(0, dtype=torch.long))
        )
        features = features if features and len(features.classes) else None
        return Reference(
            model_digest, self.task, self.sample_count, sites, classes, features, prior, mean_confidence, threshold
        )

    def _build_sites(self, summary: ClassSummary) -> dict[str, SiteReference]:
        counts, offsets, widths = (
            summary.counts[:, None],
            summary.means - summary.mean,
            [len(each) for each in self.pivots.values()],
        )
        first, second = summary.mean.view(2, -1)
        variance = (second - first.square()).clamp(min=0) + 1e-5
        within = summary.within_variance + 1e-6 * torch.cat([variance, variance.square()])  # A channel may be constant.
        between = ((counts * offsets.square() - within).sum(0) / self.sample_count).clamp(min=0)
        offsets = offsets * between / (between + within / counts)
        fields = [
            each.view(*each.shape[:-1], 2, sum(widths)).split(widths, -1)
            for each in (summary.mean, within, between, offsets)
        ]
        return {
            name: SiteReference(pivot.float().cpu(), *(tensor.clone() for tensor in tensors))
            for (name, pivot), *tensors in zip(self.pivots.items(), *fields, strict=True)
        }


class ReferenceRecorder(Piece):
    """Adds each call to `sums`, which outlive the pieces if the inferred output type changes."""

    provides = (Capability.REFERENCE_FITTING,)

    def __init__(self, sums: ReferenceSums, *, needs_scores: bool = False) -> None:
        self.sums, self.needs_scores = sums, needs_scores

    def decide(self, step: Step) -> None:
        moments: dict[str, Moments] = {}
        sites = self.context.runner.sites
        last_name = max(sites.depths, key=sites.depths.__getitem__, default=None)
        size = step.size

        def measure_site(site: Site) -> None:
            # Aligning the head's input, after pooling or a final LayerNorm, would remove the classes.
            is_head_input = site.values == size or (site.name == last_name and isinstance(site.layer, nn.LayerNorm))
            if len(site.input) == size and not is_head_input:
                moments[site.name] = Moments.compute_per_sample(site.input)

        step.notes[self], step.plan.observe = moments, measure_site
        if self.context.task.scores and not self.context.task.dense:
            step.request_features()

    def finish(self, step: Step) -> None:
        sums, task, logits = self.sums, self.context.task, step.logits.detach()
        if not logits.isfinite().all():
            return
        sums.task, sums.sample_count = task, sums.sample_count + step.size
        sample_classes = torch.full([step.size], NO_CLASS)
        if task.scores:
            # The labels of invalid samples, which the call left out, would no longer line up.
            has_labels = sums.labels is not None and not step.call.metrics["invalid"]
            classes = read_labels(sums.labels, logits, task) if has_labels else logits.argmax(1)
            sums.add_predictions(logits, classes)
            if classes.shape == (step.size,):
                sample_classes = classes
                if (features := step.find_features()) is not None:
                    sums.features.add(features, classes)
        sums.add_sites(step.notes[self], sample_classes)
