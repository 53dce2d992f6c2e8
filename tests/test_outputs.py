"""What comes back means what the model's own output means."""

import pytest
import timm
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import ttahooks
from ttahooks.outputs.task_inference import OutputOptions, TaskInference

from helpers import (
    ForwardWrapper,
    adapted,
    by_class,
    classifier,
    digits,
    error,
    fit,
    group_norm,
    pictures,
    predict,
    recipe_named,
    shifted,
    squares,
    trained,
)


def verdict(model, batches, recipe="lite", **options):
    with ttahooks.adapt(model, recipe, **options) as tta:
        predict(model, batches)
    return tta.pieces[0].context.task


def regressor(outputs=2, norm=nn.BatchNorm2d):
    model = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), norm(8), nn.ReLU(), nn.Flatten(), nn.Linear(512, outputs))
    return fit(model, lambda: ((drawn := squares(32))[0], drawn[1][:, :outputs]), F.mse_loss, 300, 3e-3)


@pytest.mark.parametrize("name", ["auto", "tent", "cotta", "roid"])
@pytest.mark.parametrize(("last", "back"), [(nn.Softmax(1), torch.clone), (nn.LogSoftmax(1), torch.exp)])
def test_probabilities_stay_probabilities_and_adapt_as_well(name, last, back):
    (images, labels), recipe = shifted(), recipe_named(name)
    scores = back(adapted(trained().append(last), recipe, images.split(40)))
    assert scores.min() >= 0 and torch.allclose(scores.sum(1), torch.ones(1), atol=1e-4)
    assert error(scores, labels) <= error(adapted(trained(), recipe, images.split(40)), labels) + 3


def test_a_last_sigmoid_shows_independent_labels():
    model, batches, recipe = trained().append(nn.Sigmoid()), shifted()[0].split(40), recipe_named("cotta")
    expected = adapted(trained(), recipe, batches[:1], multilabel=True).sigmoid()
    torch.testing.assert_close(adapted(model, recipe, batches[:1]), expected, atol=0.01, rtol=0)


@pytest.mark.parametrize("name", ["auto", "cotta", "neo"])
@pytest.mark.parametrize("probabilities", [False, True])
def test_fields_that_derive_from_the_scores_agree_with_them(name, probabilities):
    def forward(net, x):
        logits = net(x) / 2
        return {
            "out": logits.softmax(1) if probabilities else logits,
            "top": logits.argmax(1).tolist(),
            "raw": 2 * logits,
        }

    model, images = ForwardWrapper(forward), shifted()[0]
    with ttahooks.adapt(model, recipe_named(name), guard=False):
        outputs = [model(batch) for batch in images.split(40)]
    for output in outputs:
        assert output["top"] == output["out"].argmax(1).tolist() == output["raw"].argmax(1).tolist()
    assert not torch.allclose(outputs[-1]["out"], model(images[-40:])["out"], atol=1e-3)


def test_a_hugging_face_loss_is_that_of_the_adapted_logits():
    config = transformers.ResNetConfig(num_labels=5, embedding_size=8, hidden_sizes=[16], depths=[1])
    model, labels = transformers.ResNetForImageClassification(config), torch.arange(40) % 5
    with ttahooks.adapt(model, recipe_named("cotta")):
        model(pictures())
        output = model(pictures(), labels=labels)
    assert output.loss.item() == pytest.approx(F.cross_entropy(output.logits, labels).item(), abs=1e-6)


@pytest.mark.parametrize("name", ["auto", "tent"])
def test_logits_keep_their_level_on_a_skewed_stream(name):
    model, images = ForwardWrapper(lambda net, x: net(x) - 30), by_class(*(part[1000:] for part in digits()))[0]
    with ttahooks.adapt(model, name) as tta:
        ours = predict(model, images.split(32))
    assert tta.metrics["guard/skewed"] == 1
    assert ours.logsumexp(1).mean().item() == pytest.approx(model(images).logsumexp(1).mean().item(), abs=2)


def test_masked_classes_stay_masked():
    model = ForwardWrapper(lambda net, x: net(x).masked_fill(torch.arange(10) == 3, -torch.inf))
    for name in ("auto", "cotta"):
        logits = adapted(model, recipe_named(name), shifted()[0].split(40), output="logits")
        assert logits[:, 3].isneginf().all() and logits[:, 4:].isfinite().all()


@pytest.mark.parametrize("size", [1, 40])
@pytest.mark.parametrize(
    ("classes", "norm"), [(10, nn.BatchNorm2d), (10, group_norm), (2, nn.BatchNorm2d), (2, group_norm)]
)
def test_classifiers_without_metadata_are_recognised(classes, norm, size):
    assert verdict(trained(classes, norm), digits()[0][1000:1160].split(size)).output == "logits"


@pytest.mark.parametrize("confident_index", [0, 1, None])
def test_class_scores_are_recognised_in_the_source_output_or_the_adapted_one(confident_index):
    model, inference = nn.Identity(), TaskInference(OutputOptions(scores=False))
    inputs = ttahooks.Inputs.find((torch.rand(4, 3, 8, 8),), {}, None, model.forward)
    task = inference.infer_task(model, inputs, 0.1 * torch.randn(4, 10))
    while inference.state:
        outputs = [0.1 * torch.randn(4, 10) + 8 * torch.eye(10)[:4] * (index == confident_index) for index in (0, 1)]
        task = inference.infer_from_either(model, inputs, outputs, None)
    assert task.scores == (confident_index is not None)


def test_a_one_logit_classifier_is_recognised():
    images, labels = digits()

    def draw():
        rows = torch.randint(1000, (50,))
        return images[rows], (labels[rows, None] % 2).float()

    task = verdict(fit(classifier(1), draw, F.binary_cross_entropy_with_logits, 400), images[1000:1240].split(40))
    assert (task.output, task.sigmoids) == ("logits", 1)


@pytest.mark.parametrize("size", [1, 50])
@pytest.mark.parametrize("outputs", [1, 2])
def test_a_regressor_is_not_taken_for_a_classifier_and_gains_under_a_shift(outputs, size):
    model, (images, places) = regressor(outputs), squares(300)
    model.num_classes, places = outputs, places[:, :outputs]
    assert verdict(model, images.split(size), "auto").output == "other"
    faded = images.mean((2, 3), keepdim=True).lerp(images, 0.3)
    for stream, allowed in ((images, 1.05), (faded, 0.5)):
        ours, theirs = (
            (out - places).abs().mean() for out in (adapted(model, "auto", stream.split(size)), model(stream))
        )
        assert ours <= allowed * theirs


@pytest.mark.parametrize(
    "build",
    [
        lambda: trained()[:5],
        lambda: nn.Sequential(*trained()[:5], nn.Linear(128, 32)),
        lambda: nn.Sequential(*trained()[:5], nn.LayerNorm(128)),
        lambda: ForwardWrapper(lambda net, x: F.normalize(net(x))),
        lambda: timm.create_model("test_efficientnet", num_classes=4),
    ],
    ids=["pooled", "projected", "layer norm", "unit length", "timm's num_classes"],
)
def test_embeddings_and_new_heads_are_not_class_scores(build):
    assert verdict(build().eval(), digits()[0][1000:1320].split(40)).output == "other"


def test_with_nothing_to_go_on_the_output_is_the_models_own_and_it_warns_once():
    model, images = regressor(norm=group_norm), 0.5 * squares(400)[0]
    with pytest.warns(UserWarning, match="output=") as caught:
        assert torch.equal(adapted(model, "auto", images.split(8)), predict(model, images.split(8)))
    assert len(caught) == 1


def test_each_value_of_output_overrides_the_verdict():
    images = digits()[0][1000:1080].split(40)
    squashed = ForwardWrapper(lambda net, x: (net(x) / 20 + 0.5).clamp(0, 1))
    for model, output in ((trained(), "other"), (classifier(), "logits"), (squashed, "probabilities")):
        assert verdict(model, images).output != output == verdict(model, images, output=output).output
    assert verdict(trained().append(nn.Softmax(1)), images, output="logits").output == "logits"
    scores = adapted(squashed, recipe_named("cotta"), images, output="probabilities")
    assert scores.min() >= 0 and scores.max() <= 1


def test_the_verdict_is_shown_saved_and_reset():
    model, images = trained(), digits()[0][1000:1064]
    with ttahooks.adapt(model) as tta:
        predict(model, images[:3].split(1))
        early = tta.state_dict()
        expected = predict(model, images[3:].split(1))
        assert "output='logits' of 10 classes, from " in repr(tta)
        tta.load_state_dict(early)
        assert "output='other'" in repr(tta)
        assert torch.equal(predict(model, images[3:].split(1)), expected) and "output='logits'" in repr(tta)
        tta.reset()
        model(images[:1])
        assert "output='other'" in repr(tta)


@pytest.mark.parametrize("name", ["tent", "cotta", "auto"])
@pytest.mark.parametrize("sizes", [(32, 1), (1, 32)])
@pytest.mark.parametrize("classes", [1, 10])
def test_a_head_that_squeezes(name, sizes, classes):
    model = ForwardWrapper(lambda net, x: net(x)[:, :classes].squeeze())
    with ttahooks.adapt(model, recipe_named(name)):
        shapes = [model(pictures(size)).shape for size in sizes]
    assert shapes == [model(pictures(size)).shape for size in sizes]
