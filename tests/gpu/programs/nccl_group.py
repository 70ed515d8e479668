"""Two communicators in each group, in both orders. Each reduces its own type, which names its kernel."""

import ctypes
import os

import torch
import torch.distributed as dist

# The ranks share one GPU by each claiming a host of its own, and talk over loopback.
os.environ.update(
    NCCL_HOSTID=f"host{os.environ['RANK']}",
    NCCL_SOCKET_IFNAME="lo",
    NCCL_IB_DISABLE="1",
    NCCL_NET_PLUGIN="none",
)
dist.init_process_group("nccl", device_id=torch.device("cuda:0"))
calls = [
    (dist.new_group(), torch.ones(1000, dtype=dtype, device="cuda"))
    for dtype in (torch.float32, torch.float16)
]
for group, values in calls:
    dist.all_reduce(values, group=group)
nccl = ctypes.CDLL("libnccl.so.2")
for _ in range(4):
    torch.cuda.synchronize()
    nccl.ncclGroupStart()
    for group, values in calls:
        dist.all_reduce(values, group=group, async_op=True)
    nccl.ncclGroupEnd()
    calls.reverse()
torch.cuda.synchronize()
dist.destroy_process_group()
