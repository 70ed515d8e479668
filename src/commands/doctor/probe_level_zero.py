import ctypes as c
import struct
import sys

try:
    ze = c.CDLL("libze_loader.so.1")
except OSError:
    sys.exit(10)
CONTEXT = struct.pack("IP8x", 0xD, 0)
SYNCHRONOUS_QUEUE = struct.pack("IP6I", 0xE, 0, 0, 0, 0, 1, 0, 0)
HOST_MEMORY = struct.pack("IP8x", 0x16, 0)
driver, device, context, commands, memory = (c.c_void_p() for _ in range(5))
one, size = c.byref(c.c_uint32(1)), c.c_size_t(4096)
failed = (
    ze.zeInit(1)
    or ze.zeDriverGet(one, c.byref(driver))
    or ze.zeDeviceGet(driver, one, c.byref(device))
    or not device
    or ze.zeContextCreate(driver, CONTEXT, c.byref(context))
    or ze.zeCommandListCreateImmediate(context, device, SYNCHRONOUS_QUEUE, c.byref(commands))
    or ze.zeMemAllocHost(context, HOST_MEMORY, size, size, c.byref(memory))
    or ze.zeCommandListAppendMemoryFill(commands, memory, b"", c.c_size_t(1), size, None, 0, None)
)
sys.exit(11 if failed else 0)
