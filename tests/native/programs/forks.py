"""Four forked workers that sleep while their parent waits. The argument says how they are made."""

import multiprocessing
import os
import sys
import time


def worker():
    time.sleep(0.4)


def with_multiprocessing():
    workers = [multiprocessing.get_context("fork").Process(target=worker) for _ in range(4)]
    for each in workers:
        each.start()
    for each in workers:
        each.join()


def with_fork():
    for _ in range(4):
        if os.fork() == 0:
            worker()
            os._exit(0)
    for _ in range(4):
        os.wait()


def detach():
    if os.fork():
        os.wait()
        os._exit(0)


def as_daemon():
    detach()
    time.sleep(0.2)
    worker()


globals()[sys.argv[1]]()
