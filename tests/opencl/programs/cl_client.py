"""pyopencl brings a loader of its own. With an argument, the system's is started first."""

import ctypes
import sys

import numpy
import pyopencl as cl

if sys.argv[1:]:
    ctypes.CDLL("libOpenCL.so.1").clGetPlatformIDs(0, None, ctypes.byref(ctypes.c_uint32()))

(platform,) = [platform for platform in cl.get_platforms() if "Portable" in platform.name]
context = cl.Context(platform.get_devices())
queue = cl.CommandQueue(context, properties=cl.command_queue_properties.PROFILING_ENABLE)
source = "__kernel void twice(__global float *a) { a[get_global_id(0)] *= 2; }"
twice = cl.Kernel(cl.Program(context, source).build(cache_dir=False), "twice")
values = numpy.ones(1024, numpy.float32)
buffer = cl.Buffer(context, cl.mem_flags.COPY_HOST_PTR, hostbuf=values)
events = [twice(queue, values.shape, None, buffer) for _ in range(20)]  # the launch
cl.enqueue_copy(queue, values, buffer)  # the copy
print(int(values[0]), *(event.profile.end - event.profile.start for event in events))
