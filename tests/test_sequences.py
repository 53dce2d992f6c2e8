"""1-D signals, and logits for each position of a sequence."""

from functools import cache

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import ttahooks
from ttahooks import AdaptationError, Recipe

from helpers import adapted, error, fit, force_learning, student, weights


def draw_tones(count=32):
    """Return signals of 64 steps, whose class is their frequency."""
    labels = torch.randint(4, (count,))
    phases = (0.4 + 0.5 * labels[:, None, None]) * torch.arange(64) + 7 * torch.rand(count, 1, 1)
    return phases.sin() + 0.1 * torch.randn(count, 1, 64), labels


class ToneModel(nn.Module):
    def __init__(self, layout):
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv1d(1, 12, 9, 2), nn.BatchNorm1d(12), nn.ReLU(), nn.Conv1d(12, 12, 5), nn.BatchNorm1d(12), nn.ReLU()
        )
        self.layout, self.head = layout, nn.Conv1d(12, 4, 1) if layout == "NKT" else nn.Linear(12, 4)

    def forward(self, signals):
        features = self.body(signals)
        return self.head({"NK": features.mean(2), "NTK": features.transpose(1, 2), "NKT": features}[self.layout])


def put_classes_first(layout, logits):
    return logits.transpose(1, 2) if layout == "NTK" else logits


def expand_labels(layout, labels):
    return labels if layout == "NK" else labels[:, None].expand(-1, 24)


@cache
def train_tone_model(layout):
    torch.manual_seed(0)
    return fit(
        ToneModel(layout),
        draw_tones,
        lambda z, y: F.cross_entropy(put_classes_first(layout, z), expand_labels(layout, y)),
        150,
    )


def add_noise(signals):
    return signals + 0.02 * torch.randn_like(signals)


RECIPES = {
    "tent": Recipe("tent"),
    "cotta": Recipe("cotta", views=2, threshold=1, augment=add_noise).plus(ttahooks.BatchStats()),
    "auto": Recipe("auto", augment=add_noise),
}


@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.parametrize("layout", ["NK", "NTK", "NKT"])
def test_a_shifted_signal_is_adapted_to_and_scored(layout, name):
    model, (signals, labels) = train_tone_model(layout), draw_tones(256)
    signals, labels = 0.3 * signals + 1, expand_labels(layout, labels)
    source, logits = model(signals), adapted(model, RECIPES[name], signals.split(32), output="logits")
    adapted_error, source_error = (error(put_classes_first(layout, each), labels) for each in (logits, source))
    assert logits.shape == source.shape and adapted_error < source_error - 15
    report = ttahooks.evaluate(
        model, {name: RECIPES[name]}, {"weak": (signals, labels)}, batch_size=32, output="logits", progress=False
    )
    assert report.mean(name) == pytest.approx(adapted_error, abs=1e-3)


@pytest.mark.parametrize("name", ["cotta", "auto"])
def test_augment_gets_the_signals_as_they_are(name):
    seen, signals = [], 5 * draw_tones()[0]
    recipe = Recipe(
        name,
        views=2,
        augment=lambda batch: seen.append(batch) or batch,
        **({"threshold": 1} if name == "cotta" else {}),
    )
    adapted(train_tone_model("NK"), force_learning(recipe), [signals], output="logits")
    assert len(seen) == 2 and torch.equal(seen[0], signals)


@pytest.mark.parametrize(
    ("augment", "message"), [(None, "augment="), (lambda signals: signals[..., 8:], "keep the length")]
)
def test_views_that_cannot_be_drawn_or_lined_up_are_rejected(augment, message):
    with pytest.raises(AdaptationError, match=message):
        adapted(train_tone_model("NTK"), Recipe("cotta", threshold=1, augment=augment), [draw_tones()[0]])


@pytest.mark.parametrize("name", ["tent", "cotta", "auto"])
def test_a_speech_recognizer_runs_on_utterances_of_any_length(name):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
    config = transformers.Wav2Vec2Config(
        conv_dim=[8] * 7, num_conv_pos_embeddings=4, num_conv_pos_embedding_groups=2, **sizes
    )
    model, utterances = (
        transformers.Wav2Vec2ForCTC(config).eval(),
        [torch.randn(1, length) for length in (4000, 2500, 6000)],
    )
    with ttahooks.adapt(model, RECIPES[name]) as tta:
        shapes = [model(each).logits.shape for each in utterances]
        assert "32 classes for each position" in repr(tta)
    assert shapes == [model(each).logits.shape for each in utterances]
    assert name == "auto" or not torch.equal(student(tta), weights(model))
