"""All the time is in BLAS. One thread waits for alerts, and another sleeps between heartbeats."""

import queue
import threading
import time
from typing import Any

import numpy
from twin import report

STEPS = 50


def heartbeat() -> None:
    while True:
        time.sleep(0.1)


def rotate(state: Any, rotation: Any) -> Any:
    return state @ rotation


alerts: queue.Queue[str] = queue.Queue()
threading.Thread(target=alerts.get, daemon=True).start()
threading.Thread(target=heartbeat, daemon=True).start()
state, rotation = numpy.ones((900, 900)), numpy.eye(900)
started = time.perf_counter()
for _ in range(STEPS):
    state = rotate(state, rotation)
report(started, STEPS)
