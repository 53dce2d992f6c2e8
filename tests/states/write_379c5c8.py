"""Writes the format 2 fixtures, with ttahooks of commit 379c5c8 and tests/ on the path: python FILE DIRECTORY."""

import sys
from pathlib import Path

import torch

import ttahooks

import saved_states

if __name__ == "__main__":
    directory = Path(sys.argv[1])
    recipes = {name: saved_states.record(name) for name in ttahooks.Recipe.names()}
    scenarios = {name: saved_states.record_scenario(name) for name in saved_states.SCENARIOS}
    torch.save(recipes, directory / "format2-released.state")
    torch.save(scenarios | {"attachment": saved_states.record_attachment()}, directory / "format2-scenarios.state")
    torch.save(saved_states.record_snapshots(), directory / "snapshots.pickle")
