"""Starts children in one of many ways, each of which calls `in_child` once: children.py WAY."""

import multiprocessing
import os
import subprocess
import sys
import time

CHILD = [sys.executable, __file__, "child"]


def in_child():
    pass


def child():
    in_child()


def with_multiprocessing(method):
    process = multiprocessing.get_context(method).Process(target=in_child)
    process.start()
    process.join()


def daemon():
    if os.fork():
        return
    os.setsid()
    if os.fork():
        os._exit(0)
    os.closerange(0, 3)
    while not os.path.exists(sys.argv[2]):
        time.sleep(0.01)
    in_child()


def system_after_clearing():
    os.environ.clear()
    os.system(" ".join(CHILD))


WAYS = {
    "child": child,
    "daemon": daemon,
    "fork": lambda: with_multiprocessing("fork"),
    "spawn": lambda: with_multiprocessing("spawn"),
    "forkserver": lambda: with_multiprocessing("forkserver"),
    "subprocess": lambda: subprocess.run(CHILD),
    "cleared": lambda: subprocess.run(CHILD, env={}),
    "huge_environment": lambda: subprocess.run(CHILD, env={f"V{number}": "x" for number in range(5000)}),
    "own_preload": lambda: subprocess.run(CHILD, env={"LD_PRELOAD": "libm.so.6"}),
    "isolated": lambda: subprocess.run([sys.executable, "-I", "-S", *CHILD[1:]], env={}),
    "posix_spawn": lambda: os.waitpid(os.posix_spawn(CHILD[0], CHILD, {}), 0),
    "shell": lambda: subprocess.run(["env", "-i", "sh", "-c", f"true; ({' '.join(CHILD)}) | cat"]),
    "system": system_after_clearing,
}

if __name__ == "__main__":
    WAYS[sys.argv[1]]()
