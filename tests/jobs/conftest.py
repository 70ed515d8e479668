from support.mpi import mpi

__all__ = ["mpi"]
