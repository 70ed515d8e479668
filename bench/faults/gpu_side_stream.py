"""Uploads run on a side stream, but wait for the one buffer to be free. The twin has two buffers."""

import time
from typing import Any

import torch
from twin import FIXED, report

STEPS, WARM_UP = 85, 5
pinned = torch.ones(32768, 4096, dtype=torch.bfloat16).pin_memory()
weights = torch.randn(4096, 4096, device="cuda", dtype=torch.bfloat16) / 64
buffers = [torch.empty_like(pinned, device="cuda") for _ in range(2 if FIXED else 1)]
consumed = [torch.cuda.Event() for _ in buffers]
side = torch.cuda.Stream()


def prefetch(slot: int) -> Any:
    with torch.cuda.stream(side):
        side.wait_event(consumed[slot])  # fault
        buffers[slot].copy_(pinned, non_blocking=True)  # fault
    torch.cuda.current_stream().wait_stream(side)  # fault
    return buffers[slot]


def encode(batch: Any) -> Any:
    for _ in range(8):
        batch = batch @ weights
    return batch


for index in range(STEPS):
    if index == WARM_UP:
        torch.cuda.synchronize()
        started = time.perf_counter()
    slot = index % len(buffers)
    encode(prefetch(slot))
    consumed[slot].record()
torch.cuda.synchronize()
report(started, STEPS - WARM_UP)
