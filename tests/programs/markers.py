"""Everything in the lanescope package."""

import asyncio
import contextlib
import inspect

import lanescope


def leaf():
    pass


@lanescope.region
def bare(value):
    """Its documentation."""
    return value


@lanescope.region("raises")
def raises():
    raise KeyError


@lanescope.region("generator")
def echo():
    sent = yield 1
    return sent


@lanescope.region("async generator")
async def ticks():
    yield (yield 1)


@lanescope.region("coroutine")
async def waits(shared, seconds):
    with shared:
        await asyncio.sleep(seconds)


async def overlap():
    shared = lanescope.region("shared")
    await asyncio.gather(waits(shared, 0.01), waits(shared, 0.2))
    generator = ticks()
    assert (await generator.asend(None), await generator.asend("sent")) == (1, "sent")
    await generator.aclose()


def main():
    with lanescope.region("block"):
        leaf()
        lanescope.mark("nul\0inside")
    assert (bare(4), bare.__doc__) == (4, "Its documentation.")
    with contextlib.suppress(KeyError):
        raises()
    generator = echo()
    with contextlib.suppress(StopIteration):
        generator.send(next(generator))
    assert inspect.iscoroutinefunction(waits) and inspect.isgeneratorfunction(echo)
    asyncio.run(overlap())
    lanescope.counter("queue", 3, unit="items")
    print(lanescope.is_recording())


main()
