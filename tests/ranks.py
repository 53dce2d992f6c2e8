"""What each of two processes does for test_distributed.py: torchrun --nproc-per-node 2 ranks.py FOLDER."""

import os
import sys
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import ttahooks

from helpers import (
    DISTRIBUTED_LEARNERS,
    build_learner,
    digits,
    group_norm,
    noisy_batches,
    predict,
    recipe_named,
    sgd,
    student,
    trained,
    weights,
)


def final_weights(model, recipe, batches):
    with ttahooks.adapt(model, recipe, distributed=True) as tta:
        for batch in batches:
            model(batch)
        tta.join()
        return student(tta)


def failing(rank, fail, calls):
    """The error that each rank sees, and its weights afterwards."""
    model = trained()
    try:
        with ttahooks.adapt(model, "tent", distributed=True, keep=True):
            for index, batch in enumerate(noisy_batches(4)):
                if rank == 1 and index == calls:
                    fail()
                model(batch)
    except Exception as error:
        return type(error).__name__, weights(model)


def refusal(action):
    try:
        action()
    except ttahooks.AdaptationError as error:
        return str(error)


def scenarios(rank):
    uneven = noisy_batches(2 + 3 * rank, 40 - 9 * rank, seed=rank)
    for name in DISTRIBUTED_LEARNERS:
        yield name, final_weights(build_learner(name), recipe_named(name), uneven)
    yield "ddp", final_weights(DistributedDataParallel(trained()), recipe_named("cotta"), uneven)
    yield "idle rank", final_weights(trained(), recipe_named("auto", lr=1e-3), noisy_batches() if rank else [])
    yield "bad rank", final_weights(trained(), "tent", [b * (1 if rank else float("nan")) for b in noisy_batches()])
    yield "resets", final_weights(trained(), recipe_named("rdumb", every=3), uneven)
    yield "collapse", final_weights(trained(), recipe_named("tent", params="all", lr=0.3), noisy_batches(20, seed=rank))

    model = trained(norm=group_norm)
    with ttahooks.adapt(model, "tent", optimizer=sgd, distributed=True, keep=True, guard=False):
        logits = predict(model, [batch[rank::2] for batch in noisy_batches()])
    yield "halves", (logits, weights(model))

    share = slice(30) if rank else slice(30, 160)
    stream = {"noisy": (torch.cat(noisy_batches())[share], digits()[1][1000:][share])}
    yield (
        "report",
        [
            (r.value, r.images)
            for r in ttahooks.evaluate(trained(), ["source", "tent"], stream, distributed=True).results
        ],
    )

    shard = [] if rank else [(torch.cat(noisy_batches()), digits()[1][1000:1160])]
    report = ttahooks.evaluate(trained(), ["source", "auto"], {"noisy": shard}, distributed=True)
    yield "report without batches", [(r.value, r.images, r.batch_size) for r in report.results]

    yield "unshared ddp", refusal(lambda: ttahooks.adapt(DistributedDataParallel(trained())).__enter__())
    yield (
        "sharded",
        refusal(
            lambda: ttahooks.adapt(fully_shard(trained(), mesh=dist.init_device_mesh("cpu", (2,))), distributed=True)
        ),
    )
    yield "other weights", refusal(lambda: final_weights(trained(2 + 8 * rank), "tent", noisy_batches()))
    for calls in (0, 2):
        yield f"exception after {calls}", failing(rank, lambda: 1 / 0, calls)
    yield "death", failing(rank, lambda: os._exit(0), 2)


if __name__ == "__main__":
    dist.init_process_group("gloo", timeout=timedelta(seconds=120))
    for name, result in scenarios(dist.get_rank()):
        torch.save(result, f"{sys.argv[1]}/{name}-{dist.get_rank()}")
