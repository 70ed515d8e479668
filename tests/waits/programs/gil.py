"""The main thread lets go of the GIL again and again, and each time must wait for `summarise`."""

import os
import sys
import threading
import time


def summarise():
    while not is_done:
        sum(range(20_000))  # holds


def train():
    """Returns how long its calls took, nearly all of which is waiting."""
    start = time.monotonic_ns()
    for _ in range(40):
        os.write(null, b"x")  # waits
        time.sleep(0.0005)  # also waits
    return time.monotonic_ns() - start


is_done = False
null = os.open(os.devnull, os.O_WRONLY)
thief = threading.Thread(target=summarise)
if sys.argv[1] == "contended":
    thief.start()
print(train(), thief.native_id)
is_done = True
