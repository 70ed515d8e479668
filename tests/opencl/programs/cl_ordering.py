"""Orders kernels between two queues."""

import pyopencl as cl

(platform,) = [platform for platform in cl.get_platforms() if "Portable" in platform.name]
context = cl.Context(platform.get_devices())
first, second = cl.CommandQueue(context), cl.CommandQueue(context)
names = ["produce", "unrelated", "consume", "finish"]
program = cl.Program(context, "".join(f"__kernel void {name}() {{}}" for name in names))
program.build(cache_dir=False)
produce, unrelated, consume, finish = (cl.Kernel(program, name) for name in names)

produced = produce(first, (1,), None)
unrelated(first, (1,), None, wait_for=[produced])
marker = cl.enqueue_marker(first)
consumed = consume(second, (1,), None, wait_for=[produced])
gate = cl.UserEvent(context)
finish(second, (1,), None, wait_for=[marker, gate])
gate.set_status(cl.command_execution_status.COMPLETE)
consumed.wait()
second.finish()
