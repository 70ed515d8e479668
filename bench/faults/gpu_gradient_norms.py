"""Each gradient's norm is read back as it is computed. The twin leaves the norms on the device."""

import time
from typing import Any

import torch
from twin import FIXED, report

STEPS, WARM_UP = 110, 10
layers = [torch.nn.Linear(2048, 2048) for _ in range(48)]
model = torch.nn.Sequential(*layers).to("cuda", torch.bfloat16)
optimizer = torch.optim.SGD(model.parameters(), 0.001)
inputs = torch.randn(4096, 2048, device="cuda", dtype=torch.bfloat16)


def gradient_norms() -> list[Any]:
    norms = []
    for parameter in model.parameters():
        norm = parameter.grad.norm()
        norms.append(norm if FIXED else norm.item())  # fault
    return norms


history = []
for index in range(STEPS):
    if index == WARM_UP:
        torch.cuda.synchronize()
        started = time.perf_counter()
    optimizer.zero_grad()
    model(inputs).square().mean().backward()
    history.append(gradient_norms())
    optimizer.step()
torch.cuda.synchronize()
report(started, STEPS - WARM_UP)
