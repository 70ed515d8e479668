"""Trains with the host always far ahead of the GPU, and prints each step as the GPU is seen to finish it."""

import collections
import time

import torch

model = torch.nn.Sequential(torch.nn.Linear(8192, 8192), torch.nn.Tanh(), torch.nn.Linear(8192, 8192)).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)
x = torch.randn(4096, 8192, device="cuda")
queued, finished = collections.deque(), 0
while True:
    model(x).sum().backward()
    optimizer.step()
    queued.append(torch.cuda.current_stream().record_event())
    while queued and (queued[0].query() or len(queued) > 30):
        queued.popleft().synchronize()
        finished += 1
        print(finished, time.monotonic_ns(), len(queued), flush=True)
