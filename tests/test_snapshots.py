"""A snapshot is an ordinary module: it has every piece's effect, and tools either reproduce it or raise an error."""

import copy
import io
import pickle
from pathlib import Path

import onnxruntime
import pytest
import torch
import transformers
from torch import nn

import ttahooks
from ttahooks import AdaptationError, Recipe
from ttahooks.tools import Repair

import saved_states
from helpers import ForwardWrapper, group_norm, pictures, predict, recipe_named, segmenter, shifted, trained

OFFSET = torch.arange(10.0)


class FixedCorrection(ttahooks.Piece):
    def __init__(self, filter_name="median", offset=OFFSET):
        self.filter_name, self.offset = filter_name, offset

    def standing(self, plan):
        plan.repair, plan.offset = Repair(self.filter_name), self.offset


def take_snapshot(model, *args, piece=None, output="logits", **kwargs):
    with ttahooks.adapt(model, [piece or FixedCorrection()], output=output, guard=False) as tta:
        model(*args, **kwargs)
        return tta.snapshot()


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = trained()

    def forward(self, gain, images):
        return {"logits": gain * self.net(images)}


TOOLS = {
    "fx": lambda module, args: torch.fx.symbolic_trace(module),
    "pickled fx": lambda module, args: pickle.loads(pickle.dumps(torch.fx.symbolic_trace(module))),
    "fx within a module": lambda module, args: torch.fx.symbolic_trace(
        nn.Sequential(module) if len(args) == 1 else module
    ),
    "export": lambda module, args: torch.export.export(module, args).module(),
    "strict export": lambda module, args: torch.export.export(module, args, strict=True).module(),
    "compile": lambda module, args: torch.compile(module, backend="eager", fullgraph=True),
    "deepcopy": lambda module, args: copy.deepcopy(module),
    "pickle": lambda module, args: pickle.loads(pickle.dumps(module)),
}


@pytest.mark.parametrize("tool", TOOLS)
@pytest.mark.parametrize("form", ["logits", "probabilities", "two inputs", "graph module"])
def test_tools_reproduce_the_filter_and_the_offset(form, tool):
    torch.compiler.reset()
    images, filtered = pictures(), Repair("median")(pictures())
    expected = trained()(filtered) - OFFSET
    model, args, expected = {
        "logits": (trained(), (images,), expected),
        "probabilities": (trained().append(nn.Softmax(1)), (images,), expected.softmax(1)),
        "two inputs": (TwoInputs().eval(), (torch.ones(40, 1), images), {"logits": expected}),
        "graph module": (torch.fx.symbolic_trace(trained()), (images,), expected),
    }[form]
    snapshot = take_snapshot(model, *args, output=None if form == "probabilities" else "logits")
    if form == "graph module" and tool in ("fx", "pickled fx"):
        with pytest.raises(AdaptationError, match=r"cannot trace.*\*args"):
            TOOLS[tool](snapshot, args)
    else:
        torch.testing.assert_close(TOOLS[tool](snapshot, args)(*args), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", Repair.names)
def test_every_filter_exports_with_dynamic_sizes(name):
    snapshot = take_snapshot(segmenter(), pictures(2), piece=FixedCorrection(name, None))
    sizes = dict.fromkeys((0, 2, 3), torch.export.Dim.DYNAMIC)
    program = torch.export.export(
        snapshot, (pictures(2, size=(32, 32)),), dynamic_shapes=[sizes], strict=name == "band"
    )
    for images in (torch.rand(3, 3, 150, 200), torch.rand(2, 3, 9, 12)):
        torch.testing.assert_close(program.module()(images), snapshot(images), atol=1e-3, rtol=0)


def test_onnx_with_dynamic_height_and_width():
    snapshot = take_snapshot(segmenter(), pictures(2), piece=FixedCorrection("band", None))
    sizes, images = dict.fromkeys((2, 3), torch.export.Dim.DYNAMIC), torch.rand(2, 3, 96, 64)
    program = torch.onnx.export(snapshot, (pictures(2, size=(32, 32)),), dynamic_shapes=[sizes])
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    (logits,) = session.run(None, {session.get_inputs()[0].name: images.numpy()})
    torch.testing.assert_close(torch.from_numpy(logits), snapshot(images), atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", Repair.names)
def test_input_gradients_are_those_of_the_filter_and_the_model(name):
    images = pictures(2).double().requires_grad_()
    snapshot = take_snapshot(trained().double(), images, piece=FixedCorrection(name))
    outputs = snapshot(images), trained().double()(Repair(name)(images)) - OFFSET
    torch.testing.assert_close(*(torch.autograd.grad(output.logsumexp(1).sum(), images) for output in outputs))


def test_what_fx_cannot_express_is_rejected():
    model = ForwardWrapper(lambda net, x: {"logits": (logits := net(x)), "label": logits.argmax(1)})
    with pytest.raises(AdaptationError, match=r"derives other fields.*torch.export"):
        torch.fx.symbolic_trace(take_snapshot(model, pictures()))


def test_a_state_dict_loads_only_where_it_gives_the_same_predictions():
    snapshot = take_snapshot(trained(), pictures(), piece=FixedCorrection("blur", None))
    with pytest.raises(RuntimeError, match="ttahooks_input_filter"):
        trained().load_state_dict(snapshot.state_dict())
    with pytest.raises(AdaptationError, match="another input filter"):
        take_snapshot(trained(), pictures(), piece=FixedCorrection("gain", None)).load_state_dict(snapshot.state_dict())
    model, plain = trained(), trained()
    with ttahooks.adapt(model, "tent") as tta:
        predict(model, shifted()[0].split(40))
        plain.load_state_dict((snapshot := tta.snapshot()).state_dict())
    assert type(snapshot) is nn.Sequential and torch.equal(plain(pictures()), snapshot(pictures()))


def test_save_pretrained_gives_the_predictions_or_is_rejected(tmp_path):
    config = transformers.ResNetConfig(num_labels=10, embedding_size=8, hidden_sizes=[8], depths=[1])
    model, images = transformers.ResNetForImageClassification(config).eval(), pictures(size=(32, 32))
    snapshot = take_snapshot(model, pixel_values=images)
    torch.testing.assert_close(snapshot(pixel_values=images).logits, model(Repair("median")(images)).logits - OFFSET)
    with pytest.raises(AdaptationError, match=r"input filter.*keep=True"):
        snapshot.save_pretrained(tmp_path)
    with ttahooks.adapt(model, "bn", guard=False) as tta:
        expected = model(images).logits
        tta.snapshot().save_pretrained(tmp_path)
    torch.testing.assert_close(type(model).from_pretrained(tmp_path)(images).logits, expected, atol=1e-4, rtol=0)


class AlwaysTraining(nn.BatchNorm2d):
    def train(self, mode=True):
        return super().train(True)


@pytest.mark.parametrize("name", ["source", "lite", "tent"])
@pytest.mark.parametrize("norm", [lambda width: nn.BatchNorm2d(width, track_running_stats=False), AlwaysTraining])
def test_rows_do_not_depend_on_the_batch(norm, name):
    model, images = trained(norm=norm), shifted(80)[0]
    with ttahooks.adapt(model, name, output="logits") as tta:
        model(images)
        snapshot = tta.snapshot()
        with tta.paused():
            expected = model(images)
    torch.testing.assert_close(predict(snapshot, images.split(3)), expected, atol=1e-3, rtol=0)


RECIPES = {
    "t3a": Recipe("t3a", supports=1),
    "neo and centring": Recipe("neo").plus(ttahooks.Centring()),
    "roid": Recipe("roid", lr=0),
    "roid and an offset": Recipe([ttahooks.RecentreFeatures(), ttahooks.PriorCorrection()]),
    "tent": Recipe("tent"),
    "rotta": Recipe("rotta"),
    "lite": Recipe("lite"),
}


@pytest.mark.parametrize("name", RECIPES)
def test_every_pieces_effect_is_included_before_and_after_loading(name):
    norm, file = group_norm if "centring" in name else nn.BatchNorm2d, io.BytesIO()
    model, images = trained(norm=norm), 2 * shifted()[0] - 0.3
    with ttahooks.adapt(model, RECIPES[name], output="logits", guard=False) as tta:
        predict(model, [*images.split(40), images[-40:]])
        snapshot, health = tta.snapshot(), tta.health()
        with tta.paused():
            expected = model(images[-40:])
    torch.save(tta.state_dict(), file)
    resumed = ttahooks.adapt(trained(norm=norm), RECIPES[name], output="logits", guard=False)
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    torch.testing.assert_close(snapshot(images[-40:]), expected, atol=1e-3, rtol=0)
    assert not torch.allclose(expected, model(images[-40:]), atol=0.01)
    assert torch.equal(resumed.snapshot()(images), snapshot(images))
    assert resumed.health() == health and health.gain is not None


def test_an_effect_that_a_snapshot_cannot_have_is_rejected():
    class Temperature(ttahooks.Piece):
        def output(self, step):
            step.prediction = step.prediction / 2

    class Watcher(ttahooks.Piece):
        def output(self, step):
            step.call.metrics["largest"] = step.prediction.amax()

    for piece in (Temperature(), ttahooks.LaplacianSmoothing()):
        with pytest.raises(AdaptationError, match=f"lack the effect of {type(piece).__name__}"):
            take_snapshot(trained(), pictures(), piece=piece)
    assert torch.equal(take_snapshot(trained(), pictures(), piece=Watcher())(pictures()), trained()(pictures()))
    with pytest.raises(AdaptationError, match="changes the last linear layer"):
        take_snapshot(ForwardWrapper(lambda net, x: net(x) - OFFSET), pictures(), piece=ttahooks.ClassTemplates())


@pytest.mark.parametrize("name", ["auto", "cotta"])
def test_readouts_after_a_half_precision_batch_under_autocast(name):
    model, images = trained(), shifted(40)[0]
    with ttahooks.adapt(model, recipe_named(name, views=1)) as tta:
        with torch.autocast("cpu"):
            logits = model(images.bfloat16())
        assert tta.health().drift > 0 and "readout" in tta.state_dict()["body"]
        assert (tta.snapshot()(images).argmax(1) == logits.argmax(1)).float().mean() > 0.8


@pytest.mark.parametrize("name", ["classifier", "shared layer", "derived fields"])
def test_pickled_snapshots_of_the_release_open(name):
    snapshot, expected = torch.load(Path(__file__).parent / "states/snapshots.pickle", weights_only=False)[name]
    images = saved_states.make_scenario_batches()[0]
    tools = ["deepcopy", "pickle", "export", *(["fx"] if name == "classifier" else [])]
    for module in (snapshot, *(TOOLS[tool](snapshot, (images,)) for tool in tools)):
        torch.testing.assert_close(module(images), expected, atol=1e-4, rtol=0)
