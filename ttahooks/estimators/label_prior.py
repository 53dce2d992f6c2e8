"""A label prior for streams with temporally correlated labels."""

import torch
from torch import Tensor

NEIGHBOR_COUNT = 16


def apply_local_prior(probabilities: Tensor, earlier: Tensor, long_run_prior: Tensor) -> Tensor:
    """Return `probabilities` after two rounds of Bayes' rule, with the neighboring samples as the prior.

    `earlier` has those of the samples before the batch. Dividing by `long_run_prior` keeps a model that was trained on
    imbalanced classes from counting them twice.
    """
    indices = torch.arange(len(earlier) + len(probabilities), device=probabilities.device)
    distances = (indices[len(earlier) :, None] - indices).abs().to(probabilities)
    weights = torch.exp(-2 * distances / NEIGHBOR_COUNT) * (distances > 0)
    weights, posterior = weights / weights.sum(1, keepdim=True).clamp(min=1e-9), probabilities
    for _ in range(2):
        local = weights @ torch.cat([earlier, posterior])
        posterior = probabilities * (0.9 * local / long_run_prior.clamp(min=1e-9) + 0.1)
        posterior = posterior / posterior.sum(1, keepdim=True)
    return posterior.clamp(min=1e-30)
