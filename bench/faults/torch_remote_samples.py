"""Two loader workers fetch each sample from an object store. The twin has eight."""

import os
import time
import urllib.request
from typing import Any

import torch
from twin import FIXED, report

STEPS, WARM_UP, BATCH = 80, 16, 4


def download(key: int) -> bytes:
    with urllib.request.urlopen(f"{os.environ['UPSTREAM']}/samples/{key}?ms=12") as response:  # fault
        return bytes(response.read())


class Samples(torch.utils.data.Dataset):  # type: ignore[misc]
    def __len__(self) -> int:
        return STEPS * BATCH

    def __getitem__(self, index: int) -> Any:
        return torch.full((64, 256), len(download(index)) / 100)


model = torch.nn.Sequential(torch.nn.Linear(256, 1024), torch.nn.GELU(), torch.nn.Linear(1024, 256))
optimizer = torch.optim.SGD(model.parameters(), 0.01)
loader = torch.utils.data.DataLoader(Samples(), BATCH, num_workers=8 if FIXED else 2)
for index, batch in enumerate(loader, 1):
    optimizer.zero_grad()
    model(batch).square().mean().backward()
    optimizer.step()
    if index == WARM_UP:
        started = time.perf_counter()
    elif index == STEPS:
        report(started, STEPS - WARM_UP)
