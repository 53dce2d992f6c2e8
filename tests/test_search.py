"""The controller's search on a stream: its budget of passes, and input that must not disturb it."""

import pytest
import torch

import ttahooks
from ttahooks import AdaptationError, Recipe

from helpers import adapted, digits, error, noisy_batches, predict, trained


def make_stream(batch_size=40):
    """Return batches of 120 clean digits followed by 520 faded ones, and the last 160 labels."""
    images, labels = (part[1000:1640].clone() for part in digits())
    images[120:] = 0.3 * images[120:] + 0.3
    return images.split(batch_size), labels[-160:]


def count_images_per_call(recipe, batches, **options):
    """Count inside `forward`, since hooks see one pass of each call."""
    model, counts = trained(), []
    forward = model[0].forward

    def count_images(images):
        counts[-1] += len(images)
        return forward(images)

    model[0].forward = count_images
    with ttahooks.adapt(model, recipe, **options):
        outputs = [(counts.append(0), model(batch))[1] for batch in batches]
    return counts, torch.cat(outputs)


@pytest.mark.parametrize("recipe", ["lite", "auto"])
@pytest.mark.parametrize(("batch_size", "max_passes"), [(40, 4), (20, 6), (4, 8)])
def test_max_passes_limits_every_call_after_the_first(recipe, batch_size, max_passes):
    batches, labels = make_stream(batch_size)
    unlimited_counts, _ = count_images_per_call(recipe, batches)
    counts, logits = count_images_per_call(recipe, batches, max_passes=max_passes)
    assert max(counts[1:]) <= max_passes * batch_size < max(unlimited_counts[1:])
    assert error(logits[-160:], labels) < error(predict(trained(), batches)[-160:], labels) - 20


@pytest.mark.parametrize("saved_after", [4, 5, 7])
def test_a_search_in_progress_resumes_exactly(saved_after, tmp_path):
    model, (batches, _) = trained(), make_stream()
    with ttahooks.adapt(model, "lite", max_passes=3) as tta:
        predict(model, batches[:saved_after])
        assert tta.pieces[0].state["search"]["is_in_round"]
        torch.save(tta.state_dict(), tmp_path / "state")
        expected = predict(model, batches[saved_after:])
    with ttahooks.adapt(model, "lite", max_passes=3) as tta:
        tta.load_state_dict(torch.load(tmp_path / "state", weights_only=True))
        assert torch.equal(predict(model, batches[saved_after:]), expected)


@pytest.mark.parametrize(("recipe", "max_passes"), [("lite", 1), ("lite", "4"), ("tent", 4)])
def test_a_limit_that_cannot_be_kept_is_rejected(recipe, max_passes):
    with pytest.raises(AdaptationError, match="max_passes"):
        ttahooks.adapt(trained(), recipe, max_passes=max_passes)


@pytest.mark.parametrize("recipe", ["lite", "auto"])
@pytest.mark.parametrize("value", [0.0, 1.0])
def test_constant_frames_have_no_lasting_effect(recipe, value):
    batches, constant = make_stream()[0], torch.full_like(digits()[0][:1], value)
    disturbed = adapted(trained(), recipe, [*batches[:6], constant, constant.expand(40, -1, -1, -1), *batches[6:]])
    torch.testing.assert_close(disturbed[-400:], adapted(trained(), recipe, batches)[-400:])


def test_one_image_whose_activations_explode_does_not_poison_the_statistics():
    model, (images, labels), factors = trained(), (part[1000:1480] for part in digits()), []
    images, forward = 0.6 * images + 0.1, model[1][0].forward
    model[1][0].forward = lambda features: forward(
        features * torch.tensor([factors.pop() if factors else 1.0] + [1.0] * (len(features) - 1)).view(-1, 1, 1, 1)
    )
    with ttahooks.adapt(model, Recipe("lite").without(ttahooks.InputRepair), output="logits") as tta:
        before = error(predict(model, images[:80].split(40)), labels[:80])
        tta.pieces[0].state["search"], count = None, tta.pieces[1].state["sample_count"]
        factors.append(1e3)
        model(images[80:120])
        assert tta.pieces[1].state["sample_count"] > count
        assert error(predict(model, images[200:].split(40)), labels[200:]) < before + 10


def test_drift_does_not_depend_on_the_batch_size():
    def measure_drift(images, batch_size):
        with ttahooks.adapt(model := trained(), "source") as tta:
            drifts = [(model(batch), tta.health().drift)[1] for batch in images.split(batch_size)]
        return sum(drifts[1:]) / len(drifts[1:])

    clean, faded = digits()[0][1000:1096], 0.3 * digits()[0][1000:1096] + 0.3
    assert max(measure_drift(clean, size) for size in (1, 4, 32)) < 0.1 * measure_drift(faded, 32)
    assert measure_drift(faded, 1) == pytest.approx(measure_drift(faded, 32), rel=0.2)


@pytest.mark.parametrize("output", ["logits", "other"])
@pytest.mark.parametrize("piece_class", [ttahooks.StochasticRestore, ttahooks.SharpnessAware, ttahooks.EMATeacher])
def test_auto_accepts_pieces_that_need_an_optimizer(piece_class, output):
    with ttahooks.adapt(model := trained(), Recipe("auto").plus(piece_class()), output=output) as tta:
        assert predict(model, noisy_batches(2)).isfinite().all()
    assert any(isinstance(piece, piece_class) for piece in tta.pieces) == (output == "logits")


def test_a_published_recipe_tells_its_pieces_whether_the_stream_is_shifted():
    with ttahooks.adapt(model := trained(), "tent") as tta:
        flags = [(model(batch), tta.metrics["guard/shifted"])[1] for batch in make_stream()[0][:6]]
    assert flags == [0, 0, 0, 1, 1, 1]
