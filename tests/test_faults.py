"""Things that go wrong in the middle of a stream."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import ttahooks

from helpers import (
    LEARNERS,
    FaultInjector,
    adapted,
    build_learner,
    fingerprint,
    noisy_batches,
    predict,
    recipe_named,
    state_of,
    student,
    trained,
    weights,
)

BEFORE_THE_STEP = ["begin", "normalize", "review", "predict", "batches", "weigh", "loss", "gradients"]


class NonFiniteLoss(ttahooks.Piece):
    def __init__(self, term):
        self.term = term

    def loss(self, step):
        return self.term(step.logits)


def test_an_empty_batch_passes_through():
    model = trained()
    with ttahooks.adapt(model) as tta:
        assert model(torch.zeros(0, 3, 12, 12)).shape == (0, 10)
        assert tta.steps == 0


def test_bad_images_show_in_the_metrics_and_reach_no_state():
    model, batch = trained(), noisy_batches()[0].clone()
    with ttahooks.adapt(model, keep=True) as tta:
        batch[3, 0, 0, 0] = float("inf")
        assert model(batch).isnan().all(1).nonzero().tolist() == [[3]]
        assert tta.metrics["invalid"] == 1
        before = state_of(tta)
        assert model(batch * float("nan")).isnan().all()
        assert state_of(tta) == before


@pytest.mark.parametrize("name", LEARNERS)
@pytest.mark.parametrize("size", [40, 2])
def test_a_finite_image_that_overflows_reaches_no_state(name, size):
    model, batches = build_learner(name), noisy_batches(3, size)
    with ttahooks.adapt(model, recipe_named(name), keep=True) as tta:
        model(batches[0])
        model(batches[1] * 1e30)
        assert predict(model, noisy_batches()).isfinite().all()
    assert not torch.equal(weights(model), weights(build_learner(name))) and tta.steps >= 5
    assert all(tensor.isfinite().all() for tensor in model.state_dict().values())


@pytest.mark.parametrize(
    "recipe",
    [
        recipe_named("cotta", augment=lambda pixels: pixels * float("nan")),
        recipe_named("roid", augment=lambda pixels: pixels * float("inf")),
        recipe_named("eta").plus(NonFiniteLoss(lambda logits: logits.sum() * float("inf"))),
        recipe_named("cotta").plus(NonFiniteLoss(lambda logits: (logits - logits).sum().sqrt())),
    ],
    ids=["teacher's view", "student's view", "loss", "gradient"],
)
def test_what_is_not_finite_skips_the_update(recipe):
    model = trained()
    with ttahooks.adapt(model, recipe) as tta:
        assert predict(model, noisy_batches(2)).isfinite().all()
        assert (tta.metrics["skipped"], tta.metrics["updated"]) == (1, 0)
        assert torch.equal(student(tta), weights(model))


@pytest.mark.parametrize("stage", BEFORE_THE_STEP)
@pytest.mark.parametrize("name", ["auto", "cotta", "sar", "roid", "rotta"])
def test_an_exception_before_the_step_changes_nothing(name, stage):
    if stage == "review" and name not in ("auto", "cotta"):
        stage = "predict"  # The others average no views.
    model, batches, saboteur = trained(), noisy_batches(3, 64), FaultInjector.at(stage, torch.OutOfMemoryError)
    recipe = recipe_named(name, **({"lr": 1e-3} if name == "auto" else {})).plus(saboteur)
    expected = adapted(model, recipe, batches)
    assert not torch.equal(expected, predict(model, batches))
    with ttahooks.adapt(model, recipe) as tta:
        model(batches[0])
        before = state_of(tta)
        saboteur.is_enabled.append(True)
        with pytest.raises(torch.OutOfMemoryError):
            model(batches[2])
        saboteur.is_enabled.clear()
        assert state_of(tta) == before
        assert torch.equal(predict(model, batches[1:]), expected[64:])


@pytest.mark.parametrize("stage", ["update", "after_update", "output", "finish"])
def test_after_a_later_exception_reset_and_exit_still_restore(stage):
    model, batches, saboteur = trained(), noisy_batches(2), FaultInjector.at(stage, RuntimeError)
    before = fingerprint(model)
    with ttahooks.adapt(model, recipe_named("cotta").plus(saboteur)) as tta:
        expected = predict(model, batches)
        saboteur.is_enabled.append(True)
        with pytest.raises(RuntimeError):
            model(batches[0])
        saboteur.is_enabled.clear()
        tta.reset()
        assert torch.equal(predict(model, batches), expected)
    assert fingerprint(model) == before and not torch.allclose(expected, predict(model, batches), atol=0.1)


def test_a_batch_that_the_model_rejects_changes_nothing():
    model, batches = trained(), noisy_batches(2)
    with ttahooks.adapt(model):
        logits = []
        for batch in batches:
            with pytest.raises(RuntimeError, match="channels"):
                model(batch[:, :2])
            logits.append(model(batch))
    assert torch.equal(torch.cat(logits), adapted(model, "auto", batches))
    assert not torch.equal(torch.cat(logits), predict(model, batches))


def test_calls_from_several_threads_take_turns():
    model, batches, recipe = trained(), noisy_batches(1) * 16, recipe_named("cotta", decay=0.5)
    with ttahooks.adapt(model, recipe) as tta, ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(model, batches))
    assert tta.steps == 16 and not torch.equal(outputs[0], outputs[-1])
    serial = adapted(model, recipe, batches).split(40)
    assert sorted(output.tolist() for output in outputs) == sorted(output.tolist() for output in serial)
