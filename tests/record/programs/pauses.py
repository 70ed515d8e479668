"""Pauses and resumes at different depths of one recursion."""

import time

import lanescope


def work():
    pass


def descend(level):
    if level == 1:
        lanescope.pause()
        time.sleep(0.3)
    if level == 3:
        lanescope.resume()
    if level < 4:
        descend(level + 1)
    work()


work()
lanescope.resume()
descend(0)
