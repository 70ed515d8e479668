"""Loops with one known wait each. The argument names the loop."""

import difflib
import multiprocessing
import subprocess
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor


def work():
    total = 0
    for number in range(50_000):
        total += number


def nap():
    time.sleep(0.03)  # the nap


def twice():
    for _ in range(12):
        work()
        nap()
        work()
        nap()


def pool():
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as workers:
        for _ in range(20):
            workers.submit(nap).result()


def launcher():
    child = subprocess.Popen([sys.executable, __file__, "twice"])
    while child.poll() is None:
        time.sleep(0.01)


def run_command():
    subprocess.run(["sleep", "0.03"], check=True)  # the command


def command():
    for _ in range(20):
        work()
        run_command()


def idle_threads():
    stop = threading.Event()
    for _ in range(4):
        threading.Thread(target=stop.wait).start()
    texts = [
        "".join(chr(97 + number * number % prime % 26) for number in range(2500)) for prime in (101, 103)
    ]
    difflib.SequenceMatcher(None, *texts, autojunk=False).ratio()  # the comparison
    stop.set()


globals()[sys.argv[1]]()
