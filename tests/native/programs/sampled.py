"""Python that calls C, which calls Python; with a thread that waits, and code that does not live long."""

import ctypes
import os
import sys
import threading
import time


def spin(seconds):
    until = time.thread_time() + seconds
    while time.thread_time() < until:
        for _ in range(20000): pass  # fmt: skip # noqa: E701


class Model:
    def forward(self):
        spin(0.15)

    def größe(self):
        spin(0.05)


def compare(_a, _b):
    spin(0.15)
    return 0


def sort():
    items = (ctypes.c_int * 2)()
    callback = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)(compare)
    ctypes.CDLL(None).qsort(items, 2, 4, callback)


def native():
    ctypes.CDLL(sys.argv[1]).enter()


def doze():
    time.sleep(0.3)


def main():
    thread = threading.Thread(target=doze)
    thread.start()
    Model().forward()
    Model().größe()
    sort()
    native()
    for number in range(3):
        exec(f"def brief{number}(): spin(0.05)\nbrief{number}()", {"spin": spin})
    thread.join()
    if os.fork() == 0:
        Model().forward()
        os._exit(0)
    os.wait()


main()
