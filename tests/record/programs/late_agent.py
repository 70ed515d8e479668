"""Runs for a while without the agent, and then loads it."""

import ctypes
import os
import sys
import threading
import time


def strings(items):
    encoded = [os.fsencode(item) for item in items]
    return (ctypes.c_char_p * (len(encoded) + 1))(*encoded, None)


def restart_without_agent():
    """The C library's own execve does not put LD_PRELOAD back, as the agent's would."""
    environment = dict(os.environ)
    environment["AGENT"] = environment.pop("LD_PRELOAD")
    arguments = strings([sys.executable, *sys.argv])
    variables = strings(f"{name}={value}" for name, value in environment.items())
    ctypes.CDLL("libc.so.6").execve(os.fsencode(sys.executable), arguments, variables)
    raise OSError("execve failed")


def early():
    pass


def late():
    pass


def on_earlier_thread():
    pass


def spin():
    end = time.thread_time() + 0.3
    while time.thread_time() < end:
        pass


def wait_and_call(is_loaded):
    is_loaded.wait()
    on_earlier_thread()


if "AGENT" not in os.environ:
    restart_without_agent()
is_loaded = threading.Event()
thread = threading.Thread(target=wait_and_call, args=[is_loaded])
if "thread" in sys.argv:
    thread.start()
library = ctypes.CDLL(sys.argv[2]) if "library" in sys.argv else None
early()
ctypes.CDLL(os.environ["AGENT"])
is_loaded.set()
for _ in range(100):
    late()
if "spin" in sys.argv:
    spin()
if library:
    print(library.twice(21))
sys.exit(3)
