import ctypes as c
import sys

try:
    cl = c.CDLL("libOpenCL.so.1")
except OSError:
    sys.exit(10)
for create in (cl.clCreateContext, cl.clCreateCommandQueue, cl.clCreateBuffer):
    create.restype = c.c_void_p
ANY_DEVICE, NO_FLAGS = c.c_uint64(0xFFFFFFFF), c.c_uint64(0)
platforms, device, size = (c.c_void_p * 16)(), c.c_void_p(), c.c_size_t(4096)
cl.clGetPlatformIDs(len(platforms), platforms, None)
for platform in filter(None, platforms):
    if cl.clGetDeviceIDs(c.c_void_p(platform), ANY_DEVICE, 1, c.byref(device), None) == 0:
        context = c.c_void_p(cl.clCreateContext(None, 1, c.byref(device), None, None, None))
        queue = c.c_void_p(cl.clCreateCommandQueue(context, device, NO_FLAGS, None))
        buffer = c.c_void_p(cl.clCreateBuffer(context, NO_FLAGS, size, None, None))
        if cl.clEnqueueWriteBuffer(queue, buffer, 1, c.c_size_t(0), size, bytes(4096), 0, None, None) == 0:
            sys.exit(0)
sys.exit(11)
