"""Calls mock_nccl.c, given its path, as rank 1 of 4. Then it idles for as many seconds as it is told.

Any further arguments are two ranks to shrink by.
"""

import ctypes as c
import os
import sys
import time

HALF, FLOAT = 6, 7


class Id(c.Structure):
    _fields_ = (("bytes", c.c_char * 128),)


c.CDLL("libcuda.so.1")
mock = c.CDLL(os.environ["LANESCOPE_CUPTI"], c.RTLD_GLOBAL)
mock.mock_start()
c.CDLL(os.environ["CUDA_INJECTION64_PATH"]).InitializeInjection()
nccl, world, half, size = c.CDLL(sys.argv[1]), c.c_void_p(), c.c_void_p(), c.c_size_t
nccl.ncclCommInitRank(c.byref(world), 4, Id(b"one job"), 1)
nccl.ncclAllReduce(None, None, size(100), FLOAT, 0, world, None)
nccl.ncclBcast(None, size(10), HALF, 3, world, None)
nccl.ncclCommSplit(world, 0, 0, c.byref(half), None)
nccl.ncclGroupStart()
nccl.ncclReduceScatter(None, None, size(5), FLOAT, 0, half, None)
nccl.ncclSend(None, size(2), FLOAT, 1, half, None)
nccl.ncclGroupEnd()
if gone := [int(rank) for rank in sys.argv[3:]]:
    assert not nccl.ncclScatterConfig(None, None, size(3), FLOAT, 1, world, None, c.c_void_p(8))
    nccl.ncclCommShrink(world, (c.c_int * 2)(*gone), 2, c.byref(half), None, 0)
print(nccl.ncclAllReduce(None, None, size(1), FLOAT, 0, None, None))


def idle():
    time.sleep(0.01)


for _ in range(100 * int(sys.argv[2])):
    idle()
