"""A step of a published method against one of its plain loop."""

import pytest

from benchmarks.workloads import baseline, ours, workload

# Means are taken over multiples of 32 rounds where that is affordable, since the guard's checks are periodic.
CASES = [
    ("resnet20-b50", "open", "cotta", True, 8),
    ("resnet20-b50", "closed", "cotta", True, 96),
    ("resnet20-b50", "open", "cotta-fast", True, 32),
    ("resnet20-b50", "tent", "tent", False, 96),
    ("resnet20-b50", "tent", "tent", True, 96),
    ("resnet20-b1", "open", "cotta", True, 32),
    ("resnet20-b1", "tent", "tent", False, 96),
    ("resnet20-b1", "tent", "tent", True, 96),
    ("resnet50-b4", "open", "cotta", True, 2),
    ("resnet50-b4", "closed", "cotta", True, 9),
    ("pretrained50-b4", "closed", "cotta", True, 9),
    ("espnet-b1", "open", "cotta", True, 4),
]
# The guard tries the statistics on every call until it has seen 32 images, and again after a false alarm in the
# pretrained model's 22nd batch.
WARM_UP = {"resnet20-b1": 32, "resnet50-b4": 8, "pretrained50-b4": 32}


@pytest.mark.parametrize(("name", "method", "recipe", "guard", "rounds"), CASES)
def test_step(benchmark_interleaved, record_result, name, method, recipe, guard, rounds, device):
    model, batches = workload(name, device)
    plain = baseline(model, name, method)
    with ours(model, name, method, recipe, guard=guard):
        mine, theirs = benchmark_interleaved(model, plain, batches, rounds, WARM_UP.get(name, 1))
    against = "plain TENT" if method == "tent" else f"plain CoTTA, gate {method}"
    record_result(
        f"{device} {name:13} {recipe + ('' if guard else ', no guard'):15} {1000 * mine:7.1f} ms | {against:24} "
        f"{1000 * theirs:7.1f} ms | {theirs / mine:5.2f} times as fast"
    )
