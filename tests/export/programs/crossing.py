"""Ranges that begin and end inside other functions, and that end out of order."""

import time

import lanescope


def begin(name, seconds=0):
    region = lanescope.region(name)
    region.__enter__()
    if seconds:
        work()
        time.sleep(seconds)
    return region


def end(region):
    region.__exit__(None, None, None)


def work():
    pass


def main():
    region = begin("split", seconds=0.01)
    work()
    end(region)
    first, second = begin("first"), begin("second")
    work()
    end(first)
    work()
    end(second)


main()
