"""Runs five kernels under Triton's Proton, which has a CUPTI of its own, and prints how many it saw."""

import json
import sys
from pathlib import Path

import torch
import triton.profiler as proton

values = torch.ones(9, device="cuda").sin()
torch.cuda.synchronize()
proton.start(sys.argv[1])
for _ in range(5):
    values.sin()
torch.cuda.synchronize()
proton.finalize()
(kernel,) = json.loads(Path(sys.argv[1] + ".hatchet").read_text())[0]["children"]
print(kernel["metrics"]["count"])
