"""Run paused. Records five kernels, with data loader workers forked meanwhile, and leaves by `os._exit`."""

import os

import lanescope
import torch

x = torch.ones(8, device="cuda")
x.cos_()
x.sin_()
lanescope.resume()
for _ in torch.utils.data.DataLoader(range(5), num_workers=2):
    x.sin_()
lanescope.pause()
x.cos_()
torch.cuda.synchronize()
os._exit(3)
