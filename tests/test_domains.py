"""Interleaved domains, and domains that return."""

import io

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import ttahooks
from ttahooks.estimators.clusters import find_clusters, fit_router, route_images

from helpers import adapted, error, predict

NAMES = "gaussian_noise", "defocus_blur", "fog", "contrast"


@pytest.mark.parametrize("count", [48, 192])
def test_one_normal_distribution_is_one_cluster(count):
    generator = np.random.default_rng(0)
    assert all(
        len(find_clusters(generator.normal(size=(count, 8)) @ generator.normal(size=(8, 8)))) == 1 for _ in range(20)
    )


def test_separate_clusters_are_found_and_routed_only_if_they_are_interleaved():
    generator = np.random.default_rng(0)
    centers, indices = 3 * generator.normal(size=(3, 8)), generator.integers(3, size=400)
    features = centers[indices] + 0.5 * generator.normal(size=(400, 8))
    clusters = find_clusters(features[:96])
    routed = route_images(fit_router(features[:96], clusters), features[96:])
    assert (
        len(set(zip(routed, indices[96:], strict=True))) == len(clusters) >= 3
    )  # A domain may be split, but none mixed.
    assert len(find_clusters(features[:96][indices[:96].argsort()])) == 1


@pytest.fixture(scope="module")
def in_sequence(corrupted):
    return [
        torch.cat(parts) for parts in zip(*([part[:150] for part in corrupted[name]] for name in NAMES), strict=True)
    ]


@pytest.fixture(scope="module")
def interleaved(in_sequence):
    order = torch.randperm(600, generator=torch.Generator().manual_seed(0))
    return [part[order] for part in in_sequence]


def count_images(model):
    sizes, forward = [], model.conv1.forward
    model.conv1.forward = lambda images, note=sizes.append: note(len(images)) or forward(images)
    return sizes


@torch.no_grad()
def test_interleaved_domains_each_get_a_correction_in_one_pass(resnet, in_sequence, interleaved):
    sequential_error = error(adapted(resnet, "lite", in_sequence[0].split(50)), in_sequence[1])
    sizes, batches, file = count_images(resnet), interleaved[0].split(50), io.BytesIO()
    with ttahooks.adapt(resnet, "lite") as tta:
        early = predict(resnet, batches[:3])
        torch.save(tta.state_dict(), file)
        late = predict(resnet, batches[3:])
        predict(resnet, batches[:4])
        sizes.clear()
        predict(resnet, batches[4:8])
        assert sizes == [50] * 4 and tta.metrics["domain_count"] >= 3
        assert tta.snapshot()(batches[0][:7]).isfinite().all()
        assert resnet(torch.cat([batches[0][:1] * torch.nan, batches[0]]))[1:].isfinite().all()
        tta.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
        assert torch.equal(predict(resnet, batches[3:5]), late[:100])
    assert error(torch.cat([early, late]), interleaved[1]) <= sequential_error + 5


@pytest.mark.parametrize("options", [{"recipe": "auto"}, {"recipe": "lite", "keep": True}])
def test_routing_works_with_views_and_keep(resnet, interleaved, options):
    images, labels = (part[:250] for part in interleaved)
    source_error = error(predict(resnet, images.split(50)), labels)
    with ttahooks.adapt(resnet, **options) as tta:
        assert error(predict(resnet, images.split(50)), labels) < source_error - 15 and tta.metrics["domain_count"] > 1
    assert resnet(images[:7]).isfinite().all()


@torch.no_grad()
def test_labels_correct_the_head_of_a_routed_stream(resnet, interleaved):
    images, labels = interleaved[0][:400], torch.where(interleaved[1] < 4, interleaved[1] ^ 1, interleaved[1])[:400]
    with ttahooks.adapt(resnet, "lite") as tta:
        predict(resnet, images[:200].split(50))
        with tta.paused():
            before = resnet(images)
        tta.feedback(images[:200], labels[:200])
        with tta.paused():
            after = resnet(images)
        state = next(piece for piece in tta.pieces if isinstance(piece, ttahooks.HeadCorrection)).state
    (features, logits, _), distances = state["examples"], torch.cdist(state["examples"][1], before[:200])
    rows, expected = distances.argmin(1), logits + F.linear(features, *state["update"])
    assert tta.metrics["domain_count"] > 1 and len(rows.unique()) > 190
    torch.testing.assert_close(before[rows], logits, atol=1e-3, rtol=0)  # It is fitted to the routed logits.
    torch.testing.assert_close(after[rows], expected, atol=1e-3, rtol=0)
    assert F.cross_entropy(after[200:], labels[200:]) < F.cross_entropy(before[200:], labels[200:])


@torch.no_grad()
def test_a_domain_that_returns_needs_no_search(resnet, corrupted):
    (noisy, labels), (faint, _), sizes = corrupted["gaussian_noise"], corrupted["contrast"], count_images(resnet)
    with ttahooks.adapt(resnet, "lite") as tta:
        predict(resnet, noisy[:200].split(50))
        decision = tta.pieces[0].decision
        predict(resnet, faint[:200].split(50))
        assert tta.pieces[0].decision != decision
        sizes.clear()
        logits = predict(resnet, noisy[200:400].split(50))
    assert tta.pieces[0].decision == decision and sizes == [50] * 4 and error(logits, labels[200:400]) < 35
