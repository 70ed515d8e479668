from support.compat import compat
from support.cuda import replay
from support.level_zero import ze_programs
from support.rocm import mock_rocm, rocprofv3
from support.rocprof_sys import rocprof_sys
from support.scorep import scorep

__all__ = ["compat", "mock_rocm", "replay", "rocprof_sys", "rocprofv3", "scorep", "ze_programs"]
