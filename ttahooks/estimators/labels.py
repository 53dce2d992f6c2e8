"""Scoring logits against labels, some of which may be wrong, and fitting a correction of the head to them."""

import torch
import torch.nn.functional as F
from torch import Tensor

IGNORED_LABEL = -1
LABEL_NOISE = 0.1
"""The fraction of the labels that is taken to be random."""

RIDGE, BIAS_PRIOR, NEWTON_STEP_COUNT, CURVATURE_BOUND = 0.15, 0.05, 12, 0.3
ERROR_GAIN, MAX_STRENGTH, CONVERGED_LABELS_PER_CLASS = 4.0, 2.0, 20


def compute_label_scores(logits: Tensor, labels: Tensor) -> Tensor:
    """Return each sample's mean log-likelihood under label noise, (N,), for logits (N, K, ...) and labels (N, ...)."""
    likelihood = logits.softmax(1).gather(1, labels.clamp(min=0).unsqueeze(1)).squeeze(1)
    return compute_labelled_mean(((1 - LABEL_NOISE) * likelihood + LABEL_NOISE / logits.shape[1]).log(), labels)


def compute_labelled_mean(values: Tensor, labels: Tensor) -> Tensor:
    """Return each sample's mean of `values` over the entries whose label is not ignored, (N,)."""
    is_labelled = (labels != IGNORED_LABEL).reshape(len(labels), -1)
    return (values.reshape(len(labels), -1) * is_labelled).sum(1) / is_labelled.sum(1).clamp(min=1)


def compute_mean_ious(predicted: Tensor, labels: Tensor, class_count: int) -> Tensor:
    """Return each sample's mean IoU over the classes that its labels contain, (N,)."""
    ious = []
    for sample_predicted, sample_labels in zip(predicted, labels, strict=True):
        is_labelled = sample_labels != IGNORED_LABEL
        first, second = sample_predicted[is_labelled], sample_labels[is_labelled]
        correct, found, present = (
            each.bincount(minlength=class_count) for each in (first[first == second], first, second)
        )
        ious.append((correct / (found + present - correct))[present > 0].mean())
    return torch.stack(ious)


def fit_head_update(features: Tensor, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return the weight, (K, D), and the bias to add to a head that gave `logits` for `features`, (N, D).

    This is ridge-penalized logistic regression in its dual form, in which a label that the model finds implausible
    counts less. With few labels the penalty is stronger than it should be for a model that is often wrong, and weaker
    for one that seldom is, so the result is scaled by the error rate beyond the label noise.
    """
    (count, class_count), mean = logits.shape, features.mean(0)
    centered = features - mean
    centered_scale = centered.square().sum(1).mean().clamp(min=1e-12)
    kernel = centered @ centered.T / centered_scale + BIAS_PRIOR
    system = CURVATURE_BOUND * kernel + RIDGE * torch.eye(count, device=kernel.device)
    inverse, targets, coefficients = torch.linalg.inv(system), F.one_hot(labels, class_count), torch.zeros_like(logits)
    for _ in range(NEWTON_STEP_COUNT):
        probabilities = torch.addmm(logits, kernel, coefficients).softmax(1)
        likelihood = (1 - LABEL_NOISE) * probabilities.gather(1, labels[:, None])
        reliability = likelihood / (likelihood + LABEL_NOISE / class_count)
        coefficients += inverse @ (reliability * (targets - probabilities) - RIDGE * coefficients)
    error_rate = (logits.argmax(1) != labels).to(logits).mean()
    strength = (ERROR_GAIN * (error_rate - LABEL_NOISE)).clamp(0, MAX_STRENGTH)
    coefficients *= strength + (1 - strength) * (count / (count + CONVERGED_LABELS_PER_CLASS * class_count)) ** 2
    weight = coefficients.T @ centered / centered_scale
    return weight, BIAS_PRIOR * coefficients.sum(0) - weight @ mean
