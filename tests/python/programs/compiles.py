"""Makes a compiler compile again and again, for a known reason: compiles.py jax|numba|torch."""

import dataclasses
import functools
import sys

import numpy

SECRET = 31337


def with_jax():
    import jax

    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Batch:
        ids: object

    def update(weights, batch, step):
        return weights[0].sum() + batch.ids.sum() + step

    def repeat(scale, x, times):
        return scale * x * times

    weights = [jax.device_put(numpy.ones(2, "float32"))] * 100
    compiled = jax.jit(update)
    for step, length in enumerate([8, 8, 16, 24]):
        compiled(weights, Batch(numpy.ones((length, 4), "int32")), step)
    compiled = jax.jit(functools.partial(repeat, 2), static_argnames="times")
    for times in [SECRET, SECRET + 1]:
        compiled(weights[0], times)


def with_numba():
    import numba

    @numba.njit
    def total(values, start):
        return values.sum() + start

    for length, dtype in [(3, "float32"), (4, "float32"), (5, "int64")]:
        total(numpy.ones((length, 2), dtype), SECRET)


def with_torch():
    import torch

    class Watched(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            seen.append(function)
            return super().__torch_function__(function, types, args, kwargs)

    @torch.compile(backend="eager", dynamic=False)
    def forward(batch, scale, unused):
        return batch["ids"] * scale

    seen, watched = [], torch.ones(1).as_subclass(Watched)
    for length in [8, 8, 16, 24]:
        forward({"ids": torch.ones(length, 4, dtype=torch.bfloat16)}, SECRET, watched)
    print(len(seen))


globals()[f"with_{sys.argv[1]}"]()
