"""The main thread polls for a short task with a long sleep. The twin waits on the task itself."""

import hashlib
import time
from concurrent.futures import Future, ThreadPoolExecutor

from twin import FIXED, report

STEPS = 30


def sign(document: bytes) -> bytes:
    return hashlib.pbkdf2_hmac("sha256", document, b"key", 15_000)


def render(number: int) -> bytes:
    return "\n".join([f"{number}: line {line}" for line in range(40_000)]).encode()


def wait_for(task: Future[bytes]) -> bytes:
    while not FIXED and not task.done():
        time.sleep(0.04)  # fault
    return task.result()


with ThreadPoolExecutor(1) as pool:
    started = time.perf_counter()
    for number in range(STEPS):
        wait_for(pool.submit(sign, render(number)))
    report(started, STEPS)
