"""Segmentation."""

from functools import partial

import kornia.augmentation as K
import pytest
import torch
import torch.nn.functional as F
import torchvision
import transformers
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import ttahooks

from benchmarks.plain import DenseCotta, Tent
from helpers import adapted, fingerprint, force_learning, pictures, predict, segmenter, sgd, student, weights


def frames(count=3, size=(24, 32)):
    return pictures(count, size=size).split(1)


def test_cotta_agrees_with_a_plain_loop():
    model, options = segmenter(), {"optimizer": sgd, "decay": 0.5, "restore": 0}
    plain = DenseCotta(model, **options)
    with ttahooks.adapt(model, "cotta", **options) as tta:
        for frame in frames():
            torch.testing.assert_close(model(frame).exp(), plain(frame), atol=1e-4, rtol=0)
            assert 0 < tta.metrics["gate"] < 1
        torch.testing.assert_close(student(tta), weights(plain.student), atol=1e-5, rtol=0)


def test_tent_uses_batch_statistics():
    expected = predict(Tent(segmenter(), sgd), frames())
    torch.testing.assert_close(
        adapted(segmenter(), "tent", frames(), optimizer=sgd, guard=False), expected, atol=1e-3, rtol=0
    )


class Pointwise(nn.Module):
    """Returns its input as logits, so a view that is mapped back wrongly shows as a difference."""

    def __init__(self, stride=1):
        super().__init__()
        self.gain, self.stride = nn.Parameter(torch.ones(())), stride

    def forward(self, images):
        return self.gain * F.interpolate(images, [side // self.stride for side in images.shape[-2:]], mode="bilinear")


def assert_views_line_up(size, stride, tolerance, **options):
    rows, columns = torch.meshgrid(*(torch.linspace(0, 1, side) for side in size), indexing="ij")
    frame, model, offsets = torch.stack([rows, columns, rows * columns]).unsqueeze(0), Pointwise(stride), []
    coverages = []

    class Compare(ttahooks.Piece):
        def review(self, step, view):
            offset = (view.logits - step.logits) * view.weight * torch.tensor([*size, 0]).view(3, 1, 1)
            coverages.append(view.weight.mean())
            offsets.append(offset[..., 2:-2, 2:-2].abs().max().item())

    adapted(model, ttahooks.Recipe("cotta", threshold=1, **options).plus(Compare()), [frame], guard=False)
    assert min(coverages) > 0.2 and len(offsets) == options.get("views", 14)
    assert max(offsets) < tolerance  # In pixels of the frame.


@given(st.integers(33, 70), st.integers(33, 70), st.sampled_from([1, 4]))
def test_scaled_views_line_up_with_the_frame(height, width, stride):
    assert_views_line_up((height, width), stride, 0.05 * stride)


@pytest.mark.parametrize("stride", [1, 2])
def test_kornia_views_line_up_with_the_frame(stride):
    augment = K.AugmentationSequential(K.RandomHorizontalFlip(), K.RandomAffine(20, (0.1, 0.1), p=1))
    assert_views_line_up((47, 61), stride, 0.5, augment=augment, views=6)


PIPELINES = {
    "nested containers": lambda: K.AugmentationSequential(
        K.RandomBrightness((1, 1)),
        nn.Sequential(K.ImageSequential(K.RandomVerticalFlip(p=1)), K.RandomRotation(20, p=1)),
    ),
    "crop and pad": lambda: K.AugmentationSequential(K.CenterCrop(30), K.PadTo((47, 61))),
    "two rotations": lambda: nn.Sequential(K.RandomRotation((45, 45), p=1), K.RandomRotation((-45, -45), p=1)),
    "one operation twice": lambda: nn.Sequential(*[K.RandomAffine(10, (0.1, 0.1), p=1)] * 2),
    "random_apply": lambda: K.ImageSequential(K.RandomHorizontalFlip(p=1), K.RandomCrop((40, 50)), random_apply=1),
    "padded crop": lambda: K.RandomCrop((47, 61), padding=6),
    "perspective": lambda: K.RandomPerspective(0.3, p=1),
}


@pytest.mark.parametrize("name", PIPELINES)
def test_any_pipeline_is_inverted_exactly(name):
    assert_views_line_up((47, 61), 1, 0.15, augment=PIPELINES[name](), views=3)


def test_an_operation_whose_matrix_is_wrong_is_rejected():
    class Roll(K.RandomHorizontalFlip):
        def apply_transform(self, images, *args, **kwargs):
            return images.roll(5, -2)

    with pytest.raises(ttahooks.AdaptationError, match="matrix of Roll"):
        adapted(segmenter(), "cotta", frames(), augment=Roll(p=1), threshold=1)


def test_a_plain_function_must_be_declared_photometric():
    with pytest.raises(ttahooks.AdaptationError, match="Photometric"):
        adapted(segmenter(), "cotta", frames(), augment=torch.sqrt)
    logits = adapted(segmenter(), "cotta", frames(1), augment=ttahooks.Photometric(torch.sqrt), views=1, threshold=1)
    torch.testing.assert_close(logits, segmenter()(frames(1)[0].sqrt()).log_softmax(1), atol=1e-4, rtol=0)


class Skip(nn.Module):
    """Like a U-Net, it fails unless both sides are a multiple of 8."""

    def __init__(self):
        super().__init__()
        self.net = segmenter()

    def forward(self, images):
        return self.net(images + F.interpolate(F.avg_pool2d(images, 8), scale_factor=8))


@pytest.mark.parametrize("name", ["cotta", "cotta-fast", "auto", "lite", "tent", "pseudo-label", "eta", "rdumb", "sar"])
@pytest.mark.parametrize(
    ("build", "multilabel"),
    [(Skip, False), (partial(segmenter, stride=4), False), (partial(segmenter, 1), False), (segmenter, True)],
    ids=["multiple of 8", "low stride", "one logit", "multi-label"],
)
def test_heads_and_changing_frames(name, build, multilabel):
    model = build()
    stream = [*frames(1, (24, 40)), *frames(1, (56, 32)), pictures(2, size=(24, 40))]
    with ttahooks.adapt(model, force_learning(name), multilabel=multilabel, output="logits") as tta:
        outputs = [model(frame) for frame in stream]
        assert torch.equal(student(tta), weights(model)) == (name == "lite")
    for output, frame in zip(outputs, stream, strict=True):
        assert output.shape == model(frame).shape and output.isfinite().all()


@pytest.mark.parametrize("recipe", ["auto", "cotta", "tent"])
@pytest.mark.parametrize("key", ["out", "logits"], ids=["deeplab", "segformer"])
def test_library_segmenters(key, recipe):
    torch.manual_seed(0)
    if key == "out":
        model = torchvision.models.segmentation.deeplabv3_mobilenet_v3_large(weights_backbone=None, aux_loss=True)
    else:
        model = transformers.SegformerForSemanticSegmentation(transformers.SegformerConfig(num_labels=7))
    frame = frames(1, (64, 64))[0]
    plain, before, source = model.eval()(frame), fingerprint(model), weights(model)
    # The guard would stop learning from the speckle that an untrained model predicts.
    with ttahooks.adapt(model, force_learning(recipe), guard=False) as tta:
        output = [model(frame) for _ in range(2)][1]
        assert not torch.equal(student(tta), source)
    assert type(output) is type(plain) and output.keys() == plain.keys()
    assert output[key].shape == plain[key].shape and output[key].isfinite().all()
    assert fingerprint(model) == before


def test_auto_beats_the_source_at_dusk(fixtures):
    model, (images, labels) = fixtures.CityscapesESPNet(), fixtures.camvid("dusk", 6)
    source, ours = (
        fixtures.camvid_miou(adapted(model, name, images.split(1)).argmax(1), labels) for name in ("source", "auto")
    )
    assert ours >= source + 8
