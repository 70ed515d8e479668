"""Tasks whose waits are known. Each `await` that a test looks for ends in a comment that names it."""

import asyncio
import contextlib
import os
import signal
import sys
import threading
import time

import lanescope


def work():
    time.sleep(0.02)


async def child(delay):
    await asyncio.sleep(delay)  # child sleeps


async def blocker():
    time.sleep(0.2)


async def blocked():
    other = asyncio.ensure_future(blocker())
    with lanescope.region("request"):
        await asyncio.sleep(0.01)  # held up
        work()
    await other


async def children():
    await asyncio.ensure_future(child(0.01))  # one child
    await asyncio.gather(child(0.1), child(0.01))  # gathered children
    await asyncio.wait([asyncio.ensure_future(child(0.01))])  # waited for
    await asyncio.shield(child(0.01))  # shielded
    await asyncio.sleep(0)  # gives way


async def threads():
    loop = asyncio.get_running_loop()
    await asyncio.to_thread(work)  # to a thread
    await asyncio.gather(loop.run_in_executor(None, work))  # gathered thread
    event = asyncio.Event()
    threading.Timer(0.05, lambda: (work(), loop.call_soon_threadsafe(event.set))).start()
    await event.wait()  # set by a thread
    other = asyncio.ensure_future(blocker())
    await asyncio.to_thread(work)  # thread and loop
    await other


async def holder(lock):
    async with lock:
        await asyncio.sleep(0.02)


async def locks():
    lock = asyncio.Lock()
    other = asyncio.ensure_future(holder(lock))
    await asyncio.sleep(0)
    async with lock:  # locked out
        pass
    await other


async def stubborn():
    with contextlib.suppress(asyncio.CancelledError):
        await child(100)
    await asyncio.sleep(0.01)  # cleans up


async def cancels():
    other = asyncio.ensure_future(stubborn())
    await asyncio.sleep(0.01)
    other.cancel()
    await other  # cancelled
    unstarted = asyncio.ensure_future(child(100))
    unstarted.cancel()
    await asyncio.wait([unstarted])


async def numbers():
    for number in range(3):
        await asyncio.sleep(0.001)  # in a generator
        yield number


async def generates():
    loop = asyncio.get_running_loop()
    async for _ in numbers():
        future = loop.create_future()
        loop.call_later(0.001, future.set_result, None)
        await future  # a bare future


async def eager():
    task = asyncio.Task(child(0.01), loop=asyncio.get_running_loop(), eager_start=True)
    work()
    await task  # eager child


async def pauses():
    other = asyncio.ensure_future(child(0.05))
    await asyncio.sleep(0)
    lanescope.pause()
    await other
    await asyncio.gather(child(0.01), child(0.01))
    lanescope.resume()
    await asyncio.sleep(0)
    await asyncio.sleep(0.01)  # after the pause


async def hangs():
    asyncio.get_running_loop().call_later(0.05, os.kill, os.getpid(), signal.SIGKILL)
    await asyncio.Event().wait()  # for ever


main = globals()[sys.argv[1]]()
if sys.argv[2:] == ["uvloop"]:
    import uvloop

    asyncio.run(main, loop_factory=uvloop.new_event_loop)
else:
    asyncio.run(main)
