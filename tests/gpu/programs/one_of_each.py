"""One of each kind of device work, with known sizes: one_of_each.py LIBCUDART. Needs no compiler."""

import ctypes as c
import sys

PTX = b"""
.version 7.0
.target sm_50
.address_size 64
.visible .entry _Z5scaleIfEvPT_(.param .u64 data) {
    .shared .align 4 .b8 tile[1024];
    .reg .u64 %address;
    .reg .u32 %value;
    ld.param.u64 %address, [data];
    st.volatile.shared.u32 [tile+512], 7;
    ld.volatile.shared.u32 %value, [tile+512];
    st.global.u32 [%address], %value;
    ret;
}
"""
TO_DEVICE, TO_HOST, WITHIN_DEVICE = 1, 2, 3
runtime, driver, size = c.CDLL(sys.argv[1]), c.CDLL("libcuda.so.1"), c.c_size_t
first, second, pinned, stream, module, kernel, graph, replayable = (c.c_void_p() for _ in range(8))
arguments = (c.c_void_p * 1)(c.addressof(first))

assert not runtime.cudaMalloc(c.byref(first), size(1 << 20))
assert not runtime.cudaMalloc(c.byref(second), size(1 << 20))
assert not runtime.cudaMallocHost(c.byref(pinned), size(1 << 20))
assert not runtime.cudaStreamCreate(c.byref(stream))
assert not driver.cuModuleLoadData(c.byref(module), PTX)
assert not driver.cuModuleGetFunction(c.byref(kernel), module, b"_Z5scaleIfEvPT_")

assert not runtime.cudaMemcpy(first, bytes(1000), size(1000), TO_DEVICE)
assert not runtime.cudaMemsetAsync(second, 0, size(2000), stream)
assert not driver.cuLaunchKernel(kernel, 2, 3, 4, 8, 4, 2, 512, stream, arguments, None)
assert driver.cuLaunchKernel(kernel, 1, 1, 1, 9999, 1, 1, 0, stream, arguments, None), "too many threads"
assert not runtime.cudaMemcpyAsync(second, first, size(3000), WITHIN_DEVICE, stream)
assert not runtime.cudaMemcpyAsync(pinned, second, size(4000), TO_HOST, stream)

assert not runtime.cudaStreamBeginCapture(stream, 0)
assert not driver.cuLaunchKernel(kernel, 5, 1, 1, 32, 1, 1, 0, stream, arguments, None)
assert not runtime.cudaMemsetAsync(second, 0, size(5000), stream)
assert not runtime.cudaStreamEndCapture(stream, c.byref(graph))
assert not runtime.cudaGraphInstantiateWithFlags(c.byref(replayable), graph, c.c_uint64(0))
for _ in range(2):
    assert not runtime.cudaGraphLaunch(replayable, stream)
assert not runtime.cudaStreamSynchronize(stream)
