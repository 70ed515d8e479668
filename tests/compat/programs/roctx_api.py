"""Checks what each function of the `roctx` package returns, with a recording or with none."""

import threading

import roctx
from roctx.context_decorators import RoctxProfiler, RoctxRange


def raises(kind, function, *arguments):
    try:
        function(*arguments)
    except kind:
        return True


@RoctxRange("failing")
def failing():
    """Its own words."""
    raise KeyError


assert (roctx.mark("mark"), roctx.mark(None), roctx.rangeStart(None), roctx.rangeStop(None)) == (None,) * 4
assert (roctx.rangePush("a"), roctx.rangePush("b"), roctx.rangePop(), roctx.rangePop()) == (0, 1, 1, 0)
assert raises(TypeError, roctx.rangePush, None) and raises(TypeError, roctx.rangeStop, "1")
assert (roctx.rangeStart("started"), roctx.rangeStop(1)) == (1, None)
assert (roctx.nameOsThread("named"), roctx.nameHipDevice("gpu")) == (0, 0)
assert roctx.getThreadId() == threading.get_native_id()
assert raises(KeyError, failing) and (failing.__name__, failing.__doc__) == ("failing", "Its own words.")
with RoctxRange("with") as level, (empty := RoctxRange()) as same:
    assert (level, same) == (0, empty)
assert roctx.profilerPause() == 0
roctx.mark("hidden")
with RoctxProfiler() as status:
    roctx.mark(f"window {status}")
roctx.mark("hidden")
assert roctx.profilerResume() == 0
assert isinstance(roctx.version_info["major"], int) and roctx.libpyroctx.roctxRangePush("last") == 0
roctx.rangePop()
