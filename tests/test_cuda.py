"""The same results on a GPU, with few waits for it."""

import warnings

import pytest
import torch
import torch.distributed as dist

import ttahooks
from ttahooks.tools import Repair

from helpers import (
    LEARNERS,
    ForwardWrapper,
    adapted,
    build_learner,
    fingerprint,
    noisy_batches,
    predict,
    recipe_named,
    segmenter,
    sgd,
    student,
    trained,
    weights,
)

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def on_gpu(count=4):
    return [batch.cuda() for batch in noisy_batches(count)]


def waits_in(model, batch):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            model(batch)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing" in str(warning.message) for warning in caught)


@pytest.mark.parametrize("name", LEARNERS)
@pytest.mark.parametrize("autocast", [False, True])
def test_every_recipe_learns_and_leaves_no_trace(name, autocast):
    model = build_learner(name).cuda()
    before, generator = fingerprint(model), torch.cuda.get_rng_state()
    with ttahooks.adapt(model, recipe_named(name)) as tta, torch.autocast("cuda", enabled=autocast):
        assert predict(model, on_gpu()).isfinite().all()
        assert not torch.equal(student(tta).cpu(), weights(build_learner(name)))
    assert fingerprint(model) == before
    assert torch.equal(torch.cuda.get_rng_state(), generator)


@pytest.mark.parametrize(("build", "name"), [(trained, "tent"), (trained, "auto"), (segmenter, "auto")])
def test_a_move_in_mid_stream_continues_it(build, name):
    model, batches = build(), noisy_batches()
    with ttahooks.adapt(model, name, optimizer=sgd), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        logits = torch.cat([predict(model, batches[:2]), predict(model.cuda(), on_gpu()[2:]).cpu()])
    assert (logits - adapted(build(), name, batches, optimizer=sgd)).abs().mean() < 0.01


def test_lite_waits_for_the_device_once_a_call():
    model, batches = trained().cuda(), on_gpu(8)
    with ttahooks.adapt(model, "lite"):
        predict(model, batches)
        assert waits_in(model, batches[0]) == 1


def test_waits_for_the_device_do_not_grow_with_the_views():
    def waits(views):
        model, batches = trained().cuda(), on_gpu(2)
        with ttahooks.adapt(model, "cotta", views=views, threshold=0.999):
            model(batches[0])
            return waits_in(model, batches[1])

    assert waits(2) == waits(16)


def test_distributed_data_parallel_still_moves_the_inputs():
    dist.init_process_group("gloo", rank=0, world_size=1, store=dist.HashStore())
    try:
        logits = adapted(torch.nn.parallel.DistributedDataParallel(trained().cuda(), [0]), "bn", noisy_batches())
    finally:
        dist.destroy_process_group()
    assert torch.equal(logits, adapted(trained().cuda(), "bn", on_gpu()))


def test_dropout_in_eval_mode_is_seeded_and_leaves_the_generator_alone():
    model, generator = (
        ForwardWrapper(lambda net, x: net(torch.dropout(x, 0.1, True))).cuda(),
        torch.cuda.get_rng_state(),
    )
    first, second, other = (adapted(model, "bn", on_gpu(), seed=seed) for seed in (0, 0, 1))
    assert torch.equal(first, second) and not torch.equal(first, other)
    assert torch.equal(torch.cuda.get_rng_state(), generator)


@pytest.mark.parametrize("name", Repair.names)
@pytest.mark.parametrize("shape", [(2, 3, 224, 160), (1, 1, 5, 32, 32)])
def test_the_filters_match_the_cpus(name, shape):
    images = torch.rand(shape)
    torch.testing.assert_close(Repair(name)(images.cuda()).cpu(), Repair(name)(images), atol=1e-4, rtol=0)


def test_stochastic_restore_takes_each_element_whole_with_its_probability():
    model = trained().cuda().to(memory_format=torch.channels_last)
    students = []
    for probability in (0, 0.3):
        with ttahooks.adapt(model, recipe_named("cotta", restore=probability), guard=False) as tta:
            model(on_gpu()[0])
            students.append(student(tta))
    has_moved, is_source = (students[0] != weights(model)), students[1] == weights(model)
    assert is_source[has_moved].float().mean().item() == pytest.approx(0.3, abs=0.02)
    assert torch.isclose(students[1], students[0])[~is_source].float().mean() > 0.99
