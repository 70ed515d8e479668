"""Drives two GPUs from one thread through mock_nccl.c, given its path. Each group moves a count of its own.

A second argument names a mock of HIP's runtime, to use in the place of CUDA's.
"""

import ctypes as c
import os
import sys

FLOAT = 7

if sys.argv[2:]:
    c.CDLL(sys.argv[2], c.RTLD_GLOBAL)
else:
    c.CDLL("libcuda.so.1")
    c.CDLL(os.environ["LANESCOPE_CUPTI"], c.RTLD_GLOBAL).mock_start()
    c.CDLL(os.environ["CUDA_INJECTION64_PATH"]).InitializeInjection()
nccl = c.CDLL(sys.argv[1])


def communicators(*devices):
    made = (c.c_void_p * len(devices))()
    nccl.ncclCommInitAll(made, len(devices), (c.c_int * len(devices))(*devices))
    return [c.c_void_p(handle) for handle in made]


def group(count, *calls):
    nccl.ncclGroupStart()
    for communicator, stream in calls:
        nccl.ncclAllReduce(None, None, c.c_size_t(count), FLOAT, 0, communicator, c.c_void_p(stream))
    nccl.ncclGroupEnd()


first, second = communicators(1, 0)
other, _ = communicators(1, 0)
group(1, (first, 0), (second, 0))
group(2, (first, 1), (other, 3), (second, 2))
group(3, *[(first, 0)] * 3, (second, 0))
counts = (c.c_size_t * 2)(10, 15)
nccl.ncclAllToAllv(None, counts, None, None, counts, None, FLOAT, second, c.c_void_p(1))
