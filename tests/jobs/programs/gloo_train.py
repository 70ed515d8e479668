"""A data-parallel loop on gloo: gloo_train.py slow|hang|die. Rank 2 is the one."""

import os
import sys
import threading
import time

import torch
from torch import distributed

STEPS = 8
distributed.init_process_group("gloo")
rank, fault = distributed.get_rank(), sys.argv[1]
pair = [distributed.new_group(ranks) for ranks in ([0, 1], [2, 3])][rank // 2]
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 64))


def augment():
    time.sleep(0.1)


def load(step):
    if rank == 2 and step < STEPS:
        augment()
    if rank == 2 and step == STEPS:
        print("stuck", flush=True)
        if fault == "die":
            os.kill(os.getpid(), 9)
        threading.Event().wait()  # for ever
    return torch.randn(8, 64)


def every_kind():
    four, outputs = torch.ones(4), [torch.zeros(4) for _ in range(4)]
    distributed.broadcast(torch.ones(3), 1)
    distributed.reduce(torch.ones(5), 3)
    distributed.all_gather(outputs, four)
    distributed.gather(four, outputs if rank == 2 else None, 2)
    distributed.scatter(four, outputs if rank == 1 else None, 1)
    distributed.all_to_all_single(torch.zeros(8), torch.ones(8))
    distributed.all_to_all_single(torch.zeros(12), torch.ones(12), [3] * 4, [3] * 4)
    distributed.all_reduce(torch.ones(7), group=pair)
    distributed.barrier()


every_kind()
for step in range(STEPS + (fault != "slow")):
    loss = model(load(step)).sum()
    loss.backward()
distributed.destroy_process_group()
