"""Detectors, volumes and embeddings, with the real libraries."""

from functools import partial

import monai
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torchvision.models import detection
from torchvision.ops import FrozenBatchNorm2d

import ttahooks

from helpers import adapted, by_class, digits, fingerprint, fit, force_learning, pictures, predict, shifted, trained


def photos(count, seed=0):
    return [image[:, : 56 + 4 * (index % 3)] for index, image in enumerate(pictures(count, size=(64, 64), seed=seed))]


def torchvision_detector(kind):
    """Untrained, with frozen statistics that fit `photos`."""
    backbone = detection.backbone_utils.resnet_fpn_backbone(backbone_name="resnet18", weights=None, trainable_layers=5)
    options = (
        {"rpn_post_nms_top_n_test": 20}
        if kind is detection.FasterRCNN
        else {"score_thresh": 0.005, "topk_candidates": 20}
    )
    model = kind(backbone, 3, min_size=64, max_size=64, **options).eval()

    def calibrate(layer, args):
        layer.running_var, layer.running_mean = torch.var_mean(args[0], (0, 2, 3))

    handles = [m.register_forward_pre_hook(calibrate) for m in model.modules() if isinstance(m, FrozenBatchNorm2d)]
    with torch.no_grad():
        model(photos(48, seed=9))
    for handle in handles:
        handle.remove()
    return model


@pytest.mark.parametrize("kind", [detection.FasterRCNN, detection.RetinaNet])
@torch.no_grad()
def test_torchvisions_detectors(kind):
    model, clean = torchvision_detector(kind), [photos(4, seed) for seed in range(3)]
    before, expected = fingerprint(model), [model(images) for images in clean]
    with ttahooks.adapt(model) as tta:
        torch.testing.assert_close([model(images) for images in clean], expected, atol=0, rtol=0)
        for images in clean:
            output = model([0.42 + 0.16 * image for image in images])
        assert tta.metrics["filter"] > 0 and tta.metrics["share"] > 0 and "output='detections'" in repr(tta)
        assert tta.health().drift > 0.1 and tta.health().gain is None
    for found, image in zip(output, images, strict=True):
        assert len(found["boxes"]) and found["boxes"][:, 3].max() <= image.shape[1] + 1e-3
    assert fingerprint(model) == before


@torch.no_grad()
def test_hugging_faces_detector_with_a_pixel_mask():
    backbone = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], out_features=["stage2"])
    small = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32}
    model = transformers.DetrForObjectDetection(
        transformers.DetrConfig(backbone_config=backbone, num_queries=5, **small)
    )
    mask, seen = torch.ones(4, 32, 32, dtype=torch.long), []
    mask[0, :, 20:] = 0
    images = 0.1 * pictures(4, size=(32, 32)) * mask[:, None]
    model.model.backbone.register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    source = model.eval()(pixel_values=images, pixel_mask=mask)
    with ttahooks.adapt(model) as tta:
        output = [model(pixel_values=images, pixel_mask=mask) for _ in range(3)][-1]
    assert tta.metrics["filter"] > 0 and tta.metrics["share"] > 0 and not seen[-1][0, :, :, 20:].any()
    assert type(output) is type(source) and not torch.equal(output.pred_boxes, source.pred_boxes)
    with pytest.raises(ttahooks.AdaptationError, match="'auto', 'lite' or 'bn'"), ttahooks.adapt(model, "cotta"):
        model(pixel_values=images)


@torch.no_grad()
def test_a_raw_detection_head(fixtures):
    model, (images, targets) = fixtures.CocoFastestDet(), fixtures.coco(48)

    def decoded(model, batch):
        return [model.detections(output) for output in model(batch)]

    stream = {"clean": (images, targets), "faded": (0.4 + 0.2 * images, targets)}
    report = ttahooks.evaluate(model, ["source", "auto"], stream, predict=decoded, batch_size=16)
    clean, faded, our_clean, our_faded = (result.value for result in report.results)
    assert clean == our_clean == pytest.approx(fixtures.ap50(decoded(model, images), targets), abs=0.01)
    assert our_faded > faded + 5


def balls(count, side=16):
    grid = torch.stack(torch.meshgrid(*[torch.arange(side)] * 3, indexing="ij"), -1)
    masks = ((grid - torch.randint(4, side - 4, (count, 1, 1, 1, 3))).square().sum(-1) < 16).long()
    return 0.2 + 0.5 * masks[:, None] + 0.03 * torch.randn(count, 1, side, side, side), masks


@pytest.fixture(scope="module")
def volume_net():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv3d(1, 4, 3, 1, 1), nn.InstanceNorm3d(4, affine=True), nn.ReLU(), nn.Conv3d(4, 2, 1))
    return fit(model, partial(balls, 2), F.cross_entropy, 150, 0.03)


def test_volumes_gain_under_noise_in_monais_batches(volume_net):
    volumes, masks = balls(10)
    stream = {
        name: monai.data.DataLoader(
            [{"image": monai.data.MetaTensor(x), "label": y[None], "id": 1} for x, y in zip(data, masks, strict=True)]
        )
        for name, data in (("clean", volumes), ("noisy", volumes + 0.4 * torch.randn_like(volumes)))
    }
    report = ttahooks.evaluate(volume_net, ["source", "auto"], stream)
    clean, noisy, our_clean, our_noisy = (result.value for result in report.results)
    found = volume_net(volumes).argmax(1)
    assert report.results[0].metric == "Dice" and clean == pytest.approx(
        200 * (found * masks).sum() / (found + masks).sum()
    )
    assert our_clean >= clean - 1 and our_noisy > noisy + 6


@pytest.mark.parametrize("name", ["auto", "cotta", "tent", "cotta-fast"])
def test_volumes_under_sliding_windows(volume_net, name):
    scan = monai.data.MetaTensor(torch.cat(list(balls(3)[0]), -1)[None])
    infer = partial(monai.inferers.sliding_window_inference, scan, (16, 16, 16), 2, volume_net, overlap=0)
    with torch.no_grad():
        source = infer()
        with ttahooks.adapt(volume_net, force_learning(name)) as tta:
            ours = infer()
    assert tta.steps == 2 and type(ours) is type(source) and (ours.argmax(1) == source.argmax(1)).float().mean() > 0.98
    assert tta.metrics["updated"] == 1


def test_dice_is_the_reference_scorers(fixtures):
    model, (volumes, masks) = nn.Conv3d(1, 3, 3, 1, 1, bias=False), (part[:6] for part in fixtures.hippocampus())
    expected = fixtures.dice(model(volumes).argmax(1), masks)
    assert ttahooks.evaluate(model, "source", {"a": (volumes, masks)}, batch_size=4).mean("source") == pytest.approx(
        expected
    )


@torch.no_grad()
def test_embeddings_find_their_clean_selves_and_are_left_alone_when_sorted():
    model, clean, faded = trained()[:5], digits()[0][1000:1320], shifted()[0]
    gallery = F.normalize(model(clean))
    ours, theirs = (
        ((F.normalize(found) @ gallery.T).argmax(1) != torch.arange(320)).float().mean()
        for found in (adapted(model, "auto", faded.split(32)), model(faded))
    )
    assert ours < theirs - 0.3
    batches = by_class(clean, digits()[1][1000:1320])[0].split(32)
    assert F.cosine_similarity(adapted(model, "auto", batches), predict(model, batches)).mean() > 0.98
