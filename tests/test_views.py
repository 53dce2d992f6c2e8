"""The default augmentation, the caller's own, and the gate."""

import kornia.augmentation as K
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

import ttahooks
from ttahooks.views.augmentation import default_view
from ttahooks.views.pixels import Pixels

from helpers import adapted, error, noisy_batches, pictures, trained


@given(st.integers(1, 6), st.integers(1, 33), st.integers(1, 33))
def test_views_keep_shape_and_range(channels, height, width):
    pixels = pictures(3, channels, (height, width))
    view, _ = default_view(pixels, torch.Generator().manual_seed(0))
    assert view.shape == pixels.shape
    assert view.min() >= 0 and view.max() <= 1 + 1e-6


def test_each_image_gets_its_own_draw_and_mirrors_are_reported():
    left = torch.zeros(200, 3, 16, 16)
    left[..., :8] = 0.8
    view, mirrored = default_view(left, torch.Generator().manual_seed(0))
    assert len(view.flatten(1).unique(dim=0)) == 200
    assert torch.equal(view[..., 8:].sum((1, 2, 3)) > view[..., :8].sum((1, 2, 3)), mirrored)
    assert 70 < mirrored.sum() < 130


@given(st.floats(-100, 100), st.floats(0.1, 255), st.booleans())
def test_any_scaling_maps_to_pixels_and_back(offset, scale, stated):
    images = scale * pictures(4) + offset
    pixels = Pixels(images, (-offset / scale, 1 / scale) if stated else None)
    assert pixels.values.min() >= -0.011 and pixels.values.max() <= 1.011
    torch.testing.assert_close(pixels.as_input(pixels.values), images, atol=1e-3, rtol=1e-4)
    if stated:
        torch.testing.assert_close(pixels.values, pictures(4), atol=1e-3, rtol=0)


def test_normalised_input_errs_like_raw_input(fixtures, corrupted):
    images, labels = (
        torch.cat([corrupted[name][part][:200] for name in ("shot_noise", "fog", "snow")]) for part in (0, 1)
    )
    raw = adapted(fixtures.CifarResNet(), "cotta", images.split(50), views=4, threshold=1)
    model, batches = fixtures.CifarResNet(normalizes=False), fixtures.normalize(images).split(50)
    assert abs(error(adapted(model, "cotta", batches, views=4, threshold=1), labels) - error(raw, labels)) <= 2


def test_a_kornia_pipeline_is_seeded_and_leaves_the_callers_generator_alone():
    augment, before = K.AugmentationSequential(K.ColorJitter(0.3, 0.3), K.RandomAffine(10)), torch.get_rng_state()
    first, second, other = (
        adapted(trained(), "cotta", noisy_batches(1), augment=augment, views=2, threshold=1, seed=s) for s in (0, 0, 1)
    )
    assert torch.equal(first, second) and not torch.equal(first, other)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("gate", ["batch", "image"])
@pytest.mark.parametrize("threshold", [0, 0.6, 0.95, 1])
def test_the_gate(gate, threshold):
    batch = noisy_batches()[0]
    plain, view = adapted(trained(), "bn", [batch, batch**2], guard=False).split(40)
    top = plain.softmax(1).amax(1, keepdim=True)
    expected = torch.where((top.mean() if gate == "batch" else top) < threshold, view, plain)
    options = {"gate": gate, "threshold": threshold, "augment": torch.square, "guard": False}
    torch.testing.assert_close(adapted(trained(), "cotta", [batch], **options), expected, atol=1e-4, rtol=0)


def test_the_budget_goes_to_the_closest_calls():
    model, (batch,) = trained(), noisy_batches(1)
    one, more = (adapted(model, "cotta-fast", [batch], views=v, threshold=1, guard=False) for v in (1, 1.25))
    best, second = one.topk(2).values.unbind(1)
    assert set((one != more).any(1).nonzero()[:, 0].tolist()) == set((best - second).argsort()[:10].tolist())


def test_calibrate_threshold():
    model, batches = trained().train(), noisy_batches()
    top = trained()(torch.cat(batches)).softmax(1).amax(1)
    threshold = ttahooks.calibrate_threshold(model, [(batch, None) for batch in batches])
    assert threshold == pytest.approx(top.quantile(0.05).item() - 0.05, abs=1e-5)
    assert model.training
    with pytest.raises(ttahooks.AdaptationError, match="no finite images"):
        ttahooks.calibrate_threshold(model, [])


class HostTraffic(TorchDispatchMode):
    """Counts the operations that would make the host wait for a GPU."""

    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += any(name in str(function) for name in ("_local_scalar", "check_errors", "nonzero", "lift_fresh"))
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("views", [1, 8])
def test_a_step_waits_only_for_its_few_decisions(views):
    model, batch = trained(), pictures(size=(96, 96))
    with ttahooks.adapt(model, "cotta", views=views, threshold=0.999, guard=False):
        model(batch)
        with HostTraffic() as traffic:
            model(batch)
    assert 0 < traffic.count <= 6
