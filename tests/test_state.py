"""Saved state: across processes and releases, and refused where it does not belong."""

import copy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from monai.data import MetaTensor

import ttahooks
from ttahooks import AdaptationError, trees
from ttahooks.runtime.digest import compute_digest

import saved_states
from helpers import classifier, noisy_batches, predict, state_of, trained

HERE = Path(__file__).parent


def test_every_recipe_continues_bit_for_bit_in_a_new_process(tmp_path):
    subprocess.run([sys.executable, HERE / "saved_states.py", tmp_path / "states"], check=True)
    saved = torch.load(tmp_path / "states", weights_only=True)
    assert list(saved) == ttahooks.Recipe.names()
    for name, (state, expected) in saved.items():
        assert torch.equal(saved_states.continued(name, state), expected), name


def released(name):
    return torch.load(HERE / "states" / f"{name}.state", weights_only=True)


def learned(body):
    """Each trained weight, teacher weight, optimiser moment and stored image."""
    pieces = body["pieces"]
    parts = [
        body["student"],
        *(pieces.get(name, {}) for name in ("EMATeacher", "FisherPenalty", "ClassBalancedMemory")),
    ]
    return [*parts, pieces.get("Optimize", {}).get("state", {})]


@pytest.mark.parametrize("file", ["format1", "format2", "format2-released", "format3"])
def test_states_of_released_formats_open_whole(file):
    for name, (state, _) in released(file).items():
        *_, tta = saved_states.start(name)
        tta.load_state_dict(state)
        assert tta.steps == state["body"]["steps"] == 4
        torch.testing.assert_close(learned(tta.state_dict()["body"]), learned(state["body"]), atol=0, rtol=0)
        assert saved_states.continued(name, state).isfinite().all()


def test_every_recipe_of_the_release_continues_as_it_would_have():
    for name, (state, expected) in released("format2-released").items():
        if name == "lame":  # It has no state of its own, and the guard now keeps it off uncorrelated labels.
            continue
        logits = saved_states.continued(name, state)
        torch.testing.assert_close(logits, expected, atol=1e-3, rtol=0, msg=lambda text, name=name: name + text)


@pytest.mark.parametrize("name", saved_states.SCENARIOS)
def test_released_streams_open_whole_and_predict_as_they_did(name):
    (state, expected), (model, tta, keys) = released("format2-scenarios")[name], saved_states.start_scenario(name)
    tta.load_state_dict(state)
    # Format 3 moves some tensors, and drops those of a search that was in progress.
    reopened = [tensor for _, tensor in trees.tensors(tta.state_dict())]
    for path, tensor in trees.tensors(state):
        is_search_state = {"outcomes", "look"} & set(path)
        assert is_search_state or any(map(tensor.equal, reopened)), path
    with tta, tta.paused():
        logits = saved_states.run_scenario(model, tta, keys, saved_states.make_scenario_batches()[:1])
    torch.testing.assert_close(logits, expected, atol=1e-3, rtol=0)


def test_an_attachment_of_format_2_opens_whole():
    (weights, state, expected), (model, _, tta) = (
        released("format2-scenarios")["attachment"],
        saved_states.start_attachment(),
    )
    with tta:
        tta.load_state_dict(state)
        model.load_state_dict(weights)
        torch.testing.assert_close(
            tta.pseudo_labels(saved_states.make_scenario_batches()[0]), expected, atol=1e-4, rtol=0
        )
    assert tta.steps == 3


def test_a_cache_in_a_non_persistent_buffer_does_not_identify_the_model():
    model, fresh_model = trained(), trained()
    model.register_buffer("positions", torch.arange(12.0), persistent=False)
    fresh_model.register_buffer("positions", torch.zeros(0), persistent=False)
    with ttahooks.adapt(model) as tta:
        predict(model, noisy_batches())
    state, resumed = tta.state_dict(), ttahooks.adapt(fresh_model)
    resumed.load_state_dict(state)
    assert resumed.steps == 4
    # The release took the digest of every buffer.
    state = {key: value for key, value in state.items() if key != "checksum"}
    state["model"] = compute_digest({**dict(model.named_parameters()), **dict(model.named_buffers())})
    tta.load_state_dict(state | {"checksum": compute_digest(state)})


def test_bare_recipes_continue_as_they_would_have():
    for name, (state, expected) in released("format1-bare").items():
        if name != "auto":  # It is another method now.
            logits = saved_states.continued(name, state, guard=False)
            torch.testing.assert_close(logits, expected, atol=1e-3, rtol=0, msg=lambda text, name=name: name + text)


def test_the_first_auto_goes_on_training_what_it_records():
    state, (model, batches, tta) = released("format1")["auto"][0], saved_states.start("auto")
    tta.load_state_dict(state)
    with tta:
        for batch in batches:
            model(batch)
    again = tta.state_dict()
    before, after = state["body"]["student"], again["body"]["student"]
    assert before.keys() == after.keys() and "6.bias" in after and "output='logits'" in repr(tta)
    assert not any(torch.equal(before[name], after[name]) for name in before if name != "6.bias")
    assert saved_states.continued("auto", again).isfinite().all()


@pytest.mark.parametrize("blend_weight", [0.0, 0.5, 1.0])
def test_the_first_auto_keeps_its_blend_weight(blend_weight):
    state = {key: value for key, value in released("format1")["auto"][0].items() if key != "checksum"}
    state["body"]["pieces"]["BalancedStats"]["share"] = blend_weight
    *_, tta = saved_states.start("auto")
    tta.load_state_dict(state | {"checksum": compute_digest(state)})
    plan = ttahooks.Plan()
    tta.pieces[0].standing(plan)
    assert plan.decision.candidate == ttahooks.Candidate(blend_weight=blend_weight)


def test_a_released_attachment_opens_whole():
    (weights, state, expected), (model, batches, _) = released("format1-attach"), saved_states.start("source")
    pieces = [ttahooks.EMATeacher(0.7), ttahooks.StochasticRestore(0.1)]
    with ttahooks.attach(model, torch.optim.SGD(model.parameters(), 0.05), pieces) as tta:
        tta.load_state_dict(state)
        model.load_state_dict(weights)
        torch.testing.assert_close(tta.pseudo_labels(batches[0]), expected, atol=1e-4, rtol=0)
        torch.testing.assert_close(tta.state_dict()["body"]["source"], state["body"]["source"], atol=0, rtol=0)
    assert tta.steps == 3


@pytest.mark.parametrize("file", ["format1", "format2"])
def test_a_state_that_lacks_an_entry_is_refused(file):
    whole = released(file)["cotta"][0]
    for name in [*whole["body"]["pieces"], "a weight of the teacher"]:
        state = copy.deepcopy({key: value for key, value in whole.items() if key != "checksum"})
        pieces = state["body"]["pieces"]
        pieces.pop(name) if name in pieces else pieces["EMATeacher"].popitem()
        with pytest.raises(AdaptationError, match="lacks"):
            saved_states.start("cotta")[2].load_state_dict(state | {"checksum": compute_digest(state)})


def test_a_default_may_change_without_a_migration(monkeypatch):
    model = trained()
    with ttahooks.adapt(model, "rdumb") as tta:
        predict(model, noisy_batches())
    state = tta.state_dict()
    monkeypatch.setitem(ttahooks.recipes.catalog.rdumb.__kwdefaults__, "every", 500)
    resumed = ttahooks.adapt(model, "rdumb")
    resumed.load_state_dict(state)
    assert resumed.steps == 4
    assert_refused(model, "rdumb", state, "every=1000", every=3)


def test_subclassed_tensors_leave_plain_state(tmp_path):
    model = trained()
    with ttahooks.adapt(model, "rotta") as tta:
        assert type(model(MetaTensor(noisy_batches()[0]))) is MetaTensor
    torch.save(tta.state_dict(), tmp_path / "state")
    assert torch.load(tmp_path / "state", weights_only=True)["body"]["steps"] == 1


def test_the_current_format_has_such_a_file():
    assert (HERE / f"states/format{ttahooks.adapt(classifier()).state_dict()['format']}.state").is_file()


@pytest.fixture
def state():
    model = trained()
    with ttahooks.adapt(model, "tent") as tta:
        predict(model, noisy_batches())
        return tta.state_dict()


def assert_refused(model, recipe, state, message, **options):
    with ttahooks.adapt(model, recipe, **options) as tta:
        model(noisy_batches()[0])
        before = state_of(tta)
        with pytest.raises(AdaptationError, match=message):
            tta.load_state_dict(state)
        assert state_of(tta) == before


@pytest.mark.parametrize(
    ("recipe", "options", "message"),
    [
        ("eta", {}, "another recipe"),
        ("tent", {"guard": False}, "same recipe and guard"),
        ("tent", {"lr": 0.1}, r"Optimize\(lr=0.001\)"),
        ("tent", {"params": "all"}, "include='norm'"),
    ],
)
def test_state_of_another_recipe(state, recipe, options, message):
    assert_refused(trained(), recipe, state, message, **options)


def test_state_of_another_selection_by_function():
    model = trained()
    with ttahooks.adapt(model, "tent", params=lambda name, _: name == "0.1.bias") as tta:
        predict(model, noisy_batches())
    assert_refused(model, "tent", tta.state_dict(), "trains other", params=lambda name, _: name == "0.1.weight")


def test_state_of_another_task(state):
    assert_refused(trained(), "tent", state, "multilabel=", multilabel=True)


def test_state_of_other_weights(state):
    assert_refused(classifier(), "tent", state, "another model")


def test_what_is_not_whole_state(state):
    assert_refused(trained(), "tent", trained().state_dict(), "not ttahooks state")
    assert_refused(trained(), "tent", state | {"format": 99}, "Upgrade")
    state["body"]["student"].popitem()
    assert_refused(trained(), "tent", state, "damaged")


def test_state_is_a_copy_that_loading_does_not_consume(state):
    model = trained()
    with ttahooks.adapt(model, "tent") as tta:
        tta.load_state_dict(state)
        assert tta.steps == 4
        first = predict(model, noisy_batches())
        tta.load_state_dict(state)
        assert torch.equal(predict(model, noisy_batches()), first)
