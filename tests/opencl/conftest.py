from support.level_zero import simulator
from support.opencl import cl_counter, cl_work, pocl

__all__ = ["cl_counter", "cl_work", "pocl", "simulator"]
