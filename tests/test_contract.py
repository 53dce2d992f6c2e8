"""What every recipe and every public piece promises. A new one is covered by being exported or catalogued."""

import inspect
import io
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import wandb
from torch import nn

import ttahooks
from ttahooks import Recipe

from helpers import (
    LEARNERS,
    DigitReference,
    FaultInjector,
    ForwardWrapper,
    adapted,
    build_learner,
    digits,
    error,
    fingerprint,
    noisy_batches,
    predict,
    recipe_named,
    segmenter,
    shifted,
    state_of,
    student,
    trained,
    weights,
)

PIECES = {
    name: kind
    for name in ttahooks.__all__
    if inspect.isclass(kind := getattr(ttahooks, name)) and ttahooks.Piece in kind.__mro__[1:]
}
del PIECES["TemporalConsistency"]  # It needs maps: test_video.py checks the same promises.


@pytest.fixture(params=[*Recipe.names(), "episodic", "repeated", *PIECES])
def recipe(request):
    """A named recipe, or a piece in the company of whatever it may require."""
    name = request.param
    if name in Recipe.names():
        return recipe_named(name)
    if name not in PIECES:
        return recipe_named("cotta", episodic=name == "episodic", updates=2)
    arguments = {
        "FisherPenalty": lambda: {"clean": digits()[0][:64]},
        "ImageEpisodes": lambda: {"views": 2, "augment": torch.sqrt},
        "Log": lambda: {"function": len},
        "WandbLog": lambda: {"run": request.getfixturevalue("disabled_run")},
        "AugmentedPseudoLabel": lambda: {"views": 2, "threshold": 0.999},
    }
    piece = PIECES[name](**arguments.get(name, dict)())
    company = [ttahooks.ParamSelector(), ttahooks.BatchStats(), ttahooks.Entropy(), ttahooks.Optimize()]
    company += [DigitReference()] if name in ("PrototypeContrast", "PersistentTeacher") else []
    company += [ttahooks.EMATeacher(0.9)] if {"teacher", "target"} & set(piece.requires) else []
    company = [] if name == "LaplacianSmoothing" else company  # It turns any change of the weights into a large one.
    return Recipe([*(other for other in company if type(other) is not type(piece)), piece])


@pytest.fixture
def disabled_run(offline_wandb, tmp_path):
    with wandb.init(mode="disabled", dir=tmp_path) as run:
        yield run


def test_outputs_are_detached_and_exit_leaves_no_trace(recipe):
    model = trained().train()
    model[0][0].weight.requires_grad_(False)
    model[0][1].weight.grad = torch.ones(12)
    model[1].to(memory_format=torch.channels_last)
    before = fingerprint(model)
    logits = adapted(model, recipe, noisy_batches())
    assert logits.shape == (160, 10) and logits.isfinite().all() and not logits.requires_grad
    assert fingerprint(model) == before


def test_reset_replays_the_stream(recipe):
    model = trained()
    with ttahooks.adapt(model, recipe) as tta:
        first = predict(model, noisy_batches())
        tta.reset()
        assert tta.steps == 0
        assert not tta.pieces or torch.equal(student(tta), weights(trained()))
        assert torch.equal(predict(model, noisy_batches()), first)


def test_only_the_seed_decides_the_draws(recipe):
    torch.manual_seed(1)
    first = adapted(trained(), recipe, noisy_batches(), seed=7)
    torch.manual_seed(2)
    assert torch.equal(adapted(trained(), recipe, noisy_batches(), seed=7), first)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_grad_mode_makes_no_difference(recipe, mode):
    model, batches = trained(), noisy_batches(3)
    expected = adapted(model, recipe, batches)
    with mode():
        assert torch.equal(adapted(model, recipe, [batch.clone() for batch in batches]), expected)


@pytest.mark.parametrize("size", [40, 3])
def test_paused_calls_change_nothing(recipe, size):
    model, batches = trained(), noisy_batches(4, size)
    expected = adapted(model, recipe, batches)
    with ttahooks.adapt(model, recipe) as tta:
        early, before = predict(model, batches[:2]), state_of(tta)
        with tta.paused():
            assert torch.equal(model(batches[3]), model(batches[3]))
        assert state_of(tta) == before
        assert torch.equal(torch.cat([early, predict(model, batches[2:])]), expected)


@pytest.mark.parametrize("size", [40, 3])
def test_saved_state_and_a_second_block_continue_the_stream(recipe, size):
    model, batches, file = trained(), noisy_batches(5, size), io.BytesIO()
    expected = adapted(model, recipe, batches)[2 * size :]
    with ttahooks.adapt(model, recipe) as tta:
        predict(model, batches[:2])
    torch.save(tta.state_dict(), file)
    with tta:
        assert torch.equal(predict(model, batches[2:]), expected)
    with ttahooks.adapt(model, recipe) as other:
        other.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
        assert torch.equal(predict(model, batches[2:]), expected)


@pytest.mark.parametrize("failure", [ValueError, KeyboardInterrupt])
def test_an_exception_leaves_no_trace(recipe, failure):
    model, saboteur = trained(), FaultInjector.at("output", failure)
    before = fingerprint(model)
    with pytest.raises(failure), ttahooks.adapt(model, recipe.plus(saboteur)):
        predict(model, noisy_batches(2))
        saboteur.is_enabled.append(True)
        predict(model, noisy_batches(1))
    assert fingerprint(model) == before


@pytest.mark.parametrize("guard", [True, False])
def test_degenerate_batches_do_no_damage(recipe, guard):
    model, (batch, *after) = trained(), noisy_batches(6)
    with ttahooks.adapt(model, recipe, guard=guard) as tta:
        logits = predict(model, [batch[:1], batch[:1].repeat(40, 1, 1, 1), torch.zeros_like(batch), *after])
        assert logits.isfinite().all() and (not tta.pieces or student(tta).isfinite().all())
    undisturbed, labels = adapted(model, recipe, after, guard=guard), digits()[1][1160:1240]
    assert error(logits[-80:], labels) <= error(undisturbed[-80:], labels) + 10


def test_a_bad_image_costs_only_its_own_row(recipe):
    model, batches = trained(), noisy_batches(3)
    expected = adapted(model, recipe, batches)
    bad = torch.stack([batches[0][0] * float("nan"), batches[0][1] + float("inf")])
    logits = adapted(model, recipe, [torch.cat([bad, batches[0]]), batches[0][:0], *batches[1:]])
    assert logits[:2].isnan().all()
    assert torch.equal(logits[2:], expected)


@pytest.mark.parametrize("classes", [2, 10])
@pytest.mark.parametrize("name", LEARNERS)
def test_recipes_that_learn_do_so_at_any_class_count(name, classes):
    model = build_learner(name, classes)
    with ttahooks.adapt(model, recipe_named(name)) as tta:
        updates = [tta.metrics["updated"] for batch in noisy_batches(6) if model(0.3 * batch + 0.3) is not None]
        assert sum(updates) >= 3
        assert not torch.equal(student(tta), weights(model))


@pytest.mark.parametrize("name", LEARNERS)
@pytest.mark.parametrize("autocast", [False, True])
def test_half_precision(name, autocast):
    dtype = torch.float32 if autocast else torch.bfloat16
    model, batches = build_learner(name).to(dtype), [batch.to(dtype) for batch in noisy_batches()]
    before = fingerprint(model)
    with torch.autocast("cpu") if autocast else nullcontext():
        logits = adapted(model, recipe_named(name), batches)
    expected = adapted(build_learner(name), recipe_named(name), noisy_batches())
    assert logits.dtype == torch.bfloat16
    assert (logits.argmax(1) == expected.argmax(1)).float().mean() > 0.9
    assert fingerprint(model)["tensors"] == before["tensors"]


def boxes(net, images):
    scores = net(images).softmax(1)
    return [{"boxes": row[:4].cumsum(0)[None] + 1, "scores": row.amax()[None]} for row in scores]


def volume_segmenter():
    return nn.Sequential(nn.Conv3d(1, 4, 3, 1, 1), nn.BatchNorm3d(4), nn.Conv3d(4, 3, 1)).eval()


KINDS = {
    "classes": (trained, "logits", lambda x: x),
    "maps": (segmenter, "logits", lambda x: x[:2]),
    "volumes": (volume_segmenter, "logits", lambda x: x[:4, None]),
    "detections": (lambda: ForwardWrapper(boxes), None, lambda x: x),
    "other": (lambda: trained()[:5], None, lambda x: x),
}


@pytest.mark.parametrize("name", ["lite", "auto", "bn"])
@pytest.mark.parametrize("kind", KINDS)
@torch.no_grad()
def test_every_kind_of_output_adapts_pauses_resumes_resets_and_leaves_no_trace(kind, name):
    build, output, shaped = KINDS[kind]
    model, batches = build(), [shaped(batch) for batch in shifted(160)[0].split(40)]
    before, source = fingerprint(model), [model(batch) for batch in batches]
    same = partial(torch.testing.assert_close, atol=0, rtol=0)
    with ttahooks.adapt(model, name, output=output, guard=name != "bn") as tta:
        expected = [model(batch) for batch in batches]
        tta.reset()
        same([model(batch) for batch in batches[:2]], expected[:2])
        state = tta.state_dict()
        with tta.paused():
            model(batches[3])
        assert state_of(tta) == state["checksum"]
    with ttahooks.adapt(model, name, output=output, guard=name != "bn") as tta:
        tta.load_state_dict(state)
        same([model(batch) for batch in batches[2:]], expected[2:])
    torch.testing.assert_close(expected, source, atol=1e9, rtol=0)  # The same structure, shapes and precision.
    with pytest.raises(AssertionError, match="not close"):
        torch.testing.assert_close(expected, source)
    assert fingerprint(model) == before
