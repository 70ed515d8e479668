"""Rank 0 saves a snapshot every fifth step, while rank 1 waits in an all-reduce. The twin saves none."""

import time
from typing import Any

import torch
import torch.distributed
from twin import FIXED, report

STEPS, WARM_UP = 55, 5


def write_snapshot(model: Any, replay_buffer: Any) -> None:
    torch.save({"model": model.state_dict(), "replay_buffer": replay_buffer}, "snapshot.pt")  # fault


def main() -> None:
    torch.distributed.init_process_group("gloo")
    is_first_rank = torch.distributed.get_rank() == 0
    network = torch.nn.Sequential(torch.nn.Linear(256, 512), torch.nn.Tanh(), torch.nn.Linear(512, 256))
    model = torch.nn.parallel.DistributedDataParallel(network)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    replay_buffer = torch.randn(80_000, 256)
    for index in range(STEPS):
        if index == WARM_UP:
            started = time.perf_counter()
        optimizer.zero_grad()
        model(replay_buffer[torch.randint(0, len(replay_buffer), (1024,))]).square().mean().backward()
        optimizer.step()
        if is_first_rank and index % 5 == 2 and not FIXED:
            write_snapshot(network, replay_buffer)
    if is_first_rank:
        report(started, STEPS - WARM_UP)
    torch.distributed.destroy_process_group()


main()
