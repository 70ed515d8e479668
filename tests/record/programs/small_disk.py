"""small_disk.py STEPS [COMMAND...]: runs numbered steps, then each command. Prints the least free space."""

import ctypes
import os
import random
import signal
import subprocess
import sys
import threading
import time

import lanescope

CALLS = 5000
MS_REMOUNT = 32
# Times compress well on a steady machine, so noise gives each step a known size.
NOISE_BYTES = 24_000
chance = random.Random(1)
least_free = float("inf")


def free_bytes():
    space = os.statvfs(".")
    return space.f_bavail * space.f_frsize


def tiny():
    pass


def steps(numbers):
    global least_free
    for number in numbers:
        with lanescope.region(f"step {number}"):
            for _ in range(CALLS):
                tiny()
            lanescope.mark(chance.randbytes(NOISE_BYTES).hex())
        time.sleep(0.002)
        least_free = min(least_free, free_bytes())


def fill(size):
    with open("filler", "ab", buffering=0) as file:
        return file.write(bytes(size))


def resize_disk(size):
    assert ctypes.CDLL(None).mount(b"none", b".", b"tmpfs", MS_REMOUNT, b"size=%d" % size) == 0


def idle_on_full_disk():
    """Shrinking the disk to what it holds is as if somebody else had filled it."""
    time.sleep(0.6)
    space = os.statvfs(".")
    resize_disk((space.f_blocks - space.f_bavail) * space.f_frsize)
    for _ in range(10):
        lanescope.mark(chance.randbytes(1000).hex())
        time.sleep(0.1)
    resize_disk(space.f_blocks * space.f_frsize)


def obey(command, count):
    if command == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    if command == "take_three_quarters":
        space = os.statvfs(".")
        for _ in range(12):
            size, deadline = space.f_blocks * space.f_frsize // 16, time.monotonic() + 20
            while free_bytes() < 2 * size and time.monotonic() < deadline:
                time.sleep(0.01)
            assert fill(size) == size
    if command == "take_all":
        fill(free_bytes())
    if command == "idle_on_full_disk":
        idle_on_full_disk()
    if command == "more":
        steps(range(count, 2 * count))
    if command == "echo":
        subprocess.run(["/bin/echo"], stdout=subprocess.DEVNULL, check=True)


def main(count, *commands):
    threading.Thread(target=threading.Event().wait, daemon=True).start()
    with lanescope.region("epoch"):
        steps(range(int(count)))
        for command in commands:
            obey(command, int(count))


main(*sys.argv[1:])
print(least_free)
