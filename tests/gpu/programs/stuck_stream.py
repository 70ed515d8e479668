"""One stream is stuck in a kernel, while another finishes work that was launched after it."""

import time

import torch

x = torch.ones(8, device="cuda").cos()
stuck, working = torch.cuda.Stream(), torch.cuda.Stream()
with torch.cuda.stream(stuck):
    torch.cuda._sleep(10**10)
with torch.cuda.stream(working):
    for _ in range(10):
        x.cos_()
working.synchronize()
time.sleep(1)
print(stuck.query(), flush=True)
time.sleep(60)
