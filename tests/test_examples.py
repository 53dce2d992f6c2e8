"""The example scripts, run small. test_packaging.py runs the quickstart."""

import json
import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import ttahooks

import supplement
from helpers import TWO_RANKS, classifier
from support import models

EXAMPLES = Path(__file__).parent.parent / "examples"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    def run(script, *arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", [script, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / script), run_name="__main__")
        return capsys.readouterr().out

    return run


def means(table):
    return [float(value) for value in re.search(r"^mean(.*)", table, re.MULTILINE)[1].split()]


@pytest.fixture
def cifar_c(tmp_path):
    """Arguments for a model file and a folder in the published layout."""
    np.save(tmp_path / "labels.npy", np.arange(40) % 8)
    np.save(tmp_path / "fog.npy", np.random.default_rng(0).integers(256, size=(40, 32, 32, 3), dtype=np.uint8))
    torch.save(classifier(), tmp_path / "model.pt")
    return "--model", "model.pt", "--data", tmp_path, "--domains", "fog"


def test_classification_with_a_pretrained_model(run, tmp_path):
    options = "--model", "timm/mobilenetv3_small_100.lamb_in1k", "--images", 32, "--domains", "clear", "fog"
    table = run("classification.py", *options, "--plot", "plot.png")
    source, _, auto = means(table)
    assert auto < source and "Model-labelled" in table
    assert re.search(r"^clear +0\.0", table, re.MULTILINE)
    assert (tmp_path / "plot.png").is_file()


def test_classification_of_a_folder(run, cifar_c, tmp_path):
    run("classification.py", *cifar_c, "--recipes", "auto", "--save", "report.json")
    (result,) = json.loads((tmp_path / "report.json").read_text())["results"]
    assert (result["domain"], result["images"]) == ("fog", 8)
    with pytest.raises(SystemExit, match=r"snow\.npy is missing"):
        run("classification.py", *cifar_c, "snow")


def test_segmentation(run, tmp_path):
    source, adapted = means(run("segmentation.py", "--images", 4))
    assert adapted > source + 5
    assert Image.open(tmp_path / "segmentation.png").width > 500


def test_detection(run, tmp_path):
    source, adapted = means(run("detection.py", "--images", 4, "--side", 160))
    assert adapted > source + 2
    assert Image.open(tmp_path / "detection.png").width > 500


def test_volumes(run, tmp_path):
    source, adapted = means(run("volumes.py", "--images", 3))
    assert adapted > source + 5
    assert Image.open(tmp_path / "volumes.png").width > 500


def test_segmentation_of_acdc_with_a_hugging_face_model(run, tmp_path):
    sizes = {"depths": [1] * 4, "hidden_sizes": [4] * 4, "num_attention_heads": [1] * 4, "decoder_hidden_size": 4}
    config = transformers.SegformerConfig(num_labels=19, sr_ratios=[16, 8, 4, 2], **sizes)
    transformers.SegformerForSemanticSegmentation(config).save_pretrained(tmp_path / "hf")
    transformers.SegformerImageProcessor().save_pretrained(tmp_path / "hf")
    for part, ending, mode in (("rgb_anon", "rgb_anon", "RGB"), ("gt", "gt_labelTrainIds", "L")):
        (tmp_path / part / "fog/train/GP01").mkdir(parents=True)
        Image.new(mode, (64, 36), 3).save(tmp_path / part / f"fog/train/GP01/frame_{ending}.png")
    assert (
        len(means(run("segmentation.py", "--model", "hf", "--data", ".", "--domains", "fog", "--recipe", "source")))
        == 1
    )
    assert (tmp_path / "segmentation.png").is_file()


@pytest.mark.parametrize("table", supplement.tables(ttahooks.Recipe("cotta")))
def test_supplement(run, cifar_c, table):
    small = ("--images", 1, "--rounds", 2) if table == "a4" else (*cifar_c, "--views", 2, "--authors-augmentation")
    assert len(means(run("supplement.py", table, *small))) == len(supplement.tables(ttahooks.Recipe("cotta"))[table])


def test_supplement_without_model_or_data(run):
    source, tent = means(run("supplement.py", "--rows", "source", "tent", "--images", 100))
    assert tent < source


def test_the_examples_resnet_is_the_reference_model(fixtures, resnet):
    model, images = (
        models.load_model(str(fixtures.located("cifar10_resnet20.safetensors"))).model,
        fixtures.cifar10_source()[0][:8],
    )
    torch.testing.assert_close(model.cpu()(images), resnet(images), atol=1e-4, rtol=0)


def test_mean_teacher(run):
    source, student, teacher = map(float, re.findall(r"\d+\.\d", run("mean_teacher.py")))
    assert max(student, teacher) < source


def test_distributed():
    table = subprocess.check_output([*TWO_RANKS, EXAMPLES / "distributed.py"], text=True, timeout=400)
    source, adapted = means(table)
    assert adapted < source / 2
