"""dpctl, whose SYCL runtime opens the Level Zero loader by itself."""

import dpctl
import dpctl.memory

queue = dpctl.SyclQueue("level_zero:gpu")
first, second = (dpctl.memory.MemoryUSMDevice(4096, queue=queue) for _ in range(2))
first.memset(7)  # the fill
second.copy_from_device(first)  # the copy
print(set(second.copy_to_host()) == {7})  # the read
