import ctypes as c
import sys

try:
    cuda = c.CDLL("libcuda.so.1")
except OSError:
    sys.exit(10)
context, memory, size = c.c_void_p(), c.c_uint64(), c.c_size_t(4096)
failed = (
    cuda.cuInit(0)
    or cuda.cuDevicePrimaryCtxRetain(c.byref(context), 0)
    or cuda.cuCtxSetCurrent(context)
    or cuda.cuMemAlloc_v2(c.byref(memory), size)
    or cuda.cuMemsetD8_v2(memory, 0, size)
    or cuda.cuCtxSynchronize()
)
sys.exit(11 if failed else 0)
