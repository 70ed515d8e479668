import os
import sys
import time


def tiny():
    pass


def fib(n):
    return n if n < 2 else fib(n - 1) + fib(n - 2)


def tree(depth):
    """Shallow, since a call's time includes its callees': a deep one is no longer tiny on a busy machine."""
    if depth == 0:
        return 1
    leaves = 0
    for _ in range(1600):
        leaves += tree(depth - 1)
    return leaves


def rare():
    tiny()


def main():
    for _ in range(int(sys.argv[1])):
        for _ in range(50_000):
            tiny()
        rare()
        time.sleep(0.001)
    return fib(20), tree(2)


print(*main(), flush=True)
if os.fork() == 0:
    for _ in range(1000):
        rare()
    os._exit(0)
os.wait()
