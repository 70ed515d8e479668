"""Runs a command that prints JSON, and adds its time, CPU time and peak memory. A list becomes `rows`."""

import json
import resource
import subprocess
import sys
import time

started = time.perf_counter_ns()
output = subprocess.check_output(sys.argv[1:], text=True)
ns = time.perf_counter_ns() - started
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
costs = {"ns": ns, "cpu_s": usage.ru_utime + usage.ru_stime, "mb": usage.ru_maxrss * 1024 / 1e6}
if output.startswith("["):
    printed = {"rows": [list(row.values()) for row in json.loads(output)]}
else:
    printed = json.loads(output[output.index("{") :]) if "{" in output else {}
print(json.dumps({**printed, **costs}))
