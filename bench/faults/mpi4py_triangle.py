"""Each rank takes a block of a triangle's rows, so one has most of the pairs. The twin deals rows in turn."""

import time

import numpy
from mpi4py import MPI
from twin import FIXED, report

STEPS, COUNT = 60, 3600
world = MPI.COMM_WORLD
points = numpy.random.default_rng(0).random(COUNT * 4)


def pair_energy(rows: range) -> float:
    energy = 0.0
    for row in rows:  # fault
        energy += numpy.exp(-((points[: row * 4] - points[row]) ** 2)).sum()  # fault
    return energy


share = COUNT // world.size
mine = range(world.rank, COUNT, world.size) if FIXED else range(world.rank * share, (world.rank + 1) * share)
world.Barrier()
started = time.perf_counter()
for _ in range(STEPS):
    total = world.allreduce(pair_energy(mine))
if world.rank == 0:
    report(started, STEPS)
