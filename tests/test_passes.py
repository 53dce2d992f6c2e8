"""The passes that adaptation adds cannot be seen, and never use anything stale."""

import peft
import pytest
import timm
import torch
import torch.nn.functional as F
from torch import nn
from torchvision.ops import FrozenBatchNorm2d

import ttahooks

from benchmarks.plain import with_batch_statistics
from helpers import (
    ForwardWrapper,
    adapted,
    by_class,
    classifier,
    digits,
    error,
    fingerprint,
    iou,
    noisy_batches,
    pictures,
    predict,
    recipe_named,
    sgd,
    shifted,
    trained,
)

RECIPES = ["auto", "lite", "tent", "cotta", "roid", "sar"]


@pytest.mark.parametrize("name", RECIPES)
def test_hooks_fire_once_a_call_and_see_no_graph(name):
    model, seen, batches = trained(), [], shifted()[0].split(40)
    expected = adapted(model, recipe_named(name), batches)
    model[1].register_forward_hook(lambda _, __, output: seen.append(output.numpy().shape))
    model[2].register_full_backward_hook(lambda *_: seen.append("backward"))
    with ttahooks.adapt(model, recipe_named(name)), torch.no_grad():
        first = model(batches[0])
        seen.clear()
        model[0].register_forward_pre_hook(lambda _, args: seen.append(args[0].view(40, -1).shape))
        torch.testing.assert_close(torch.cat([first, predict(model, batches[1:])]), expected, atol=1e-3, rtol=0)
    assert seen == [(40, 432), (40, 16, 6, 6)] * 7


@pytest.mark.parametrize("late", [False, True])
def test_a_hook_that_changes_the_output_is_part_of_the_model(late):
    model, batch = trained(), noisy_batches()[0]
    with ttahooks.adapt(model, recipe_named("cotta")):
        if late:
            model(batch)
        model[-1].register_forward_hook(lambda _, __, output: output + 100 * F.one_hot(torch.tensor(7), 10))
        assert predict(model, [batch] * 2).argmax(1).eq(7).all()


def test_a_model_that_reads_what_its_own_hook_stored():
    taps, recipe = {}, recipe_named("cotta")
    model = ForwardWrapper(lambda net, x: (net[:5](x), net[-1](taps["features"]))[1])
    model.net[4].register_forward_hook(lambda _, __, output: taps.update(features=output))
    model(noisy_batches()[0])
    torch.testing.assert_close(adapted(model, recipe, noisy_batches()), adapted(trained(), recipe, noisy_batches()))


class Tracker:
    def __init__(self):
        self.frames = 0


class Remembers(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.history, self.tracker, self.total, self.smooth = trained(), [], Tracker(), torch.zeros(()), 0

    def forward(self, x):
        logits = self.net(x)
        self.history.append(len(x))
        self.tracker.frames += 1
        self.total += 1
        self.smooth = 0.01 * self.smooth + 0.01 * logits.mean()
        return logits + self.smooth


@pytest.mark.parametrize("name", RECIPES)
def test_a_model_with_memory_advances_once_a_call(name):
    model, (images, labels) = Remembers(), shifted()
    assert error(adapted(model, recipe_named(name), images.split(40)), labels) < error(model.net(images), labels) - 10
    assert (model.history, model.tracker.frames, model.total.item()) == ([40] * 8, 8, 8)


@pytest.mark.parametrize(
    "extra", [lambda net, x: 0, lambda net, x: net[1][0].weight.view(-1)[:10]], ids=["plain", "views a kernel"]
)
def test_every_default_view_goes_through_the_teacher(extra):
    seen, (first, second) = [], noisy_batches(2)
    model = ForwardWrapper(lambda net, x: seen.append(x) or net(x) + extra(net, x))
    teacher, before = with_batch_statistics(model), fingerprint(model)
    with ttahooks.adapt(model, "cotta", views=3, threshold=1, decay=0.5, optimizer=sgd, guard=False) as tta:
        model(first)
        (average,) = (piece.average for piece in tta.pieces if isinstance(piece, ttahooks.EMATeacher))
        teacher.load_state_dict(average, strict=False)
        seen.clear()
        logits = model(second)
    views = [x for x in seen if not torch.equal(x, second)]
    assert len(views) == 3
    torch.testing.assert_close(logits, torch.stack([teacher(x) for x in views]).mean(0), atol=1e-4, rtol=0)
    assert fingerprint(model) == before


@pytest.mark.parametrize("size", [8, 40])
@pytest.mark.parametrize("stream", ["shifted", "clean", "sorted"])
def test_views_that_repeat_the_first_ones_choice_get_what_asking_for_each_gives(stream, size):
    class Asked(ttahooks.BatchStats):
        def normalize(self, step, site):
            super().normalize(step, site)
            labels.append(site.label)

    images = {"shifted": shifted()[0], "clean": digits()[0][1000:], "sorted": by_class(*shifted())[0]}[stream]
    recipe, batches, labels = ttahooks.Recipe("cotta", views=3, threshold=1), images.split(size)[:4], []
    asking = [Asked() if type(piece) is ttahooks.BatchStats else piece for piece in recipe.pieces()]
    assert torch.equal(adapted(trained(), recipe, batches), adapted(trained(), asking, batches))
    assert labels.count("view") == 4 * 3 * 3


def test_the_teacher_follows_pefts_switch():
    config = peft.LoraConfig(target_modules=["6"], init_lora_weights=False)
    model, batch = peft.get_peft_model(trained(), config).eval(), noisy_batches()[0]
    with ttahooks.adapt(
        model,
        [piece for piece in recipe_named("cotta", threshold=0).pieces() if type(piece) is not ttahooks.BatchStats],
    ):
        with_adapter = model(batch)
        with model.disable_adapter():
            torch.testing.assert_close(model(batch), trained()(batch), atol=0.01, rtol=0)
    assert not torch.allclose(with_adapter, trained()(batch), atol=0.05)


class Offsets(nn.Module):
    """Adds a table that derives from its weights: afresh, from a cache, or as `train(False)` left it."""

    def __init__(self, how):
        super().__init__()
        self.offsets, self.how, self.table, self.tables = nn.Parameter(torch.zeros(10)), how, None, {}

    def forward(self, x):
        if self.how == "dict":
            return x + self.tables.setdefault("cpu", 30 * self.offsets.flip(0))
        if self.how == "afresh" or self.table is None:
            self.table = 30 * self.offsets.flip(0)
        return x + self.table


class Precomputes(Offsets):
    def train(self, mode=True):
        self.table = None if mode else 30 * self.offsets.flip(0)
        return super().train(mode)


@pytest.mark.parametrize("layer", [lambda: Offsets("attribute"), lambda: Offsets("dict"), lambda: Precomputes("")])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_cached_tables_never_go_stale(layer, mode):
    recipe, batches = recipe_named("cotta", decay=0.5, optimizer=sgd, params="7"), noisy_batches()
    expected, model = adapted(trained().append(Offsets("afresh")), recipe, batches), trained().append(layer()).eval()
    with mode():
        source = model(batches[0])
        torch.testing.assert_close(adapted(model, recipe, batches), expected, atol=1e-4, rtol=0)
        assert torch.equal(model(batches[0]), source)


def test_levits_attention_biases():
    model, images = timm.create_model("levit_128s", num_classes=10).eval(), pictures(2, size=(224, 224))
    with torch.no_grad():
        for layer in model.modules():  # It starts with its attention turned off.
            if isinstance(layer, nn.BatchNorm1d):
                layer.weight.fill_(0.5)
        source = model(images)
    with ttahooks.adapt(model, "tent", params="*attention_biases", lr=0.1, guard=False) as tta:
        predict(model, [images] * 2)
    assert all(weight.any() for weight in tta.state_dict()["body"]["student"].values())
    assert torch.equal(model(images), source)


def test_what_train_does_to_the_weights_is_undone():
    class Merges(nn.Linear):
        merged = False

        def train(self, mode=True):
            if mode == self.merged:
                self.weight.data += -0.1 if mode else 0.1
                self.merged = not mode
            return super().train(mode)

    model = nn.Sequential(*trained()[:-1], Merges(128, 10)).train()
    before, logits = fingerprint(model), adapted(model, "bn-alpha", noisy_batches(1), share=0, guard=False)
    assert fingerprint(model) == before
    torch.testing.assert_close(logits, model.eval()(noisy_batches(1)[0]), atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["auto", "cotta-fast", "roid", "deyo", "rotta"])
def test_only_arguments_that_belong_to_the_images_are_cut_with_them(name):
    model, images = ForwardWrapper(lambda net, x, prompts, gain: gain * net(x) @ prompts.T), shifted(80)[0].clone()
    images[3] = torch.nan
    with ttahooks.adapt(model, name):
        logits = torch.cat([model(batch, torch.eye(10), torch.ones(10, 1)) for batch in images.split(10)])
    torch.testing.assert_close(logits, adapted(trained(), name, images.split(10)), atol=0.02, rtol=0, equal_nan=True)


@pytest.mark.parametrize("name", ["auto", "tent", "cotta", "roid", "deyo", "cotta-fast"])
def test_a_model_that_cannot_be_cut_runs_whole(name):
    model, (images, labels) = ForwardWrapper(lambda net, x, gains: net(x) * torch.tensor(gains)[:, None]), shifted()
    images = images.index_fill(0, torch.tensor(5), torch.nan)
    with ttahooks.adapt(model, recipe_named(name)):
        logits = torch.cat([model(batch, [1.0] * 40) for batch in images.split(40)])
    assert logits.isnan().any(1).nonzero().tolist() == [[5]]
    assert error(logits, labels) < error(model.net(images), labels) - 10


@pytest.mark.parametrize("name", ["auto", "tent", "cotta", "cotta-fast"])
def test_clips_that_share_the_batch_dimension(name):
    model, (images, labels) = ForwardWrapper(lambda net, x: net(x).view(-1, 3, 10).mean(1)), shifted(160)
    logits = adapted(model, recipe_named(name), images.repeat_interleave(3, 0).split(120))
    assert error(logits, labels) < error(model.net(images), labels) - 10


def test_a_second_input_stays_aligned():
    class WithDepth(nn.Sequential):
        def forward(self, image, depth):
            return 0.1 * super().forward(image) + torch.stack([-depth, depth], 1)

    model, depth = WithDepth(nn.Conv2d(3, 2, 1)), -torch.ones(1, 12, 12)
    depth[:, 2:5, :4] = 1
    with pytest.warns(UserWarning, match="stay aligned"), ttahooks.adapt(model, "cotta", threshold=1):
        assert iou(model(pictures(1), depth).argmax(1) == 1, depth > 0) == 1


def test_scales_are_left_out_when_the_output_is_the_middle_of_the_frame():
    model, frame = nn.Conv2d(1, 2, 13).requires_grad_(False), torch.zeros(1, 1, 40, 40)
    model.weight.zero_()
    model.weight[1, 0, 6, 6], model.bias[:], frame[..., 8:12, 8:12] = 6, torch.tensor([0, -3]), 1
    assert torch.equal(adapted(model, "cotta", [frame], threshold=1).argmax(1), model(frame).argmax(1))


@pytest.mark.parametrize("name", ["auto", "cotta", "deyo"])
def test_images_with_their_channels_last(name):
    model, batches = ForwardWrapper(lambda net, x: net(x.permute(0, 3, 1, 2))), shifted()[0].split(40)
    logits = adapted(model, recipe_named(name), [batch.permute(0, 2, 3, 1) for batch in batches])
    torch.testing.assert_close(logits, adapted(trained(), recipe_named(name), batches), atol=0.05, rtol=0)


@pytest.mark.parametrize("name", ["lite", "bn", "rotta"])
def test_a_layer_that_runs_twice_has_statistics_for_each_use(name):
    def build(second):
        first = nn.BatchNorm2d(3)
        return nn.Sequential(first, nn.ReLU(), second(first), classifier()).eval()

    shared, apart = build(lambda first: first), build(lambda _: nn.BatchNorm2d(3))
    batches, options = (3 * pictures(128)).split(64 if name == "rotta" else 8), {"lr": 0} if name == "rotta" else {}
    with ttahooks.adapt(shared, name, **options) as tta:
        logits, frozen = predict(shared, batches), tta.snapshot()
    with ttahooks.adapt(apart, name, **options) as tta:
        torch.testing.assert_close(logits, predict(apart, batches), atol=1e-4, rtol=0)
        torch.testing.assert_close(frozen(batches[0]), tta.snapshot()(batches[0]), atol=1e-4, rtol=0)


class Homemade(nn.Module):
    def __init__(self, layer):
        super().__init__()
        for name, tensor in (
            ("mean", layer.running_mean),
            ("var", layer.running_var),
            ("a", layer.weight),
            ("b", layer.bias),
        ):
            self.register_buffer(name, tensor.detach().view(1, -1, 1, 1))

    def forward(self, x):
        return (x - self.mean) * (self.var + 1e-5).rsqrt() * self.a + self.b


def torchvisions(layer):
    frozen = FrozenBatchNorm2d(layer.num_features)
    frozen.load_state_dict(layer.state_dict())
    return frozen


@pytest.mark.parametrize("name", ["auto", "bn"])
@pytest.mark.parametrize("freeze", [Homemade, torchvisions])
def test_frozen_batchnorm_of_any_class(name, freeze):
    model, batches = trained(), shifted()[0].split(40)
    for block in model[:3]:
        block[1] = freeze(block[1])
    torch.testing.assert_close(adapted(model, name, batches), adapted(trained(), name, batches), atol=0.01, rtol=0)


@pytest.mark.parametrize("name", ["lite", "tent", "cotta"])
def test_hooks_that_the_model_adds_at_its_first_call_are_added_once_and_kept(name):
    def forward(net, x):
        if not vars(model).get("ready"):
            net[-1].register_forward_hook(lambda _, args, output: found.append(output))
            model.ready = True
        found.clear()
        net(x)
        (logits,) = found
        return logits

    found, batches = [], noisy_batches()
    model = ForwardWrapper(forward)
    expected = adapted(trained(), recipe_named(name), batches)
    torch.testing.assert_close(adapted(model, recipe_named(name), batches), expected, atol=0.05, rtol=0)
    assert len(model.net[-1]._forward_hooks) == 1
