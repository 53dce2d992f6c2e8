"""`tta.feedback`: the paired test, the choice of a correction, and the correction of the head."""

import io
import random

import pytest
import torch
from torch import nn

import ttahooks
from ttahooks import AdaptationError, Recipe
from ttahooks.estimators.paired_test import PairedTest

from helpers import ForwardWrapper, adapted, digits, error, fingerprint, predict, segmenter, shifted, state_of, trained


def count_labels_until_rejection(generator, win_rate, loss_rate, label_count, test=None):
    test = test or PairedTest()
    for index, difference in enumerate(
        generator.choices([1, -1, 0], [win_rate, loss_rate, 1 - win_rate - loss_rate], k=label_count), 1
    ):
        if (test := test.update(difference)).is_rejected:
            return index
    return None


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_the_paired_test_fires_on_at_most_5_percent_of_streams_without_a_difference(rate):
    generator = random.Random(0)
    assert sum(count_labels_until_rejection(generator, rate, rate, 500) is not None for _ in range(1000)) <= 50


@pytest.mark.parametrize("win_rate", [0.0, 0.05, 0.1])
def test_the_paired_test_finds_a_loss_of_15_points_within_100_labels_on_most_streams(win_rate):
    generator = random.Random(0)
    assert (
        sum(count_labels_until_rejection(generator, win_rate, win_rate + 0.15, 100) is not None for _ in range(1000))
        > 500
    )


def test_the_paired_test_finds_harm_after_a_long_run_of_wins():
    test = PairedTest()
    for _ in range(2000):
        test = test.update(1)
    assert count_labels_until_rejection(random.Random(0), 0.05, 0.35, 300, test)


class SwitchableHarm(ttahooks.Piece):
    def __init__(self):
        self.offsets = [1]

    def output(self, step):
        step.prediction = step.prediction.roll(self.offsets[0], 1)


def get_clean_data(count=400):
    return tuple(part[1000 : 1000 + count] for part in digits())


def run_with_feedback(model, tta, images, labels, batch_size=40, period=4, delay=0):
    """Return the logits, after feeding back every `period`th label `delay` batches late."""
    batches, outputs = list(zip(images.split(batch_size), labels.split(batch_size), strict=True)), []
    for index, (batch, _) in enumerate(batches):
        outputs.append(model(batch))
        if index >= delay:
            tta.feedback(*(part[::period] for part in batches[index - delay]))
    return torch.cat(outputs)


@pytest.mark.parametrize("delay", [0, 8])
@torch.no_grad()
def test_harm_returns_the_stream_to_the_source_and_survives_a_save(delay):
    model, (images, labels), recipe = trained(), get_clean_data(), [SwitchableHarm()]
    expected, sizes = model(images[-40:]), []
    with ttahooks.adapt(model, recipe) as tta:
        logits = run_with_feedback(model, tta, images, labels, period=2, delay=delay)
        health, state = tta.health(), tta.state_dict()
        assert torch.equal(tta.snapshot()(images[-40:]), expected)
    assert error(logits[:40], labels[:40]) > 90 and torch.equal(logits[-40:], expected)
    assert health.is_serving_source and health.gain_interval[1] < -50 and health.label_count == 20 * (10 - delay)
    model[0].register_forward_hook(lambda module, args, output: sizes.append(len(output)))
    with ttahooks.adapt(model, recipe) as tta:
        tta.load_state_dict(state)
        assert torch.equal(model(images[-40:]), expected) and sizes == [40]
        tta.reset()
        assert not tta.health().is_serving_source and error(model(images), labels) > 90


@torch.no_grad()
def test_adaptation_is_served_again_once_labels_favor_it():
    model, (images, labels), piece = trained(), get_clean_data(), SwitchableHarm()
    with ttahooks.adapt(model, [piece]) as tta:
        run_with_feedback(model, tta, images[:80], labels[:80])
        assert tta.health().is_serving_source
        logits = run_with_feedback(model, tta, images[80:], (labels[80:] + 1) % 10)
    assert error(logits[-40:], (labels[-40:] + 1) % 10) < 10


def make_concept_shift(count=797):
    """Return digits of which two classes have swapped their meaning, which nothing but labels can show."""
    images, labels = get_clean_data(count)
    return images, torch.where(labels < 4, labels ^ 1, labels)


@pytest.mark.parametrize("noise", [0.0, 0.1])
@pytest.mark.parametrize("is_linear", [True, False], ids=["linear head", "other head"])
@torch.no_grad()
def test_labels_train_a_correction_of_the_head_that_a_snapshot_keeps(is_linear, noise):
    model = trained() if is_linear else ForwardWrapper(lambda net, images: 0.5 * net(images))
    images, labels = make_concept_shift()
    noisy_labels, before = torch.where(torch.rand(797) < noise, torch.randint(10, (797,)), labels), fingerprint(model)
    with ttahooks.adapt(model, "lite", output="logits") as tta:
        logits = run_with_feedback(model, tta, images, noisy_labels)
        snapshot = tta.snapshot()
        assert tta.steps == 20
        with tta.paused():
            torch.testing.assert_close(snapshot(images[:40]), model(images[:40]), atol=1e-3, rtol=1e-3)
    assert error(logits[-300:], labels[-300:]) < error(model(images[-300:]), labels[-300:]) - 10
    assert fingerprint(model) == before


@torch.no_grad()
def test_wrong_labels_do_not_harm_a_clean_stream():
    model, (images, labels) = trained(), get_clean_data(797)
    with ttahooks.adapt(model, "lite") as tta:
        logits = run_with_feedback(
            model, tta, images, torch.where(torch.rand(797) < 0.1, torch.randint(10, (797,)), labels)
        )
    assert error(logits, labels) <= error(model(images), labels) + 1


@torch.no_grad()
def test_labels_reject_a_correction_that_the_score_prefers():
    model, (images, _), recipe = trained(), shifted(), Recipe("lite").without(ttahooks.HeadCorrection)
    source_classes = model(images).argmax(1)
    assert error(adapted(model, recipe, images.split(40)), source_classes) > 30
    with ttahooks.adapt(model, recipe) as tta:
        model(images[:40])
        assert tta.pieces[0].decision.candidate != ttahooks.Candidate()
        tta.feedback(images[:40], source_classes[:40])
        assert tta.pieces[0].decision.candidate == ttahooks.Candidate()


@pytest.mark.parametrize("name", ["lite", "auto", "tent"])
@pytest.mark.parametrize("batch_size", [1, 40])
def test_feedback_is_saved_with_the_stream(name, batch_size):
    model, (images, labels), file = trained(), shifted(80 if batch_size == 1 else 240), io.BytesIO()
    (first, second), (first_labels, second_labels) = images.chunk(2), ((labels + (labels < 3)) % 10).chunk(2)
    with ttahooks.adapt(model, name, output="logits") as tta:
        run_with_feedback(model, tta, first, first_labels, batch_size)
        torch.save(tta.state_dict(), file)
        expected = run_with_feedback(model, tta, second, second_labels, batch_size)
    with ttahooks.adapt(model, name, output="logits") as tta:
        tta.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
        assert torch.equal(run_with_feedback(model, tta, second, second_labels, batch_size), expected)


@torch.no_grad()
def test_labels_before_the_first_call_count_and_belong_to_their_stream():
    model, (images, labels) = trained(), make_concept_shift()
    tta = ttahooks.adapt(model, "lite")
    with tta.stream("door"):
        tta.feedback(images[:200], labels[:200].tolist())
    tta.load_state_dict(tta.state_dict())
    with tta:
        other = model(images[200:])
        with tta.stream("door"):
            assert tta.steps == 0 and error(model(images[200:]), labels[200:]) < error(other, labels[200:]) - 10


@torch.no_grad()
def test_late_labels_of_an_earlier_domain_are_ignored():
    model, (images, labels) = trained(), get_clean_data(160)
    with ttahooks.adapt(model, "lite") as tta:
        predict(model, [*images.split(40), *shifted()[0].split(40)])
        before = state_of(tta)
        tta.feedback(images, labels)
        assert state_of(tta) == before


@pytest.mark.parametrize("form", ["tuple", "keywords", "one-hot", "ignored labels"])
@torch.no_grad()
def test_forms_of_inputs_and_labels_agree(form):
    model, (images, labels) = ForwardWrapper(lambda net, images, scale: net(images) * scale), make_concept_shift(80)
    padded = torch.cat([images, images[:2]]), torch.cat([labels, torch.tensor([-1, 255])])
    arguments = {
        "tuple": ((images, 1.0), labels[:, None].numpy()),
        "keywords": ({"images": images, "scale": 1.0}, labels.float()),
        "one-hot": ((images, 1.0), nn.functional.one_hot(labels)),
        "ignored labels": ((padded[0], 1.0), padded[1]),
    }
    outputs = []
    for each in (((images, 1.0), labels), arguments[form]):
        with ttahooks.adapt(model, "lite") as tta:
            model(images, 1.0)
            tta.feedback(*each)
            outputs.append(model(images, 1.0))
    torch.testing.assert_close(*outputs, atol=1e-3, rtol=0)
    assert not torch.allclose(outputs[0], model(images, 1.0), atol=0.1)


@pytest.mark.parametrize(
    ("inputs", "labels", "message"),
    [
        (digits()[0][:4], [0, 1, 2], "do not fit"),
        (digits()[0][:2], [0, 10], "label 10"),
        (digits()[0][:2], [0.5, 1], "whole numbers"),
        (digits()[0][:2], ["cat", "dog"], "class indices"),
        (digits()[0][:2] * torch.nan, [0, 1], "NaN"),
        (None, [0], "without tensors"),
    ],
)
def test_bad_feedback_is_rejected_and_changes_nothing(inputs, labels, message):
    with ttahooks.adapt(model := trained(), "lite") as tta:
        model(shifted(40)[0])
        before = state_of(tta)
        with pytest.raises(AdaptationError, match=message):
            tta.feedback(inputs, labels)
        assert state_of(tta) == before


def test_an_output_without_class_scores_takes_no_feedback():
    with ttahooks.adapt(model := trained(), "lite", output="other") as tta:
        model(shifted(40)[0])
        with pytest.raises(AdaptationError, match="classifier or a segmenter"):
            tta.feedback(*shifted(40))


@torch.no_grad()
def test_a_segmenter_learns_from_masks_of_another_size():
    model, images = segmenter(stride=2), get_clean_data(24)[0]
    model[-1].weight.data /= 5
    logits = model(images)
    labels = (logits - logits.mean((0, 2, 3), keepdim=True)).argmax(1)
    masks = labels.repeat_interleave(2, 1).repeat_interleave(2, 2).byte()
    masks[:, :2] = 255
    with ttahooks.adapt(model, [ttahooks.HeadCorrection()], output="logits") as tta:
        outputs = run_with_feedback(model, tta, images, masks, batch_size=2, period=2)
        torch.testing.assert_close(tta.snapshot()(images[:2]), model(images[:2]), atol=1e-3, rtol=1e-3)
        assert tta.health().gain > 5
    assert error(outputs[-8:], labels[-8:]) < error(logits[-8:], labels[-8:]) - 10
