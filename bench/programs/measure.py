"""Runs a command that prints a JSON object, and adds its time and peak memory to that."""

import json
import resource
import subprocess
import sys
import time

started = time.perf_counter_ns()
output = subprocess.check_output(sys.argv[1:], text=True)
ns = time.perf_counter_ns() - started
mb = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e6
printed = json.loads(output[output.index("{") :]) if "{" in output else {}
print(json.dumps({**printed, "ns": ns, "mb": mb}))
