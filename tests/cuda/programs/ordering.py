"""Makes the calls that order CUDA's work, as CUPTI would report them: ordering.py LIBRARY."""

import ctypes as c
import itertools
import os
import struct
import sys
import threading

import lanescope

DRIVER, RUNTIME, FILL_KIND, OVERHEAD_KIND, COMMAND_BUFFER_FULL = 1, 2, 2, 17, 6 << 16
NAMES = [
    "cudaEventRecord_v3020",
    "cudaEventSynchronize_v3020",
    "cudaStreamWaitEvent_v3020",
    "cudaStreamSynchronize_v3020",
    "cudaStreamSynchronize_ptsz_v7000",
    "cudaDeviceSynchronize_v3020",
    "cudaStreamBeginCapture_v10000",
    "cudaStreamEndCapture_v10000",
    "cudaMemsetAsync_v3020",
    "cuStreamSynchronize",
]
FIRST, SECOND, FOREIGN, LEGACY, PER_THREAD = 20 << 8, 21 << 8, 22 << 8 | 1, 1, 2
EVENT, UNRECORDED = 0xE0, 0xE8

cupti, libc, correlations = c.CDLL(sys.argv[1]), c.CDLL(None), itertools.count(1)
cupti.replay_clock.restype = libc.malloc.restype = c.c_uint64


def callback_of(name):
    return RUNTIME if name.startswith("cuda") else DRIVER, NAMES.index(name)


def call(name, *parameters, result=0, inner=None):
    correlation, words = next(correlations), (c.c_size_t * 4)(*parameters)
    entries = [callback_of(name) for name in filter(None, [name, inner])]
    sites = [(*entry, 0) for entry in entries] + [(*entry, 1) for entry in reversed(entries)]
    array = (c.c_uint64 * 5 * len(sites))(*[(*site, correlation, result) for site in sites])
    cupti.replay_parameters(words, c.c_void_p(0xC0))
    cupti.replay_callbacks(array, len(array))
    return correlation


def fill(device, stream):
    correlation, now = call("cudaMemsetAsync_v3020"), cupti.replay_clock()
    record = struct.pack("IIQQQIIII40x", FILL_KIND, 0, 64, now, now + 1, device, 1, stream, correlation)
    cupti.replay_record(record, c.c_size_t(len(record)))
    return correlation


def overhead(cause):
    start = cupti.replay_clock()
    launch = fill(0, 20)
    thread, details = threading.get_ident() % 2**32, libc.malloc(12) if cause == COMMAND_BUFFER_FULL else 1
    fields = OVERHEAD_KIND, cause, 2, os.getpid(), thread, 0, start, cupti.replay_clock(), launch, 0, details
    record = struct.pack("6I2Q2IQ", *fields)
    cupti.replay_record(record, c.c_size_t(len(record)))
    print(threading.get_native_id())


for name in NAMES:
    cupti.replay_name(*callback_of(name), name.encode())
c.CDLL(os.environ["CUDA_INJECTION64_PATH"]).InitializeInjection()

fill(0, 20)
call("cudaEventRecord_v3020", EVENT, SECOND)
with lanescope.region("record"):
    call("cudaEventRecord_v3020", EVENT, FIRST)
call("cudaEventRecord_v3020", EVENT, SECOND, result=1)
waiter = threading.Thread(target=call, args=["cudaStreamWaitEvent_v3020", SECOND, EVENT])
waiter.start()
waiter.join()
call("cudaEventSynchronize_v3020", EVENT)
call("cudaStreamSynchronize_v3020", SECOND, inner="cuStreamSynchronize")
call("cuStreamSynchronize", 0)
call("cudaStreamSynchronize_v3020", PER_THREAD)
call("cudaStreamSynchronize_ptsz_v7000", 0)
call("cudaStreamSynchronize_ptsz_v7000", LEGACY)
call("cudaStreamSynchronize_v3020", FOREIGN)
fill(1, 22)
call("cudaDeviceSynchronize_v3020")

# None of these gives an edge.
call("cudaStreamWaitEvent_v3020", FIRST, EVENT)
call("cudaStreamWaitEvent_v3020", SECOND, UNRECORDED)
call("cudaStreamSynchronize_v3020", FIRST, result=1)
lanescope.pause()
call("cudaStreamSynchronize_v3020", FIRST)
lanescope.resume()
call("cudaStreamBeginCapture_v10000", FIRST)
call("cudaEventRecord_v3020", EVENT, FIRST)
call("cudaStreamWaitEvent_v3020", SECOND, EVENT)
call("cudaStreamEndCapture_v10000", FIRST)

overhead(1 << 16)
lanescope.pause()
overhead(COMMAND_BUFFER_FULL)
lanescope.resume()
launcher = threading.Thread(target=overhead, args=[COMMAND_BUFFER_FULL])
launcher.start()
launcher.join()
