"""Two real processes on loopback. ranks.py runs the scenarios, and these tests read what each rank ended with."""

import subprocess
from pathlib import Path

import pytest
import torch

from helpers import (
    DISTRIBUTED_LEARNERS,
    TWO_RANKS,
    adapted,
    build_learner,
    digits,
    error,
    group_norm,
    noisy_batches,
    predict,
    sgd,
    trained,
    weights,
)


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    subprocess.run([*TWO_RANKS, Path(__file__).with_name("ranks.py"), folder], check=True, timeout=400)
    return lambda name: [torch.load(path) for path in sorted(folder.glob(f"{name}-[01]"))]


@pytest.mark.parametrize("scenario", [*DISTRIBUTED_LEARNERS, "ddp", "idle rank", "bad rank", "resets", "collapse"])
def test_ranks_end_with_the_same_changed_weights(outcome, scenario):
    first, second = outcome(scenario)
    assert torch.equal(first, second) and first.isfinite().all()
    assert not torch.equal(first, weights(build_learner(scenario)))


def test_tent_equals_one_process_on_the_joined_batch(outcome):
    model = trained(norm=group_norm)
    expected = adapted(model, "tent", noisy_batches(), optimizer=sgd, keep=True, guard=False)
    for rank, (logits, kept) in enumerate(outcome("halves")):
        torch.testing.assert_close(logits, expected[rank::2], atol=1e-4, rtol=0)
        torch.testing.assert_close(kept, weights(model), atol=1e-6, rtol=0)


def test_evaluate_sums_over_ranks(outcome):
    first, second = outcome("report")
    assert first == second
    assert first[0] == pytest.approx(
        (error(predict(trained(), noisy_batches()), digits()[1][1000:1160]), 160), abs=1e-4
    )


def test_a_rank_without_batches_gets_the_same_report(outcome):
    first, second = outcome("report without batches")
    assert first == second and first[0] == (*outcome("report")[0][0], 160)


@pytest.mark.parametrize("scenario", ["exception after 0", "exception after 2", "death"])
def test_when_a_rank_fails_the_others_get_an_error_and_their_model(outcome, scenario):
    (kind, kept), *failed = outcome(scenario)
    assert kind == "AdaptationError" and torch.equal(kept, weights(trained()))
    assert [kind for kind, _ in failed] == ([] if scenario == "death" else ["ZeroDivisionError"])


@pytest.mark.parametrize(
    ("scenario", "message"),
    [("unshared ddp", "pass distributed=True"), ("sharded", "sharded model"), ("other weights", "same checkpoint")],
)
def test_mistakes(outcome, scenario, message):
    assert [message in text for text in outcome(scenario)] == [True, True]
