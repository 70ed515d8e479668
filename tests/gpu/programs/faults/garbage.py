"""The fault: each step makes containers while millions are alive, which the collector keeps walking."""

import torch

index = [[number] for number in range(3_000_000)]
history = []
weights = torch.randn(4096, 4096, device="cuda")
for step in range(40):
    scores = weights @ weights
    history.append([[step] for _ in range(100_000)])
torch.cuda.synchronize()
