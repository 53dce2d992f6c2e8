"""Varies the policy's thresholds on cached logits, leaving one model out: python -m benchmarks.policy DIRECTORY."""

import argparse
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import mean
from unittest.mock import patch

import torch
from torch import Tensor

import ttahooks
from ttahooks.control import evidence as scoring
from ttahooks.control import trials
from ttahooks.estimators.scores import center_logits
from ttahooks.policy import class_scores, rules, thresholds
from ttahooks.policy.records import NO_FILTER, SOURCE, Candidate, Decision, SearchSpace, Signals
from ttahooks.tools import Repair, get_repair

from benchmarks.suite import Outcome, compare_errors, format_summary
from benchmarks.suite_streams import SuiteStream, generate_streams

WINDOW_SIZE, SAMPLE_COUNT = 32, 192
HARM_PENALTY_POINTS = 20
VARIED_THRESHOLDS = {
    scoring: ("CONFIDENCE_WEIGHT", "PEAK_WEIGHT", "CONSENSUS_WEIGHT", "DISAGREEMENT_WEIGHT"),
    class_scores: ("MIN_SCORE_GAIN", "MARGIN_STANDARD_ERRORS", "MAX_DISTANCE_RATIO"),
}


class Recorder(ttahooks.Piece):
    """Runs every candidate on every batch, and keeps the logits."""

    def setup(self) -> None:
        self.blend_weight = (
            rules.get_default_blend_weight(len(layers), is_dense=False)
            if (layers := self.context.student.layers)
            else 0.0
        )
        statistics = [(self.blend_weight, 1.0), (1.0, thresholds.EARLY_DEPTH), (1.0, 1.0)] if self.blend_weight else []
        self.trials = {
            Candidate(name, *each): {} for name in (NO_FILTER, *Repair.names) for each in [(0.0, 1.0), *statistics]
        }

    def begin(self, step: ttahooks.Step) -> None:
        for candidate, trial in self.trials.items():
            input_filter = get_repair(candidate.input_filter, 0.0, 1.0)
            self.trials[candidate] = trials.run_trial(step, step.raw, candidate, trial, input_filter)


@dataclass(frozen=True)
class Recording:
    name: str
    space: SearchSpace
    logits: dict[Candidate, Tensor]
    distances: dict[Candidate, Tensor]
    labels: Tensor
    indices: Tensor


def load_recording(stream: SuiteStream, path: Path) -> Recording:
    """Return the candidates' logits on the start of `stream`, and cache them in `path`."""
    if not path.exists():
        with ttahooks.adapt(stream.model, [Recorder()], guard=False, output="logits") as tta:
            for batch in stream.images[:SAMPLE_COUNT].split(WINDOW_SIZE):
                stream.model(batch)
            (recorder,) = tta.pieces
        torch.save((recorder.blend_weight, {tuple(key): each for key, each in recorder.trials.items()}), path)
    blend_weight, saved_trials = torch.load(path)
    space = SearchSpace("classes", Repair.names, blend_weight, (0.0, thresholds.CENTERING))
    logits, distances = (
        {Candidate(*key): each[name] for key, each in saved_trials.items()} for name in ("logits", "distance")
    )
    return Recording(stream.name, space, logits, distances, stream.labels[:SAMPLE_COUNT], stream.indices[:SAMPLE_COUNT])


def replay_search(recording: Recording) -> Decision:
    """Return the policy's last decision."""
    decision, survivors, finished = Decision(), [SOURCE], {}
    for end in range(WINDOW_SIZE, len(recording.labels) + 1, WINDOW_SIZE):
        current, pending = {}, survivors
        while pending:
            for candidate in pending:
                logits = recording.logits[candidate][:end]
                current[candidate] = finished.get(candidate, {}) | {
                    "image_count": end,
                    "window_count": WINDOW_SIZE,
                    "logits": logits[-WINDOW_SIZE:],
                    "distance": recording.distances[candidate],
                    "summary": logits.new_zeros(2),
                    "mean_logits": center_logits(logits).mean(0),
                }
            result = scoring.finish_round(current, recording.space)
            evidence = scoring.compute_score_evidence(result, recording.space)
            signals = Signals(recording.space, evidence, None, end - WINDOW_SIZE, decision)
            pending = rules.propose_candidates(signals)
        decision, finished = rules.decide(signals), result
        if not (survivors := rules.select_survivors(replace(signals, sample_count=end), decision)):
            break
    return decision


def score_recording(recording: Recording) -> Outcome:
    """Apply the last decision to the whole recording."""
    candidate = replay_search(recording).candidate
    logits = recording.logits[candidate.uncentered]
    corrected = logits - candidate.centering * center_logits(logits).mean(0)
    errors = (each.argmax(1) != recording.labels for each in (recording.logits[SOURCE], corrected))
    return compare_errors(recording.name, *errors, recording.indices)


def generate_variants(recordings: list[Recording]) -> Iterator[tuple[str, list[Outcome]]]:
    """Yield the outcomes of the defaults, and of each threshold at 0, a half and twice its value."""
    variants = {"defaults": nullcontext()}
    for module, names in VARIED_THRESHOLDS.items():
        for name in names:
            for value in (factor * getattr(thresholds, name) for factor in (0, 0.5, 2)):
                variants[f"{name} = {value:g}"] = patch.object(module, name, value)
    for label, override in variants.items():
        with override:
            outcomes = [score_recording(recording) for recording in recordings]
        yield label, outcomes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cache_directory", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--match", nargs="*", default=(), metavar="WORD", help="only streams with all of these words")
    arguments, variants = parser.parse_args(), {}
    arguments.cache_directory.mkdir(parents=True, exist_ok=True)
    recordings = [
        load_recording(stream, arguments.cache_directory / f"{stream.name} seed{arguments.seed}.pt")
        for stream in generate_streams(arguments.seed, arguments.match)
    ]
    for label, variants[label] in generate_variants(recordings):
        print(f"{label:32}{format_summary(variants[label])}", flush=True)
    for model in dict.fromkeys(recording.name.split()[0] for recording in recordings):
        utilities = {
            label: mean(
                [each.gain - HARM_PENALTY_POINTS * each.is_harmed for each in outcomes if each.name.split()[0] != model]
                or [0.0]
            )
            for label, outcomes in variants.items()
        }
        best = max(utilities, key=utilities.__getitem__)
        held_out = [each for each in variants[best] if each.name.split()[0] == model]
        print(f"Best without {model}: {best}. On {model}: {format_summary(held_out)}")


if __name__ == "__main__":
    main()
