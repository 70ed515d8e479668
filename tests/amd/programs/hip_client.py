"""Drives the mock of HIP's runtime in the folder that the first argument names."""

import ctypes
import os
import signal
import sys
import time

import lanescope

NOTHING, LAUNCH, FAILED_LAUNCH, COPY, ALLOCATE, FREE = range(6)
hip = ctypes.CDLL(f"{sys.argv[1]}/libamdhip64.so")

hip.mock_call(b"hipGetDevice", NOTHING)
if "fork" in sys.argv and os.fork():
    sys.exit(os.wait()[1])
hip.mock_call(b"hipMalloc", ALLOCATE)
hip.mock_call(b"hipMemcpyAsync", COPY)
with lanescope.region("solve"):
    for _ in range(3):
        hip.mock_call(b"hipLaunchKernel", LAUNCH)
hip.mock_call(b"hipModuleLaunchKernel", LAUNCH)
hip.mock_call(b"hipExtLaunchKernel", FAILED_LAUNCH)
lanescope.pause()
hip.mock_call(b"hipLaunchCooperativeKernel", LAUNCH)
lanescope.resume()
hip.mock_call(b"hipFree", FREE)
if "kill" in sys.argv:
    time.sleep(1)
    os.kill(os.getpid(), signal.SIGKILL)
if "profile" in sys.argv:
    hip.hipRegisterTracerCallback(own := ctypes.CFUNCTYPE(ctypes.c_int)(lambda: print("mine") or -1))
    hip.mock_call(b"hipDeviceSynchronize", NOTHING)
if "fork later" in sys.argv:
    if os.fork():
        print(os.wait()[1])
    else:
        hip.mock_call(b"hipDeviceSynchronize", NOTHING)
if "failed capture" in sys.argv:
    hip.mock_call(b"hipStreamBeginCapture", NOTHING)
    hip.mock_call(b"hipLaunchByPtr", NOTHING)
    hip.mock_call(b"hipStreamEndCapture", FAILED_LAUNCH)
    hip.mock_call(b"hipLaunchByPtr", NOTHING)
