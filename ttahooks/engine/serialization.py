"""The format of saved state, and the checks that it belongs where it is loaded."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict
from typing import Any

from ttahooks.engine.config import AdaptationConfig
from ttahooks.engine.migration import migrate_state
from ttahooks.engine.stream import Stream
from ttahooks.errors import AdaptationError
from ttahooks.protocol import Piece, Task
from ttahooks.protocol.piece import index_by_name, settings_of
from ttahooks.runtime.digest import compute_digest

FORMAT = 3
Key = str | int | None
Settings = dict[str, dict[str, Any]]


def pack(streams: Mapping[Key, Stream], model: str, **more: Any) -> dict[str, Any]:
    """The streams' state, with what it belongs to. The key None is the default stream, and `model` a digest."""
    packed = {key: _packed(stream) for key, stream in streams.items()}
    default = packed.pop(None)
    if more:
        default["body"] |= more
    state = {"format": FORMAT, "model": model, **default, "streams": packed}
    return state | {"checksum": compute_digest(state)}


def open_state(state: Any, model_digests: Iterable[str]) -> dict[str, Any]:
    """The state in the current format, if it is whole and belongs to a model with one of these digests."""
    if not isinstance(state, Mapping) or "format" not in state:
        raise AdaptationError("This is not ttahooks state: pass what state_dict() of an adaptation returned.")
    if state["format"] not in range(1, FORMAT + 1):
        raise AdaptationError(
            f"The state has format {state['format']!r}; this release reads up to {FORMAT}. Upgrade ttahooks."
        )
    if state.get("checksum") != compute_digest({key: value for key, value in state.items() if key != "checksum"}):
        raise AdaptationError("The state was damaged or edited after it was saved: load an untouched copy.")
    if state["model"] not in model_digests:
        raise AdaptationError(
            "The state belongs to another model, or to other source weights: load the checkpoint that it started "
            "from, in the same precision, and then the state."
        )
    return migrate_state(state)


def unpack(saved: Mapping[str, Any], current: Stream) -> Stream:
    """A stream that continues one saved stream, if that belongs to the same recipe. `current` stays as it is."""
    task, body = saved["task"] and Task(**saved["task"]), saved["body"]
    if task and body:
        _check_stream(current.setup, task, saved)
    free = _compare(saved, _described(current.setup, task))
    return current.loaded(task, body, own_selection="ParamSelector" in free and bool(body and body["student"]))


def _check_stream(setup: AdaptationConfig, task: Task, saved: Mapping[str, Any]) -> None:
    if missing := [name for name in saved["recipe"] if name not in saved["body"]["pieces"]]:
        raise AdaptationError(f"The state lacks the entry of its {', '.join(missing)}: load an untouched copy.")
    if setup.output_options.output == "other" and task.scores:
        raise AdaptationError(f"The state belongs to {task}: drop output='other' to load it.")
    if setup.recipe.needs_scores and not task.scores:
        raise AdaptationError(f"The state belongs to another recipe, which ran with {task}. Pass the same recipe.")
    if saved["body"].get("reference") not in (None, setup.reference and setup.reference.checksum):
        raise AdaptationError(
            "The state was saved with a reference, which this adaptation lacks: pass the same reference=."
        )


def _packed(stream: Stream) -> dict[str, Any]:
    body = stream.save()
    task = stream.context.task if body and stream.context else None
    return {"task": task and asdict(task), **_described(stream.setup, task), "body": body}


def _described(setup: AdaptationConfig, task: Task | None) -> dict[str, Any]:
    """The recipe as data, beside the defaults of its name. That lets a default change without a migration."""
    name, task = setup.recipe.name, task or Task()
    return {
        "recipe": _settings(setup.recipe.build_pieces(task)),
        "name": name,
        "defaults": _settings(setup.recipe.build_defaults(task)),
    }


def _settings(pieces: list[Piece]) -> Settings:
    return {name: settings_of(piece) for name, piece in index_by_name(pieces).items() if not piece.optional}


def _compare(saved: Mapping[str, Any], ours: Mapping[str, Any]) -> set[str]:
    """Require the same pieces and settings, other than by a change of defaults. Return the pieces left at theirs."""
    old, new = (saved["defaults"], ours["defaults"]) if saved["name"] == ours["name"] else ({}, {})
    free = {name for name in old.keys() & new.keys() if _has_defaults(name, saved) and _has_defaults(name, ours)}
    either = {*(old.keys() ^ new.keys()), "Controller"}  # The last is added for the pieces that need it.
    saved_names, names = ([name for name in side["recipe"] if name not in either] for side in (saved, ours))
    _check_piece_names(saved_names, names, may_be_reordered=old != new)
    changed = [each for name in saved_names for each in _list_changed_settings(name, saved, ours, old, new)]
    if changed:
        raise AdaptationError(f"The state was saved with other settings: pass {', '.join(changed)} to load it.")
    return free


def _check_piece_names(saved_names: list[str], names: list[str], *, may_be_reordered: bool) -> None:
    if saved_names != names and not (may_be_reordered and sorted(saved_names) == sorted(names)):
        raise AdaptationError(
            f"The state belongs to another recipe. It has {', '.join(saved_names) or 'no pieces'}; this adaptation has "
            f"{', '.join(names) or 'none'}. Pass the same recipe and guard."
        )


def _has_defaults(name: str, side: Mapping[str, Any]) -> bool:
    return side["recipe"].get(name) == side["defaults"][name]


def _list_changed_settings(
    name: str, saved: Mapping[str, Any], ours: Mapping[str, Any], old: Settings, new: Settings
) -> list[str]:
    """Only the saved settings are compared, so that a piece can gain new ones. `old` and `new` are the defaults."""
    return [
        f"{name}({key}={value!r})"
        for key, value in saved["recipe"][name].items()
        if (now := ours["recipe"][name].get(key)) != value
        and not (name in old and name in new and (old[name].get(key), new[name].get(key)) == (value, now))
    ]
