"""Cases for a /dev/shm of the test's own, in which all that is used is the recording's."""

import os
import signal
import sys
import threading
import time

CHILDREN = 8


def work():
    pass


def call(count):
    for _ in range(count):
        work()


def used_bytes():
    space = os.statvfs("/dev/shm")
    return (space.f_blocks - space.f_bavail) * space.f_frsize


def idle_children(calls):
    """Prints what each process takes, once that has come down to 256 kB or has had the time to."""
    (done, say_done), (end, say_end) = os.pipe(), os.pipe()
    for _ in range(CHILDREN):
        if not os.fork():
            os.close(say_end)
            call(int(calls))
            os.write(say_done, b".")
            os.read(end, 1)
            os._exit(0)
    for _ in range(CHILDREN):
        os.read(done, 1)
    deadline = time.monotonic() + 10
    while used_bytes() > 256_000 * (CHILDREN + 1) and time.monotonic() < deadline:
        time.sleep(0.1)
    print(used_bytes() // (CHILDREN + 1))
    os.close(say_end)
    for _ in range(CHILDREN):
        os.wait()


def fill_and_die():
    with open("/dev/shm/mine", "wb", buffering=0) as file:
        file.write(bytes(32 << 20))
    barrier = threading.Barrier(30)
    threads = [threading.Thread(target=lambda: (call(100), barrier.wait())) for _ in range(30)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    exec(f"def {'x' * 10_000}(): pass\n{'x' * 10_000}()")
    call(200_000)
    os.kill(os.getpid(), signal.SIGKILL)


def busy_children():
    """Prints the most that was used."""
    for _ in range(CHILDREN):
        if not os.fork():
            call(500_000)
            os._exit(0)
    most, left = 0, CHILDREN
    while left:
        most, left = max(most, used_bytes()), left - bool(os.waitpid(-1, os.WNOHANG)[0])
        time.sleep(0.002)
    print(most)


globals()[sys.argv[1]](*sys.argv[2:])
