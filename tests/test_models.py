"""Real libraries' models, and the ways in which people write and call their own."""

import copy
import pickle
import threading
from collections import OrderedDict, namedtuple
from dataclasses import dataclass
from functools import partial

import pytest
import timm
import torch
import torchvision
import transformers
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

import ttahooks

from helpers import (
    ForwardWrapper,
    adapted,
    classifier,
    fingerprint,
    force_learning,
    group_norm,
    noisy_batches,
    pictures,
    predict,
    recipe_named,
    sgd,
    student,
    trained,
    weights,
)

SMALL = {"pretrained": False, "num_classes": 10}
VIT = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32, "image_size": 32}
ZOO = {
    "torchvision resnet": lambda: torchvision.models.resnet18(num_classes=10),
    "torchvision group norm": lambda: torchvision.models.resnet18(num_classes=10, norm_layer=group_norm),
    "torchvision mobilenet": lambda: torchvision.models.mobilenet_v3_small(num_classes=10),
    "torchvision shufflenet": lambda: torchvision.models.shufflenet_v2_x0_5(num_classes=10),
    "timm BatchNormAct2d": lambda: timm.create_model("test_efficientnet", **SMALL),
    "timm convnext": lambda: timm.create_model("test_convnext", **SMALL),
    "timm vit": lambda: timm.create_model("test_vit", img_size=32, **SMALL),
    "hf vit": lambda: transformers.ViTForImageClassification(transformers.ViTConfig(num_labels=10, **VIT)),
    "hf resnet": lambda: transformers.ResNetForImageClassification(
        transformers.ResNetConfig(num_labels=10, embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1])
    ),
}


@pytest.mark.parametrize("recipe", ["auto", "cotta", "tent"])
@pytest.mark.parametrize("name", ZOO)
def test_library_classifiers(name, recipe):
    torch.manual_seed(0)
    model, images = ZOO[name](), pictures(8, size=(32, 32))
    call = partial(model, pixel_values=images, labels=torch.arange(8)) if "hf" in name else partial(model, images)
    kind = type(call())
    before, source = fingerprint(model), weights(model)
    with ttahooks.adapt(model, force_learning(recipe_named(recipe)), output="logits") as tta:
        outputs = [call() for _ in range(2)]
        assert not torch.equal(student(tta), source)
    logits = getattr(outputs[1], "logits", outputs[1])
    assert type(outputs[1]) is kind and logits.shape == (8, 10) and logits.isfinite().all()
    assert fingerprint(model) == before


@pytest.mark.filterwarnings("ignore:.*output=")
@pytest.mark.parametrize("name", ZOO)
def test_the_defaults_change_a_library_classifiers_output_only_under_a_shift(name):
    model, images = ZOO[name]().eval(), pictures(8, size=(32, 32))
    source, before = model(images), fingerprint(model)
    with ttahooks.adapt(model) as tta:
        output = model(images)
    is_unchanged = ttahooks.trees.are_close(output, source, 1e-5)
    assert type(output) is type(source) and is_unchanged == (not tta.metrics["guard/shifted"])
    assert fingerprint(model) == before


@pytest.mark.parametrize("name", ["torchvision group norm", "timm convnext", "timm BatchNormAct2d"])
def test_gradients_in_our_layout_are_those_of_a_plain_backward_pass(name):
    torch.manual_seed(0)
    model, images = ZOO[name]().eval(), pictures(4, size=(64, 64))
    loss = torch.distributions.Categorical(logits=model(images)).entropy().mean()
    expected = torch.cat([gradient.flatten() for gradient in torch.autograd.grad(loss, list(model.parameters()))])
    descend = ttahooks.Optimize(optimizer=partial(torch.optim.SGD, lr=100))
    source = weights(model)
    with ttahooks.adapt(model, [ttahooks.ParamSelector("all"), ttahooks.Entropy(), descend], guard=False) as tta:
        model(images)
        assert ((source - student(tta)) / 100 - expected).norm() < 0.02 * expected.norm()


@dataclass(frozen=True)
class Record:
    features: torch.Tensor
    logits: torch.Tensor


Pair = namedtuple("Pair", "features logits")


@pytest.mark.parametrize(
    ("wrap", "unwrap", "where"),
    [
        (lambda z: (z, 2 * z), lambda out: out[0], None),
        (lambda z: [2 * z, z], lambda out: out[1], -1),
        (lambda z: {"loss": z.sum(), "logits": z}, lambda out: out["logits"], None),
        (lambda z: OrderedDict(a=2 * z, b=z), lambda out: out["b"], "b"),
        (lambda z: {"heads": [2 * z, z]}, lambda out: out["heads"][1], lambda out: out["heads"][1]),
        (lambda z: Record(2 * z, z), lambda out: out.logits, None),
        (lambda z: Pair(2 * z, z), lambda out: out.logits, None),
    ],
)
def test_outputs_keep_their_type(wrap, unwrap, where):
    model, recipe = ForwardWrapper(lambda net, x: wrap(net(x))), recipe_named("cotta")
    with ttahooks.adapt(model, recipe, logits=where):
        outputs = [model(batch) for batch in noisy_batches()]
    assert type(outputs[0]) is type(wrap(torch.zeros(1)))
    assert torch.equal(torch.cat([unwrap(output) for output in outputs]), adapted(trained(), recipe, noisy_batches()))


@pytest.mark.parametrize(
    ("forward", "call", "where"),
    [
        (lambda net, x: net(x), lambda model, x: model.forward(x), None),
        (lambda net, x, scale: scale * net(x), lambda model, x: model(scale=1, x=x), None),
        (lambda net, batch: net(batch["image"]), lambda model, x: model({"image": x, "names": ["a"]}), None),
        (lambda net, depth, rgb: net(rgb), lambda model, x: model(x[:, 0, 0], x), 1),
        (lambda net, depth, rgb: net(rgb), lambda model, x: model(x[:, 0, 0], rgb=x), "rgb"),
        (lambda net, pair: net(pair[1]), lambda model, x: model((x[:, 0, 0], x)), lambda pair: pair[1]),
    ],
)
def test_ways_to_call(forward, call, where):
    model, recipe = ForwardWrapper(forward), recipe_named("cotta")
    with ttahooks.adapt(model, recipe, inputs=where):
        logits = torch.cat([call(model, batch) for batch in noisy_batches()])
    assert torch.equal(logits, adapted(trained(), recipe, noisy_batches()))


@pytest.mark.parametrize(
    "forward",
    [
        lambda net, x: net[4:](net[:4](x).view(len(x), -1)),
        lambda net, x: net(x.view(len(x), -1).view(x.shape)),
        lambda net, x: net(x.mul_(2) / 2),
        lambda net, x: checkpoint(net, x, use_reentrant=False),
        lambda net, x: net(x.requires_grad_()),
    ],
    ids=["views features", "views input", "changes input in place", "checkpoints", "tracks its input"],
)
@pytest.mark.parametrize("name", ["cotta", "auto", "rotta"])
def test_awkward_forwards(forward, name):
    batches, recipe = noisy_batches(), recipe_named(name, optimizer=sgd)
    logits = adapted(ForwardWrapper(forward), recipe, batches)
    torch.testing.assert_close(logits, adapted(trained(), recipe, batches), atol=2e-3, rtol=0)
    assert torch.equal(torch.cat(batches), torch.cat(noisy_batches()))


@pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")
@pytest.mark.parametrize(
    "reparametrize",
    [nn.utils.weight_norm, parametrizations.weight_norm, partial(prune.l1_unstructured, name="weight", amount=0.2)],
)
def test_derived_weights(reparametrize):
    model, batches = trained(), noisy_batches()
    reparametrize(model[1][0])
    expected, before = predict(model, batches), fingerprint(model)
    with ttahooks.adapt(model, recipe_named("cotta", params="1.0")) as tta:
        predict(model, batches)
        assert not torch.equal(student(tta), weights(model))
    assert fingerprint(model) == before
    assert torch.equal(predict(model, batches), expected)


@pytest.mark.parametrize("name", ["source", "cotta", "auto"])
def test_dropout_stays_off_in_train_mode(name):
    logits = adapted(trained().train(), recipe_named(name), noisy_batches())
    assert torch.equal(logits, adapted(trained(), recipe_named(name), noisy_batches()))


def test_source_is_the_model_itself():
    assert torch.equal(adapted(trained(), "source", noisy_batches()), predict(trained(), noisy_batches()))


@pytest.mark.parametrize("channels", [1, 2, 5])
@pytest.mark.parametrize("size", [(9, 23), (4, 4)])
@pytest.mark.parametrize("name", ["cotta", "auto", "roid", "cotta-fast", "memo"])
def test_any_channels_and_size(channels, size, name):
    model = classifier(channels=channels)
    with ttahooks.adapt(model, force_learning(recipe_named(name)), output="logits") as tta:
        assert model(pictures(2 if name == "memo" else 40, channels, size)).isfinite().all()
        assert tta.metrics["updated"] >= 1


@pytest.mark.parametrize("name", ["auto", "tent", "pseudo-label"])
@pytest.mark.parametrize("size", [1, 40])
def test_input_that_is_no_image(name, size):
    torch.manual_seed(0)
    table = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 3))
    text = nn.Sequential(nn.EmbeddingBag(20, 8), nn.LayerNorm(8), nn.Linear(8, 3))
    for model, batch in ((table, torch.randn(size, 6)), (text, torch.randint(20, (size, 5)))):
        source = weights(model)
        with ttahooks.adapt(model, force_learning(name), output="logits") as tta:
            assert predict(model, [batch] * 3).isfinite().all()
            assert not torch.equal(student(tta), source)


@pytest.mark.parametrize("name", ["auto", "cotta", "cotta-fast", "tent", "roid", "rotta"])
@pytest.mark.parametrize(("outputs", "squeeze"), [(1, False), (1, True), (4, False)])
def test_sigmoid_heads(name, outputs, squeeze):
    model = nn.Sequential(classifier(outputs), nn.Flatten(0) if squeeze else nn.Identity())
    batch, source = pictures(64), weights(model)
    with ttahooks.adapt(model, force_learning(recipe_named(name)), multilabel=outputs > 1, output="logits") as tta:
        logits = model(batch)
        assert not torch.equal(student(tta), source)
    assert logits.shape == model(batch).shape and logits.isfinite().all()


def test_the_entropy_of_independent_labels_is_bernoullis():
    model = trained()
    with ttahooks.adapt(model, "tent", multilabel=True) as tta:
        expected = torch.distributions.Bernoulli(logits=model(noisy_batches()[0])).entropy().mean()
        assert tta.metrics["loss"] == pytest.approx(expected.item(), rel=1e-4)


def test_shared_layers_and_uncopyable_attributes():
    model = ForwardWrapper(lambda net, x: net(x))
    model.again, model.lock = model.net, threading.Lock()
    recipe = recipe_named("cotta")
    assert torch.equal(adapted(model, recipe, noisy_batches()), adapted(trained(), recipe, noisy_batches()))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_made_inside_the_block_is_a_plain_model(duplicate):
    model, batch = trained(), noisy_batches()[0]
    with ttahooks.adapt(model, "tent") as tta:
        twin = duplicate(model)
        model(batch)
        assert torch.equal(twin(batch), trained()(batch))
        assert tta.steps == 1


def test_the_callers_hooks_run_once_a_call_and_see_the_adapted_output():
    model, seen = trained(), []
    model.register_forward_pre_hook(lambda _, args: (args[0] / 255,))
    model.register_forward_hook(lambda _, __, output: seen.append(output))
    logits = adapted(model, recipe_named("cotta"), [255 * batch for batch in noisy_batches(2)])
    assert torch.equal(torch.cat(seen), logits)
    torch.testing.assert_close(
        logits[:40], adapted(trained(), recipe_named("cotta"), noisy_batches(1)), atol=1e-3, rtol=0
    )


def test_a_model_that_draws_in_eval_mode_leaves_the_callers_generator_alone():
    model = ForwardWrapper(lambda net, x: net(x + 0.01 * torch.randn_like(x)))
    before = fingerprint(model)
    assert torch.equal(adapted(model, "auto", noisy_batches()), adapted(model, "auto", noisy_batches()))
    assert fingerprint(model) == before


def test_a_list_of_images_is_a_batch_of_its_length():
    model, batches = ForwardWrapper(lambda net, images: net(torch.stack(images))), noisy_batches()
    stream = [list(batch) for batch in (batches[0], batches[0] * float("nan"), *batches[1:])]
    logits = adapted(model, "tent", stream, optimizer=sgd)
    expected = adapted(trained(), "tent", batches, optimizer=sgd)
    torch.testing.assert_close(logits[80:], expected[40:], atol=0.01, rtol=0)


def test_an_argument_that_is_as_long_as_the_batch_by_chance():
    model, classes = ForwardWrapper(lambda net, images, classes: net(images) @ classes.T), torch.eye(10).repeat(4, 1)
    with ttahooks.adapt(model):
        assert [model(batch, classes).shape for batch in noisy_batches()] == [(40, 40)] * 4
