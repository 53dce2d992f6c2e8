"""`attach`, in loops that have their own loss and optimiser."""

import copy

import pytest
import torch
import torch.nn.functional as F

import ttahooks
from ttahooks import AugmentedPseudoLabel, EMATeacher, StochasticRestore

from benchmarks.plain import descend, sync_with_model
from helpers import classifier, fingerprint, noisy_batches, segmenter, sgd, trained, weights


def train(model, optimizer, targets_of, after_step=lambda: None):
    """Two batches a step, with dropout and BatchNorm in training mode."""
    torch.manual_seed(0)
    for index, batch in enumerate(noisy_batches(6)):
        F.cross_entropy(model.train()(batch), targets_of(batch).softmax(1)).backward()
        if index % 2:
            optimizer.step()
            optimizer.zero_grad()
            after_step()


def test_it_agrees_with_a_plain_mean_teacher():
    student, teacher = trained(), trained().requires_grad_(False)

    def update_teacher():
        sync_with_model(teacher, student, 0.7)
        for theirs, ours in zip(teacher.buffers(), student.buffers(), strict=True):
            theirs.copy_(ours)

    train(student, sgd(student.parameters()), teacher, update_teacher)
    model = trained()
    optimizer = sgd(model.parameters())
    with ttahooks.attach(model, optimizer, [EMATeacher(0.7)]) as tta:
        train(model, optimizer, tta.pseudo_labels)
    assert tta.steps == 3
    torch.testing.assert_close(model.state_dict(), student.state_dict(), atol=1e-5, rtol=0)
    torch.testing.assert_close(tta.teacher.state_dict(), teacher.state_dict(), atol=1e-5, rtol=0)


def test_modes_outputs_and_gradients_are_left_alone():
    model, batch = trained().train(), noisy_batches()[0]
    optimizer = sgd(model.parameters())
    with ttahooks.attach(model, optimizer, [EMATeacher(), AugmentedPseudoLabel(views=2), StochasticRestore()]) as tta:
        loss = model(batch).square().mean()
        model(batch).sum().backward()
        before = fingerprint(model)
        assert not tta.pseudo_labels(batch).requires_grad
        assert fingerprint(model) == before
        assert loss.requires_grad
    assert not optimizer._optimizer_step_post_hooks


def test_restore_follows_the_step_and_the_weights_stay():
    model = trained()
    optimizer = sgd(model.parameters())
    with ttahooks.attach(model, optimizer, [StochasticRestore(0.3)]):
        descend(optimizer, sum(parameter.sum() for parameter in model.parameters()))
    assert (weights(model) == weights(trained())).float().mean().item() == pytest.approx(0.3, abs=0.03)


@pytest.mark.parametrize("fused", [False, True])
def test_a_step_that_the_scaler_skips(fused):
    model, scaler = trained(), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.Adam(model.parameters(), fused=fused)
    with ttahooks.attach(model, optimizer, [EMATeacher(0.5)]) as tta:
        for factor, steps in ((1.0, 1), (float("inf"), 1), (1.0, 2)):
            before, counted = weights(tta.teacher), tta.steps
            optimizer.zero_grad()
            scaler.scale(factor * model(noisy_batches()[0]).mean()).backward()
            scaler.step(optimizer)
            scaler.update()
            assert tta.steps == steps
            assert torch.equal(weights(tta.teacher), before) == (steps == counted)


def test_saved_state_continues_a_training_run():
    model, pieces = trained(), [EMATeacher(0.7), AugmentedPseudoLabel(views=2), StochasticRestore(0.1)]
    optimizer = sgd(model.parameters())
    with ttahooks.attach(model, optimizer, pieces) as tta:
        train(model, optimizer, tta.pseudo_labels)
        resumed, state = copy.deepcopy(model), tta.state_dict()
        train(model, optimizer, tta.pseudo_labels)
    optimizer = sgd(resumed.parameters())
    with ttahooks.attach(resumed, optimizer, pieces) as tta:
        tta.load_state_dict(state)
        train(resumed, optimizer, tta.pseudo_labels)
    assert torch.equal(weights(resumed), weights(model))


def test_dense_pseudo_labels_are_cottas():
    model, frame = segmenter(), noisy_batches()[0][:1]
    with ttahooks.attach(model, sgd(model.parameters()), [EMATeacher(), AugmentedPseudoLabel()]) as tta:
        targets = tta.pseudo_labels(frame)
    with ttahooks.adapt(model, "cotta", guard=False):
        assert torch.equal(model(frame), targets)


def test_mistakes():
    model = trained()
    with pytest.raises(ttahooks.AdaptationError, match=r"Entropy.*use adapt"):
        ttahooks.attach(model, sgd(model.parameters()), [ttahooks.Entropy()])
    with pytest.raises(ttahooks.AdaptationError, match="holds none"):
        ttahooks.attach(model, sgd(trained().parameters()), [EMATeacher()])


def test_it_follows_a_checkpoint_a_new_group_and_a_new_head():
    model, batch = trained(), noisy_batches()[0]
    optimizer = sgd(model[0].parameters())
    with ttahooks.attach(model, optimizer, [StochasticRestore(1), EMATeacher(0.5)]) as tta:
        descend(optimizer, model(batch).mean())
        model.load_state_dict(classifier().state_dict())
        torch.testing.assert_close(tta.pseudo_labels(batch), classifier()(batch), atol=1e-5, rtol=0)
        model[-1] = torch.nn.Linear(128, 10)
        optimizer.add_param_group({"params": model[-1].parameters()})
        source = weights(model)
        descend(optimizer, model(batch).mean())
    assert torch.equal(weights(model), source) and torch.equal(weights(tta.teacher), source) and tta.steps == 2


def test_pseudo_labels_leave_a_waiting_graph_alone():
    model, batch = trained(), noisy_batches()[0]
    with ttahooks.attach(model, sgd(model.parameters()), [EMATeacher()]) as tta:
        F.cross_entropy(model(batch), tta.pseudo_labels(batch).argmax(1)).backward()
    assert all(parameter.grad.any() for parameter in model.parameters())
