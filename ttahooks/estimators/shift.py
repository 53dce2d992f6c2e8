"""How far a stream is from the running BatchNorm statistics or a reference, beyond what sampling explains."""

from collections.abc import Callable
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from ttahooks.estimators.reference import Reference
from ttahooks.estimators.running import update_moments
from ttahooks.runtime.batchnorm import Site
from ttahooks.runtime.moments import Moments

MAX_MEASURED_VALUES = 2**22


def measure_moments(site: Site) -> Moments:
    """Return the input's moments. Every third line of a large map says as much, and is in step with no stride."""
    if site.input.numel() > MAX_MEASURED_VALUES and site.input.ndim > 3:
        return Moments.of(site.input[:, :, ::3])
    return site.batch


def compute_distance(measured: list[tuple[Moments, Moments, float]]) -> Tensor:
    """Return the weighted mean distance between pairs of moments, from each pair's (moments, moments, weight)."""
    first, second = (Moments(*map(torch.cat, zip(*(each[side] for each in measured), strict=True))) for side in (0, 1))
    total = sum(weight for *_, weight in measured)
    weights = [torch.full_like(moments.mean, weight / total / len(moments.mean)) for moments, _, weight in measured]
    return first.gaps(second) @ torch.cat(weights)


def compute_window_distances(samples: Moments, expected: list[Moments], depths: list[float]) -> tuple[float, float]:
    """Return the distances of the first half of the layers and of all layers, less the sampling noise.

    `samples` has a row for each image, with the channels of all layers. The noise comes from the gap between the even
    and the odd rows.
    """
    gaps = samples.pool_samples().gaps(Moments(*map(torch.cat, zip(*expected, strict=True))))
    if len(samples.mean) > 1:
        even, odd = (Moments(samples.mean[start::2], samples.var[start::2]).pool_samples() for start in (0, 1))
        gaps = gaps - even.gaps(odd) / 4
    distances = torch.stack(
        [each.mean() for each in gaps.nan_to_num(0).split([len(each.mean) for each in expected])]
    ).tolist()
    early = [distance for distance, depth in zip(distances, depths, strict=True) if depth < 1 / 2] or distances
    return max(0.0, fmean(early)), max(0.0, fmean(distances))


class ShiftEstimator:
    """Sees the sites of one pass of the source, and adds them to an earlier estimate.

    The gap between two samples of the stream shows how large a gap sampling alone leaves: they are the two halves of
    the batch, or one image and those before it. A `reference` knows that gap from the source data.
    """

    def __init__(
        self,
        state: dict[str, Any],
        image_count: int,
        get_expected: Callable[[str], Moments],
        reference: Reference | None = None,
    ) -> None:
        self.get_expected, self.reference = get_expected, reference
        self.earlier_count, self.earlier_sites = state.get("image_count", 0), state.get("sites", {})
        self.image_count = image_count
        self.sites: dict[str, list[Tensor]] = {}
        self._rows: list[Tensor] = []
        self._ranges: list[tuple[bool, bool, bool]] = []

    def observe(self, site: Site) -> None:
        """Measure one site."""
        earlier, seen, size = self.earlier_sites.get(site.name), self.earlier_count, self.image_count
        if self.reference and site.name in self.reference.sites:
            batch, noise = site.batch, self.reference.sites[site.name].compute_image_distance()
        elif len(site.input) > 1 and not (earlier and seen >= 4 * size):
            first, second = site.input.tensor_split([len(site.input) // 2])
            halves = Moments.of(first), Moments.of(second)
            batch = vars(site)["batch"] = Moments.pooled(*halves, len(second) / len(site.input))
            noise = Moments.gaps(*halves).mean() * size / 4
        else:
            batch = site.batch
            noise = (
                Moments(*earlier).gaps(batch).mean() / (1 / seen + 1 / size) if earlier else batch.mean.new_zeros(())
            )
        moments = update_moments(earlier, batch, size / (seen + size))
        self.sites[site.name] = list(moments)
        if site.values > 1:
            self._rows.append(torch.stack([moments.gaps(self.get_expected(site.name)).mean(), noise]))
            self._ranges.append((site.in_front, site.depth < 1 / 2, True))

    def get_state(self) -> dict[str, Any]:
        """Return the new estimate. Its `distances` are the first four fields of a `Shift`."""
        count, distances = self.earlier_count + self.image_count, [0.0] * 4
        if self._rows:
            table = torch.stack(self._rows)
            means = [table[list(chosen)].mean(0) for chosen in zip(*self._ranges, strict=True)]
            (front, _), (early, early_noise), (whole, noise) = torch.stack(means).nan_to_num(0).tolist()
            distances = [front, early - early_noise / count, whole - noise / count, noise / count]
        return {"image_count": count, "sites": self.sites, "distances": distances}
