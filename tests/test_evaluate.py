"""`evaluate`, its protocols and its report."""

import csv
import json

import pytest
import torch
import torchmetrics
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import ttahooks
from ttahooks import AdaptationError

from helpers import adapted, digits, error, fingerprint, noisy_batches, trained


@pytest.fixture
def stream():
    images, labels = (part[1000:1120] for part in digits())
    return {"noisy": (torch.cat(noisy_batches(3)), labels), "faded": (0.3 * images + 0.3, labels)}


def test_errors_are_those_of_a_hand_written_loop(stream):
    model = trained().train()
    before = fingerprint(model)
    recipes = {"source": "source", "tent": {"recipe": "tent", "lr": 0.05}}
    report = ttahooks.evaluate(model, recipes, stream, rounds=2, batch_size=40)
    assert fingerprint(model) == before
    logits = adapted(model, "tent", 2 * [batch for images, _ in stream.values() for batch in images.split(40)], lr=0.05)
    expected = [error(part, stream["noisy"][1]) for part in logits.split(120)]
    results = [result for result in report.results if result.recipe == "tent"]
    assert [result.value for result in results] == pytest.approx(expected, abs=1e-4)
    assert [(r.round, r.domain, r.images) for r in results] == [(n, name, 120) for n in (1, 2) for name in stream]
    assert report.mean("tent", round=2) == pytest.approx(sum(expected[2:]) / 2, abs=1e-4)
    assert all(result.ms_per_image > 0 for result in results)


def test_reset_at_domain_boundaries(stream):
    recipes = {"online": ttahooks.Recipe("tent", lr=0.2)}
    both = ttahooks.evaluate(trained(), recipes, stream, reset=["online"])
    assert both.results[1].value == ttahooks.evaluate(trained(), recipes, {"faded": stream["faded"]}).mean("online")


def test_datasets_loaders_and_generators_score_alike(stream):
    dataset = TensorDataset(*stream["noisy"])
    forms = [stream["noisy"], dataset, DataLoader(dataset, 50), iter(DataLoader(dataset, 50))]
    assert len({ttahooks.evaluate(trained(), "bn", {"noisy": form}).mean("bn") for form in forms}) == 1


def test_miou_comes_from_one_confusion_matrix_without_ignored_pixels():
    truth = torch.tensor([[[0, 0, 1], [1, 255, 2]], [[0, 2, 2], [255, 2, 2]]])
    guess = torch.tensor([[[0, 1, 1], [1, 3, 0]], [[0, 2, 2], [1, 2, 1]]])
    logits = nn.functional.one_hot(guess, 4).permute(0, 3, 1, 2).float()
    report = ttahooks.evaluate(nn.Identity(), "source", {"frames": (logits, truth)}, batch_size=1)
    # Rows of the matrix: [2, 1, 0], [0, 2, 0] and [1, 1, 3]. Class 3 occurs in no scored pixel.
    assert report.results[0].metric == "mIoU"
    assert report.mean("source") == pytest.approx(100 * (2 / 4 + 2 / 4 + 3 / 5) / 3)


def test_miou_on_camvid_is_the_reference_scorers(fixtures):
    model, (images, labels) = fixtures.CityscapesESPNet(), (part[::25] for part in fixtures.camvid("day"))
    options = {"class_map": fixtures.CITYSCAPES_TO_CAMVID, "ignore_index": fixtures.CAMVID_VOID}
    report = ttahooks.evaluate(model, "source", {"day": (images, labels)}, **options)
    assert report.mean("source") == pytest.approx(fixtures.camvid_miou(model(images).argmax(1), labels), abs=0.01)


@pytest.mark.parametrize("failure", [KeyboardInterrupt, OSError])
def test_an_interrupted_run_keeps_its_finished_domains(stream, tmp_path, failure):
    def failing():
        yield stream["faded"]
        raise failure

    model, path = trained(), tmp_path / "report.json"
    before = fingerprint(model)
    try:
        report = ttahooks.evaluate(model, "tent", {"noisy": stream["noisy"], "faded": failing()}, save=path)
    except OSError as caught:
        report = caught.report
    assert [result.domain for result in report.results] == ["noisy"] and "interrupted" in str(report)
    assert [result["domain"] for result in json.loads(path.read_text())["results"]] == ["noisy"]
    assert fingerprint(model) == before


def test_report_as_table_file_and_plot(stream, tmp_path):
    report = ttahooks.evaluate(trained(), ["source", "bn"], stream, save=tmp_path / "new" / "report.csv")
    values = [result.value for result in report.results]
    with (tmp_path / "new" / "report.csv").open() as file:
        assert [float(row["value"]) for row in csv.DictReader(file)] == values
    assert str(report).splitlines()[3].split() == ["faded", f"{values[1]:.1f}", f"{values[3]:.1f}"]
    assert [table.count("<tr>") for table in report._repr_html_().split("</table>")] == [5, 8, 0]
    lines = report.plot(tmp_path / "plot.png").axes[0].lines
    assert [list(line.get_ydata()) for line in lines] == [values[:2], values[2:]]
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_protocols(stream):
    for _, data in ttahooks.class_sorted(ttahooks.first(stream, 30)):
        assert [int(label) for _, label in data] == sorted(stream["noisy"][1][:30].tolist())
    names = [name for name, _ in ttahooks.gradual(lambda severity: stream)]
    assert names == [f"noisy/{level}" for level in "54321"] + [f"faded/{level}" for level in "123454321"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda images, labels: {"recipes": ["source", "tnet"]}, "Unknown recipe"),
        (lambda images, labels: {"stream": {}}, "empty"),
        (lambda images, labels: {"stream": [(images, labels)]}, "named domains"),
        (lambda images, labels: {"stream": {"a": [images]}}, "no labels"),
        (lambda images, labels: {"stream": {"a": (images, labels[:5])}}, "120 images and 5 labels"),
        (lambda images, labels: {"stream": {"a": (images, labels + 10)}}, "class_map="),
        (lambda images, labels: {"stream": {"a": (images[:0], labels[:0])}}, "no samples"),
        (lambda images, labels: {"stream": {"a": iter([(images, labels)])}, "rounds": 2}, "only once"),
        (lambda images, labels: {"save": "report.xlsx"}, "'.csv'"),
        (lambda images, labels: {"keep": True}, "drop keep=True"),
    ],
)
def test_mistakes(stream, change, message):
    with pytest.raises(AdaptationError, match=message):
        ttahooks.evaluate(trained(), **{"recipes": "bn", "stream": stream} | change(*stream["noisy"]))


class Constant(nn.Module):
    """Predicts class 0."""

    def __init__(self, dense):
        super().__init__()
        self.dense = dense

    def forward(self, images):
        logits = torch.tensor([1.0, 0, 0, 0]).expand(len(images), 4)
        return logits[..., None, None].expand(-1, -1, 2, 2) if self.dense else logits


@pytest.mark.parametrize("form", ["shuffled", "sorted", "frames", "loader"])
def test_each_seed_has_its_own_order_where_order_is_free(form):
    images, labels, orders = torch.arange(1.0, 25).view(24, 1, 1, 1).expand(-1, 1, 2, 2) + 99, torch.arange(24) % 4, []
    data = {
        "shuffled": (images, labels),
        "sorted": ttahooks.class_sorted({"a": (images, labels)})[0][1],
        "frames": (images, labels.view(24, 1, 1).expand(-1, 2, 2)),
        "loader": DataLoader(TensorDataset(images, labels), 24),
    }[form]

    def predict(model, batch):
        orders.append((batch[:, 0, 0, 0] - 100).long().tolist())
        return model(batch)

    report = ttahooks.evaluate(Constant(form == "frames"), "source", {"a": data}, seeds=3, predict=predict)
    assert [result.seed for result in report.results] == [0, 1, 2]
    assert all(sorted(order) == list(range(24)) for order in orders)
    assert len(set(map(tuple, orders))) == (3 if form in ("shuffled", "sorted") else 1)
    assert form != "sorted" or all(labels[order].diff().min() == 0 for order in orders)


def test_the_protocol_and_the_spread_are_reported(stream, tmp_path):
    recipes = {"online": {"recipe": "tent", "guard": False}, "bn": "bn"}
    report = ttahooks.evaluate(trained(), recipes, stream, seeds=[4, 7], reset="online", save=tmp_path / "a.json")
    values = torch.tensor([r.value for r in report.results if (r.recipe, r.domain) == ("bn", "noisy")])
    assert f"{values.mean():.1f} ± {values.std():.1f}" in str(report)
    assert str(report).endswith(
        "Images a domain: 120. Batch size: 50. Seeds: 4, 7. Resets: at each domain for online. Guard: off for online."
    )
    first = json.loads((tmp_path / "a.json").read_text())["results"][0]
    assert [first[key] for key in ("seed", "batch_size", "reset", "guard", "images")] == [4, 50, True, False, 120]


def test_large_frames_get_small_batches():
    frames = torch.rand(1, 3, 540, 960).expand(6, -1, -1, -1), torch.zeros(6, 540, 960, dtype=torch.long)
    assert ttahooks.evaluate(nn.Identity(), "source", {"a": frames}).results[0].batch_size == 4


def test_names_stay_text(stream, tmp_path):
    names = ["=1+1", "-10C", "007", "a|b", "<i>$x^$", "café"]
    report = ttahooks.evaluate(
        trained(), {"_x": "source"}, dict.fromkeys(names, stream["noisy"]), save=tmp_path / "a.csv"
    )
    with (tmp_path / "a.csv").open(encoding="utf-8-sig") as file:
        assert [row["domain"] for row in csv.DictReader(file)] == ["'=1+1", "'-10C", *names[2:]]
    assert "007" in str(report) and r"a\|b" in report.table("pipe") and "<i>" not in report._repr_html_()
    assert [text.get_text() for text in report.plot(tmp_path / "a.png").legends[0].get_texts()] == ["_x"]


@pytest.mark.parametrize("metric", [nn.functional.l1_loss, torchmetrics.MeanAbsoluteError()])
def test_a_metric_of_the_callers(metric):
    model, inputs, targets = nn.Linear(3, 2), torch.rand(70, 3), torch.rand(70, 2)
    report = ttahooks.evaluate(model, "source", {"a": (inputs, targets), "b": (inputs, -targets)}, metric=metric)
    expected = [(model(inputs) - sign * targets).abs().mean().item() for sign in (1, -1)]
    assert [result.value for result in report.results] == pytest.approx(expected, rel=1e-5)
    with pytest.raises(AdaptationError, match="metric="):
        ttahooks.evaluate(model, "source", {"a": (inputs, targets)})


def test_deterministic_mode_does_not_square_the_classes():
    frames = torch.rand(1, 150, 128, 128), torch.randint(150, (1, 128, 128))
    torch.use_deterministic_algorithms(True)
    try:
        with torch.profiler.profile(profile_memory=True) as profile:
            ttahooks.evaluate(nn.Identity(), "source", {"a": frames})
        assert torch.are_deterministic_algorithms_enabled()
    finally:
        torch.use_deterministic_algorithms(False)
    assert max(event.self_cpu_memory_usage for event in profile.events()) < 4 * frames[0].nbytes
