"""Everything in the lanescope package."""

import asyncio
import contextlib
import functools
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


class Model:
    @lanescope.region("property")
    @property
    def size(self):
        return 3

    @lanescope.region("cached")
    @functools.cache  # noqa: B019
    def square(self, value):
        return value * value

    def __float__(self):
        raise RuntimeError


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
    assert (Model().size, Model().square(4), Model.square.cache_info().misses) == (3, 16, 1)
    lanescope.counter("no number", Model())
    lanescope.counter("queue", 3, unit="items")
    print(lanescope.is_recording())


main()
