"""Calls and launches in the shape of a training job, on Level Zero: layers.py STEPS

A step has about 100,000 calls and 1,000 kernels. The step in the middle also stalls for 0.3 s.
"""

from __future__ import annotations

import ctypes
import struct
import sys
import time
from collections.abc import Callable

LAYERS, LAUNCHES_PER_MODULE, CALLS_PER_LAUNCH = 100, 5, 97
ze = ctypes.CDLL("libze_loader.so.1")


def create(function: Callable[..., int], *arguments: object, log: tuple[None, ...] = ()) -> ctypes.c_void_p:
    handle = ctypes.c_void_p()
    assert function(*arguments, ctypes.byref(handle), *log) == 0
    return handle


def descriptor(stype: int, layout: str = "", *fields: int) -> bytes:
    return struct.pack(f"IP{layout}32x", stype, 0, *fields)


one = ctypes.byref(ctypes.c_uint32(1))
name = ctypes.create_string_buffer(b"tick")
assert ze.zeInit(0) == 0
driver = create(ze.zeDriverGet, one)
device = create(ze.zeDeviceGet, driver, one)
context = create(ze.zeContextCreate, driver, descriptor(0xD))
code = descriptor(0x1B, "INP", 0, 4, ctypes.addressof(name))
module = create(ze.zeModuleCreate, context, device, code, log=(None,))
kernel = create(ze.zeKernelCreate, module, descriptor(0x1D, "IP", 0, ctypes.addressof(name)))
queue = create(ze.zeCommandListCreateImmediate, context, device, descriptor(0xE, "4I", 0, 0, 0, 1))
groups = struct.pack("3I", 1, 1, 1)


def bookkeeping() -> None:
    pass


def operator() -> None:
    for _ in range(CALLS_PER_LAUNCH):
        bookkeeping()
    ze.zeCommandListAppendLaunchKernel(queue, kernel, groups, None, 0, None)


class Attention:
    def forward(self) -> None:
        for _ in range(LAUNCHES_PER_MODULE):
            operator()


class Layer:
    def forward(self) -> None:
        Attention().forward()
        for _ in range(LAUNCHES_PER_MODULE):
            operator()


class Model:
    def forward(self) -> None:
        for _ in range(LAYERS):
            Layer().forward()


class Trainer:
    def training_step(self) -> None:
        Model().forward()

    def save(self) -> None:
        time.sleep(0.3)


steps = int(sys.argv[1])
for step in range(steps):
    Trainer().training_step()
    if step == steps // 2:
        Trainer().save()
