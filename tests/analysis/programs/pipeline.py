"""A thread makes an item every 40 ms, and the main thread takes 20 ms over each."""

import queue
import threading
import time

items = queue.Queue(2)


def produce():
    time.sleep(0.04)


def consume():
    time.sleep(0.02)


def producer():
    for _ in range(20):
        items.put(produce())


threading.Thread(target=producer).start()
for _ in range(20):
    items.get()
    consume()
