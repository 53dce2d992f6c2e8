"""`TemporalConsistency`."""

import pytest
import torch

import ttahooks
from ttahooks import AdaptationError, Recipe, TemporalConsistency

from helpers import adapted, pictures, predict, segmenter, state_of, trained


def make_video(count=12, seed=0, deviation=0.01):
    frame = pictures(1, size=(32, 48), seed=seed)
    return frame + deviation * torch.randn(count, *frame.shape[1:], generator=torch.Generator().manual_seed(seed))


def count_changes(logits):
    return logits.argmax(1).diff(dim=0).ne(0).float().mean().item()


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("deviation", [0.01, 0.1])
@torch.no_grad()
def test_a_static_scene_flickers_less_at_any_batch_size(stride, deviation):
    model, video = segmenter(stride=stride), make_video(deviation=deviation)
    one_by_one, batched = (adapted(model, [TemporalConsistency()], video.split(size)) for size in (1, 5))
    torch.testing.assert_close(one_by_one, batched, atol=1e-4, rtol=0)
    assert count_changes(one_by_one) < count_changes(model(video)) / 2


@torch.no_grad()
def test_nothing_is_carried_across_a_cut_or_into_a_moving_region():
    model, video = segmenter(), torch.cat([make_video(6), make_video(6, seed=1)])
    video[-1, :, 8:20, 8:20] += 0.5
    logits, source = adapted(model, [TemporalConsistency()], video.split(1)), model(video)
    torch.testing.assert_close(logits[6], source[6], atol=1e-4, rtol=0)
    torch.testing.assert_close(logits[-1, :, 8:20, 8:20], source[-1, :, 8:20, 8:20], atol=1e-4, rtol=0)
    assert not torch.allclose(logits[-1, :, :, 32:], source[-1, :, :, 32:], atol=1e-2)


def test_it_pauses_resumes_resets_and_follows_a_new_frame_size():
    model, frames, recipe = segmenter(), make_video(6).split(1), Recipe("lite").plus(TemporalConsistency())
    with ttahooks.adapt(model, recipe) as tta:
        expected = predict(model, frames)
        tta.reset()
        assert torch.equal(predict(model, frames[:3]), expected[:3])
        state = tta.state_dict()
        with tta.paused():
            model(frames[5])
        assert state_of(tta) == state["checksum"]
    with ttahooks.adapt(model, recipe) as tta:
        tta.load_state_dict(state)
        assert torch.equal(predict(model, frames[3:]), expected[3:])
        assert model(frames[0][..., :30, :30]).shape == (1, 5, 30, 30) and tta.metrics["static_fraction"] == 0


def test_it_needs_maps():
    with pytest.raises(AdaptationError, match="each pixel"):
        adapted(trained(), [TemporalConsistency()], [pictures()])


@torch.no_grad()
def test_it_halves_the_flicker_of_a_static_street_scene(fixtures):
    model, frame = fixtures.CityscapesESPNet(), fixtures.camvid("day", 1)[0][..., 100:260, :240]
    frames = (frame + 0.01 * torch.randn(8, *frame.shape[1:])).split(1)
    assert count_changes(adapted(model, [TemporalConsistency()], frames)) < count_changes(predict(model, frames)) / 2
