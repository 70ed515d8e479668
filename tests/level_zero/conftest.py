from support.compat import compat
from support.level_zero import simulator, ze_programs
from support.opencl import pocl
from support.rocm import rocprofv3

__all__ = ["compat", "pocl", "rocprofv3", "simulator", "ze_programs"]
