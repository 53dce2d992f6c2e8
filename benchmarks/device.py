"""The steady-state cost of the main recipes on one device: python -m benchmarks.device [--device cuda].

Each contender takes turns with its baseline on the same batches of a noisy stream, and the device is idle at the
start and the end of every timed call. Operators and host reads are counted in further calls, without CUDA graphs.
"""

import argparse
import copy
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice
from statistics import fmean, median

import torch
from tabulate import tabulate
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import ttahooks

from benchmarks import plain, reference
from benchmarks.workloads import THRESHOLDS, forward
from examples.support.authors import authors_augmentation

WORKLOADS = ("resnet20-b50", "resnet50-b64", "resnet50-b1", "vit-tiny-b64")
METHODS = ("lite", "auto", "cotta-open", "cotta-closed", "tent")
HOST_READS = ("item", "tolist", "numpy", "cpu", "__bool__", "__float__", "__int__", "nonzero", "equal")


def load_workload(name: str, device: str) -> tuple[nn.Module, list[Tensor]]:
    """Return a pretrained model and normalized batches of noisy images, for a name such as `resnet20-b50`."""
    architecture, _, batch_size = name.rpartition("-b")
    if architecture == "resnet20":
        model = reference.CifarResNet(20, normalizes=False)
        images = reference.normalize(reference.cifar10c()["gaussian_noise"][0])
    else:
        model = reference.hub_model({"resnet50": "resnet50.a1_in1k", "vit-tiny": reference.VIT_TINY}[architecture])
        images = reference.imagenet(256)[0]
        noise = torch.randn(images.shape, generator=torch.Generator().manual_seed(0))
        images = reference.as_input(model, (images + 0.38 * noise).clamp(0, 1))
    return model.to(device), list(images.to(device).split(int(batch_size)))


def build_baseline(model: nn.Module, method: str, workload: str) -> Callable[[Tensor], Tensor]:
    """Return a plain forward pass for `lite` and `auto`, and otherwise the plain loop with the recipe's optimizer."""
    if method in ("lite", "auto"):
        return forward(model)
    is_cifar, sgd = workload.startswith("resnet20"), partial(torch.optim.SGD, momentum=0.9, nesterov=True)
    if method == "tent":
        return plain.Tent(model) if is_cifar else plain.Tent(model, partial(sgd, lr=2.5e-4))
    options = {} if is_cifar else {"optimizer": partial(sgd, lr=0.01), "restore": 0.001}
    return plain.Cotta(model, authors_augmentation, threshold=THRESHOLDS[method.removeprefix("cotta-")], **options)


def time_call(function: Callable[[Tensor], object], batch: Tensor) -> float:
    """Return the milliseconds until the device has finished."""
    synchronize = torch.get_device_module(batch.device).synchronize
    synchronize()
    start = time.perf_counter()
    function(batch)
    synchronize()
    return 1000 * (time.perf_counter() - start)


class OperatorCounter(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.count += 1
        return operator(*args, **kwargs or {})


class HostReadCounter(TorchFunctionMode):
    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += getattr(function, "__name__", "") in HOST_READS
        return function(*args, **kwargs or {})


def count_operations(function: Callable[[Tensor], object], batches: Iterator[Tensor], calls: int) -> list[float]:
    """Return the median numbers of operators and of host reads in a call."""
    counts = []
    for batch in islice(batches, calls):
        with OperatorCounter() as operators, HostReadCounter() as reads:
            function(batch)
        counts.append((operators.count, reads.count))
    return [median(column) for column in zip(*counts, strict=True)]


@dataclass
class Protocol:
    """How long each measurement runs, and whether graphs are on."""

    warmup_samples: int = 320
    warmup_calls: int = 24
    seconds: float = 3.0
    cuda_graphs: bool = True


def measure_method(model: nn.Module, batches: list[Tensor], method: str, workload: str, protocol: Protocol) -> dict:
    """Return one row of the table."""
    baseline, stream, (recipe, _, gate) = build_baseline(model, method, workload), cycle(batches), method.partition("-")
    options = {"threshold": THRESHOLDS[gate]} if gate else {}
    # The guard's searches end after 96 samples, and those of `lite` after 192.
    warmup_calls = max(protocol.warmup_calls, protocol.warmup_samples // len(batches[0]) // (3 if gate else 1))
    with ttahooks.adapt(model := copy.deepcopy(model), recipe, cuda_graphs=protocol.cuda_graphs, **options):
        first_call = time_call(model, next(stream))
        for batch in islice(stream, warmup_calls // (2 if gate == "open" and len(batches[0]) > 1 else 1)):
            model(batch)
        baseline(batches[0])
        times, deadline = [], time.perf_counter() + protocol.seconds
        while len(times) < 3 or (time.perf_counter() < deadline and len(times) < 256):
            times.append((time_call(baseline, batch := next(stream)), time_call(model, batch)))
        operator_count, read_count = count_operations(model, stream, 1 if gate == "open" else 3)
    theirs, ours = zip(*times, strict=True)
    is_cost = method in ("lite", "auto")
    return {
        "workload": workload,
        "method": method,
        "ms": median(ours),
        "baseline ms": median(theirs),
        "ratio": median(ours) / median(theirs) if is_cost else median(theirs) / median(ours),
        "of means": fmean(ours) / fmean(theirs) if is_cost else fmean(theirs) / fmean(ours),
        "unit": "passes" if is_cost else "times as fast",
        "calls": len(times),
        "first ms": first_call,
        "operators": operator_count,
        "plain pass's": count_operations(forward(model), stream, 1)[0],
        "host reads": read_count,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument(
        "--workloads", nargs="+", default=WORKLOADS, help="resnet20, resnet50 or vit-tiny, and -b<size>"
    )
    parser.add_argument("--methods", nargs="+", default=METHODS, choices=METHODS)
    parser.add_argument("--seconds", type=float, default=Protocol.seconds, help="of timed calls for each row")
    parser.add_argument("--no-cuda-graphs", dest="cuda_graphs", action="store_false")
    arguments = parser.parse_args()
    protocol, rows = Protocol(seconds=arguments.seconds, cuda_graphs=arguments.cuda_graphs), []
    for workload in arguments.workloads:
        model, batches = load_workload(workload, arguments.device)
        rows += [measure_method(model, batches, method, workload, protocol) for method in arguments.methods]
    name = torch.cuda.get_device_name(arguments.device) if "cuda" in arguments.device else arguments.device
    print(f"{name}, torch {torch.__version__}\n{tabulate(rows, 'keys', floatfmt='.2f')}")


if __name__ == "__main__":
    main()
