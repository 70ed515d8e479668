"""The fault: a kernel for each row, where one kernel could do them all."""

import torch


def decay(rows: list[torch.Tensor]) -> None:
    for row in rows:
        row.mul_(0.99)


rows = list(torch.ones(1000, 256, device="cuda"))
for _ in range(20):
    decay(rows)
torch.cuda.synchronize()
