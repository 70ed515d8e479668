"""Spends its time in each of the ways that `why` tells apart with no device."""

import gc
import threading
import time

import lanescope

library = {"time": time}
LOADER = """
class Loader:
    def __iter__(self):
        return self

    def __next__(self):
        time.sleep(0.05)
        raise StopIteration
"""
exec(compile(LOADER, "/site-packages/torch/utils/data/dataloader.py", "exec"), library)
Loader = library["Loader"]


def nap():
    time.sleep(0.4)


def crunch():
    sum(range(5_000_000))


def main():
    nap()
    crunch()
    for _ in Loader():
        pass
    alive = [[] for _ in range(100_000)]
    for _ in range(20):
        gc.collect()
    threading.Event().wait(0.05)
    lanescope.pause()
    time.sleep(0.05)
    lanescope.resume()
    return alive


main()
