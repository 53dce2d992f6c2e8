"""Streams and threads do not affect each other, the caller's buffers or the global random generators."""

import asyncio
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import kornia.augmentation as K
import numpy as np
import pytest
import torch
import torch.nn.functional as F

import ttahooks
from ttahooks import Recipe
from ttahooks.tools import borrowed_generators

from helpers import (
    ForwardWrapper,
    adapted,
    digits,
    noisy_batches,
    predict,
    recipe_named,
    shifted,
    state_of,
    trained,
    weights,
)


def run_in_thread(function, *args):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args).result()


def test_a_pause_holds_for_its_own_thread_or_task():
    model, batch = trained(), noisy_batches()[0]

    async def call_paused(has_called):
        with tta.paused():
            await has_called.wait()
            model(batch)

    async def call_beside_a_pause():
        task = asyncio.create_task(call_paused(has_called := asyncio.Event()))
        await asyncio.sleep(0)
        model(batch)
        has_called.set()
        await task

    with ttahooks.adapt(model) as tta:
        with tta.paused():
            run_in_thread(model, batch)
            run_in_thread(model._replicate_for_data_parallel(), batch)
        assert tta.steps == 1
        asyncio.run(call_beside_a_pause())
        assert tta.steps == 2


class KeepsTheBatch(ttahooks.Piece):
    def finish(self, step):
        self.state["images"] = step.raw.main


@pytest.mark.parametrize("name", ["auto", "tent", "rotta", "t3a"])
def test_no_state_aliases_the_callers_arguments_or_outputs(name):
    model, images, gains = (
        ForwardWrapper(lambda net, x, gains: net(x) * gains[0]),
        shifted(40)[0].clone(),
        [torch.ones(40, 1)],
    )
    with ttahooks.adapt(model, Recipe(name).plus(KeepsTheBatch()), output="logits") as tta:
        output = model(images, gains)
        expected = tta.health(), tta.metrics
        for tensor in (images, gains.pop(), output):
            tensor.zero_()
        assert (tta.health(), tta.metrics) == expected
        assert torch.equal(tta.state_dict()["body"]["pieces"]["KeepsTheBatch"]["images"], shifted(40)[0])


def draw_numbers():
    return random.random(), np.random.random(), torch.rand(1, dtype=torch.float64).item()


def seed_global_generators():
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)


@pytest.mark.parametrize("name", ["auto", "cotta", "eata", "memo"])
def test_another_thread_gets_the_global_generators_own_sequence(name):
    draws = []

    def forward(net, images):
        thread = threading.Thread(target=lambda: draws.append(draw_numbers()))
        thread.start()
        thread.join()
        return net(images) + 0.01 * torch.rand(10)

    options = {"cotta": {"augment": K.RandomAffine(10, p=1)}, "memo": {"augment": None}}.get(name, {})
    model, recipe, batches = ForwardWrapper(forward), recipe_named(name, **options), noisy_batches(2, 4)
    seed_global_generators()
    first = adapted(model, recipe, batches)
    seed_global_generators()
    assert len(draws) > 2 and draws == [draw_numbers() for _ in draws]
    assert torch.equal(adapted(model, recipe, batches), first)


def test_corrupted_leaves_the_global_generators_to_other_threads(monkeypatch):
    for module, name in ((np.random, "seed"), (np.random, "set_state"), (random, "seed"), (random, "setstate")):
        monkeypatch.delattr(module, name)
    data, before = (digits()[0][:2], digits()[1][:2]), np.random.get_state()[1].tolist()
    for domain in ttahooks.corrupted(data, corruptions=["gaussian_noise", "fog", "frost"]).values():
        assert torch.equal(domain[0][0], run_in_thread(domain.__getitem__, 0)[0])
    assert np.random.get_state()[1].tolist() == before


DRAWS = [
    lambda: torch.rand(5),
    lambda: torch.randn_like(torch.empty(5)),
    lambda: torch.randint(9, (5,)),
    lambda: torch.randint_like(torch.empty(5), 2, 9),
    lambda: torch.randperm(9),
    lambda: torch.empty(5).uniform_(2, 3),
    lambda: torch.normal(torch.zeros(5), 2.0),
    lambda: torch.bernoulli(torch.full((20,), 0.5)),
    lambda: torch.multinomial(torch.ones(9), 4),
    lambda: torch.poisson(torch.full((5,), 4.0)),
    lambda: torch.distributions.Beta(2.0, 3.0).sample((5,)),
    lambda: F.dropout2d(torch.ones(4, 5, 1, 1)),
    lambda: F.rrelu(-torch.ones(5), training=True),
    lambda: F.scaled_dot_product_attention(*torch.ones(3, 1, 2, 4, 4), dropout_p=0.5),
]


@pytest.mark.parametrize("draw", DRAWS)
def test_local_generators_draw_what_a_seeded_global_one_would(draw):
    torch.manual_seed(3)
    expected, state = draw(), torch.get_rng_state()
    with borrowed_generators(3, torch.device("cpu")):
        assert torch.equal(draw(), expected)
    assert torch.equal(torch.get_rng_state(), state)


def test_streams_lists_the_keys_and_logs_name_them():
    model, rows, batch = trained(), [], noisy_batches()[0]
    with ttahooks.adapt(model, Recipe("auto").plus(ttahooks.Log(rows.append))) as tta:
        model(batch)
        for key in ("door", 7, "yard"):
            with tta.stream(key):
                model(batch)
        tta.drop("yard")
        assert tta.streams == ["door", 7]
        tta.load_state_dict(tta.state_dict())
        with tta.stream(7):
            model(batch)
    assert [row.get("stream") for row in rows] == [None, "door", 7, "yard", 7]


@pytest.mark.filterwarnings("error")
def test_keep_takes_the_only_stream_or_says_how_to_choose():
    expected, batches = trained(), noisy_batches()
    adapted(expected, "tent", batches, keep=True)
    model = trained()
    with ttahooks.adapt(model, "tent", keep=True) as tta, tta.stream("yard"):
        predict(model, batches)
    assert torch.equal(weights(model), weights(expected))
    with pytest.warns(UserWarning, match=r"2 ran.*with tta.stream\(key\), tta"), tta, tta.stream("door"):
        model(batches[0])
    assert torch.equal(weights(model), weights(trained()))
    before = state_of(tta)
    with tta.stream("yard"), tta:
        pass
    assert torch.equal(weights(model), weights(expected)) and state_of(tta) == before
