"""Saved state of earlier formats, and pickled snapshots of earlier releases, in the terms of the current ones."""

import sys
from collections.abc import Mapping
from functools import partial
from types import ModuleType
from typing import Any

from ttahooks.outputs.classification import ClassificationAdapter
from ttahooks.outputs.segmentation import SegmentationAdapter
from ttahooks.runtime.moments import Moments
from ttahooks.runtime.norm_layers import Layer
from ttahooks.runtime.taps import Tap
from ttahooks.snapshots.corrections import Corrections
from ttahooks.snapshots.layers import StatisticsPerUse
from ttahooks.snapshots.module import get_snapshot_class

_DECIDING_PIECES = ("Controller", "InputRepair", "SettledStats", "Centring")
_IMBALANCE_KEYS = {
    "level": "score",
    "bias": "bias",
    "runs": "correlated_samples",
    "style": "is_covariate_shift",
    "looking": "is_shift_check_due",
    "recent": "recent_logits",
    "cues": "pending_signals",
}


def migrate_state(state: Mapping[str, Any]) -> dict[str, Any]:
    """Return `state` in the current format."""
    for migrate in (from_format_1, from_format_2)[state["format"] - 1 :]:
        state = migrate(state)
    return dict(state)


def _first_auto(dense: bool) -> dict[str, dict[str, Any]]:
    """`auto` as format 1 knew it."""
    return {
        "ParamSelector": {"include": "vectors", "exclude": []},
        "BalancedStats": {},
        "ViewEnsemble": {"views": 3},
        "DiversityWeight": {},
        "Entropy": {},
        "Optimize": {"lr": 2.5e-5 if dense else 5e-4, "method": "adam", "optimizer": None},
        "PullToSource": {"rate": 0.01},
    }


def from_format_1(state: Mapping[str, Any]) -> dict[str, Any]:
    """It had one stream, took every output for logits, and did not record the recipe's name."""
    task, body = state["task"], state["body"]
    auto = _first_auto(bool(task and task["dense"]))
    # Recipes that were edited from `auto` count too; BalancedStats beside these pieces is in no other.
    named = "BalancedStats" in state["recipe"] and len(auto.keys() & state["recipe"].keys()) >= len(auto) - 2
    return {
        **state,
        "task": task and {**task, "output": "logits", "reason": "saved state"},
        "name": "auto" if named else None,
        "defaults": auto if named else {},
        "body": body and {**body, "verdict": {}, "screen": {}},
        "streams": {},
    }


def from_format_2(state: Mapping[str, Any]) -> dict[str, Any]:
    """Its filter, statistics and centering each had a piece that chose them. The controller now holds the decision."""
    streams = {key: _migrate_stream(stream) for key, stream in state["streams"].items()}
    return _migrate_stream(state) | {"streams": streams}


def _migrate_stream(stream: Mapping[str, Any]) -> dict[str, Any]:
    body = stream["body"]
    pieces = dict(body["pieces"]) if body else {}
    if "Controller" in pieces:
        pieces |= _migrate_deciding_pieces(pieces, stream["task"])
    elif stream["name"] == "auto" and (weight := pieces.get("BalancedStats", {}).get("share")):
        # Format 1's `auto` had chosen a blend weight, which stays until the first search finds a better one.
        pieces["Controller"] = {"decision": (("none", weight, 1.0, 0.0), None, True)}
    return {**stream, "body": body and {**body, "pieces": pieces}}


def _migrate_deciding_pieces(pieces: Mapping[str, Any], task: Mapping[str, Any]) -> dict[str, Any]:
    migrated = {"Controller": _migrate_controller(pieces, task)}
    if "InputRepair" in pieces:
        migrated["InputRepair"] = {}
    if statistics := pieces.get("SettledStats"):
        is_early = statistics.get("early", False)
        sites = {name: site["moments"] for name, site in statistics["sites"].items() if not (is_early and site["late"])}
        counts = {"sample_count": statistics["seen"], "calls_until_refresh": statistics["wait"]}
        migrated["SettledStats"] = {"sites": sites, **counts}
    if centering := pieces.get("Centring"):
        migrated["Centring"] = {"sample_count": centering["seen"]} | {k: v for k, v in centering.items() if k == "mean"}
    return migrated


def _read_candidate(pieces: Mapping[str, Any], is_dense: bool) -> tuple[str, float, float, float]:
    """Return the fields of the `Candidate` that format 2's pieces were applying."""
    controller, repair, statistics, centering = (pieces.get(name, {}) for name in _DECIDING_PIECES)
    weight, max_depth = statistics.get("share", 0.0) * bool(statistics.get("sites")), 1.0
    if weight and statistics.get("early"):
        weight, max_depth = weight if is_dense else max(weight, 0.5), 0.5
    if is_dense and not statistics:
        weight = pieces.get("MildShiftGuard", {}).get("share", 0.0)
    # It subtracted 70% of the mean in a model with BatchNorm, which is one whose distances were measured.
    fraction = (0.7 if controller["look"].get("whole") else 1.0) * bool(centering.get("seen"))
    return repair.get("filter", "none"), weight, max_depth, fraction


def _migrate_controller(pieces: Mapping[str, Any], task: Mapping[str, Any]) -> dict[str, Any]:
    old, repair, candidate = pieces["Controller"], pieces.get("InputRepair", {}), _read_candidate(pieces, task["dense"])
    is_unscored = task["output"] in ("other", "detections")
    is_shifted = old["shifted"] or old["active"] or candidate != ("none", 0.0, 1.0, 0.0)
    search: dict[str, Any] = {"window": [], "is_in_round": False, "trials": {}, "shift": {}, "sample_count": 0}
    imbalance = {new: old[key] for key, new in _IMBALANCE_KEYS.items() if key in old}
    return {
        "search": search if old["looking"] or repair.get("alive") else None,
        "decision": (candidate, repair.get("second") or None, is_shifted, is_unscored and old["skewed"]),
        "distance": old["look"].get("whole", 0.0),
        "value_range": repair.get("limits"),
        "is_active": old["active"],
        "is_static_scene": old["still"],
        "samples_since_change": old["age"],
        "change": old["change"],
        "imbalance": imbalance | {"is_imbalanced": old["skewed"] and not is_unscored},
    }


class _Turns:
    """It became `StatisticsPerUse`."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__class__ = StatisticsPerUse  # type: ignore[assignment]
        vars(self).update(layer=state["layer"], use_count=state["uses"], use_index=0)


class _Forward:
    """It was the snapshot's instance-level `forward`, and now passes calls on to that of the snapshot's new class."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        # The snapshot's own attributes are restored after this object, which is one of them.
        self.snapshot, kind = state["twin"], state["kind"]
        base: Any = type(self.snapshot)
        is_class_forward = getattr(state["inner"], "func", None) is base.forward
        task, logits = (kind.task, kind.where) if kind else (None, None)
        corrections = Corrections(state["repair"], state["where"], task, logits, state["tap"], True, state["turns"])
        corrections.instance_forward = None if is_class_forward else state["inner"]
        self.snapshot.__class__ = get_snapshot_class(base)
        vars(self.snapshot)["ttahooks_corrections"] = corrections
        self.__wrapped__ = partial(type(self.snapshot).forward, self.snapshot)
        self.__code__ = base.forward.__code__

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self.snapshot, "forward")


_PICKLED_MODULES: dict[str, dict[str, type]] = {
    "ttahooks.engine.frozen": {"_Turns": _Turns, "_Forward": _Forward},
    "ttahooks.modules": {},
    "ttahooks.modules.batchnorm": {"Layer": Layer, "Moments": Moments},
    "ttahooks.modules.taps": {"Tap": Tap},
    "ttahooks.outputs.classes": {"Classes": ClassificationAdapter},
    "ttahooks.outputs.maps": {"Maps": SegmentationAdapter},
}
"""The names in pickled snapshots. `pickle` imports the package first, and then finds them in `sys.modules`."""

for _name, _classes in _PICKLED_MODULES.items():
    sys.modules[_name] = ModuleType(_name)
    vars(sys.modules[_name]).update(_classes, __path__=[])
