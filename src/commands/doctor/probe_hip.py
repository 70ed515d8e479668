import ctypes as c
import sys

for name in ["libamdhip64.so", "libamdhip64.so.7", "libamdhip64.so.6", "/opt/rocm/lib/libamdhip64.so"]:
    try:
        hip = c.CDLL(name)
        break
    except OSError:
        continue
else:
    sys.exit(10)
memory, size = c.c_void_p(), c.c_size_t(1 << 20)
if hip.hipMalloc(c.byref(memory), size) or hip.hipMemset(memory, 0, size) or hip.hipDeviceSynchronize():
    sys.exit(11)
