"""Finding interleaved domains in the pixel features of a stream, and assigning images to them."""

import math

import numpy as np

MIN_CLUSTER_SIZE, MIN_CLUSTER_FRACTION, MAX_CLUSTER_COUNT = 6, 1 / 8, 5
FEATURE_RESOLUTION = 0.03
"""A standard deviation that is added to each feature's. Smaller differences between images do not make a domain."""

BASE_SEPARATION, SAMPLING_SEPARATION, NESTED_DISCOUNT = 3.6, 12.0, 1.3
"""Two clusters of n images must be `BASE + SAMPLING / √n` standard deviations apart, or less in a mixed stream.

The two halves of one normal distribution are 2.65 apart.
"""


def find_clusters(features: np.ndarray) -> list[np.ndarray]:
    """Return the row indices of each cluster of `features`, (N, D), which are in the order of arrival."""
    clusters = [np.sort(np.unique(features, axis=0, return_index=True)[1])]  # A repeated image is no evidence.
    min_size = max(MIN_CLUSTER_SIZE, round(MIN_CLUSTER_FRACTION * len(clusters[0])))
    margins = [_find_best_split(features[clusters[0]], min_size)]
    while len(clusters) < MAX_CLUSTER_COUNT:
        index = max(range(len(clusters)), key=lambda each: margins[each][0])
        margin, mask = margins.pop(index)
        if mask is None or margin <= -NESTED_DISCOUNT * (len(clusters) > 1):
            break
        rows = clusters.pop(index)
        clusters += [rows[mask], rows[~mask]]
        margins += [_find_best_split(features[each], min_size) for each in clusters[-2:]]
    return clusters


def _find_best_split(features: np.ndarray, min_size: int) -> tuple[float, np.ndarray | None]:
    """Return by how much the best split exceeds the required separation, and its mask."""
    count, best = len(features), (-math.inf, None)
    if count < 2 * min_size:
        return best
    centered, sizes = features - features.mean(0), np.arange(min_size, count - min_size + 1)
    splits = []
    for column in centered.T:  # Otsu's threshold on each feature is a starting point.
        ordered = np.sort(column)
        between = np.cumsum(ordered)[sizes - 1] ** 2 / (sizes * (count - sizes))
        splits.append(_refine_split(centered, column > ordered[sizes[between.argmax()] - 1], min_size))
    separation, mask = max(splits, key=lambda split: split[0])
    return separation - BASE_SEPARATION - SAMPLING_SEPARATION / math.sqrt(count), mask


def _refine_split(features: np.ndarray, mask: np.ndarray, min_size: int) -> tuple[float, np.ndarray | None]:
    """Alternate between Fisher's discriminant and the assignment, and return the separation along the former."""
    count, separation = len(features), 0.0
    ridge = np.diag(0.02 * features.var(0) + FEATURE_RESOLUTION**2)
    for _ in range(4):
        if not min_size <= mask.sum() <= count - min_size:
            return 0.0, None
        first, second = features[mask].mean(0), features[~mask].mean(0)
        residuals = features - np.where(mask[:, None], first, second)
        direction = np.linalg.solve(residuals.T @ residuals / count + ridge, first - second)
        projections, floor = features @ direction, FEATURE_RESOLUTION * float(np.linalg.norm(direction)) + 1e-9
        first_spread, second_spread = (math.hypot(projections[each].std(), floor) for each in (mask, ~mask))
        separation = 2 * (first - second) @ direction / (first_spread + second_spread)
        mask = projections > (first * second_spread + second * first_spread) @ direction / (
            first_spread + second_spread
        )
    # Clusters that follow each other, such as runs of a class, are not interleaved domains.
    size = int(mask.sum())
    is_interleaved = (mask[1:] != mask[:-1]).sum() >= size * (count - size) / count
    return (separation, mask) if is_interleaved and min_size <= size <= count - min_size else (0.0, None)


def fit_router(features: np.ndarray, clusters: list[np.ndarray]) -> list[list[float]]:
    """Return linear discriminants: for each cluster, a weight for each feature followed by a bias."""
    means = np.stack([features[rows].mean(0) for rows in clusters])
    residuals = np.concatenate([features[rows] - mean for rows, mean in zip(clusters, means, strict=True)])
    covariance = residuals.T @ residuals / len(residuals) + FEATURE_RESOLUTION**2 * np.eye(features.shape[1])
    weights = np.linalg.solve(covariance, means.T).T
    return np.column_stack([weights, -(weights * means).sum(1) / 2]).tolist()


def route_images(router: list[list[float]], features: np.ndarray) -> np.ndarray:
    """Return the index of each image's cluster."""
    table = np.array(router)
    return (features @ table[:, :-1].T + table[:, -1]).argmax(1)
