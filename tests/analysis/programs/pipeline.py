"""A thread makes an item every 40 ms, and the main thread takes 20 ms over each.

Each item is registered with a further thread, as PyTorch's loaders do to pass a tensor's memory on.
"""

import queue
import threading
import time
from multiprocessing.connection import Client, Listener

items = queue.Queue(2)
registry = Listener(authkey=b"key")


def produce():
    time.sleep(0.04)


def consume():
    time.sleep(0.02)


def register():
    for _ in range(20):
        with registry.accept() as connection:
            time.sleep(0.001)
            connection.send("registered")


def producer():
    for _ in range(20):
        item = produce()
        with Client(registry.address, authkey=b"key") as connection:
            connection.recv()
        items.put(item)


threading.Thread(target=register).start()
threading.Thread(target=producer).start()
for _ in range(20):
    items.get()
    consume()
