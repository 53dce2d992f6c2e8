"""Each mistake is an AdaptationError that names the cause and the remedy, and the model stays as it was."""

import pytest
import torch
import torchvision
from torch import nn
from torch.utils.checkpoint import checkpoint

import ttahooks
from ttahooks import AdaptationError, Recipe

from helpers import (
    ForwardWrapper,
    adapted,
    classifier,
    error,
    fingerprint,
    group_norm,
    pictures,
    segmenter,
    shifted,
    trained,
)


def assert_refused(model, message, recipe="auto", batch=None, **options):
    before = fingerprint(model)
    with pytest.raises(AdaptationError, match=message):
        adapted(model, recipe, [pictures() if batch is None else batch], **options)
    assert fingerprint(model) == before


@pytest.mark.parametrize(
    ("recipe", "options", "message"),
    [
        ("cota", {}, "Unknown recipe 'cota'.*'cotta'"),
        ("cotta", {"veiws": 2}, "'veiws'.*'views'"),
        ("tent", {"decay": 0.9}, "'decay'.*'lr'"),
        ("bn", {"lr": 0.1}, "'lr'.*no options"),
        ("tent", {"lr": 0.1, "optimizer": torch.optim.Adam}, "exclude each other"),
        ("tent", {"optimizer": "adam"}, "must be a function"),
        ("tent", {"optimizer": lambda _: torch.optim.SGD([torch.zeros(1)])}, "parameters that it is given"),
        ([ttahooks.BatchStats()], {"lr": 0.1}, "give each setting to its piece"),
        ([ttahooks.BatchStats], {}, r"write BatchStats\(\)"),
        (["tent"], {}, "not a piece"),
        (None, {}, "not a recipe"),
        *(
            ("cotta", {key: value}, f"={value}.*out of range")
            for key in ("decay", "restore", "threshold")
            for value in (-0.1, 1.1)
        ),
        ("cotta", {"decay": float("nan")}, "out of range"),
        ("cotta", {"views": 0}, "at least 1"),
        ("cotta", {"views": 2.5}, "whole number"),
        ("cotta", {"gate": "sample"}, "'batch', 'image'"),
        ("cotta", {"augment": "flip"}, "cannot be called"),
        ("cotta", {"augment": lambda x: x[:1]}, "same images"),
        ("tent", {"lr": -1}, "out of range"),
        ("tent", {"updates": 0}, "at least 1"),
        ("tent", {"seed": 0.5}, "whole number"),
        ("tent", {"output": "scores"}, "'logits', 'probabilities'"),
        ("tent", {"output": "other"}, "needs class scores.*'lite'"),
        ("tent", {"keep": "yes"}, "False, True"),
        ("cotta", {"normalize": (0.5, 0)}, "std above 0"),
        ("cotta", {"normalize": ([0, 0], [1, 1])}, "one value per channel"),
        ("tent", {"params": "stem"}, "selects no parameters.*'0.0.weight'"),
        ("tent", {"params": ttahooks.ParamSelector("norm", exclude="all")}, "nothing would learn"),
        ("tent", {"inputs": "pixels"}, "does not point at a tensor"),
        ("tent", {"logits": "scores"}, "Cannot find the logits"),
        ("tent", {"distributed": True}, "torchrun"),
        ("eata", {}, "use 'eta'"),
        ("eata", {"clean": []}, "empty"),
        (Recipe("cotta").without(ttahooks.EMATeacher), {}, "lacks its teacher.*EMATeacher"),
        (Recipe("tent").without(ttahooks.Optimize), {}, "lacks its optimizer.*Optimize"),
        (Recipe("tent").without(ttahooks.Entropy), {}, "lacks its loss"),
        (Recipe("tent").without(ttahooks.ParamSelector), {}, "lacks its parameters.*ParamSelector"),
    ],
)
def test_arguments(recipe, options, message):
    assert_refused(classifier(), message, recipe, **options)


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda net, x: net(x).detach(), "cannot be made to learn"),
        (torch.no_grad()(lambda net, x: net(x)), "Remove any no_grad"),
        (torch.inference_mode()(lambda net, x: net(x)), "inference_mode"),
        (lambda net, x: net[1:](checkpoint(net[0], x.requires_grad_(), use_reentrant=True)), "use_reentrant=False"),
        (lambda net, x: net(x).argmax(1), "Cannot find the logits"),
        (lambda net, x: {"a": net(x), "b": net(x)}, r"a \(40, 10\), b \(40, 10\).*logits="),
        (lambda net, x: net(x).view(-1, 2, 5, 1, 1, 1), "Cannot read logits"),
    ],
)
@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_forwards(forward, message):
    assert_refused(ForwardWrapper(forward), message, "tent")


class Opaque(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        return x.clone()


UNLEARNABLE = {
    "in place": lambda net, x: net(x).exp().log_(),
    "no derivative": lambda net, x: Opaque.apply(net(x)),
    "numpy": lambda net, x: torch.from_numpy(net(x).numpy()),
    "no_grad": torch.no_grad()(lambda net, x: net(x)),
}


@pytest.mark.parametrize("name", ["tent", "eta", "rotta"])
@pytest.mark.parametrize("fault", UNLEARNABLE)
def test_a_published_recipe_that_cannot_learn_says_so_at_the_first_call(fault, name):
    assert_refused(ForwardWrapper(UNLEARNABLE[fault]), "cannot be made to learn.*'lite'", name, pictures(8))


@pytest.mark.parametrize("fault", UNLEARNABLE)
def test_auto_goes_on_without_learning_and_warns_once(fault):
    model, (images, labels) = ForwardWrapper(UNLEARNABLE[fault]), shifted()
    with pytest.warns(UserWarning, match="goes on without learning") as caught:
        logits = adapted(model, "auto", images.split(40), lr=1e-3, output="logits")
    assert len(caught) == 1 and error(logits, labels) < error(trained()(images), labels) - 10


def test_a_backbone_under_no_grad_is_reported_and_an_auxiliary_head_is_not(recwarn):
    auxiliary = ForwardWrapper(lambda net, x: net(x))
    auxiliary.spare = nn.Linear(2, 2)
    adapted(auxiliary, "tent", [pictures()], params="all")
    assert not recwarn
    with pytest.warns(UserWarning, match="Only a part of the model learns"):
        adapted(ForwardWrapper(lambda net, x: net[3:](net[:3](x).detach())), "tent", [pictures()], params="all")


@pytest.mark.parametrize("name", ["cotta", "cotta-fast", "deyo", "roid", "rotta"])
def test_views_of_what_is_no_image(name):
    model = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Linear(8, 3))
    assert_refused(model, "cannot find the images.*inputs=.*'tent'", name, torch.ones(40, 6).cumsum(0))


@pytest.mark.parametrize("name", ["deyo", "roid", "rotta"])
def test_methods_without_a_dense_meaning(name):
    assert_refused(segmenter(), "no meaning for dense outputs", name)


def test_models_without_the_layers():
    assert_refused(classifier(norm=group_norm), "no BatchNorm layer.*'auto'", "bn")
    assert_refused(classifier(norm=nn.Identity), "params='all'", "tent")


def test_detection():
    model = torchvision.models.detection.ssdlite320_mobilenet_v3_large(weights_backbone=None, num_classes=3).eval()
    assert_refused(model, "needs class scores.*detections.*'auto', 'lite'", "tent", pictures(1))


def test_what_is_no_eager_module():
    cases = {
        "TorchScript": nn.Sequential(torch.jit.ScriptModule()),
        "nn.Module": len,
        "inference": torch.inference_mode()(classifier)(),
        "lazy": nn.LazyLinear(3),
    }
    for message, model in cases.items():
        with pytest.raises(AdaptationError, match=message):
            ttahooks.adapt(model)


def test_a_second_adaptation_is_refused_and_the_first_goes_on():
    model, batches = classifier(), [pictures(seed=seed) for seed in range(2)]
    expected = adapted(model, "tent", batches)
    with ttahooks.adapt(model, "tent") as tta:
        model(batches[0])
        for second in (lambda: tta, lambda: ttahooks.adapt(model), lambda: ttahooks.adapt(model[0])):
            with pytest.raises(AdaptationError, match="already being adapted"), second():
                pass
        assert torch.equal(model(batches[1]), expected[40:])


def test_editing_a_piece_that_the_recipe_lacks():
    with pytest.raises(AdaptationError, match=r"no EMATeacher.*Entropy"):
        Recipe("tent").without(ttahooks.EMATeacher)
