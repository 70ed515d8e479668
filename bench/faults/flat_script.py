"""A script with no functions looks for each visitor in a list. The twin has a set."""

import time

from twin import FIXED, report

HOURS = 100
addresses = [f"user{number}" for number in range(0, 3000, 2)]
blocked = set(addresses) if FIXED else addresses
log = "\n".join(f"user{number * 7 % 3000} GET /page/{number} 200 {number}" for number in range(30_000))

started = time.perf_counter()
for _ in range(HOURS):
    traffic: dict[str, int] = {}
    for line in log.splitlines():
        fields = line.split()
        traffic[fields[0]] = int(fields[4])
    refused = 0
    for visitor in list(traffic)[:1200]:
        if visitor in blocked:  # fault
            refused += 1
report(started, HOURS)
