"""Every way to enter and leave a Python function."""

import _thread
import asyncio
import contextlib
import ctypes
import threading


def leaf():
    pass


class Outer:
    class Inner:
        def method(self):
            def nested():
                leaf()

            nested()


def numbers():
    yield 1
    yield 2


def catches_what_is_thrown():
    try:
        yield
    except KeyError:
        yield


def raises(levels):
    if levels:
        raises(levels - 1)
    raise ValueError


async def task():
    await asyncio.sleep(0)
    await asyncio.sleep(0)


async def tasks():
    await asyncio.gather(task(), task())


def in_threading_thread():
    leaf()


def in_bare_thread(done):
    leaf()
    done.release()


def in_c_thread(_):
    leaf()


def main():
    Outer.Inner().method()
    list(numbers())
    generator = catches_what_is_thrown()
    next(generator)
    generator.throw(KeyError)
    next(generator, None)
    with contextlib.suppress(ValueError):
        raises(3)
    asyncio.run(tasks())

    thread = threading.Thread(target=in_threading_thread)
    thread.start()
    thread.join()
    done = threading.Semaphore(0)
    _thread.start_new_thread(in_bare_thread, (done,))
    done.acquire()
    libc, handle = ctypes.CDLL(None), ctypes.c_void_p()
    start = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(in_c_thread)
    libc.pthread_create(ctypes.byref(handle), None, start, None)
    libc.pthread_join(handle, None)

    # Each code object is freed before the next is made, most likely at the same address.
    for number in range(50):
        scope = {}
        exec(compile(f"def made_{number}(): pass\nmade_{number}()", "made.py", "exec"), scope)
        scope.clear()


main()
