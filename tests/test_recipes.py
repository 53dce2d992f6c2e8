"""Selections, variations, and the defaults that follow from the output."""

import pytest
import timm
import torch
import torchvision

import ttahooks
from ttahooks import ParamSelector, Recipe

from helpers import classifier, pictures, segmenter

NORMS = {f"{block}.1.{kind}" for block in range(3) for kind in ("weight", "bias")}


@pytest.mark.parametrize(
    ("selector", "expected"),
    [
        (ParamSelector(), NORMS),
        (ParamSelector("vectors"), NORMS | {"6.bias"}),
        (ParamSelector("all", exclude=["norm", "last_layer"]), {"0.0.weight", "1.0.weight", "2.0.weight"}),
        (ParamSelector(["1", "6.b*"], exclude="*.0.*"), {"1.1.weight", "1.1.bias", "6.bias"}),
        (ParamSelector(lambda _, parameter: parameter.ndim == 2), {"6.weight"}),
    ],
)
def test_only_the_selection_is_trained(selector, expected):
    model, source = classifier().requires_grad_(False), classifier().state_dict()
    with ttahooks.adapt(model, "tent", params=selector, keep=True):
        model(pictures())
    assert {name for name, tensor in model.named_parameters() if not tensor.equal(source[name])} == expected


@pytest.mark.parametrize(
    ("build", "last"),
    [
        (torchvision.models.resnet50, ("layer4.",)),
        (lambda: timm.create_model("resnet50_gn"), ("layer4.",)),
        (lambda: timm.create_model("vit_base_patch16_224"), ("blocks.9.", "blocks.10.", "blocks.11.", "norm.")),
    ],
)
def test_the_last_stage_is_the_one_that_sar_names(build, last):
    with torch.device("meta"):
        model = build()
    expected = {name for name in ParamSelector("norm").select(model) if not name.startswith(last)}
    assert ParamSelector("norm", exclude="last_stage").select(model) == expected


@pytest.mark.parametrize(
    ("name", "classes", "settings"),
    [
        ("cotta", 2, ["threshold=0.92"]),
        ("cotta", 10, ["views=32, threshold=0.92", "kind='soft'", "lr=0.001, method='adam'", "p=0.01"]),
        ("cotta", 100, ["threshold=0.72", "kind='soft'", "lr=0.001, method='adam'", "p=0.01"]),
        ("cotta", 1000, ["threshold=0.1,", "kind='symmetric'", "lr=0.01, method='nesterov'", "p=0.001"]),
        ("cotta", 5000, ["threshold=0.1,"]),
        ("cotta", None, ["views=14, threshold=0.69, gate='pixel'", "kind='hard'", "lr=7.5e-06", "p=0.01"]),
        ("tent", 1000, ["lr=0.00025, method='nesterov'"]),
        ("eta", 10, ["similarity=0.4"]),
        ("eta", 100, ["similarity=0.1"]),
        ("eta", 1000, ["similarity=0.05", "lr=0.00025, method='sgd'"]),
    ],
)
def test_the_papers_settings_follow_from_the_output(name, classes, settings):
    model = classifier(classes) if classes else segmenter()
    with ttahooks.adapt(model, name) as tta:
        model(pictures(2))
    assert [setting for setting in settings if setting not in repr(tta)] == []


def test_variations_leave_the_recipe_as_it_was():
    recipe = Recipe("cotta")
    before = repr(recipe.pieces())
    varied = recipe.replace(ttahooks.StochasticRestore, ttahooks.LwF()).without(ttahooks.BatchStats).replace(views=4)
    names = [type(piece).__name__ for piece in varied.pieces()]
    assert names == ["ParamSelector", "EMATeacher", "AugmentedPseudoLabel", "Consistency", "Optimize", "LwF"]
    assert varied.pieces()[2].views == 4
    assert recipe.replace(ttahooks.EMATeacher(0.5)).pieces()[2].decay == 0.5
    assert repr(recipe.pieces()) == before
    with pytest.raises(AttributeError):
        recipe.base = "tent"
