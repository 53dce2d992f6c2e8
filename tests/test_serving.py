"""Many streams, snapshots, health, and what a call costs the device."""

import copy
import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import onnxruntime
import pytest
import timm
import torch
import torchvision
from torch._dynamo.testing import CompileCounter
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import ttahooks

from helpers import (
    ForwardWrapper,
    adapted,
    by_class,
    digits,
    error,
    group_norm,
    noisy_batches,
    pictures,
    predict,
    recipe_named,
    shifted,
    trained,
)


def cameras():
    return {
        "door": noisy_batches(6),
        7: shifted(240)[0].split(40),
        "7": noisy_batches(6, 5),
        8: digits()[0][1000:1240].split(40),
    }


@pytest.mark.parametrize("name", ["lite", "auto", "cotta"])
def test_interleaved_streams_are_separate_and_saved_together(name):
    model, streams, recipe, file = trained(), cameras(), recipe_named(name), io.BytesIO()
    logits = {key: [] for key in streams}
    for half in (range(3), range(3, 6)):
        with ttahooks.adapt(model, recipe) as tta:
            if file.getvalue():
                tta.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
            for index in half:
                for key, batches in streams.items():
                    with tta.stream(key):
                        logits[key].append(model(batches[index]))
                        assert tta.steps == index + 1
            assert tta.steps == 0
        torch.save(tta.state_dict(), file := io.BytesIO())
    for key, batches in streams.items():
        assert torch.equal(torch.cat(logits[key]), adapted(model, recipe, batches))


def test_a_thread_for_each_stream():
    model, streams, recipe = trained(), cameras(), recipe_named("cotta")

    def serve(key):
        with tta.stream(key):
            return predict(model, streams[key])

    with ttahooks.adapt(model, recipe) as tta, ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(serve, streams))
    for logits, batches in zip(outputs, streams.values(), strict=True):
        assert torch.equal(logits, adapted(model, recipe, batches))


def test_reset_and_drop_concern_one_stream():
    model, batch = trained(), noisy_batches()[0]
    with ttahooks.adapt(model, "tent") as tta:
        for key in "abc":
            with tta.stream(key):
                model(batch)
        with tta.stream("a"):
            tta.reset()
        tta.drop("b")
        streams = tta.state_dict()["streams"]
        assert {key: stream["body"] and stream["body"]["steps"] for key, stream in streams.items()} == {
            "a": None,
            "c": 1,
        }
        with pytest.raises(ttahooks.AdaptationError, match="str or an int"), tta.stream(1.5):
            pass


def test_a_stream_of_lite_is_a_hundredth_of_resnet_50():
    model = torchvision.models.resnet50().eval()
    with ttahooks.adapt(model, "lite") as tta:
        for _ in range(2):
            model(pictures(4, size=(32, 32)))
    torch.save(tta.state_dict(), file := io.BytesIO())
    assert tta.metrics["share"] > 0 and file.tell() < sum(p.nbytes for p in model.parameters()) / 100


@pytest.mark.parametrize("name", ["lite", "tent", "cotta", "neo"])
@pytest.mark.parametrize("norm", [torch.nn.BatchNorm2d, group_norm])
def test_a_snapshot_predicts_as_the_stream_does_and_stands_alone(name, norm):
    model, (images, _) = trained(norm=norm), shifted()
    with ttahooks.adapt(
        model, recipe_named(name, **({"threshold": 0} if name == "cotta" else {})), output="logits", guard=name != "neo"
    ) as tta:
        predict(model, images.split(40))
        frozen = tta.snapshot()
        with tta.paused():
            expected = model(images[-40:])
        predict(model, noisy_batches())
    frozen = pickle.loads(pickle.dumps(frozen))
    torch.testing.assert_close(frozen(images[-40:]), expected, atol=1e-3, rtol=0)
    torch.testing.assert_close(frozen.forward(images[-1:]), expected[-1:], atol=1e-3, rtol=0)
    assert not torch.allclose(expected, model(images[-40:]), atol=1e-4)


def test_a_snapshots_derived_fields_agree_with_its_logits():
    model = ForwardWrapper(lambda net, x: {"logits": (logits := net(x)), "shares": logits.softmax(1)})
    with ttahooks.adapt(model, "neo") as tta:
        model(shifted()[0])
        output = tta.snapshot()(x := pictures())
    assert torch.allclose(output["shares"], output["logits"].softmax(1)) and not output["logits"].equal(model.net(x))


@pytest.mark.parametrize("architecture", ["test_resnet", "test_vit"])
def test_snapshots_run_in_onnx_runtime_at_any_batch_size(architecture):
    class Insists(ttahooks.Piece):
        """An untrained model has no preference, so this gives it the most involved filter and a centring."""

        def standing(self, plan):
            plan.repair, plan.offset = ttahooks.tools.Repair("median"), torch.arange(10.0)

    model = timm.create_model(
        architecture, num_classes=10, **({"img_size": 32} if "vit" in architecture else {})
    ).eval()
    images = pictures(40, size=(32, 32))
    with ttahooks.adapt(model, ttahooks.Recipe("lite").plus(Insists()), output="logits") as tta:
        model(images)
        frozen = tta.snapshot()
    program = torch.export.export(frozen, (images[:2],), dynamic_shapes={"x": {0: torch.export.Dim("batch")}})
    session = onnxruntime.InferenceSession(torch.onnx.export(program).model_proto.SerializeToString())
    for batch in (images[:1], images[:7]):
        logits = torch.from_numpy(session.run(None, {"x": batch.numpy()})[0])
        torch.testing.assert_close(logits, frozen(batch), atol=1e-3, rtol=0)
        assert not torch.allclose(logits, model(batch), atol=0.5)


def test_copying_or_exporting_the_model_itself_gives_the_source():
    model, batch = trained(), shifted(40)[0]
    source = model(batch)
    with ttahooks.adapt(model, "tent") as tta:
        assert not torch.allclose(predict(model, [batch] * 2)[40:], source, atol=0.1)
        twins = [
            copy.deepcopy(model),
            torch.export.export(model, (batch,)).module(),
            trained(),
        ]
        twins[-1].load_state_dict(model.state_dict())
        assert tta.steps == 2 and vars(twins[0]).keys() == vars(trained()).keys()
    for twin in twins:
        torch.testing.assert_close(twin(batch), source)


def test_keep_leaves_statistics_that_suit_unfiltered_images():
    model, (images, labels) = trained(), shifted(640)
    with ttahooks.adapt(model, keep=True) as tta:
        predict(model, images[:320].split(40))
    assert tta.metrics["filter"] > 0
    assert error(model(images[320:]), labels[320:]) < error(adapted(trained(), "bn", [images[320:]]), labels[320:]) + 5


@pytest.mark.parametrize("norm", [torch.nn.BatchNorm2d, group_norm])
def test_health(norm):
    model, (images, labels) = trained(norm=norm), shifted()
    with ttahooks.adapt(model, output="logits") as tta:
        assert tta.health() == ttahooks.Health(None, None, None)
        model(digits()[0][1000:1080])
        clean = tta.health()
        logits = predict(model, images.split(80))[-256:]
        state, health = tta.state_dict()["checksum"], tta.health()
        assert tta.state_dict()["checksum"] == state and repr(health) in repr(tta)
    source = model(images[-256:])
    assert 0 <= clean.drift < health.drift and abs(clean.gain) < 3
    assert health.changed == pytest.approx((logits.argmax(1) != source.argmax(1)).float().mean().item(), abs=0.05)
    (low, high), true_gain = health.gain_interval, error(source, labels[-256:]) - error(logits, labels[-256:])
    assert low < true_gain < high and 20 < health.gain < high


@pytest.mark.parametrize("how", ["wrapped", "in place", "wrapped, adapting the original"])
def test_compiled_models_stay_compiled_under_lite(how):
    torch.compiler.reset()
    model, counter, runs, batches = trained(), CompileCounter(), [], shifted(480)[0].split(40)
    expected = adapted(model, "lite", batches)

    def backend(graph, inputs):
        compiled = counter(graph, inputs)
        return lambda *args: runs.append(None) or compiled(*args)

    called = model.compile(backend=backend) or model if how == "in place" else torch.compile(model, backend=backend)
    with ttahooks.adapt(called if how == "wrapped" else model, "lite"), torch.no_grad():
        early = predict(called, batches[:8])
        runs.clear()
        with torch.compiler.set_stance("fail_on_recompile"):
            torch.testing.assert_close(torch.cat([early, predict(called, batches[8:])]), expected, atol=1e-3, rtol=0)
    assert len(runs) == 4


class Reads(TorchFunctionMode):
    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        names = ("item", "tolist", "numpy", "cpu", "__bool__", "__float__", "__int__", "nonzero", "equal", "bincount")
        self.count += getattr(function, "__name__", "") in names
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("name", ["lite", "auto"])
@pytest.mark.parametrize("norm", [torch.nn.BatchNorm2d, group_norm])
def test_a_steady_call_reads_the_device_once_and_lite_makes_one_pass(name, norm):
    model, batches, passes = trained(norm=norm), shifted(320)[0].split(40), []
    forward = model[0].forward
    model[0].forward = lambda x, note=passes.append: note(None) or forward(x)
    with ttahooks.adapt(model, name, output="logits"):
        predict(model, batches)
        passes.clear()
        with Reads() as reads:
            predict(model, batches * 2)
    assert reads.count == 16 and (len(passes) == 16 if name == "lite" else len(passes) > 32)


class Kernels(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.seen.add(f"{function}{args[3] if 'grid_sampler' in str(function) else ''}")
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("name", ["auto", "cotta", "bn-alpha", "rotta"])
def test_no_kernel_that_apples_gpus_lack(name):
    with Kernels() as kernels:
        adapted(trained(), recipe_named(name), noisy_batches(3, 30))
    assert "aten.convolution.default" in kernels.seen
    assert not kernels.seen & {"aten.batch_norm_update_stats.default", "aten.grid_sampler_2d.default1"}


def test_data_parallels_replicas_take_turns_on_the_model():
    model, batches = trained(), noisy_batches()
    expected = adapted(model, "tent", batches)
    with ttahooks.adapt(model, "tent"):
        assert torch.equal(predict(model._replicate_for_data_parallel(), batches), expected)


def test_health_shows_harm():
    model, images = trained(), by_class(*(part[1000:] for part in digits()))[0][:40]
    with ttahooks.adapt(model, "bn", guard=False) as tta:
        model(images)
        assert tta.health().gain < 0


def test_an_exported_snapshot_is_as_good_as_the_live_adaptation(resnet, corrupted):
    images, labels = corrupted["gaussian_noise"]
    with torch.no_grad(), ttahooks.adapt(resnet, "lite") as tta:
        predict(resnet, images[:500].split(50))
        exported = torch.export.export(tta.snapshot(), (images[:50],)).module()
        frozen, live = (error(predict(each, images[500:].split(50)), labels[500:]) for each in (exported, resnet))
    assert frozen <= live + 2 < 35
