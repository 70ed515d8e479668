"""Orders work between two streams of the mocks in the folder that the first argument names."""

import ctypes
import os
import sys

NOTHING, LAUNCH, COPY, EVENT = 0, 1, 3, 0xE0
hip = ctypes.CDLL(f"{sys.argv[1]}/libamdhip64.so")
hip.mock_call(b"hipGetDevice", NOTHING)
sdk = f"{sys.argv[1]}/librocprofiler-sdk.so"
use_stream = ctypes.CDLL(sdk).mock_use_stream if os.path.exists(sdk) else lambda _: None


def call(name, stream, work=NOTHING):
    use_stream(ctypes.c_uint64(stream))
    hip.mock_call_with(name, work, ctypes.c_size_t(0), ctypes.c_size_t(EVENT))


call(b"hipMemcpyParam2DAsync", 1, COPY)
call(b"hipEventRecord", 1)
call(b"hipLaunchKernel", 1, LAUNCH)
call(b"hipStreamWaitEvent", 2)
call(b"hipLaunchKernel", 2, LAUNCH)
call(b"hipEventSynchronize", 2)
call(b"hipStreamSynchronize", 1)
call(b"hipDeviceSynchronize", 2)
