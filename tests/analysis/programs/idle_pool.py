"""One function works, while other threads wait for as long in every usual way."""

import queue
import threading
import time

stop = threading.Event()
jobs = queue.SimpleQueue()


def heartbeat():
    while not stop.is_set():
        time.sleep(0.05)


def serve():
    jobs.get()


def crunch():
    while time.thread_time() < 0.4:
        sum(range(20_000))


for target in [stop.wait, stop.wait, heartbeat, heartbeat, serve, serve]:
    threading.Thread(target=target, daemon=True).start()
worker = threading.Thread(target=crunch)
worker.start()
worker.join()
stop.set()
