"""A metrics thread keeps the GIL from a loop that gives it up often. The twin exports once a minute."""

import hashlib
import queue
import threading
import time

from twin import FIXED, report

STEPS = 100
LATENCIES = [number * 7919 % 1000 for number in range(200_000)]
BLOCK = bytes(2 << 20)


def histogram(values: list[int]) -> list[int]:
    buckets = [0] * 10
    for value in values:  # fault
        buckets[value // 100] += 1  # fault
    return buckets


def export_metrics() -> None:
    while True:
        time.sleep(60 if FIXED else 0.002)
        histogram(LATENCIES)


def checksum_file() -> list[str]:
    return [hashlib.sha256(BLOCK).hexdigest() for _ in range(5)]


alerts: queue.Queue[str] = queue.Queue()
threading.Thread(target=alerts.get, daemon=True).start()
threading.Thread(target=export_metrics, daemon=True).start()
started = time.perf_counter()
for _ in range(STEPS):
    checksum_file()
report(started, STEPS)
