"""Rank 1 is late to the last five of ten rounds. Rank 0 alone is paused through the first three."""

import time
from array import array

import lanescope
from mpi4py import MPI

world = MPI.COMM_WORLD
numbers = array("d", [0] * 8)
world.Barrier()
for step in range(10):
    if world.rank == 0:
        lanescope.pause() if step < 3 else lanescope.resume()
    elif step >= 5:
        time.sleep(0.05)
    world.Allreduce(MPI.IN_PLACE, numbers)
    world.Send(numbers, dest=1) if world.rank == 0 else world.Recv(numbers, source=0)
