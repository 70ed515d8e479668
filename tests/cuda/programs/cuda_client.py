"""Uses the GPUs of mock_nvidia.cpp as the CUDA driver would: cuda_client.py SCENE."""

import ctypes as c
import os
import sys
import threading
import time

import lanescope

c.CDLL("libcuda.so.1")
mock = c.CDLL(os.environ["LANESCOPE_CUPTI"])
mock.mock_start()
c.CDLL(os.environ["CUDA_INJECTION64_PATH"]).InitializeInjection()
mock.mock_context(0, True)
time.sleep(0.01)


def copy(device=0, us=20_000):
    mock.mock_launch(device, b"_Z4copyPf", us, 500, 90, 0)


def product(us=20_000):
    mock.mock_launch(0, b"product", us, 10, 5, 85)


def work():
    for _ in range(3):
        copy()
        product()


def long():
    for _ in range(10):
        work()


def two_devices():
    mock.mock_context(1, True)
    mock.mock_context(0, True)
    time.sleep(0.01)
    copy(1), copy(1), copy(0)


def pauses():
    copy()
    lanescope.pause()
    time.sleep(0.01)
    copy(us=150_000)
    time.sleep(0.01)
    lanescope.resume()
    copy()
    lanescope.pause()


def crowd():
    def repeat(function, *arguments):
        thread = threading.Thread(target=lambda: [function(*arguments) for _ in range(50)])
        thread.start()
        return thread

    for thread in [
        repeat(copy, 0, 300),
        repeat(copy, 0, 300),
        repeat(product, 300),
        repeat(mock.mock_launch_graph),
    ]:
        thread.join()


def awkward():
    mock.mock_capture(True)
    copy()
    mock.mock_capture(False)
    mock.mock_launch(0, b"ncclDevKernel_AllReduce", 100, 0, 0, 0)
    copy()
    mock.mock_context(0, False)
    mock.mock_context(0, True)
    copy()


def killed():
    copy(us=300_000)
    time.sleep(1)
    os.kill(os.getpid(), 9)


def own_profiler():
    copy()
    print("subscribed", c.CDLL(None).cuptiSubscribe(c.byref(c.c_void_p()), 1, None))


globals()[sys.argv[1]]()
