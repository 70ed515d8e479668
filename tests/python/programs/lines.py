"""Programs whose lines are known. Each line that a test looks for ends in a comment that names it."""

import concurrent.futures
import contextlib
import copy
import json
import os
import sys
import threading
import time


def slow():
    time.sleep(0.001)


def quick():
    pass


class Copied:
    def __deepcopy__(self, memo):
        slow()  # within the library


def produce():
    slow()
    yield
    slow()
    yield


def fail():
    slow()
    raise KeyError


def descend(levels):
    if levels:
        descend(levels - 1)  # recursion
    else:
        slow()


def calls():
    for _ in range(3):
        slow()  # first call
        quick()
        slow()  # second call
    copy.deepcopy([[Copied()], [Copied()]])  # first copy
    copy.deepcopy([[Copied()], [Copied()]])  # second copy
    items = produce()
    next(items)  # first item
    next(items)  # second item
    with contextlib.suppress(KeyError):
        fail()  # failing
    descend(700)  # deep
    for _ in range(20_000):
        quick()  # often


def generated():
    """Each function's code is freed before the next is made, most likely at the same address."""
    for blank_lines in range(20):
        exec(compile("\n" * blank_lines + "slow()", "generated.py", "exec"))


def threads():
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(slow).result()
        pool.submit(calls).result()


def forks():
    for child in (False, True):
        copy.deepcopy([[Forking(child)], [Copied()]])  # around the fork
    if os.getpid() == FIRST_PID:
        os.wait()


class Forking:
    def __init__(self, forks):
        self.forks = forks

    def __deepcopy__(self, memo):
        slow()
        if self.forks:
            os.fork()


# A busy machine would preempt these loops in a read of the CPU clock, and so move their samples there.
def spin(seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        sum(range(20_000))  # spinning


def parse(seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        json.dumps(list(range(20_000)), indent=1)  # in a library


def loops():
    done = threading.Event()
    threading.Thread(target=lambda: done.wait()).start()
    spin(0.5)
    time.sleep(0.3)  # asleep
    worker = threading.Thread(target=parse, args=[0.5])
    worker.start()
    worker.join()
    done.set()


def wakeups():
    """Prints how often the agent's threads wake in a second, once the program has long been idle."""

    def count():
        total = 0
        for tid in os.listdir("/proc/self/task"):
            with open(f"/proc/self/task/{tid}/status") as file:
                status = dict(line.split(":", 1) for line in file)
            if "lanescope" in status["Name"]:
                total += int(status["voluntary_ctxt_switches"])
        return total

    time.sleep(2.5)
    before = count()
    time.sleep(1)
    print(count() - before)
    spin(1)


FIRST_PID = os.getpid()
if sys.argv[1] == "module":
    end = time.monotonic() + 1.5
    while time.monotonic() < end:
        sum(range(20_000))  # at the top level
else:
    globals()[sys.argv[1]]()  # main
