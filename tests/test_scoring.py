"""Scores with void labels, without ground truth, from any metric and across ranks, and reports that lose nothing."""

import json
import math
import pickle

import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from sklearn import metrics as sklearn_metrics
from torch import nn

import ttahooks
from ttahooks import AdaptationError, Recipe
from ttahooks.evaluation.metrics import copy_metric, merge_metrics

from helpers import digits, trained


def evaluate_logits(stream, **options):
    return ttahooks.evaluate(nn.Identity(), "source", stream, progress=False, **options)


def make_maps(classes, class_count=5):
    return F.one_hot(classes, class_count).movedim(-1, 1).float()


@pytest.mark.parametrize("ignored", [[0, 4, 255], {0, 4, 255}, torch.tensor([0, 4, 255])], ids=type)
@pytest.mark.parametrize("metric", ["mIoU", "Dice", "error"])
def test_several_void_labels(metric, ignored):
    predicted, labels = torch.randint(5, (2, 6, 8, 8))
    labels[:, 0] = 255
    is_scored = (labels > 0) & (labels < 4)
    pair = labels[is_scored], predicted[is_scored]
    expected = {
        "mIoU": sklearn_metrics.jaccard_score(*pair, labels=[1, 2, 3], average="macro"),
        "Dice": sklearn_metrics.f1_score(*pair, labels=[1, 2, 3], average="macro"),
        "error": sklearn_metrics.zero_one_loss(*pair),
    }[metric]
    report = evaluate_logits({"a": (make_maps(predicted), labels)}, metric=metric, ignore_index=ignored, batch_size=4)
    assert report.mean("source") == pytest.approx(100 * expected)


def test_labels_that_class_map_never_predicts_are_named():
    predicted = torch.randint(2, (2, 4, 4))
    labels = torch.tensor([3, 7])[predicted].index_fill(1, torch.tensor(0), 1)
    stream = {"street": (make_maps(predicted, 2), labels)}
    with pytest.warns(UserWarning, match=r"'street' has the labels \[1\].*ignore_index="):
        evaluate_logits(stream, class_map=[3, 7])
    assert evaluate_logits(stream, class_map=[3, 7], ignore_index=[0, 1]).mean("source") == 100


def test_a_domain_without_ground_truth_is_nan_and_left_out_of_the_mean(tmp_path):
    labels = torch.randint(5, (2, 4, 4))
    stream = {"void": (make_maps(labels), labels * 0 + 255), "labelled": (make_maps(labels), labels)}
    with pytest.warns(UserWarning, match="'void' has no ground truth"):
        report = evaluate_logits(stream, save=tmp_path / "report.json")
    assert math.isnan(report.results[0].value) and report.mean("source") == 100
    saved = json.loads((tmp_path / "report.json").read_text(), parse_constant=pytest.fail)
    assert [result["value"] for result in saved["results"]] == [None, 100]


def test_boxes_without_ground_truth():
    detection = {"boxes": torch.tensor([[0.0, 0, 4, 4]]), "scores": torch.ones(1), "labels": torch.tensor([1])}
    target = {"boxes": torch.zeros(0, 4), "labels": torch.zeros(0, dtype=torch.long)}
    with pytest.warns(UserWarning, match="no ground truth"):
        report = evaluate_logits({"a": [(torch.rand(1, 3, 4, 4), [target])]}, predict=lambda *_: [detection])
    assert math.isnan(report.mean("source"))


def build_collection():
    options = {"task": "multiclass", "num_classes": 5, "average": "macro"}
    return torchmetrics.MetricCollection(
        [torchmetrics.Precision(**options), torchmetrics.Recall(**options)], prefix="a/"
    )


def test_a_collection_gives_a_table_for_each_metric():
    logits, labels = torch.randn(90, 5), torch.randint(5, (90,))
    report = evaluate_logits({"a": (logits, labels), "b": (logits, labels)}, metric=build_collection())
    for name, score in (("Precision", sklearn_metrics.precision_score), ("Recall", sklearn_metrics.recall_score)):
        expected = score(labels, logits.argmax(1), average="macro")
        assert report.mean("source", metric=f"a/Multiclass{name}") == pytest.approx(expected)
        assert f"a/Multiclass{name}" in str(report) and f"{expected:.4g}" in str(report)
    assert len(report.plot().axes[0].lines[0].get_ydata()) == 2
    with pytest.raises(AdaptationError, match="one number"):
        evaluate_logits({"a": (logits, labels)}, metric=torchmetrics.ConfusionMatrix("multiclass", num_classes=5))


CLASSIFICATION = {"task": "multiclass", "num_classes": 5}
METRICS = {
    "sums": (lambda: torchmetrics.Accuracy(**CLASSIFICATION), False),
    "lists": (lambda: torchmetrics.AUROC(**CLASSIFICATION), False),
    "collection": (build_collection, False),
    "composition": (lambda: 1 - torchmetrics.Accuracy(**CLASSIFICATION), False),
    "wrapper": (
        lambda: torchmetrics.wrappers.ClasswiseWrapper(torchmetrics.F1Score(**CLASSIFICATION, average=None)),
        False,
    ),
    "stacked states": (torchmetrics.PearsonCorrCoef, True),
    "ranks": (torchmetrics.SpearmanCorrCoef, True),
    "regression sums": (torchmetrics.R2Score, True),
}


@pytest.mark.parametrize("name", METRICS)
def test_shards_merge_to_the_value_of_the_whole(name):
    build, is_regression = METRICS[name]
    outputs, labels = torch.randn(2, 90) if is_regression else (torch.randn(90, 5), torch.randint(5, (90,)))
    whole, shards = build(), [copy_metric(build()) for _ in range(3)]
    whole.update(outputs, labels)
    for shard, rows in zip(shards, torch.arange(90).split([10, 30, 50]), strict=True):
        for batch in rows.chunk(2):
            shard.update(outputs[batch], labels[batch])
    torch.testing.assert_close(merge_metrics(pickle.loads(pickle.dumps(shards))).compute(), whole.compute())


@pytest.mark.parametrize("container", [list, iter])
def test_recipes_that_print_alike_all_run(container):
    recipes = [Recipe([ttahooks.BatchStats(), ttahooks.Piece()]) for _ in range(2)] + ["bn", "bn"]
    report = ttahooks.evaluate(trained(), container(recipes), {"a": tuple(part[:20] for part in digits())})
    assert len({result.recipe for result in report.results}) == 3


@pytest.mark.parametrize("run_length", [3, 20])
def test_seeds_keep_labels_in_their_runs_and_the_protocol_says_so(run_length):
    labels, orders = torch.randint(5, (120 // run_length,)).repeat_interleave(run_length), []

    def predict(_, indices):
        orders.append(indices[:, 0].long())
        return torch.ones(len(indices), 5)

    report = evaluate_logits({"a": (torch.arange(120.0)[:, None], labels)}, seeds=2, predict=predict, batch_size=120)
    assert all(torch.equal(labels[order], labels) for order in orders) and not torch.equal(*orders)
    assert (
        "shuffled" in report.protocol and "shuffled" not in evaluate_logits({"a": (torch.eye(5), labels[:5])}).protocol
    )


def test_a_report_that_cannot_be_saved_is_not_lost(tmp_path):
    def generate_batches():
        (tmp_path / "results").rmdir()
        (tmp_path / "results").write_text("A file in the directory's place.")
        yield torch.eye(5), torch.arange(5)

    path = tmp_path / "results/report.csv"
    with pytest.warns(UserWarning, match=r"could not be written.*report.save"):
        report = evaluate_logits({"a": generate_batches(), "b": (torch.eye(5), torch.arange(5))}, save=path)
    assert [result.value for result in report.results] == [0, 0] and not report.interrupted
    with pytest.raises(AdaptationError, match="cannot be written"):
        evaluate_logits({"b": (torch.eye(5), torch.arange(5))}, save=path)


def test_home_directories_and_names_that_are_not_utf_8(tmp_path, monkeypatch):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    report = evaluate_logits({"n\udce9bel": (torch.eye(5), torch.arange(5))}, save="~/report.csv")
    report.plot("~/report.png")
    assert rb"n\udce9bel" in (tmp_path / "report.csv").read_bytes() and rb"n\udce9bel" in str(report).encode()
    assert (tmp_path / "report.png").is_file()
