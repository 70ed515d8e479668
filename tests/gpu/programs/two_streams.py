"""Orders work between streams, and then fills the launch queue: two_streams.py torch|cupy|jax."""

import sys
import threading

import lanescope


def with_torch():
    import torch

    pageable, pinned = torch.ones(1 << 20), torch.ones(1 << 20).pin_memory()
    side, event, x = torch.cuda.Stream(), torch.cuda.Event(), torch.ones(1 << 20, device="cuda")
    # Kernels are loaded at their first launch, which waits for the device.
    torch.cuda._sleep(1)
    x.cos_().sin_()
    torch.cuda.synchronize()
    with lanescope.region("ordered"):
        with torch.cuda.stream(side):
            torch.cuda._sleep(50_000_000)
            event.record()
            x.copy_(pinned, non_blocking=True)
        event.wait()
        x.cos_()
        event.synchronize()
        side.synchronize()
        torch.cuda.current_stream().synchronize()
        torch.cuda.synchronize()
    x.copy_(pageable)

    def flood():
        print(threading.get_native_id())
        torch.cuda._sleep(1_000_000_000)
        for _ in range(20_000):
            x.sin_()

    thread = threading.Thread(target=flood)
    thread.start()
    thread.join()
    torch.cuda.synchronize()


def with_cupy():
    import cupy

    x = cupy.ones(1 << 20)
    for stream in [cupy.cuda.Stream.null, cupy.cuda.Stream.ptds, cupy.cuda.Stream(non_blocking=True)]:
        with stream, lanescope.region("ordered"):
            cupy.cos(x, out=x)
            stream.synchronize()


def with_jax():
    import jax
    import numpy

    double = jax.jit(lambda x: x * 2)
    for length in [1 << 20, 1 << 21]:
        numpy.asarray(double(numpy.ones(length, "float32")))


globals()[f"with_{sys.argv[1]}"]()
