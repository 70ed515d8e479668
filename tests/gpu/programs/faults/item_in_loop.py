"""The fault: reading each loss makes the host wait for the GPU, which then waits for the host."""

import torch


def evaluate(model: torch.nn.Module, batches: torch.Tensor) -> float:
    total = 0.0
    for batch in batches:
        loss = model(batch).square().mean()
        total += loss.item()
    return total


with torch.no_grad():
    evaluate(torch.nn.Linear(4096, 4096).cuda(), torch.randn(1500, 64, 4096, device="cuda"))
