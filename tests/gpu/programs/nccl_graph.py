"""Two ranks on one GPU. Rank 0 is late to one eager collective, and rank 1 to ten replays of a graph."""

import os
import time

import torch
from torch import distributed

rank = int(os.environ["RANK"])
os.environ.update(
    NCCL_HOSTID=f"host{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1", NCCL_NET_PLUGIN="none"
)
distributed.init_process_group("nccl", device_id=torch.device("cuda:0"))
values = torch.ones(1000, device="cuda")


def dawdle():
    time.sleep(0.2)


for step in range(2):
    if (rank, step) == (0, 1):
        dawdle()
    distributed.all_reduce(values)
    torch.cuda.synchronize()
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    distributed.all_reduce(values)
for _ in range(10):
    if rank == 1:
        dawdle()
    graph.replay()
    torch.cuda.synchronize()
del graph
distributed.destroy_process_group()
