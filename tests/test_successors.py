"""Every published recipe against a plain loop on real images, and mixtures that no paper has."""

import pytest
import torch
from einops import rearrange

import ttahooks
from ttahooks import Recipe

import reference_methods as plain
from benchmarks.plain import Cotta, Tent
from helpers import (
    LEARNERS,
    adapted,
    build_learner,
    error,
    force_learning,
    noisy_batches,
    predict,
    recipe_named,
    sgd,
    student,
    trained,
    weights,
)


def mirror(pixels):
    return pixels.flip(-1)


@pytest.fixture(scope="module")
def batches(corrupted):
    return corrupted["shot_noise"][0][:80].double().split(20)


@pytest.fixture
def resnet(resnet):
    """In double precision, since a few large steps amplify rounding."""
    return resnet.double()


def run(model, recipe, batches):
    """The logits, and the share of each batch that the filters kept."""
    with ttahooks.adapt(model, recipe, guard=False) as tta:
        logits, kept = zip(*((model(batch), tta.metrics.get("kept")) for batch in batches), strict=True)
    return torch.cat(logits), kept


def assert_agree(logits, expected, without_learning):
    expected = torch.cat(list(expected))
    assert (logits - expected).abs().mean() < min(0.002, (without_learning - expected).abs().mean() / 10)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("sar", {}),
        ("rdumb", {"every": 3}),
        ("roid", {"augment": mirror}),
        ("cmf", {"augment": mirror}),
        ("pseudo-label", {}),
    ],
)
def test_recipe_agrees_with_a_plain_loop(resnet, batches, name, options):
    logits, kept = run(resnet, Recipe(name, optimizer=sgd, **options), batches)
    expected = getattr(plain, name.replace("-", "_"))(resnet, batches, sgd, **options)
    assert_agree(logits, expected, run(resnet, Recipe(name, lr=0, **options), batches)[0])
    assert name == "pseudo-label" or all(0 < share < 1 for share in kept)


def test_bn_alpha(resnet, batches):
    assert_agree(run(resnet, Recipe("bn-alpha"), batches)[0], plain.bn_alpha(resnet, batches), predict(resnet, batches))


def test_eata(fixtures, resnet, batches):
    clean = fixtures.cifar10_source()[0][:80].double()
    recipe = Recipe("eata", optimizer=sgd, clean=clean).replace(ttahooks.FisherPenalty(clean, strength=2e4))
    logits, kept = run(resnet, recipe, batches)
    without_penalty = run(resnet, Recipe("eta", optimizer=sgd), batches)[0]
    assert_agree(logits, plain.eata(resnet, batches, sgd, clean.split(64), 2e4), without_penalty)
    assert all(0 < share < 1 for share in kept)


def test_deyo(resnet, batches):
    seen = []

    class Watch(ttahooks.Piece):
        def normalize(self, step, site):
            if site.label == "tiles" and site.depth == 0:
                seen.append(latest[-1])

    latest, forward = [], resnet.conv1.forward
    resnet.conv1.forward = lambda images: latest.append(images) or forward(images)
    resnet.normalizes = False
    batches = [4 * batch - 2 for batch in batches]
    logits, kept = run(resnet, Recipe("deyo", optimizer=sgd).plus(Watch()), batches)
    shuffled = list(seen)
    del resnet.conv1.forward
    still = run(resnet, Recipe("deyo", lr=0), batches)[0]
    assert_agree(logits, plain.deyo(resnet, batches, sgd, shuffled), still)
    assert all(0 < share < 1 for share in kept)

    def tiles(images):
        return rearrange(images, "n c (a h) (b w) -> n (a b) (c h w)", a=4, b=4).sum(2).round(decimals=6)

    originals = tiles(batches[0]).sort().values.tolist()
    assert all(row in originals for row in tiles(shuffled[0]).sort().values.tolist())
    assert not any(row in tiles(batches[0]).tolist() for row in tiles(shuffled[0]).tolist())


def test_rotta(resnet, corrupted):
    """It updates after every 64 images, so the last batch follows two updates."""
    batches, options = corrupted["shot_noise"][0][:150].split([50, 50, 30, 20]), {"augment": mirror, "decay": 0.5}
    resnet.float()
    logits, _ = run(resnet, Recipe("rotta", optimizer=sgd, **options), batches)
    still = run(resnet, Recipe("rotta", lr=0, **options), batches)[0]
    assert_agree(logits, plain.rotta(resnet, batches, sgd, **options), still)


@pytest.mark.parametrize("name", ["rmt", "petta"])
def test_recipes_with_prototypes_agree_with_plain_loops(fixtures, resnet, batches, name):
    images, labels = (part[:80] for part in fixtures.cifar10_source())
    source_data, options, batches = (images.double(), labels), {"augment": mirror, "decay": 0.5}, batches[:3]
    reference, results = ttahooks.fit_reference(resnet, source_data, progress=False), []
    for learning in ({"optimizer": sgd}, {"lr": 0}):
        with ttahooks.adapt(resnet, name, reference=reference, guard=False, **options, **learning) as tta:
            results.append(predict(resnet, batches))
    if name == "rmt":  # At a learning rate of 0 it still has its initial values.
        options["projection"] = tta.state_dict()["body"]["pieces"]["PrototypeContrast"]["projection"]
    assert_agree(results[0], getattr(plain, name)(resnet, batches, sgd, source_data=source_data, **options), results[1])


def test_cotta_agrees_with_the_benchmarks_baseline(resnet, batches):
    options = {"threshold": 0.95, "views": 1, "decay": 0.5, "restore": 0}
    logits, _ = run(resnet, Recipe("cotta", augment=mirror, optimizer=sgd, **options), batches)
    still = run(resnet, Recipe("cotta", augment=mirror, lr=0, **options), batches)[0]
    assert_agree(logits, map(Cotta(resnet, mirror, optimizer=sgd, **options), batches), still)


def test_rotta_beats_batch_statistics_on_a_sorted_stream(resnet, corrupted):
    resnet.float()
    images, labels = (part[:600] for part in corrupted["fog"])
    order = labels.argsort(stable=True)
    errors = {
        name: error(adapted(resnet, name, images[order].split(50), guard=False), labels[order])
        for name in ("rotta", "bn", "tent")
    }
    assert errors["rotta"] < min(errors["bn"], errors["tent"]) - 20


def test_sar_restarts_when_the_loss_is_too_low():
    model = trained()
    with ttahooks.adapt(model, Recipe("sar").replace(ttahooks.LowLossReset(floor=10))) as tta:
        model(noisy_batches()[0])
        assert tta.metrics["restarted"] == 1
        assert torch.equal(student(tta), weights(model))


def test_a_filter_that_keeps_nothing_skips_the_update():
    model = trained()
    with ttahooks.adapt(model, Recipe("eta").replace(ttahooks.EntropyFilter(0))) as tta:
        assert predict(model, noisy_batches()).isfinite().all()
        assert (tta.metrics["kept"], tta.metrics["updated"]) == (0, 0)
        assert torch.equal(student(tta), weights(model))


def test_episodic_tent_predicts_after_its_updates():
    logits = adapted(trained(), "tent", noisy_batches(), episodic=True, updates=3, optimizer=sgd, guard=False)
    expected = [list(map(Tent(trained(), sgd), [batch] * 4))[-1] for batch in noisy_batches()]
    torch.testing.assert_close(logits, torch.cat(expected), atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", LEARNERS)
def test_episodes_are_independent_and_updates_repeat(name):
    model, batches = build_learner(name), noisy_batches(2, 64)
    recipe = force_learning(recipe_named(name, episodic=True, updates=2))
    with ttahooks.adapt(model, recipe) as tta:
        alone = model(batches[1])
        assert tta.metrics["updated"] >= 2
    assert torch.equal(adapted(model, recipe, batches)[64:], alone)


def test_cotta_with_etas_filter():
    recipe = recipe_named("cotta", decay=0.5)
    logits, kept = run(trained(), recipe.plus(ttahooks.EntropyFilter(), ttahooks.RedundancyFilter()), noisy_batches())
    bare = run(trained(), recipe, noisy_batches())[0]
    assert all(0 < share < 1 for share in kept)
    assert torch.equal(logits[:40], bare[:40]) and not torch.equal(logits[40:], bare[40:])


def test_tent_with_a_certain_restore_is_bn():
    restored = adapted(trained(), Recipe("tent").plus(ttahooks.StochasticRestore(p=1)), noisy_batches())
    assert torch.equal(restored, adapted(trained(), "bn", noisy_batches()))


def test_a_users_own_loss():
    class MyEntropy(ttahooks.Piece):
        requires, provides = ("optimizer",), ("loss",)

        def loss(self, step):
            return step.mean(torch.distributions.Categorical(logits=step.logits).entropy())

    eta = Recipe("eta", optimizer=sgd)
    logits = adapted(trained(), eta.replace(ttahooks.Entropy, MyEntropy()), noisy_batches())
    torch.testing.assert_close(logits, adapted(trained(), eta, noisy_batches()), atol=1e-4, rtol=0)


def test_lwf_is_the_tempered_divergence_from_the_source():
    model, (first, second) = trained(), noisy_batches(2)
    losses = []
    for extra in ([], [ttahooks.LwF(3, 2)]):
        with ttahooks.adapt(model, Recipe("tent", optimizer=sgd).plus(*extra), guard=False) as tta:
            logits = predict(model, [first, second])[40:]
            losses.append(tta.metrics["loss"])
    source = adapted(model, "bn", [second], guard=False)
    divergence = torch.kl_div((logits / 2).log_softmax(1), (source / 2).softmax(1)).sum(1).mean()
    assert losses[1] - losses[0] == pytest.approx(3 * 4 * divergence.item(), rel=0.02)


@pytest.mark.parametrize("name", ["neo", "lame", "t3a"])
@pytest.mark.parametrize("size", [20, 3])
def test_methods_on_features_agree_with_a_plain_loop(resnet, batches, name, size):
    batches = torch.cat(batches)[: 4 * size].split(size) * 2
    assert_agree(
        adapted(resnet, name, batches, guard=False), getattr(plain, name)(resnet, batches), predict(resnet, batches)
    )


def test_memo_agrees_with_a_plain_loop_at_any_batch_size(resnet, batches):
    def views(copies):
        return copies * torch.linspace(0.5, 1, len(copies)).view(-1, 1, 1, 1)

    images = batches[0][:4]
    logits, still = (
        adapted(resnet, Recipe("memo", views=3, augment=views, lr=lr), images.split(3), guard=False) for lr in (None, 0)
    )
    assert_agree(logits, plain.memo(resnet, images, lambda image: views(image.repeat(3, 1, 1, 1))), still)


def test_memos_own_views_are_seeded_and_differ():
    first, again, other = (adapted(trained(), "memo", noisy_batches(1, 2), views=4, seed=seed) for seed in (0, 0, 1))
    assert torch.equal(first, again) and not torch.equal(first, other)


def test_methods_on_features_need_a_linear_layer():
    model = torch.nn.Sequential(*trained()[:3], torch.nn.Conv2d(32, 10, 3), torch.nn.Flatten())
    with pytest.raises(ttahooks.AdaptationError, match=r"last linear layer.*'lite'"):
        adapted(model, "lame", noisy_batches(1))
