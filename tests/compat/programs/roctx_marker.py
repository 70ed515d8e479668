"""The events of the script in AMD's test of its Python bindings."""

import roctx
from roctx.context_decorators import RoctxRange


@RoctxRange("fib")
def fib(n):
    with RoctxRange(f"fib(n={n})" if n >= 10 else None):
        return n if n < 2 else fib(n - 1) + fib(n - 2)


@RoctxRange("sum")
def add_up(values):
    with RoctxRange(f"sum(nelem={len(values)})"):
        return sum(values)


roctx.mark("iterations: 3")
for _ in range(3):
    with RoctxRange("main loop"):
        run = roctx.rangeStart("run(20)")
        fib(20)
        roctx.rangePush("inefficient(20)")
        add_up(range(1000))
        roctx.rangePop()
        roctx.rangeStop(run)
