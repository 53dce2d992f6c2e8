"""Reports against the source."""

import json

import numpy as np
import pytest
import torch
from scipy import stats
from sklearn.metrics import recall_score
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.functional.classification import multiclass_calibration_error

import ttahooks
from ttahooks import AdaptationError

from helpers import adapted, pictures, segmenter, shifted, trained

BARE_BN = {"recipe": "bn", "guard": False}


def run_evaluation(recipes, stream=None, model=None, **options):
    return ttahooks.evaluate(model or trained(), recipes, stream or {"faded": shifted()}, progress=False, **options)


@torch.no_grad()
def test_the_comparison_matches_independent_references(tmp_path):
    images, labels = shifted()
    report = run_evaluation({"bn": BARE_BN | {"batch_size": 4}, "plain": "source"}, save=tmp_path / "report.json")
    logits, source = adapted(trained(), "bn", images.split(4), guard=False), trained()(images)
    differences = (logits.argmax(1) == labels).double() - (source.argmax(1) == labels).double()
    recalls = 100 * np.subtract(*(recall_score(labels, each.argmax(1), average=None) for each in (logits, source)))
    found = report.compare("bn")
    assert [each.batch_size for each in report.results] == [4, 50]
    assert (found.fixed, found.broken) == ((differences > 0).sum(), (differences < 0).sum()) and found.broken > 0
    assert found.gain_interval == pytest.approx(
        stats.norm.interval(0.9, 100 * differences.mean(), 100 * stats.sem(differences)), abs=0.01
    )
    assert (found.worst_class, found.worst_class_gain) == (recalls.argmin(), pytest.approx(recalls.min()))
    assert found.calibration_error == pytest.approx(
        100 * multiclass_calibration_error(logits, labels, 10).item(), abs=0.01
    )
    assert 0 < found.latency_ms[0] <= found.latency_ms[1] <= found.latency_ms[2]
    assert f"{found.broken}" in next(line for line in repr(report).splitlines() if line.startswith("broken"))
    assert json.loads((tmp_path / "report.json").read_text())["comparisons"][0]["fixed"] == found.fixed


def test_repeating_the_samples_does_not_narrow_the_interval():
    once, twice = (
        run_evaluation({"source": "source", "bn": BARE_BN}, rounds=rounds).compare("bn") for rounds in (1, 2)
    )
    assert twice.gain_interval == pytest.approx(once.gain_interval) and twice.fixed == 2 * once.fixed


def test_a_loader_that_shuffles_gives_no_pairs():
    report = run_evaluation(["source", "lite"], {"faded": DataLoader(TensorDataset(*shifted()), 40, shuffle=True)})
    found = report.compare("lite")
    assert found.fixed is found.broken is None and found.gain == pytest.approx(
        report.mean("source") - report.mean("lite")
    )


def test_without_the_source_only_calibration_and_latency_are_known():
    report = run_evaluation(["lite"])
    assert report.compare("lite").gain is None and "calibration" in repr(report) and "broken" not in repr(report)
    with pytest.raises(AdaptationError, match="'source'"):
        report.plot_gain()


def test_several_metrics_and_maps():
    model, images = segmenter(), pictures(6)
    stream, metrics = (
        {"frames": (images, model(images).argmax(1))},
        [lambda z, y: z.mean(), "mIoU", "error", lambda z, y: y.max()],
    )
    report = run_evaluation({"source": "source", "bn": BARE_BN}, stream, model, metric=metrics)
    assert [each.metric for each in report.results[:4]] == ["score", "mIoU", "error", "score #4"]
    assert report.mean("source", metric="mIoU") == 100
    found = report.compare("bn")
    assert (found.fixed, found.broken, found.gain) == (
        0,
        6,
        pytest.approx(-report.mean("bn", metric="error"), abs=1e-3),
    )


def test_the_plots_show_the_gain_over_time_and_by_class(tmp_path):
    report = run_evaluation({"source": "source", "$a<b|": "lite"})
    (line, _), bars = (
        report.plot_gain(tmp_path / "time.png").axes[0].lines,
        report.plot_class_gain(tmp_path / "class.png").axes[0].patches,
    )
    found = report.compare("$a<b|")
    assert line.get_ydata().mean() == pytest.approx(found.gain) and (np.diff(line.get_xdata()) > 0).all()
    assert len(bars) == 10 and bars[0].get_height() == pytest.approx(found.worst_class_gain)
    assert "$a&lt;b|" in report._repr_html_() and "a<b" not in report._repr_html_()
