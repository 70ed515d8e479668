"""A Triton kernel, torch.compile with its backward pass, and a CUDA graph."""

import torch
import triton
import triton.language as tl


@triton.jit
def double(data, size: tl.constexpr):
    offsets = tl.program_id(0) * size + tl.arange(0, size)
    tl.store(data + offsets, 2 * tl.load(data + offsets))


@torch.compile
def fused(x):
    return (x.sin() * x).relu()


x = torch.ones(1024, device="cuda")
for _ in range(3):
    double[(4,)](x, size=256)
assert x[0].item() == 8

weights = torch.ones(1024, device="cuda", requires_grad=True)
for _ in range(4):
    y = fused(weights)
    y.backward(x)

graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    a = x.cos()
    b = a.exp()
for _ in range(5):
    graph.replay()
torch.cuda.synchronize()
