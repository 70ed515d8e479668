"""Makes a million small writes to the file that is its argument, and prints how long that took."""

import json
import os
import sys
import time

CALLS = 1_000_000

file = os.open(sys.argv[1], os.O_WRONLY | os.O_CREAT, 0o600)
start = time.perf_counter_ns()
for _ in range(CALLS):
    os.write(file, b"x")
print(json.dumps({"ns": time.perf_counter_ns() - start, "count": CALLS}))
