"""Greenlets that take turns, with no library above them. It prints what its own trace function sees."""

import threading
import time

import greenlet
import lanescope

hub = threading.local()


def pause():
    hub.greenlet.switch()


def busy():
    for _ in range(3):
        time.sleep(0.02)
        pause()


def idle():
    for _ in range(3):
        pause()


def request(number):
    with lanescope.region("request"):
        pause()
        lanescope.parameter("id", number)
        pause()


def killed():
    try:
        pause()
    finally:
        time.sleep(0.02)


def run_all(*functions):
    hub.greenlet = greenlet.getcurrent()
    waiting = [greenlet.greenlet(function) for function in functions]
    while waiting:
        for each in waiting:
            each.switch()
        waiting = [each for each in reversed(waiting) if not each.dead]


def main():
    run_all(busy, idle, *(lambda number=number: request(number) for number in range(40)))
    victim = greenlet.greenlet(killed)
    victim.switch()
    victim.throw()
    thread = threading.Thread(target=run_all, args=(busy, idle))
    thread.start()
    thread.join()

    events = []

    def trace(event, _):
        events.append(event)

    print(greenlet.gettrace(), greenlet.settrace(trace), greenlet.gettrace() is trace)
    run_all(busy, idle)
    print(greenlet.settrace(None) is trace, greenlet.gettrace(), events)
    run_all(busy, idle)


main()
