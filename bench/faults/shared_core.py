"""A solver pins itself, and its archiving child inherits that one core. The twin leaves the child another."""

import math
import multiprocessing
import os
import random
import time
import zlib

from twin import FIXED, report

STEPS = 50


def archive_logs() -> None:
    logs = random.randbytes(1 << 18)
    while True:
        zlib.compress(logs, 9)  # fault


def integrate() -> float:
    return sum([math.sqrt(number * 1e-6) for number in range(300_000)])  # fault


if __name__ == "__main__":
    first_core, second_core = sorted(os.sched_getaffinity(0))[:2]
    os.sched_setaffinity(0, {second_core if FIXED else first_core})
    multiprocessing.get_context("fork").Process(target=archive_logs, daemon=True).start()
    os.sched_setaffinity(0, {first_core})
    started = time.perf_counter()
    for _ in range(STEPS):
        integrate()
    report(started, STEPS)
