from support.compat import compat
from support.opencl import cl_counter, cl_work
from support.rocm import rocprofv3

__all__ = ["cl_counter", "cl_work", "compat", "rocprofv3"]
