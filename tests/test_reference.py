"""`fit_reference`, and adapting with what it returns."""

import io
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset
from torchvision.ops import FrozenBatchNorm2d

import ttahooks
from ttahooks import AdaptationError, Reference, trees

from helpers import (
    ForwardWrapper,
    adapted,
    classifier,
    digits,
    error,
    fingerprint,
    fit_digit_reference,
    group_norm,
    predict,
    shifted,
    trained,
)


def fit_quietly(model, data, **options):
    return ttahooks.fit_reference(model, data, progress=False, **options)


def get_source_data(count=300):
    return tuple(part[:count] for part in digits())


class ChannelLayerNorm(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.norm = nn.LayerNorm(channels)

    def forward(self, features):
        return self.norm(features.movedim(1, -1)).movedim(-1, 1)


def freeze_batchnorm(model):
    for block in model[:3]:
        frozen = FrozenBatchNorm2d(block[1].num_features)
        frozen.load_state_dict(block[1].state_dict())
        block[1] = frozen
    return model


MODELS = {
    "BatchNorm": trained,
    "frozen BatchNorm": lambda: freeze_batchnorm(trained()),
    "GroupNorm": lambda: trained(norm=group_norm),
    "LayerNorm": lambda: trained(norm=ChannelLayerNorm),
}
ALIGNMENT_ALONE = ttahooks.Recipe("lite").without(ttahooks.InputRepair, ttahooks.Centring)


def make_color_cast(count=320):
    """Return digits under a shift that no input filter removes."""
    images, labels = (part[1000 : 1000 + count] for part in digits())
    return images * torch.tensor([0.3, 0.5, 0.4]).view(3, 1, 1) + torch.tensor([0.7, 0.0, 0.3]).view(3, 1, 1), labels


@torch.no_grad()
def test_the_statistics_match_a_direct_computation():
    model, (images, labels) = trained(), get_source_data()
    before, reference = fingerprint(model), fit_quietly(model, (images, labels), batch_size=64)
    assert fingerprint(model) == before
    variance, mean = torch.var_mean(model[1][0](model[0](images)), (0, 2, 3), correction=0)
    torch.testing.assert_close(tuple(reference.moments["1.1"]), (mean, variance), atol=1e-4, rtol=1e-4)
    features, confidences = model[:-1](images), model(images).softmax(1).amax(1)
    by_class = [features[labels == label] for label in range(10)]
    torch.testing.assert_close(reference.features.means, torch.stack([each.mean(0) for each in by_class]))
    torch.testing.assert_close(reference.features.variances, torch.stack([each.var(0) for each in by_class]))
    torch.testing.assert_close(reference.class_prior, labels.bincount() / 300, atol=1e-3, rtol=0)
    assert reference.confidence == pytest.approx(confidences.mean().item(), abs=1e-3)
    expected_threshold = confidences.quantile(0.05, interpolation="lower").item() - 0.05
    assert reference.confidence_threshold == pytest.approx(expected_threshold, abs=1e-3)


class StreamedSamples(IterableDataset):
    def __iter__(self):
        return zip(*get_source_data(), strict=True)


@pytest.mark.parametrize("form", ["tensor", "dataset", "loader", "iterable dataset", "generator", "class order"])
def test_every_form_of_data_gives_the_same_moments(form):
    images, labels = get_source_data()
    data = {
        "tensor": images,
        "dataset": TensorDataset(images, labels),
        "loader": DataLoader(TensorDataset(images, labels), 70, shuffle=True),
        "iterable dataset": StreamedSamples(),
        "generator": (batch for batch in images.split(60)),
        "class order": (images[labels.argsort()], labels.sort().values),
    }[form]
    reference, expected = (fit_quietly(trained(), each) for each in (data, (images, labels)))
    assert (reference.sample_count, reference.task.classes) == (300, 10)
    torch.testing.assert_close(reference.moments, expected.moments, atol=1e-4, rtol=1e-4)


def test_its_size_does_not_grow_with_the_data_and_it_holds_no_image():
    small, large = (fit_quietly(trained(), get_source_data(count)).state_dict() for count in (200, 1000))
    shapes = [[tensor.shape for _, tensor in trees.tensors(state)] for state in (small, large)]
    assert shapes[0] == shapes[1] and not any(shape[-2:] == (12, 12) for shape in shapes[0])


def test_it_shows_a_progress_bar(capsys):
    ttahooks.fit_reference(trained(), get_source_data(100))
    assert "Fitting a reference" in capsys.readouterr().err


def test_labels_show_class_scores_that_the_values_do_not():
    model = ForwardWrapper(lambda net, images: net(images) / 100 + 5)
    assert not fit_quietly(model, get_source_data()[0]).task.scores
    assert fit_quietly(model, get_source_data()).task.scores


def test_a_saved_reference_gives_the_same_predictions():
    reference, file, batches = fit_digit_reference(), io.BytesIO(), shifted()[0].split(40)
    torch.save(reference.state_dict(), file)
    loaded = Reference.from_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert torch.equal(*(adapted(trained(), "lite", batches, reference=each) for each in (reference, loaded)))


@pytest.mark.parametrize(
    ("change", "message"),
    [({"reference_format": 99}, "Upgrade"), ({"sample_count": 1}, "damaged"), (None, "not a saved reference")],
)
def test_a_foreign_or_damaged_state_is_rejected(change, message):
    with pytest.raises(AdaptationError, match=message):
        Reference.from_state_dict(fit_digit_reference().state_dict() | change if change else trained().state_dict())


def test_a_reference_is_rejected_for_other_weights():
    model, images = trained(), shifted(40)[0]
    with (
        pytest.raises(AdaptationError, match="another model"),
        ttahooks.adapt(classifier(), reference=fit_digit_reference()),
    ):
        pass
    with ttahooks.adapt(model, "lite", reference=fit_digit_reference()):
        model(images)
        assert model.double()(images.double()).isfinite().all()
        model.load_state_dict(classifier().state_dict())
        with pytest.raises(AdaptationError, match="other weights"):
            model(images.double())
    with pytest.raises(AdaptationError, match="from_state_dict"):
        ttahooks.adapt(model, reference=fit_digit_reference().state_dict())


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([], "no samples"),
        (torch.rand(1, 3, 12, 12), "1 finite"),
        ("images/", "cannot read"),
        ((digits()[0][:50], digits()[1][:50] + 1), "label 10"),
    ],
)
def test_unusable_data_is_rejected(data, message):
    with pytest.raises(AdaptationError, match=message):
        fit_quietly(trained(), data, output="logits")


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_alignment_helps_each_kind_of_normalization_and_reaches_a_snapshot(name):
    model, (images, labels) = MODELS[name](), make_color_cast(480)
    reference, before = fit_quietly(model, get_source_data()), fingerprint(model)
    with ttahooks.adapt(model, ALIGNMENT_ALONE, reference=reference) as tta:
        logits = predict(model, images.split(40))
        snapshot, state = pickle.loads(pickle.dumps(tta.snapshot())), tta.state_dict()
        with tta.paused():
            expected = model(images[:40])
        following = predict(model, images.split(40))
    assert fingerprint(model) == before
    assert error(logits, labels) < error(model(images), labels) / 2
    for module in (snapshot, torch.export.export(snapshot, (images[:40],)).module()):
        torch.testing.assert_close(module(images[:40]), expected, atol=1e-3, rtol=0)
    with ttahooks.adapt(model, ALIGNMENT_ALONE, reference=reference) as tta:
        tta.load_state_dict(state)
        assert torch.equal(predict(model, images.split(40)), following)
    with pytest.raises(AdaptationError, match="same reference="):
        ttahooks.adapt(model, ALIGNMENT_ALONE).load_state_dict(state)


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_a_few_clean_classes_are_left_alone(name):
    model, (images, labels) = MODELS[name](), (part[1000:] for part in digits())
    images, labels = images[labels < 2], labels[labels < 2]
    logits = adapted(model, "lite", images.split(32), reference=fit_quietly(model, get_source_data()))
    assert error(logits, labels) <= error(model(images), labels) + 1


@torch.no_grad()
def test_the_target_follows_the_class_mix():
    model, site, (images, labels) = trained(), fit_digit_reference().sites["2.1"], (part[1000:] for part in digits())
    images, class_mix = images[labels < 2], (torch.arange(10) < 2) / 2
    clean, faded = (ttahooks.Moments.of(model[2][0](model[:2](each))) for each in (images, 0.3 * images + 0.3))
    (target, clean_signal), (_, faded_signal) = (site.match_classes(each, class_mix, 0.01) for each in (clean, faded))
    assert target.gaps(clean).mean() < site.get_moments().gaps(clean).mean() / 5
    assert clean_signal < 0.1 and faded_signal > 0.9


def build_detector():
    def detect(net, images):
        return [{"boxes": row[:4].cumsum(0)[None] + 1, "scores": row.amax()[None]} for row in net(images).softmax(1)]

    return ForwardWrapper(detect)


@pytest.mark.parametrize("kind", ["segmenter", "detector", "embedding"])
@torch.no_grad()
def test_other_outputs_move_towards_their_clean_values(kind):
    model = {
        "segmenter": lambda: nn.Sequential(trained(norm=group_norm)[0], nn.Conv2d(12, 5, 1)),
        "detector": build_detector,
        "embedding": lambda: trained()[:5],
    }[kind]()
    options = {"output": "logits"} if kind == "segmenter" else {}
    clean, faded = digits()[0][1000:1160], 0.3 * digits()[0][1000:1160] + 0.3
    with ttahooks.adapt(model, "lite", reference=fit_quietly(model, get_source_data()[0], **options), **options):
        output = [model(batch) for batch in faded.split(40)][-1]
    adapted_values, source_values, expected = (
        torch.cat([tensor.flatten() for _, tensor in trees.tensors(each)])
        for each in (output, model(faded[-40:]), model(clean[-40:]))
    )
    assert F.l1_loss(adapted_values, expected) < 0.8 * F.l1_loss(source_values, expected)


def test_it_calibrates_cottas_threshold_unless_one_is_given():
    for options, expected in (({}, fit_digit_reference().confidence_threshold), ({"threshold": 0.3}, 0.3)):
        with ttahooks.adapt(model := trained(), "cotta", views=1, reference=fit_digit_reference(), **options) as tta:
            model(shifted(40)[0])
        assert next(piece.threshold for piece in tta.pieces if hasattr(piece, "threshold")) == expected


@pytest.mark.parametrize("name", ["auto", "tent", "rotta"])
def test_streams_and_evaluate_share_a_reference(name):
    model, data = trained(norm=group_norm), shifted(160)
    reference = fit_digit_reference(norm=group_norm)
    with ttahooks.adapt(model, name, reference=reference) as tta:
        outputs = []
        for key in ("door", "gate"):
            with tta.stream(key):
                outputs.append(predict(model, data[0].split(40)))
    report = ttahooks.evaluate(model, name, {"faded": data}, batch_size=40, reference=reference, progress=False)
    assert torch.equal(*outputs) and report.mean(name) == pytest.approx(error(outputs[0], data[1]), abs=1e-3)
