"""A PyTorch model whose operators are tiny, so that its time is in the long calls of deep stacks."""

from __future__ import annotations

import json
import time

import torch

torch.set_num_threads(1)
layer = torch.nn.TransformerEncoderLayer(16, 2, 16, dropout=0.0)
model: torch.nn.Module = torch.nn.TransformerEncoder(layer, 12, enable_nested_tensor=False)
for _ in range(8):
    model = torch.nn.Sequential(model)
batch = torch.ones(4, 1, 16)
times = []
for _ in range(500):
    started = time.perf_counter_ns()
    model(batch)
    times.append(time.perf_counter_ns() - started)
print(json.dumps({"ns": sorted(times)[len(times) // 10]}))
