"""Two ranks, of which rank 1 is late to each collective, or with each message."""

import sys
import time
from array import array

from mpi4py import MPI

world = MPI.COMM_WORLD


def prepare_slowly():
    time.sleep(0.05)


def exchange(step):
    numbers = array("d", [step] * 8)
    if sys.argv[1] == "collectives":
        world.Allreduce(MPI.IN_PLACE, numbers)
    elif world.rank == 1:
        world.send({"step": step}, dest=0, tag=1) if step % 2 else world.Send(numbers, dest=0, tag=2)
    else:
        world.recv(source=1) if step % 2 else world.Irecv(numbers, source=1, tag=2).Wait()


world.Barrier()
for step in range(10):
    if world.rank == 1:
        prepare_slowly()
    exchange(step)
world.Barrier()
