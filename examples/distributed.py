"""Adapt one model on several processes: `torchrun --standalone --nproc-per-node 2 distributed.py`."""

import torch.distributed as dist

import ttahooks

from support import stand_ins


def main() -> None:
    dist.init_process_group("gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    model, stream = stand_ins.digit_task()
    for tensor in model.state_dict().values():
        dist.broadcast(tensor, 0)  # Stands in for loading one checkpoint on every rank.
    share = {name: (images[rank::ranks], labels[rank::ranks]) for name, (images, labels) in stream.items()}
    report = ttahooks.evaluate(model, ["source", "auto"], share, distributed=True)
    if rank == 0:
        print(report)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
