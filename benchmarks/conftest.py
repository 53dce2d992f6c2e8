"""Timing in turns, and the findings that are printed after pytest-benchmark's own table."""

import time
from itertools import cycle, islice
from statistics import fmean

import pytest
import torch

FINDINGS = []


def seconds(step, batch):
    start = time.perf_counter()
    step(batch)
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start


@pytest.fixture
def record_result():
    return FINDINGS.append


@pytest.fixture
def benchmark_interleaved(benchmark):
    """The mean seconds of two functions that take turns on the same batches, so that the machine's mood cancels out."""

    def run(ours, plain, batches, rounds, skipped=0):
        stream, theirs = cycle(batches), []
        for index, batch in enumerate(islice(stream, skipped)):
            ours(batch)
            if index < 2:
                plain(batch)

        def plain_turn():
            batch = next(stream)
            theirs.append(seconds(plain, batch))
            return (ours, batch), {}

        benchmark.pedantic(seconds, setup=plain_turn, rounds=rounds)
        benchmark.extra_info["plain_seconds"] = fmean(theirs)
        return benchmark.stats.stats.mean, fmean(theirs)

    return run


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return request.param


def pytest_terminal_summary(terminalreporter):
    terminalreporter.section("ttahooks against plain loops")
    for line in FINDINGS:
        terminalreporter.line(line)
