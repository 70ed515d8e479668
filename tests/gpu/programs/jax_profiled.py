"""Runs five kernels under JAX's profiler, which writes into the given folder, and prints their lengths."""

import gzip
import json
import sys
from pathlib import Path

import jax

values = jax.numpy.ones(9)
(values * 2).block_until_ready()
with jax.profiler.trace(sys.argv[1], create_perfetto_trace=True):
    for _ in range(5):
        (values * 2).block_until_ready()
(trace,) = Path(sys.argv[1]).rglob("perfetto_trace.json.gz")
events = json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]
print(json.dumps([event["dur"] for event in events if "kernel_details" in event.get("args", {})]))
