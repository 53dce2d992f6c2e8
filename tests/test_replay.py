"""Graph replay gives the eager results. Each test runs on the CPU with recorded operators, and on any GPU."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import ttahooks
from ttahooks.replay import backend, cache

from helpers import (
    ForwardWrapper,
    by_class,
    digits,
    fingerprint,
    group_norm,
    noisy_batches,
    predict,
    recipe_named,
    segmenter,
    sgd,
    shifted,
    trained,
)
from recorded_backend import RecordedBackend

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
GLOBAL_SCALE = 1.0


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request, monkeypatch):
    if request.param == "cpu":
        monkeypatch.setattr(backend, "create_backend", RecordedBackend)
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        yield request.param


def get_graphs(tta):
    return tta.pieces[0].context.graphs


def make_stream(device, batch_size=40):
    """Return a shifted domain, a class-sorted one under another shift, and clean images."""
    noisy = by_class(torch.cat(noisy_batches(8)), digits()[1][1000:1320])[0]
    parts = [shifted(640)[0], noisy, digits()[0][1000:1200]]
    return [batch.to(device) for part in parts for batch in part[: len(part) * batch_size // 20].split(batch_size)]


def make_shifted_batches(device, batch_count=16):
    return [batch.to(device) for batch in shifted(40 * batch_count)[0].split(40)]


def assert_matches_eager(build_model, recipe, run, *, replays=True, **options):
    """`run(model, tta)` gives the same outputs, metrics and state with and without graphs."""
    results = []
    for cuda_graphs in (False, True):
        model = build_model()
        with ttahooks.adapt(model, recipe, cuda_graphs=cuda_graphs, **options) as tta:
            outputs, graphs = run(model, tta), get_graphs(tta)
            state = tta.state_dict()["body"]
            results.append((outputs, tta.metrics, dict(ttahooks.trees.tensors(state))))
        assert len(graphs) == 0
        assert replays is None or (graphs.replay_count > 0) == (cuda_graphs and replays)
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4, equal_nan=True)
    return results[1][0]


@contextmanager
def count_eager_passes(monkeypatch):
    """Count from outside the model, since a counter in it would itself keep it from being replayed."""
    calls, call = [], ttahooks.runtime.runner.Runner.call
    with monkeypatch.context() as patch:
        patch.setattr(ttahooks.runtime.runner.Runner, "call", lambda *a, **k: calls.append(None) or call(*a, **k))
        yield calls


@pytest.mark.parametrize("batch_size", [40, 4])
@pytest.mark.parametrize("name", ["lite", "auto", "tent", "cotta"])
def test_outputs_and_state_match_across_changes_of_domain(device, name, batch_size):
    batches = make_stream(device, batch_size)[:: 1 + (batch_size < 40)]
    recipe = recipe_named(name, **({} if name in ("lite", "auto") else {"optimizer": sgd}))
    assert_matches_eager(lambda: trained().to(device), recipe, lambda model, _: predict(model, batches), keep=True)


@pytest.mark.parametrize("name", sorted({*ttahooks.Recipe.names()} - {"source", "lite", "auto", "tent", "cotta"}))
def test_every_other_recipe_matches(device, name):
    batches = [batch.to(device) for batch in noisy_batches(7, 2 if name == "memo" else 40)]
    assert_matches_eager(lambda: trained().to(device), recipe_named(name), lambda model, _: predict(model, batches))


@pytest.mark.parametrize("name", ["auto", "cotta"])
@pytest.mark.parametrize("build", [lambda: trained(norm=group_norm), segmenter], ids=["group_norm", "dense"])
def test_other_models_match(device, build, name):
    batches, recipe = make_shifted_batches(device, 10), recipe_named(name, optimizer=sgd)
    assert_matches_eager(lambda: build().to(device), recipe, lambda m, _: predict(m, batches), output="logits")


@pytest.mark.parametrize("name", ["lite", "auto", "tent", "cotta"])
def test_a_steady_call_runs_no_eager_pass(device, name, monkeypatch):
    model, batches = trained().to(device), make_shifted_batches(device, 1) * 4
    with ttahooks.adapt(model, recipe_named(name), cuda_graphs=True):
        predict(model, make_shifted_batches(device) + batches * 3)
        counts = []
        for batch in batches:
            with count_eager_passes(monkeypatch) as calls:
                model(batch)
            counts.append(len(calls))
    assert sorted(counts)[2] == 0, counts


@pytest.mark.parametrize(
    "mode", [torch.inference_mode, lambda: torch.autocast("cuda" if torch.cuda.is_available() else "cpu")]
)
@pytest.mark.parametrize("name", ["lite", "cotta"])
def test_the_callers_modes_may_change_between_calls(device, name, mode):
    batches = make_shifted_batches(device)

    def run(model, _):
        with mode():
            first = predict(model, [batch.clone() for batch in batches[:12]]).float()
        return torch.cat([first, predict(model, batches[12:])])

    assert_matches_eager(lambda: trained().to(device), recipe_named(name), run)


def test_outputs_never_alias_a_graphs_buffers_or_each_other(device):
    model = ForwardWrapper(
        lambda net, x: {"features": (features := net[:5](x)), "sizes": [1, 2], "mean": features.mean(1)}
    )
    with ttahooks.adapt(model.to(device), "bn", output="other", cuda_graphs=True) as tta:
        outputs = [model(batch) for batch in make_shifted_batches(device, 8)]
        assert get_graphs(tta).replay_count
        outputs[-1]["sizes"].append(3)
        assert model(make_shifted_batches(device, 1)[0])["sizes"] == [1, 2]
    assert len({output["features"].untyped_storage().data_ptr() for output in outputs}) == 8


class Configurable(nn.Module):
    class_scale = 1.0

    def __init__(self):
        super().__init__()
        self.net, self.scale, self.options, self.host_scale = trained(), 1.0, {"scale": 1.0}, torch.ones(())
        self.closure = closure = [1.0]
        self.scale_output = lambda logits: logits * closure[0]

    def forward(self, images, scale=1.0):
        logits = self.net(images - images.new_tensor([0.0, 0.01, 0.02]).view(3, 1, 1)) * self.host_scale
        return self.scale_output(
            logits * (scale * self.scale * self.options["scale"] * self.class_scale * GLOBAL_SCALE)
        )


CHANGES = {
    "attribute": lambda model, patch: setattr(model, "scale", 2.0),
    "container": lambda model, patch: model.options.update(scale=2.0),
    "closure": lambda model, patch: model.closure.insert(0, 2.0),
    "host tensor": lambda model, patch: model.host_scale.fill_(2.0),
    "class attribute": lambda model, patch: patch.setattr(Configurable, "class_scale", 2.0),
    "global": lambda model, patch: patch.setitem(globals(), "GLOBAL_SCALE", 2.0),
    "hook": lambda model, patch: model.net[-1].register_forward_hook(lambda _, __, output: 2 * output),
    "weight in place": lambda model, patch: model.net[-1].weight.detach().mul_(2),
    "weight replaced": lambda model, patch: setattr(model.net[-1].weight, "data", 2 * model.net[-1].weight.data),
    "weight replaced by its copy": lambda model, patch: setattr(
        model.net[-1].weight, "data", model.net[-1].weight.data.clone()
    ),
    "layer": lambda model, patch: model.net.append(nn.Tanh()),
    "argument": lambda model, patch: 2.0,
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_the_model_takes_effect_in_the_next_call(device, change, monkeypatch):
    batches = make_shifted_batches(device)

    def run(model, tta):
        first = predict(model, batches[:14])
        with monkeypatch.context() as patch:
            result = CHANGES[change](model, patch)
            return torch.cat(
                [first, *(model(x, scale=result) if change == "argument" else model(x) for x in batches[:8])]
            )

    assert_matches_eager(lambda: Configurable().to(device), "lite", run, replays=None, output="logits")


def test_a_model_that_builds_constants_is_replayed(device, monkeypatch):
    model, batches = Configurable().to(device), make_shifted_batches(device, 8)
    with ttahooks.adapt(model, "bn", guard=False, cuda_graphs=True):
        predict(model, batches)
        with count_eager_passes(monkeypatch) as calls:
            model(batches[0])
    assert not calls


def wait_for_event(net, images):
    """No audit sees this wait, so the capture itself fails."""
    if images.is_cuda:
        torch.cuda.current_stream().record_event().synchronize()
    return net(images)


UNCAPTURABLE = {
    "branch": lambda net, x: net(x) * (2 if x[0, 0, 5, 5] > 0.4 else 1),
    "mask": lambda net, x: net(x) + x[x > 0.5].mean(),
    "host copy": lambda net, x: net(x) + x.mean().cpu().to(x.device),
    "draws": lambda net, x: net(x + 0.01 * torch.randn_like(x)),
    "event": wait_for_event,
}


@pytest.mark.parametrize("kind", UNCAPTURABLE)
@pytest.mark.parametrize("name", ["lite", "tent"])
def test_a_model_that_cannot_be_captured_runs_eagerly(device, name, kind):
    batches = make_shifted_batches(device, 12)
    assert_matches_eager(
        lambda: ForwardWrapper(UNCAPTURABLE[kind]).to(device), name, lambda model, _: predict(model, batches)
    )
    assert torch.rand(2, device=device).isfinite().all()


def test_a_value_that_no_fingerprint_shows_is_caught_by_verification(device):
    graphs, scales = cache.GraphCache(backend.create_backend(torch.empty(0, device=device).device)), [1.0]
    for index in range(8):
        scales[0], tensor = float(index), torch.ones(3, device=device)
        graphs.begin_call([tensor], None)
        assert graphs.run("key", lambda x: x * scales[0], [tensor]).tolist() == [index] * 3
        graphs.end_call()
    assert graphs.replay_count == 0


def test_the_callers_hooks_see_every_call(device):
    model, sizes = trained().to(device), []
    with ttahooks.adapt(model, "lite", cuda_graphs=True):
        predict(model, make_shifted_batches(device))
        model[1].register_forward_hook(lambda _, __, output: sizes.append(len(output)))
        predict(model, make_shifted_batches(device, 6))
    assert sizes == [40] * 6


@pytest.mark.parametrize("name", ["lite", "cotta"])
def test_changing_shapes_bad_rows_pauses_and_streams(device, name):
    batches = make_shifted_batches(device)
    invalid = batches[0].clone().index_fill_(0, torch.tensor([3], device=device), torch.nan)

    def run(model, tta):
        outputs = [predict(model, [*batches[:12], batches[0][:33], invalid, batches[1]])]
        with tta.paused():
            outputs.append(predict(model, batches[:5]))
        for batch in batches[:7]:
            for key, scale in (("door", 1), ("yard", 0.5)):
                with tta.stream(key):
                    outputs.append(model(scale * batch))
        tta.reset()
        return torch.cat([*outputs, predict(model, batches[:6])])

    assert_matches_eager(lambda: trained().to(device), recipe_named(name), run)


@pytest.mark.parametrize("name", ["lite", "cotta"])
def test_saved_state_resumes_exactly(device, name):
    model, batches = trained().to(device), make_shifted_batches(device)
    before = fingerprint(model)
    with ttahooks.adapt(model, recipe_named(name), cuda_graphs=True) as tta:
        predict(model, batches[:12])
        state, expected = tta.state_dict(), predict(model, batches)
        tta.load_state_dict(state)
        assert torch.equal(predict(model, batches), expected)
    assert fingerprint(model) == before


def test_nothing_is_captured_while_another_thread_runs(device):
    model, batches = trained().to(device), make_shifted_batches(device, 8)
    with ttahooks.adapt(model, "bn", cuda_graphs=True) as tta, ThreadPoolExecutor(1) as pool:
        assert pool.submit(threading.get_ident).result() != threading.get_ident()
        predict(model, batches)
        assert tta.steps == 8 and len(get_graphs(tta)) == 0


class GradientPenalty(ttahooks.Piece):
    requires, provides = ("optimizer",), ("loss",)

    def loss(self, step):
        parameters = list(self.context.weights.trained.values())
        gradients = torch.autograd.grad(step.logits.square().mean(), parameters, create_graph=True)
        return 1e-3 * sum(gradient.square().sum() for gradient in gradients)


def test_a_loss_may_differentiate_twice(device):
    batches, recipe = make_shifted_batches(device, 8), ttahooks.Recipe("tent", optimizer=sgd).plus(GradientPenalty())
    assert_matches_eager(lambda: trained().to(device), recipe, lambda model, _: predict(model, batches))


def test_activation_checkpointing_matches(device):
    def forward(net, images):
        return net[2:](checkpoint(net[:2], images, use_reentrant=False, preserve_rng_state=False))

    batches = make_shifted_batches(device, 8)
    assert_matches_eager(
        lambda: ForwardWrapper(forward).to(device), "tent", lambda m, _: predict(m, batches), optimizer=sgd
    )


class CountingStats(ttahooks.BatchStats):
    def normalize(self, step, site):
        site.share = self.context.steps % 2


def test_an_overridden_normalize_is_not_replayed(device):
    batches = make_shifted_batches(device, 10)
    assert_matches_eager(lambda: trained().to(device), [CountingStats()], lambda model, _: predict(model, batches))


def test_lack_of_memory_turns_graphs_off(device, monkeypatch):
    batches = make_shifted_batches(device, 12)

    def run(model, tta):
        first, graphs = predict(model, batches[:8]), get_graphs(tta)
        with monkeypatch.context() as patch:
            if graphs.backend:
                patch.setattr(graphs.backend, "has_free_memory", lambda: False)
            last = predict(model, [batch[:33] for batch in batches])
        assert len(graphs) == 0
        return torch.cat([first, last])

    assert_matches_eager(lambda: trained().to(device), "tent", run)


class NeedsTheGraphsMemory(ttahooks.Piece):
    def begin(self, step):
        if self.context.steps == 8 and len(self.context.graphs):
            raise torch.OutOfMemoryError


def test_a_call_that_runs_out_of_memory_is_repeated_without_graphs(device):
    batches, recipe = make_shifted_batches(device, 12), ttahooks.Recipe("tent").plus(NeedsTheGraphsMemory())
    assert_matches_eager(lambda: trained().to(device), recipe, lambda model, _: predict(model, batches))


@needs_gpu
def test_calls_on_alternating_cuda_streams():
    batches, streams = make_shifted_batches("cuda") * 2, [torch.cuda.Stream(), torch.cuda.Stream()]

    def run(model, _):
        outputs = []
        for index, batch in enumerate(batches):
            streams[index % 2].wait_stream(streams[1 - index % 2] if index else torch.cuda.current_stream())
            with torch.cuda.stream(streams[index % 2]):
                outputs.append(model(batch))
        torch.cuda.synchronize()
        return torch.cat(outputs)

    assert_matches_eager(lambda: trained().cuda(), "lite", run)


@needs_gpu
def test_leaving_the_block_frees_the_graphs_memory():
    def measure_reserved_bytes():
        model = trained().cuda()
        with ttahooks.adapt(model, recipe_named("cotta"), cuda_graphs=True):
            predict(model, make_shifted_batches("cuda"))
        del model
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved()

    sizes = [measure_reserved_bytes() for _ in range(4)]
    assert sizes[-1] <= sizes[1]
