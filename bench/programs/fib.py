"""Nothing but Python calls: fib.py CALLS ROUNDS. Prints the cost of a call in its best round."""

import json
import sys
import time


def fib(n: int) -> int:
    return n if n < 2 else fib(n - 1) + fib(n - 2)


def own_memory_mb() -> float:
    """The peak resident size, shared memory included."""
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) / 1e3


CALLS_PER_TREE = 1973  # in fib(15)
trees, rounds = -(-int(sys.argv[1]) // CALLS_PER_TREE), int(sys.argv[2])
wall, cpu = [], []
for _ in range(rounds):
    started = time.perf_counter_ns(), time.process_time_ns()
    for _ in range(trees):
        fib(15)
    wall.append(time.perf_counter_ns() - started[0])
    cpu.append(time.process_time_ns() - started[1])
calls = trees * CALLS_PER_TREE
result = {"ns": min(wall) / calls, "cpu_ns": min(cpu) / calls, "calls": calls * rounds, "mb": own_memory_mb()}
print(json.dumps(result))
