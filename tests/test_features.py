"""Losses on features."""

import copy

import pytest
import torch
import torch.nn.functional as F

import ttahooks
from ttahooks import AdaptationError

from helpers import adapted, noisy_batches, sgd, student, trained, weights


class FeatureConsistency(ttahooks.Piece):
    requires, provides = ("teacher", "optimizer"), ("loss",)

    def __init__(self, layer, is_requested=True):
        self.layer, self.is_requested = layer, is_requested

    def begin(self, step):
        if self.is_requested:
            step.request_features(self.layer)

    def loss(self, step):
        return F.mse_loss(
            step.get_features(layer=self.layer), 0.5 * step.get_features(self.context.predictor, self.layer)
        )


def build_recipe(piece):
    return [ttahooks.ParamSelector("all"), ttahooks.EMATeacher(1.0), piece, ttahooks.Optimize(optimizer=sgd)]


@pytest.mark.parametrize("is_requested", [True, False])
@pytest.mark.parametrize(("layer", "module_count"), [(None, 6), ("1", 2)])
def test_a_loss_on_student_and_teacher_features_matches_a_plain_loop(layer, module_count, is_requested):
    model, batches, pass_sizes = trained(), noisy_batches(3), []
    plain = copy.deepcopy(model)
    optimizer = sgd(plain.parameters())
    for batch in batches:
        optimizer.zero_grad()
        F.mse_loss(plain[:module_count](batch), 0.5 * model[:module_count](batch).detach()).backward()
        optimizer.step()
    forward = model[0].forward
    model[0].forward = lambda images, note=pass_sizes.append: note(len(images)) or forward(images)
    with ttahooks.adapt(model, build_recipe(FeatureConsistency(layer, is_requested)), guard=False) as tta:
        for batch in batches:
            pass_sizes.clear()
            model(batch)
    torch.testing.assert_close(student(tta), weights(plain), atol=1e-5, rtol=0)
    assert len(pass_sizes) == (2 if is_requested else 4) and not torch.equal(weights(plain), weights(model))


def test_a_layers_output_is_read_before_an_in_place_activation():
    model, outputs = trained(), []
    model[0][2].inplace = True

    class Reader(ttahooks.Piece):
        def output(self, step):
            outputs.append(step.get_features(layer="0.1"))

    adapted(model, [Reader()], noisy_batches(1), guard=False)
    torch.testing.assert_close(outputs[0], model[0][:2](noisy_batches(1)[0]), atol=1e-5, rtol=0)


def test_the_head_has_a_graph_only_in_the_loss_stage():
    flags = []

    class HeadLoss(ttahooks.Piece):
        requires, provides = ("optimizer",), ("loss",)

        def loss(self, step):
            flags.append(step.head[0].requires_grad)
            return step.head[0].square().mean()

        def finish(self, step):
            flags.append(step.head[0].requires_grad)

    adapted(trained(), build_recipe(HeadLoss()), noisy_batches(1))
    assert flags == [True, False]


def test_an_unknown_layer_is_rejected():
    with pytest.raises(AdaptationError, match=r"layer='stage3' .*named_modules"):
        adapted(trained(), build_recipe(FeatureConsistency("stage3")), noisy_batches(1))


@pytest.mark.parametrize("name", ["rmt", "petta"])
def test_recipes_with_prototypes_need_a_reference(name):
    with pytest.raises(AdaptationError, match="fit_reference"):
        ttahooks.adapt(trained(), name)
