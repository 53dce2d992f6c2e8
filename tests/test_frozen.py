"""Models that were trained with their statistics frozen, to which their own data looks shifted."""

import copy

import pytest
import torch
import torch.nn.functional as F
from sklearn.linear_model import LogisticRegression

import ttahooks

from helpers import adapted, by_class, classifier, digits, error, noisy_batches, predict, trained


@pytest.mark.parametrize("layers", [slice(None), slice(5)], ids=["classes", "embedding"])
@torch.no_grad()
def test_statistics_that_were_frozen_in_training_are_no_sign_of_a_shift(layers):
    """The later layers' statistics are wrong, and their weights have made up for it."""
    model, batches = trained(), digits()[0][1000:1320].split(40)
    for block in model[1:3]:
        layer = block[1]
        layer.running_var *= 9
        layer.weight *= 3
    assert torch.equal(adapted(model[layers], "lite", batches), predict(model[layers], batches))


@pytest.mark.parametrize("name", ["lite", "auto", "bn", "cotta-fast"])
@pytest.mark.parametrize("order", ["shuffled", "sorted"])
@pytest.mark.parametrize("restyled", [lambda x: 1 - x, lambda x: 0.3 * x + 0.6, lambda x: 3 * x.transpose(2, 3)])
@torch.no_grad()
def test_a_head_that_was_fitted_to_a_frozen_backbone_keeps_its_accuracy(restyled, name, order):
    """The stream is far from the stored statistics, and so was the head's training data."""
    model, images, labels = trained(), restyled(digits()[0]), digits()[1]
    features = model[:-1](images[:1000])
    head = LogisticRegression(C=1 / float(features.var(0).mean()), max_iter=2000).fit(features, labels[:1000])
    model[-1].load_state_dict({"weight": torch.tensor(head.coef_), "bias": torch.tensor(head.intercept_)})
    rows = 1000 + (labels[1000:1400].argsort(stable=True) if order == "sorted" else torch.arange(400))
    batches, labels = images[rows].split(40), labels[rows]
    source = error(predict(model, batches), labels)
    assert error(adapted(model, "bn", batches, guard=False), labels) > source + 10
    assert error(adapted(model, name, batches), labels) <= source + 1


@pytest.mark.parametrize("measured", [False, True])
def test_statistics_that_were_never_measured_are_not_taken_for_frozen_ones(measured):
    """The batch's own inflate an untrained model's scores, as they do those of one that relies on a mismatch."""
    model, batches = classifier(), noisy_batches(1)
    model[0][1].running_mean += 0.001 * measured
    model[2][0].weight.data *= 0.1
    with ttahooks.adapt(model, "bn", output="logits") as tta:
        predict(model, batches)
    assert tta.metrics["guard/mild_shift"] == measured


@pytest.fixture(scope="module")
def fine_tuned(fixtures):
    """A ResNet that has briefly learned transposed images, in eval mode."""
    model, (images, labels) = fixtures.CifarResNet(20), fixtures.cifar10_source()
    optimizer = torch.optim.Adam(model.parameters(), 2e-4)
    for rows in torch.randint(len(images), (80, 32), generator=torch.Generator().manual_seed(0)):
        F.cross_entropy(model(images[rows].transpose(2, 3)), labels[rows]).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


@pytest.mark.parametrize("name", ["lite", "bn", "tent"])
@pytest.mark.parametrize("order", ["shuffled", "sorted"])
def test_a_model_that_was_fine_tuned_with_frozen_statistics_keeps_its_accuracy(fixtures, fine_tuned, name, order):
    model, data = copy.deepcopy(fine_tuned), [part[:400] for part in fixtures.cifar10_clean()]
    images, labels = by_class(*data) if order == "sorted" else data
    batches = images.transpose(2, 3).split(40)
    source = error(predict(model, batches), labels)
    assert error(adapted(model, "bn", batches, guard=False), labels) > source + 5
    assert error(adapted(model, name, batches), labels) <= source + 2
