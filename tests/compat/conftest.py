from support.compat import compat
from support.cuda import replay
from support.level_zero import ze_programs
from support.mpi import mpi
from support.opencl import cl_work, pocl
from support.rocm import mock_rocm, rocprofv3
from support.rocprof_sys import rocprof_sys, rocprofsys_api
from support.scorep import scorep

__all__ = [
    "cl_work",
    "compat",
    "mock_rocm",
    "mpi",
    "pocl",
    "replay",
    "rocprof_sys",
    "rocprofsys_api",
    "rocprofv3",
    "scorep",
    "ze_programs",
]
