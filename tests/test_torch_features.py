"""Hooks, parametrizations, optimizers and wrappers that the caller's model or code may use."""

from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from accelerate import Accelerator
from torch import nn
from torch.nn.modules import module as torch_module
from torch.nn.utils import parametrizations, parametrize

import ttahooks
from ttahooks import AdaptationError, Recipe

from helpers import ForwardWrapper, adapted, noisy_batches, pictures, predict, recipe_named, sgd, shifted, trained

RECIPES = ["auto", "tent", "cotta"]


@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.parametrize("is_global", [False, True])
def test_hooks_fire_once_a_call_from_the_first_call_on(name, is_global):
    model, batches, events = trained(), shifted(120)[0].split(40), []
    expected = adapted(model, recipe_named(name), batches)
    register_pre, register_post = (
        (torch_module.register_module_forward_pre_hook, torch_module.register_module_forward_hook)
        if is_global
        else (model[1].register_forward_pre_hook, model[1].register_forward_hook)
    )
    with (
        register_pre(lambda module, _: events.append("pre") if module is model[1] else None),
        register_post(lambda module, *_: events.append("post") if module is model[1] else None),
    ):
        torch.testing.assert_close(adapted(model, recipe_named(name), batches), expected, atol=1e-3, rtol=0)
    assert events == ["pre", "post"] * 3


def test_gradient_hooks_do_not_see_the_adaptations_backward_passes():
    model, events = trained(), []
    model[1].register_full_backward_hook(lambda *_: events.append("module"))
    model[0][1].weight.register_hook(lambda _: events.append("parameter"))
    model[0][1].weight.register_post_accumulate_grad_hook(lambda _: events.append("accumulated"))
    with ttahooks.adapt(model, "tent") as tta:
        predict(model, noisy_batches(2))
    assert tta.metrics["updated"] == 1 and not events


@pytest.mark.parametrize("is_global", [False, True])
@pytest.mark.parametrize("name", RECIPES)
def test_a_hook_that_changes_the_output_counts_from_the_first_call_on(name, is_global):
    model, batches, sizes = trained(), shifted(120)[0].split(40), []
    expected = adapted(ForwardWrapper(lambda net, x: net(x)[:, :5]), recipe_named(name), batches, output="logits")
    model[1].register_forward_hook(lambda _, __, output: sizes.append(len(output)))
    register = torch_module.register_module_forward_hook if is_global else model[-1].register_forward_hook
    with register(lambda module, _, output: output[:, :5] if module is model[-1] else None):
        logits = adapted(model, recipe_named(name), batches, output="logits")
    torch.testing.assert_close(logits, expected, atol=1e-3, rtol=0)
    assert sizes == [40] * 3


@pytest.mark.parametrize("has_run", [False, True])
def test_a_model_that_needs_its_hooks_side_effect_whether_or_not_it_has_run(has_run):
    taps, recipe, batches = {}, recipe_named("cotta"), noisy_batches(3)
    model = ForwardWrapper(lambda net, x: (net[:5](x), net[-1](taps["features"]))[1])
    model.net[4].register_forward_hook(lambda _, __, output: taps.update(features=output))
    if has_run:
        model(batches[1][:7])
    torch.testing.assert_close(adapted(model, recipe, batches), adapted(trained(), recipe, batches))


@pytest.mark.parametrize("use", [lambda tensor: tensor.register_hook(print), torch.Tensor.retain_grad])
def test_a_hook_that_expects_gradients_is_rejected(use):
    model = trained()
    model[1].register_forward_hook(lambda _, __, output: use(output) and None)
    with pytest.raises(AdaptationError, match=r"requires_grad.*snapshot"):
        adapted(model, "auto", noisy_batches(1))


@pytest.mark.parametrize("name", ["tent", "cotta"])
def test_cached_parametrizations_change_nothing(name):
    outputs = []
    for cache in (nullcontext(), parametrize.cached()):
        model = trained()
        parametrizations.weight_norm(model[0][0])
        with cache:
            source = model(pictures())
            outputs.append(adapted(model, recipe_named(name, params="all", optimizer=sgd), noisy_batches()))
            assert torch.equal(model(pictures()), source)
    assert torch.equal(*outputs)


@pytest.mark.parametrize("normalize", [parametrizations.spectral_norm, nn.utils.spectral_norm])
def test_a_teacher_has_singular_vectors_of_its_own(normalize):
    model = nn.Sequential(normalize(nn.Linear(16, 16, bias=False)), nn.Linear(16, 4))
    inputs, optimizer = torch.randn(64, 16), torch.optim.Adam(model.parameters(), 0.05)
    with ttahooks.attach(model, optimizer, [ttahooks.EMATeacher()]) as tta:
        for _ in range(40):
            optimizer.zero_grad()
            F.cross_entropy(model(inputs), inputs[:, :4].argmax(1)).backward()
            optimizer.step()
        torch.testing.assert_close(tta.pseudo_labels(inputs), tta.teacher(inputs))
    assert torch.linalg.matrix_norm(tta.teacher[0](torch.eye(16)), 2).item() == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize("optimizer_class", [torch.optim.SGD, torch.optim.AdamW])
def test_a_fused_step_inside_the_block_gives_a_new_source(optimizer_class):
    model, batches = trained(), noisy_batches(2)
    optimizer = optimizer_class(model.parameters(), 0.01, fused=True)
    with ttahooks.adapt(model, "tent"):
        model(batches[0])
        for parameter in model.parameters():
            parameter.grad = torch.ones_like(parameter)
        optimizer.step()
        logits = predict(model, batches)
    assert torch.equal(logits, adapted(model, "tent", batches))


def test_attach_follows_only_the_steps_that_accelerate_takes():
    accelerator, model = Accelerator(cpu=True, gradient_accumulation_steps=2), trained()
    model, optimizer = accelerator.prepare(model, sgd(model.parameters()))
    with ttahooks.attach(model, optimizer, [ttahooks.EMATeacher()]) as tta:
        for batch in noisy_batches():
            with accelerator.accumulate(model):
                accelerator.backward(model(batch).square().mean())
                optimizer.step()
    assert tta.steps == 2


def test_fullgraph_is_adapted_through_the_wrapper_and_rejected_in_place():
    torch.compiler.reset()
    model, batches = trained(), shifted()[0].split(40)
    logits = adapted(torch.compile(model, backend="eager", fullgraph=True), "lite", batches)
    torch.testing.assert_close(logits, adapted(model, "lite", batches), atol=1e-3, rtol=0)
    model.compile(backend="eager", fullgraph=True)
    with pytest.raises(AdaptationError, match=r"fullgraph=True.*adapt `compiled`"):
        adapted(model, "lite", batches)


@pytest.mark.parametrize("name", RECIPES)
def test_rows_whose_nan_pixels_the_model_imputes_get_its_own_output(name):
    model = ForwardWrapper(lambda net, x: {"logits": (logits := net(x.nan_to_num(0.5))), "label": logits.argmax(1)})
    images = shifted(40)[0].clone()
    images[::2, :, 0, 0] = torch.nan
    source = model(images)
    with ttahooks.adapt(model, recipe_named(name)):
        output = model(images)
        with pytest.warns(UserWarning, match="imputes"):
            assert torch.equal(model(images[::2])["label"], source["label"][::2])
    torch.testing.assert_close(output["logits"][::2], source["logits"][::2], atol=1e-4, rtol=0)
    assert not torch.allclose(output["logits"][1::2], source["logits"][1::2], atol=0.1)
    assert torch.equal(output["label"], output["logits"].argmax(1))


def test_a_networks_module_has_that_networks_weights_and_the_models_hooks():
    model, sizes = trained(), []
    with ttahooks.adapt(model, recipe_named("cotta", decay=0.5)) as tta:
        predict(model, noisy_batches())
        context = tta.pieces[0].context
        for network in (context.student, context.predictor):
            torch.testing.assert_close(dict(network.module.named_parameters()), network.weights, atol=0, rtol=0)
        assert context.anchor.module is model
        assert not torch.equal(context.student.module(pictures()), trained()(pictures())) and tta.steps == 4
        with context.student.module[1].register_forward_hook(lambda _, __, output: sizes.append(len(output))):
            model(pictures())
    assert sizes == [40]


@pytest.mark.parametrize("stage", ["measure", "decide"])
@pytest.mark.parametrize("helper", [lambda self, logits, labels: 0, lambda self, step: 0.5, 0.5])
def test_a_helper_with_a_stages_name_is_rejected(stage, helper):
    piece = type("Mine", (ttahooks.Piece,), {stage: helper})()
    with pytest.raises(AdaptationError, match=f"Mine.{stage} has the name of a stage.*rename it"):
        adapted(trained(), Recipe("tent").plus(piece), noisy_batches(1))
