"""Regions of tasks that take turns on one thread. The argument names the case."""

import asyncio
import contextlib
import sys
import threading
import time

import lanescope


async def handle(number, seconds):
    with lanescope.region("request"):
        await asyncio.sleep(seconds / 2)
        lanescope.parameter("id", number)
        with lanescope.region("query"):
            await asyncio.sleep(seconds / 2)


@lanescope.region("request")
async def decorated(number, seconds):
    await asyncio.sleep(seconds)
    lanescope.parameter("id", number)


@contextlib.asynccontextmanager
async def request():
    with lanescope.region("request"):
        yield


async def managed(number, seconds):
    async with request():
        await asyncio.sleep(seconds)
        lanescope.parameter("id", number)


async def cancelled(number, seconds):
    with lanescope.region("request"):
        asyncio.get_running_loop().call_later(seconds, asyncio.current_task().cancel)
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.Event().wait()
        lanescope.parameter("id", number)


async def pushed(number, seconds):
    import nvtx

    with nvtx.annotate("request"):
        lanescope.parameter("id", number)
        await asyncio.sleep(seconds)


def generated(number, _):
    with lanescope.region("request"):
        yield
        lanescope.parameter("id", number)
        yield


def threaded(number, seconds):
    with lanescope.region("request"):
        time.sleep(seconds)
        lanescope.parameter("id", number)


def overlap(handler):
    """The first request encloses all the others in time, and those end in the order in which they began."""
    lengths = [0.2, 0.02, 0.04, 0.06]

    async def serve():
        await asyncio.gather(*(handler(*request) for request in enumerate(lengths)))

    if handler is generated:
        generators = [handler(*request) for request in enumerate(lengths)]
        for generator in generators + generators[::-1] * 2:
            next(generator, None)
    elif handler is threaded:
        for arguments in enumerate(lengths):
            threading.Thread(target=handler, args=arguments).start()
    else:
        asyncio.run(serve())


async def awaits_itself(depth):
    with lanescope.region("awaits"):
        await asyncio.sleep(0.001)
        if depth:
            await awaits_itself(depth - 1)


@lanescope.region("yields")
def yields_from_itself(depth):
    yield depth
    if depth:
        yield from yields_from_itself(depth - 1)


@contextlib.contextmanager
def block():
    with lanescope.region("block"):
        yield


def in_block(depth):
    with block():
        lanescope.parameter("depth", depth)
        if depth:
            in_block(depth - 1)


def far_apart(depth):
    with lanescope.region(f"level {depth % 50}"):
        if depth:
            far_apart(depth - 1)


async def recurse():
    await asyncio.gather(awaits_itself(3), awaits_itself(3))
    list(zip(yields_from_itself(3), yields_from_itself(3)))
    in_block(3)
    far_apart(149)


def load():
    for _ in range(3):
        with lanescope.region("load"):
            time.sleep(0.001)
        yield


def epoch():
    with lanescope.region("epoch"):
        for _ in load():
            with lanescope.region("step"):
                time.sleep(0.001)


def steps():
    for number in range(3):
        with lanescope.region("step"):
            yield number


async def train():
    for _ in steps():
        with lanescope.region("forward"):
            time.sleep(0.001)


def train_plainly():
    for _ in steps():
        with lanescope.region("forward"):
            time.sleep(0.001)


async def fan_out(number):
    """Each request makes two more, which begin before it has been suspended."""
    asyncio.get_running_loop().set_task_factory(asyncio.eager_task_factory)
    with lanescope.region("request"):
        children = [2 * number + 1, 2 * number + 2] if number < 3 else []
        await asyncio.gather(*map(fan_out, children), asyncio.sleep(0.01))
        lanescope.parameter("id", number)


if sys.argv[1] == "fan_out":
    asyncio.run(fan_out(0))
elif sys.argv[1] == "train":
    asyncio.run(train())
elif sys.argv[1] == "train_plainly":
    train_plainly()
elif sys.argv[1] == "recurse":
    asyncio.run(recurse())
elif sys.argv[1] == "epoch":
    epoch()
else:
    overlap(globals()[sys.argv[1]])
