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
print(json.dumps({**json.loads(output[output.index("{") :]), "ns": ns, "mb": mb}))
