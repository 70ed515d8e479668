"""The fault: each batch has another length, and each length is compiled afresh."""

import torch


@torch.compile(dynamic=False)
def activate(values: torch.Tensor) -> torch.Tensor:
    return values.sin() + values.cos()


weights = torch.randn(4096, 4096, device="cuda")
for length in range(1024, 1024 + 6):
    for _ in range(5):
        scores = activate(weights[:length] @ weights)
torch.cuda.synchronize()
