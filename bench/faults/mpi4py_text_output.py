"""Rank 0 formats the field as text at every step while the other waits. The twin writes it as it is."""

import time
from typing import Any

import numpy
from mpi4py import MPI
from twin import FIXED, report

STEPS = 100
world = MPI.COMM_WORLD


def relax(field: Any) -> None:
    for _ in range(30):
        field[1:-1, 1:-1] = (field[2:, 1:-1] + field[:-2, 1:-1] + field[1:-1, 2:] + field[1:-1, :-2]) / 4


def write_frame(frame: Any, number: int) -> None:
    if FIXED:
        numpy.save(f"frame{number}", frame)
    else:
        numpy.savetxt(f"frame{number}.txt", frame)  # fault


def simulate() -> None:
    field = numpy.random.default_rng(world.rank).random((256, 384))
    whole = numpy.empty((world.size * 256, 384))
    world.Barrier()
    started = time.perf_counter()
    for number in range(STEPS):
        relax(field)
        world.Allgather(field, whole)
        if world.rank == 0:
            write_frame(whole[::3, ::3], number)
    if world.rank == 0:
        report(started, STEPS)


simulate()
