"""Rank 1 dawdles. `torchrun --nproc-per-node 3 late_rank.py FOLDER` makes traces like tests/data/gloo."""

import sys
import time

import torch
from torch import distributed
from torch.profiler import profile


def augment():
    time.sleep(0.03)


distributed.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(512, 512).cuda())
batch = torch.randn(64, 512).cuda()
for _ in range(2):
    model(batch).sum().backward()
with profile(with_stack=True) as profiler:
    for _ in range(5):
        if distributed.get_rank() == 1:
            augment()
        model(batch).sum().backward()
    torch.cuda.synchronize()
profiler.export_chrome_trace(f"{sys.argv[1]}/rank{distributed.get_rank()}.json.gz")
