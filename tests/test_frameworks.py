"""A plain `with` around other people's loops."""

import lightning
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch._dynamo.testing import CompileCounter
from torch.utils.data import DataLoader
from torchvision.transforms.functional import to_pil_image

import ttahooks

from benchmarks.plain import descend
from helpers import (
    adapted,
    digits,
    fingerprint,
    force_learning,
    noisy_batches,
    predict,
    recipe_named,
    sgd,
    trained,
    weights,
)

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


@pytest.fixture(params=["tent", "cotta", "auto"])
def recipe(request):
    return recipe_named(request.param, optimizer=sgd)


def assert_like_the_plain_loop(logits, expected, source, tolerance=0.01):
    torch.testing.assert_close(logits, expected, atol=tolerance, rtol=0)
    assert (logits - source).abs().max() > 2 * tolerance


class Lit(lightning.LightningModule):
    def __init__(self, recipe=None):
        super().__init__()
        self.net, self.recipe, self.seen = trained().train(), recipe, []

    def forward(self, images):
        return self.net(images)

    def test_step(self, images):
        self.seen.append(self(images))

    validation_step = test_step

    def training_step(self, images):
        return self(images).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())

    def on_validation_start(self):
        if self.recipe:
            self.tta = ttahooks.adapt(self.net, self.recipe).__enter__()

    def on_validation_end(self):
        if self.recipe:
            self.tta.__exit__(None, None, None)


@pytest.mark.parametrize("whole", [True, False], ids=["module", "its network"])
@pytest.mark.parametrize("method", ["test", "predict"])
def test_lightning(recipe, method, whole):
    module, trainer = Lit(), lightning.Trainer(accelerator="cpu", **QUIET)
    with ttahooks.adapt(module if whole else module.net, recipe):
        results = getattr(trainer, method)(module, DataLoader(torch.cat(noisy_batches()), 40))
    expected, source = (adapted(trained(), each, noisy_batches()) for each in (recipe, "source"))
    assert_like_the_plain_loop(torch.cat(module.seen or results), expected, source)
    assert torch.equal(weights(module), weights(trained()))


def test_validation_within_lightnings_fit():
    modules = [Lit(), Lit("auto")]
    for module in modules:
        torch.manual_seed(0)
        loader = DataLoader(torch.cat(noisy_batches()), 40, shuffle=True)
        lightning.Trainer(accelerator="cpu", max_epochs=2, **QUIET).fit(module, loader, loader)
    assert modules[1].tta.steps == 4 and not torch.allclose(*(module.seen[-1] for module in modules), atol=0.1)
    torch.testing.assert_close(*(module.state_dict() for module in modules), atol=0, rtol=0)


def test_validation_between_epochs_changes_no_bit_of_training(recipe):
    faded = [0.3 * batch + 0.3 for batch in noisy_batches()]

    def run(validates):
        torch.manual_seed(0)
        model, (images, labels) = trained().train(), digits()
        optimizer, tta = torch.optim.Adam(model.parameters()), ttahooks.adapt(model, recipe)
        for _ in range(3):
            for rows in torch.randperm(200).split(50):
                descend(optimizer, F.cross_entropy(model(images[rows]), labels[rows]))
            if validates:
                with tta, torch.inference_mode():
                    logits = predict(model, faded)
                assert tta.steps == 4 and not torch.allclose(logits, adapted(model, "source", faded), atol=0.01)
        return model.state_dict()

    torch.testing.assert_close(run(True), run(False), atol=0, rtol=0)


@pytest.fixture
def hf_model():
    torch.manual_seed(0)
    config = transformers.ResNetConfig(num_labels=5, embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1])
    model = transformers.ResNetForImageClassification(config).eval()
    model.classifier[1].weight.data *= 4  # So that differences exceed the rounding of bf16.
    return model


def hf_loop(model, recipe, batches):
    with ttahooks.adapt(model, recipe):
        return torch.cat([model(pixel_values=batch).logits for batch in batches])


@pytest.mark.parametrize("bf16", [False, True])
def test_hugging_face_trainer(recipe, hf_model, tmp_path, bf16):
    recipe = force_learning(recipe)  # No correction improves an untrained model, so `auto` would stay idle.
    with torch.autocast("cpu", enabled=bf16):
        expected = hf_loop(hf_model, recipe, noisy_batches()).float()
    dataset = [{"pixel_values": image, "labels": 0, "name": "a.png"} for image in torch.cat(noisy_batches())]
    arguments = transformers.TrainingArguments(
        tmp_path, per_device_eval_batch_size=40, use_cpu=True, bf16=bf16, report_to=[]
    )
    with ttahooks.adapt(hf_model, recipe):
        logits = transformers.Trainer(hf_model, arguments).predict(dataset).predictions
    source = hf_loop(hf_model, "source", noisy_batches())
    assert_like_the_plain_loop(torch.from_numpy(logits), expected, source, 0.05 if bf16 else 0.01)
    batch = noisy_batches()[0]
    assert torch.equal(hf_model(batch).logits, hf_model(batch).logits)


def test_hugging_face_pipeline(recipe, hf_model):
    recipe = force_learning(recipe)
    images = [to_pil_image(image) for image in torch.cat(noisy_batches(3))]
    processor = transformers.ViTImageProcessor(size={"height": 16, "width": 16})
    batches = processor(images, return_tensors="pt").pixel_values.split(40)
    expected, source = (hf_loop(hf_model, each, batches) for each in (recipe, "source"))
    classify = transformers.pipeline("image-classification", hf_model, image_processor=processor, device="cpu")
    with ttahooks.adapt(classify.model, recipe):
        results = classify(images, batch_size=40, function_to_apply="none")
    logits = [[entry["score"] for entry in sorted(result, key=lambda entry: entry["label"])] for result in results]
    assert_like_the_plain_loop(torch.tensor(logits), expected, source)


@pytest.mark.parametrize("when", ["before", "before, adapting the original", "inside", "in place", "in place, inside"])
@pytest.mark.parametrize("warm", [False, True])
def test_compile(recipe, when, warm):
    torch.compiler.reset()
    model, counter, batches = trained(), CompileCounter(), noisy_batches(5)
    called = torch.compile(model, backend=counter) if when.startswith("before") else model
    if when == "in place":
        model.compile(backend=counter)
    if warm:
        called(batches[0])
    with ttahooks.adapt(called if when == "before" else model, recipe):
        if when == "inside":
            called = torch.compile(model, backend=counter)
        if when == "in place, inside":
            model.compile(backend=counter)
        first = called(batches[0])
        with torch.compiler.set_stance("fail_on_recompile"):
            logits = torch.cat([first, predict(called, batches[1:])])
    assert_like_the_plain_loop(logits, adapted(trained(), recipe, batches), predict(trained(), batches))
    assert torch.equal(called(batches[0]), trained()(batches[0]))


def test_a_compiled_wrapper_is_left_as_it_was():
    model = torch.compile(trained(), backend="eager")
    before = fingerprint(model)
    adapted(model, "auto", noisy_batches())
    assert fingerprint(model) == before
