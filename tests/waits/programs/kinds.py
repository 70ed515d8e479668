"""Waits once in each way, on a line marked `# NAME`. Prints, for each, its kind and who ended it."""

import asyncio
import concurrent.futures
import fcntl
import json
import multiprocessing
import os
import queue
import select
import socket
import subprocess
import sys
import tempfile
import threading
import time

DELAY = 0.15
truth = {}


def expect(name, kind, holder=None):
    truth[name] = [kind, holder]


def later(action, first=lambda: None):
    """Has a new thread call `first` now and `action` after a while. Returns its pid and tid."""
    has_begun = threading.Event()

    def run():
        first()
        has_begun.set()
        time.sleep(DELAY)
        action()

    thread = threading.Thread(target=run)
    thread.start()
    has_begun.wait()
    return thread, [os.getpid(), thread.native_id]


def sleeps():
    time.sleep(DELAY)  # sleep
    expect("sleep", "sleep")
    select.select([], [], [], DELAY)  # empty select
    expect("empty select", "sleep")
    asyncio.run(asyncio.sleep(DELAY))  # asyncio timer
    expect("asyncio timer", "sleep")


def threads():
    for name, lock in [("plain lock", threading.Lock()), ("reentrant lock", threading.RLock())]:
        expect(name, "lock", later(lock.release, lock.acquire)[1])
        if name == "plain lock":
            lock.acquire()  # plain lock
        else:
            lock.acquire()  # reentrant lock

    event = threading.Event()
    expect("event", "thread", later(event.set)[1])
    event.wait()  # event

    threading.Event().wait(DELAY)  # timed out
    expect("timed out", "thread")

    items = queue.Queue()
    expect("queue", "thread", later(lambda: items.put(1))[1])
    items.get()  # queue

    simple = queue.SimpleQueue()
    expect("simple queue", "thread", later(lambda: simple.put(1))[1])
    simple.get()  # simple queue

    future = concurrent.futures.Future()
    expect("future", "thread", later(lambda: future.set_result(1))[1])
    future.result()  # future

    thread, holder = later(lambda: None)
    expect("join", "thread", holder)
    thread.join()  # join

    reading, writing = os.pipe()
    expect("own pipe", "thread", later(lambda: os.write(writing, b"abc"))[1])
    os.read(reading, 10)  # own pipe

    os.write(writing, bytes(fcntl.fcntl(writing, 1032)))  # F_GETPIPE_SZ, which fills it
    expect("full pipe", "thread", later(lambda: os.read(reading, 1 << 20))[1])
    os.write(writing, b"x")  # full pipe


def sockets():
    ours, theirs = socket.socketpair()
    expect("socket pair", "network", later(lambda: theirs.send(b"ok"))[1])
    ours.recv(10)  # socket pair

    with socket.create_server(("127.0.0.1", 0)) as server:
        client = socket.create_connection(server.getsockname(), timeout=60)
        served = server.accept()[0]
        expect("tcp with timeout", "network", later(lambda: served.send(b"ok"))[1])
        client.recv(10)  # tcp with timeout
        truth["port"] = server.getsockname()[1]

    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as server:
        server.bind(f"{folder}/socket")
        server.listen()
        client = socket.socket(socket.AF_UNIX)
        client.connect(f"{folder}/socket")
        served = server.accept()[0]
        expect("named socket", "network", later(lambda: client.send(b"ok"))[1])
        served.recv(10)  # named socket


def serve(items, lock, event, path):
    """Ends each wait of its parent's in turn."""
    with lock, open(path) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        items.put(None)
        time.sleep(2 * DELAY)
        lock.release()
        time.sleep(DELAY)
        lock.acquire()
    time.sleep(DELAY)
    event.set()
    time.sleep(DELAY)
    (feeder,) = [thread for thread in threading.enumerate() if thread.name == "QueueFeederThread"]
    items.put(feeder.native_id)
    time.sleep(DELAY)


def processes():
    context = multiprocessing.get_context(sys.argv[1])
    items, lock, event = context.Queue(), context.Lock(), context.Event()
    with tempfile.NamedTemporaryFile() as file:
        child = context.Process(target=serve, args=(items, lock, event, file.name))
        child.start()
        items.get()
        lock.acquire()  # shared lock
        lock.release()
        fcntl.flock(file, fcntl.LOCK_EX)  # file lock
    event.wait()  # shared event
    feeder = items.get()  # shared queue
    child.join()  # child
    for name in ["shared lock", "file lock"]:
        expect(name, "lock", [child.pid, child.pid])
    for name in ["shared event", "child"]:
        expect(name, "process", [child.pid, child.pid])
    expect("shared queue", "process", [child.pid, feeder])

    silent = subprocess.Popen(["sleep", str(DELAY)], stdout=subprocess.PIPE)
    silent.stdout.read()  # end of file
    expect("end of file", "process", [silent.pid, silent.pid])

    speaker = subprocess.Popen(["bash", "-c", f"sleep {DELAY}; echo a; read"], stdin=-1, stdout=-1)
    speaker.stdout.readline()  # subprocess pipe
    speaker.communicate(b"\n")
    expect("subprocess pipe", "process", [speaker.pid, speaker.pid])


if __name__ == "__main__":
    sleeps()
    threads()
    sockets()
    processes()
    print(json.dumps(truth))
