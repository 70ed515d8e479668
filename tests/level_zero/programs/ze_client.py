"""Opens the loader as SYCL does, and with `reload`, closes it and opens it again."""

import _ctypes
import ctypes as c
import struct
import sys


def made(function, *arguments):
    handle = c.c_void_p()
    assert function(*arguments, c.byref(handle)) == 0
    return handle


def descriptor(stype, layout="", *fields):
    return struct.pack(f"IP{layout}32x", stype, 0, *fields)


def work(ze):
    one, name = c.byref(c.c_uint32(1)), c.create_string_buffer(b"tick")
    assert ze.zeInit(0) == 0
    driver = made(ze.zeDriverGet, one)
    device = made(ze.zeDeviceGet, driver, one)
    context = made(ze.zeContextCreate, driver, descriptor(0xD))
    module = c.c_void_p()
    ze.zeModuleCreate(
        context, device, descriptor(0x1B, "INP", 0, 4, c.addressof(name)), c.byref(module), None
    )
    kernel = made(ze.zeKernelCreate, module, descriptor(0x1D, "IP", 0, c.addressof(name)))
    groups = struct.pack("3I", 1, 1, 1)

    now = made(ze.zeCommandListCreateImmediate, context, device, descriptor(0xE, "4I", 0, 0, 0, 1))
    ze.zeCommandListAppendLaunchKernel(now, kernel, groups, None, 0, None)  # at once
    later = made(ze.zeCommandListCreate, context, device, descriptor(0xF))
    ze.zeCommandListAppendLaunchKernel(later, kernel, groups, None, 0, None)  # into a list
    ze.zeCommandListClose(later)
    queue = made(ze.zeCommandQueueCreate, context, device, descriptor(0xE, "4I", 0, 0, 0, 1))
    ze.zeCommandQueueExecuteCommandLists(queue, 1, c.byref(later), None)  # runs the list


for _ in range(2 if "reload" in sys.argv else 1):
    loader = c.CDLL("libze_loader.so.1")
    work(loader)
    if "reload" in sys.argv:
        _ctypes.dlclose(loader._handle)
