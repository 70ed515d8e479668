"""forks.py COUNT: forks children that each make one call, one after another."""

import os
import sys


def work() -> None:
    pass


for _ in range(int(sys.argv[1])):
    if not os.fork():
        work()
        os._exit(0)
    os.wait()
