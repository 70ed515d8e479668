"""Large bfloat16 products keep the device busy, and the loss is read once in twenty steps."""

import time

import torch
from twin import report

STEPS, WARM_UP = 65, 5
with torch.device("cuda"):
    model = torch.nn.Sequential(*(torch.nn.Linear(8192, 8192, bias=False) for _ in range(4))).bfloat16()
    inputs = torch.randn(16384, 8192, dtype=torch.bfloat16)
optimizer = torch.optim.SGD(model.parameters(), 0.001)

losses = []
for index in range(STEPS):
    if index == WARM_UP:
        torch.cuda.synchronize()
        started = time.perf_counter()
    optimizer.zero_grad()
    loss = torch.nn.functional.mse_loss(model(inputs), inputs)
    loss.backward()
    optimizer.step()
    if index % 20 == 0:
        losses.append(loss.item())
torch.cuda.synchronize()
report(started, STEPS - WARM_UP)
