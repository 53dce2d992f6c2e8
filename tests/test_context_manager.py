"""The life of the `with` block: entering, keeping, entering again, and what it shows."""

import copy
import gc
import pickle
import random
import sys
import threading
import weakref
from contextlib import suppress
from itertools import count
from pathlib import Path

import pytest
import torch
from torch import nn

import ttahooks

from helpers import adapted, classifier, error, fingerprint, noisy_batches, predict, recipe_named, sgd, trained, weights


def test_outputs_precede_the_update():
    batches = noisy_batches(2)
    tent, bn = (adapted(trained(), name, batches, guard=False) for name in ("tent", "bn"))
    assert torch.equal(tent[:40], bn[:40]) and not torch.equal(tent[40:], bn[40:])


def test_the_seed_changes_the_views():
    first, second = (adapted(trained(), recipe_named("cotta"), noisy_batches(1), seed=seed) for seed in (0, 1))
    assert not torch.equal(first, second)


@pytest.mark.parametrize("name", ["auto", "cotta"])
def test_ctrl_c_at_any_line_leaves_the_source(name):
    model, batch, recipe = trained().train(), noisy_batches()[0], recipe_named(name)
    before, home = fingerprint(model), str(Path(ttahooks.__file__).parent / "runtime")

    def interrupted(at):
        """How many lines of the code that touches the model ran."""
        lines = count()

        def trace(frame, event, _):
            if event == "line" and next(lines) == at:
                raise KeyboardInterrupt
            return (
                trace if frame.f_code.co_filename.startswith(home) and "trees" not in frame.f_code.co_filename else None
            )

        with suppress(KeyboardInterrupt), torch.enable_grad(), ttahooks.adapt(model, recipe):
            model(batch)
            sys.settrace(trace)
            try:
                model(batch)
            finally:
                sys.settrace(None)
        return next(lines)

    total = interrupted(-1)
    assert total > 500
    for at in random.Random(0).sample(range(total), 40):
        interrupted(at)
        assert {key: fingerprint(model)[key] for key in ("tensors", "modules")} == {
            key: before[key] for key in ("tensors", "modules")
        }


def test_between_calls_the_model_is_in_the_callers_modes():
    model = trained().train()
    with ttahooks.adapt(model, "tent"), torch.no_grad():
        model(noisy_batches()[0])
        assert not torch.is_grad_enabled()
        assert all(module.training for module in model.modules())
        assert all(parameter.requires_grad and parameter.grad is None for parameter in model.parameters())
        assert model.state_dict().keys() == trained().state_dict().keys()


def test_an_earlier_instance_forward_is_used_and_put_back():
    model = trained()
    model.forward = forward = lambda images: -type(model).forward(model, images)
    assert torch.equal(adapted(model, "source", noisy_batches()), -predict(trained(), noisy_batches()))
    assert model.forward is forward


def test_a_block_that_saw_no_call_says_so():
    model = trained()
    with pytest.warns(UserWarning, match="Nothing was adapted"), ttahooks.adapt(model):
        model[0](noisy_batches()[0])


def test_keep_leaves_a_plain_model_that_is_as_good(fixtures, resnet, corrupted):
    images, labels = (part[:1000] for part in corrupted["gaussian_noise"])
    inside = error(adapted(resnet, "tent", images.split(50), keep=True), labels)
    fresh = fixtures.CifarResNet(20)
    fresh.load_state_dict(resnet.state_dict())
    with torch.no_grad():
        assert abs(error(fresh(images), labels) - inside) < 3


def test_keep_leaves_the_teacher():
    model = trained()
    adapted(model, recipe_named("cotta", decay=1), noisy_batches(), keep=True)
    assert torch.equal(weights(model), weights(trained()))
    assert not torch.equal(model[0][1].running_mean, trained()[0][1].running_mean)


def test_keep_changes_no_prediction_and_is_no_change_between_blocks():
    model, batches, recipe = trained(), noisy_batches(), recipe_named("cotta", decay=0.5)
    tta = ttahooks.adapt(model, recipe, keep=True)
    with tta:
        first = predict(model, batches[:2])
    with tta:
        assert torch.equal(torch.cat([first, predict(model, batches[2:])]), adapted(trained(), recipe, batches))
        tta.reset()
    assert torch.equal(predict(model, batches), predict(trained(), batches))


def test_new_weights_between_blocks_start_afresh():
    model, batches = trained(), noisy_batches()
    with ttahooks.adapt(model, "tent") as tta:
        predict(model, batches)
    model[0][1].bias.data += 0.1
    expected, before = adapted(model, "tent", batches), fingerprint(model)
    with tta:
        assert torch.equal(predict(model, batches), expected)
        assert tta.steps == 4
    assert fingerprint(model) == before


def test_weights_loaded_before_the_first_call_are_the_source():
    model = trained()
    other = {name: tensor + (name == "0.1.bias") for name, tensor in model.state_dict().items()}
    with ttahooks.adapt(model, "tent"):
        model.load_state_dict(other)
        predict(model, noisy_batches())
    torch.testing.assert_close(dict(model.state_dict()), other, atol=0, rtol=0)


def test_a_cast_inside_the_block_is_followed():
    model, batches, recipe = trained(), noisy_batches(), recipe_named("cotta", optimizer=sgd, restore=0, threshold=0)
    with ttahooks.adapt(model, recipe):
        first = predict(model, batches[:2])
        rest = predict(model.double(), [batch.double() for batch in batches[2:]])
    torch.testing.assert_close(torch.cat([first, rest.float()]), adapted(trained(), recipe, batches), atol=1e-3, rtol=0)
    assert torch.equal(weights(model), weights(trained().double()))


def test_one_list_of_pieces_serves_two_models_at_once():
    one, two, pieces = trained(), trained(), recipe_named("cotta").pieces()
    with ttahooks.adapt(one, pieces), ttahooks.adapt(two, pieces):
        assert all(torch.equal(one(batch), two(batch)) for batch in noisy_batches())


def test_metrics_and_repr():
    model = trained()
    with ttahooks.adapt(model, "cotta", views=2) as tta:
        logits = model(noisy_batches()[0])
    assert tta.steps == 1
    assert tta.metrics["confidence"] == pytest.approx(logits.softmax(1).amax(1).mean().item())
    assert {"loss", "gate", "updated", "guard/skewed"} <= tta.metrics.keys()
    total = len(weights(model))
    for text in ("EMATeacher(decay=0.999)", "views=2, threshold=0.92", f"trains {total:,} of {total:,}", "SkewGuard"):
        assert text in repr(tta)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda recipe: pickle.loads(pickle.dumps(recipe))])
def test_recipes_can_be_sent_to_other_processes(duplicate):
    recipe = ttahooks.Recipe("cotta", views=2).without(ttahooks.StochasticRestore)
    assert repr(duplicate(recipe).pieces()) == repr(recipe.pieces())


@pytest.mark.parametrize("name", ["auto", "cotta"])
def test_a_checkpoint_loaded_in_mid_stream_is_the_new_source(name):
    model, other, batches, recipe = trained(), trained(), noisy_batches(), recipe_named(name)
    other[0][0].weight.data *= 1.5
    expected = adapted(other, recipe, batches)
    with ttahooks.adapt(model, recipe):
        predict(model, batches)
        model.load_state_dict(other.state_dict())
        assert torch.equal(predict(model, batches), expected)
    torch.testing.assert_close(model.state_dict(), other.state_dict(), atol=0, rtol=0)


def test_a_new_head_and_writes_through_data_stay():
    model, head, batch = trained(), nn.Linear(128, 5), noisy_batches()[0]
    expected = weights(head)
    with ttahooks.adapt(model, recipe_named("cotta")):
        model(batch)
        model[-1] = head
        assert model(batch).shape == (40, 5)
        model[0][1].bias.data.fill_(3)
    assert torch.equal(weights(head), expected) and model[0][1].bias.eq(3).all()


class Writes(nn.Module):
    """Changes a buffer in three ways, a parameter, and a plain attribute."""

    def __init__(self):
        super().__init__()
        self.gain, self.calls = nn.Parameter(torch.ones(())), 0
        for name in ("in_place", "replaced", "hidden"):
            self.register_buffer(name, torch.zeros(()))

    def forward(self, x):
        self.calls, self.replaced = self.calls + 1, self.replaced + 1
        self.in_place += 1
        self.hidden.data += 1
        self.gain.data *= 0.999
        return x * self.gain


@pytest.mark.parametrize("name", ["auto", "tent"])
def test_what_calls_change_is_restored_and_what_the_caller_sets_is_not(name):
    model = trained().insert(0, Writes())
    with ttahooks.adapt(model, name) as tta:
        predict(model, noisy_batches())
        assert [float(buffer) for buffer in model[0].buffers()] == [4, 4, 4]
        model[0].in_place.fill_(10)
        predict(model, noisy_batches(1))
    assert [float(buffer) for buffer in model[0].buffers()] == [10, 0, 0]
    assert (model[0].gain.item(), model[0].calls, tta.steps) == (1, 5, 5)


def test_a_checkpoint_and_the_exit_while_other_threads_call():
    model, checkpoint, stop, batch = trained(), classifier().state_dict(), threading.Event(), noisy_batches()[0]
    failures = []

    def serve():
        while not stop.is_set():
            failures.extend([] if model(batch).isfinite().all() else ["not finite"])

    threads = [threading.Thread(target=serve, daemon=True) for _ in range(3)]
    with ttahooks.adapt(model, "tent") as tta:
        for thread in threads:
            thread.start()
        while tta.steps < 3:
            stop.wait(0.005)
        model.load_state_dict(checkpoint)
    stop.set()
    for thread in threads:
        thread.join(10)
    assert not failures and not any(thread.is_alive() for thread in threads)
    torch.testing.assert_close(model.state_dict(), checkpoint, atol=0, rtol=0)


@pytest.mark.parametrize("name", ["auto", "cotta"])
def test_nothing_large_outlives_an_adaptation(name):
    model, batch = trained(), noisy_batches()[0].clone()
    adapted(model, recipe_named(name), [batch])  # The first optimiser of a process imports modules, which hold frames.
    gc.disable()
    try:
        with ttahooks.adapt(model, recipe_named(name)) as tta:
            model(batch)
        context = tta.pieces[0].context
        held = [weakref.ref(t) for t in (batch, *context.source.values(), *context.predictor.weights.values())]
        del tta, context, batch
        assert [reference for reference in held if reference() is not None] == []
    finally:
        gc.enable()
