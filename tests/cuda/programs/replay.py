"""Replays a capture from a GPU to the agent, as the driver and CUPTI would: replay.py LIBRARY CAPTURE ENDING.

Each call is made from the line of `job.py` whose number is its correlation id, through a library's frame.
"""

import ctypes as c
import json
import os
import shutil
import struct
import sys
import time

import lanescope

RESOURCE_DOMAIN, CONTEXT_CREATED, DEVICE_KIND, INCOMPLETE = 3, 1, 8, 1 << 31
STATE_DOMAIN, FATAL_ERROR = 6, 1
cupti, ending = c.CDLL(sys.argv[1]), sys.argv[3]
cupti.replay_clock.restype = c.c_uint64
with open(sys.argv[2]) as lines:
    events = [json.loads(line) for line in lines]


def call_from(file, line, function, *arguments):
    exec(compile("\n" * (line - 1) + "function(*arguments)", file, "exec"), locals())


for call in (event for event in events if "call" in event):
    cupti.replay_name(call["domain"], call["id"], call["call"].encode())
early_subscribe = cupti.cuptiSubscribe if ending == "profiler_looks_up_early" else None
if ending == "profiler_first":
    c.CDLL(None).cuptiSubscribe(c.byref(c.c_void_p()), 1, None)
c.CDLL(os.environ["CUDA_INJECTION64_PATH"]).InitializeInjection()
if ending == "profiler_first":
    sys.exit()
cupti.replay_notify(RESOURCE_DOMAIN, CONTEXT_CREATED, (c.c_void_p * 3)())

library = {}
exec(
    compile("def call(function, *arguments): function(*arguments)", "/site-packages/gpu.py", "exec"), library
)
callbacks, depth = [], 0
for event in events:
    if "node" in event:
        callbacks.append((RESOURCE_DOMAIN, event["id"], event["node"], event["original"], 0))
    elif "call" in event:
        callbacks.append(tuple(event[key] for key in ("domain", "id", "site", "correlation", "result")))
        depth += -1 if event["site"] else 1
        if ending == "paused" and event["call"].startswith("cudaGraphLaunch"):
            lanescope.resume()
        if depth == 0:
            array = (c.c_uint64 * 5 * len(callbacks))(*callbacks)
            call_from(
                "job.py", event["correlation"], library["call"], cupti.replay_callbacks, array, len(array)
            )
            callbacks = []

# The capture is in nanoseconds. Its ops are moved to just after their launches, on the agent's clock.
records = [(bytearray.fromhex(event["record"]), event) for event in events if "record" in event]
ops = [record for record, _ in records if record[0] != DEVICE_KIND]
first_ns, last_ns = struct.unpack_from("Q", ops[0], 16)[0], struct.unpack_from("Q", ops[-1], 24)[0]
start = cupti.replay_clock(), time.monotonic_ns()
time.sleep(0.2 + (last_ns - first_ns) / 1e9)
ticks_per_ns = (cupti.replay_clock() - start[0]) / (time.monotonic_ns() - start[1])
for op in ops:
    times = [start[0] + round((ns - first_ns) * ticks_per_ns) for ns in struct.unpack_from("QQ", op, 16)]
    struct.pack_into("QQ", op, 16, *times)
if ending in ("stuck", "killed"):
    struct.pack_into("I", ops[1], 0, ops[1][0] | INCOMPLETE)
    struct.pack_into("QQ", ops[1], 16, 0, 0)
texts = [c.create_string_buffer(event["text"].encode()) for _, event in records]
for (record, event), text in zip(records, texts):
    if event["text_at"]:
        # CUPTI's strings outlive the interpreter.
        c.pythonapi.Py_IncRef(c.py_object(text))
        struct.pack_into("Q", record, event["text_at"], c.addressof(text))
    cupti.replay_record(bytes(record), c.c_size_t(len(record)))

if ending == "profiler_later":
    print(c.CDLL(None).cuptiSubscribe(c.byref(c.c_void_p()), 1, None))
if ending == "profiler_by_dlsym":
    print(c.CDLL(sys.argv[1]).cuptiSubscribe(c.byref(c.c_void_p()), 1, None))
if ending == "profiler_reads_clock":
    now_ns = c.c_uint64()
    cupti.cuptiGetTimestamp(c.byref(now_ns))
    print(abs(now_ns.value - time.time_ns()) // 10**11)
if ending == "profiler_with_own_copy":
    print(
        c.CDLL(shutil.copy(sys.argv[1], sys.argv[1] + ".copy")).cuptiSubscribe(c.byref(c.c_void_p()), 1, None)
    )
if early_subscribe:
    print(early_subscribe(c.byref(c.c_void_p()), 1, None))
if ending == "second_interface":
    c.CDLL(os.path.join(os.path.dirname(sys.argv[1]), "libcuda.so.1"))
    subscriber, profiler = c.c_void_p(), c.CDLL(sys.argv[1])
    print(profiler.cuptiSubscribe_v2(c.byref(subscriber), 1, None, None), profiler.cuptiActivityEnable_v2())
if ending == "fatal_error":
    cupti.replay_notify(STATE_DOMAIN, FATAL_ERROR, (c.c_uint64 * 2)(999))
if ending == "_exit":
    os._exit(0)
if ending in ("stuck", "killed"):
    time.sleep(1)
if ending == "killed":
    os.kill(os.getpid(), 9)
