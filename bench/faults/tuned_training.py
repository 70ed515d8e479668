"""Training is bound by matrix products. Its loader worker sleeps for every batch, and still keeps ahead."""

import time
from typing import Any

import torch
from twin import report

STEPS, WARM_UP = 40, 4


class Batches(torch.utils.data.Dataset):  # type: ignore[misc]
    def __len__(self) -> int:
        return STEPS

    def __getitem__(self, index: int) -> Any:
        time.sleep(0.01)
        return torch.ones(512, 64)


model = torch.nn.Sequential(torch.nn.Linear(64, 1024), torch.nn.Linear(1024, 1024), torch.nn.Linear(1024, 8))
optimizer = torch.optim.SGD(model.parameters(), 0.001)
for index, batch in enumerate(torch.utils.data.DataLoader(Batches(), None, num_workers=1), 1):
    optimizer.zero_grad()
    model(batch).square().mean().backward()
    optimizer.step()
    if index == WARM_UP:
        started = time.perf_counter()
    elif index == STEPS:
        report(started, STEPS - WARM_UP)
