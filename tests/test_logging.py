"""Metrics sent to a function, and to a real offline wandb run."""

import json
import struct

import pytest
import wandb
from wandb.proto.wandb_internal_pb2 import Record

import ttahooks

from helpers import adapted, noisy_batches, predict, recipe_named, student, trained, weights


def test_log_reports_the_distance_from_the_source():
    model, rows = trained(), []
    with ttahooks.adapt(model, recipe_named("cotta").plus(ttahooks.Log(rows.append, every=2))) as tta:
        predict(model, noisy_batches())
        assert rows[-1]["distance"] == pytest.approx((student(tta) - weights(model)).norm().item(), rel=1e-4)
    assert [row["step"] for row in rows] == [2, 4]
    assert {"loss", "confidence", "gate", "health/gain", "health/drift", "health/changed"} <= rows[0].keys()


@pytest.fixture
def run(offline_wandb, tmp_path):
    with wandb.init(mode="offline", dir=tmp_path) as run:
        yield run


def history(run, folder):
    """The rows in the run's file: LevelDB's log format, of which these few records fill less than one block."""
    run.finish()
    data, place, rows = next(folder.glob("wandb/offline*/*.wandb")).read_bytes(), 7, []
    while place < len(data):
        _, length, _ = struct.unpack_from("<IHB", data, place)
        items = Record.FromString(data[place + 7 : place + 7 + length]).history.item
        rows += (
            [{item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}] if items else []
        )
        place += 7 + length
    return rows


def test_the_callers_steps_and_metrics_are_unharmed(run, tmp_path):
    model = trained()
    with ttahooks.adapt(model, recipe_named("cotta").plus(ttahooks.WandbLog(run))):
        for step in range(3):
            predict(model, noisy_batches(2))
            run.log({"mine": 10 * step}, step=step, commit=True)
    assert wandb.run is run
    rows = history(run, tmp_path)
    assert [(row["_step"], row["mine"], row["tta/step"]) for row in rows[:3]] == [(0, 0, 2), (1, 10, 4), (2, 20, 6)]
    assert {"tta/loss", "tta/confidence", "tta/gate", "tta/distance"} <= rows[0].keys()
    assert rows[3]["tta/history.nrows"] == 6


def test_commit_writes_a_row_per_call(run, tmp_path):
    adapted(trained(), recipe_named("tent").plus(ttahooks.WandbLog(run, commit=True)), noisy_batches())
    assert [row["tta/step"] for row in history(run, tmp_path)] == [1, 2, 3, 4]


def test_the_history_of_an_endless_stream_is_bounded(run, tmp_path, monkeypatch):
    monkeypatch.setattr("ttahooks.pieces.logging._MOST_ROWS", 4)
    adapted(trained(), recipe_named("bn").plus(ttahooks.WandbLog(run)), noisy_batches(12))
    assert history(run, tmp_path)[-1]["tta/history.nrows"] <= 4


def test_the_history_has_every_stream_even_a_dropped_one(run, tmp_path):
    model = trained()
    with ttahooks.adapt(model, recipe_named("auto").plus(ttahooks.WandbLog(run))) as tta:
        for key, batch_count in (("door/*", 3), (7, 2)):
            with tta.stream(key):
                predict(model, noisy_batches(batch_count))
        tta.drop(7)
    (row,) = history(run, tmp_path)
    assert (row["tta/door__/step"], row["tta/7/step"], row["tta/history.nrows"]) == (3, 2, 5)


def test_the_history_survives_a_cast(run, tmp_path):
    model, batch = trained(), noisy_batches()[0]
    with ttahooks.adapt(model, recipe_named("tent").plus(ttahooks.WandbLog(run))):
        model(batch)
        model.double()(batch.double())
    assert history(run, tmp_path)[-1]["tta/history.nrows"] == 2


def test_the_run_may_be_finished_inside_the_block(run, tmp_path):
    model = trained()
    with ttahooks.adapt(model, recipe_named("tent").plus(ttahooks.WandbLog(run))) as tta:
        model(noisy_batches()[0])
        run.log({"mine": 1})
        assert history(run, tmp_path)[0]["tta/step"] == 1
        model(noisy_batches()[0])
    assert tta.steps == 2
