"""Programs that misbehave, each after a known number of calls of `work`: awkward.py CASE."""

import contextlib
import ctypes
import mmap
import os
import resource
import signal
import sys
import threading
import time
from pathlib import Path


def work():
    pass


def calls(count):
    for _ in range(count):
        work()


def kill_self():
    calls(100_000)
    os.kill(os.getpid(), signal.SIGKILL)


def wait_to_be_killed():
    child = os.fork()
    calls(100_000)
    print("ready" if child else "child ready", flush=True)
    time.sleep(60)


def be_slow_to_die():
    # Small pages, each of which the kernel must free.
    with mmap.mmap(-1, 1 << 30, mmap.MAP_PRIVATE) as memory:
        memory.madvise(mmap.MADV_NOHUGEPAGE)
        memory[:: mmap.PAGESIZE] = bytes(len(memory) // mmap.PAGESIZE)
        calls(1000)
        print(os.getpid(), flush=True)
        time.sleep(60)


def end_the_main_thread():
    def go_on():
        while "zombie" not in Path("/proc/self/status").read_text():
            time.sleep(0.01)
        print("alone", flush=True)
        time.sleep(60)

    threading.Thread(target=go_on).start()
    ctypes.CDLL(None).pthread_exit(None)


def call_for_ever():
    for done in range(1, 10**9):
        calls(1000)
        os.write(1, b"%d\n" % (done * 1000))


def segfault():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    calls(1000)
    ctypes.string_at(1)


def exit_in_forked_child():
    calls(10)
    if not os.fork():
        calls(200)
        os._exit(7)
    os.wait()
    calls(3000)


def replace_self():
    calls(10)
    try:
        os.execv("/no/such/program", ["x"])
    except OSError:
        calls(200)
    os.execv(sys.executable, [sys.executable, __file__, "after_exec"])


def after_exec():
    calls(3000)


def close_descriptors():
    """Nor may any descriptor of the agent's show, take a number, or write into the program's files."""
    calls(10)
    print(sorted(os.listdir("/proc/self/fd")), flush=True)
    os.chdir("/")
    deadline, rounds = time.monotonic() + 0.6, 0
    while time.monotonic() < deadline:
        os.closerange(0, 1024)
        assert [os.open("/tmp", os.O_TMPFILE | os.O_RDWR) for _ in range(5)] == list(range(5))
        assert all(os.fstat(number).st_size == 0 for number in range(5))
        calls(1000 if rounds < 500 else 0)
        rounds += 1
    calls(1000 * max(500 - rounds, 0))


def short_threads():
    for _ in range(5000):
        thread = threading.Thread(target=calls, args=(2,))
        thread.start()
        thread.join()


def threads_at_once():
    """More threads than the pool has chunks."""
    threading.stack_size(256 << 10)
    together = threading.Barrier(1500)
    threads = [threading.Thread(target=lambda: (calls(2), together.wait(), calls(2))) for _ in range(1500)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def descend(levels):
    return descend(levels - 1) if levels else work()


def deep_recursion():
    sys.setrecursionlimit(10**6)
    # Before 3.11 each call takes C stack too.
    threading.stack_size(1 << 30)
    threading.Thread(target=descend, args=(200_000,)).start()


def odd_names():
    for name in ['say "hi"', "two\nlines\x1b[2J", "=1+1", "naïve 漢字 🙂", "bad\udcff", "x" * 70_000]:
        changes = {"co_qualname": name} if sys.version_info >= (3, 11) else {}
        type(work)(work.__code__.replace(co_name=name, co_filename="odd,\udcfe'.py", **changes), {})()


def fork_with_no_other_thread():
    calls(10)
    if not os.fork():
        os._exit(0)
    os.wait()


def enter_user_namespace():
    calls(10)
    print(ctypes.CDLL(None).unshare(0x10000000))
    calls(200)


def raw_fork():
    calls(10)
    child = ctypes.PyDLL(None).syscall(57)
    calls(1_000_000)
    os.waitpid(child, 0) if child else os._exit(0)


def fork_with_no_free_descriptor():
    calls(10)
    time.sleep(0.1)
    resource.setrlimit(resource.RLIMIT_NOFILE, (3, 3))
    os.wait() if os.fork() else os._exit(0)


def run_out_of_memory():
    made = [type(work)(work.__code__.replace(co_firstlineno=line), {}) for line in range(1, 20_000)]
    hoard, taken = [None] * 100_000, 0
    resource.setrlimit(resource.RLIMIT_AS, (300 << 20, 300 << 20))
    for size in (1 << 20, 1 << 14, 600):
        with contextlib.suppress(MemoryError):
            while True:
                hoard[taken] = bytes(size)
                taken += 1
    try:
        for function in made:
            function()
    except MemoryError:
        pass
    hoard = None
    print("survived")


def many_calls():
    calls(3_000_000)
    print("done")


globals()[sys.argv[1]]()
