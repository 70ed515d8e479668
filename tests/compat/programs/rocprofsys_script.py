"""For rocprof-sys-python, which puts `profile` and `noprofile` among the built-in names."""

import sys

import rocprofsys


def fib(n):
    return n if n < 2 else fib(n - 1) + fib(n - 2)


class Solver:
    def solve(self):
        return [fib(n) for n in (1, 1)]


@noprofile  # noqa: F821
def quiet():
    with rocprofsys.profile():
        return fib(4)


@profile  # noqa: F821
def run():
    return fib(3), quiet(), Solver().solve()


def outside():
    pass


for _ in range(2):
    with rocprofsys.user.region("loop"):
        run()
outside()
print(__name__, sys.argv[1:], sys.flags.optimize)
sys.exit(int(sys.argv[1]) if sys.argv[1:] else 0)
