"""The agent's C functions. The launcher has it keep this package's files out of the trace."""

from __future__ import annotations

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, TypeVar

    Function = TypeVar("Function", bound=Callable[..., Any])

_DOMAIN = b"rocprofsys"


def _connect() -> Any:
    """They are called with the GIL held. None if nothing is being recorded."""
    if "LANESCOPE_RECORDING" not in os.environ:
        return None
    import ctypes as c
    from _functools import partial  # type: ignore[attr-defined]
    from types import SimpleNamespace

    process, function = c.PyDLL(None), c.PYFUNCTYPE
    if not hasattr(process, "lanescope_push_named"):
        return None
    public, switches = (
        function(c.POINTER(c.c_void_p))((name, process))()
        for name in ("lanescope_agent_api", "lanescope_agent_python_api")
    )
    if not public:
        return None
    # By their places in the tables of c_api.rs and python_api.rs.
    return SimpleNamespace(
        set_paused=function(None, c.c_uint32)(public[5]),
        set_tracing=function(None, c.c_bool)(switches[1]),
        is_tracing=function(c.c_bool, c.c_bool)(switches[2]),
        push=partial(function(None, c.c_char_p, c.c_char_p)(("lanescope_push_named", process)), _DOMAIN),
        pop=function(None, c.c_char_p)(("lanescope_pop_named", process)),
        pause_thread=function(None)(("lanescope_pause_thread", process)),
        resume_thread=function(None)(("lanescope_resume_thread", process)),
    )


_agent = _connect()
_has_warned = False


def agent() -> Any:
    """With none, it says once that nothing is recorded: AMD's package would record by itself."""
    global _has_warned
    if _agent is None and not _has_warned:
        _has_warned = True
        import warnings

        warnings.warn("nothing is being recorded; start the script with rocprof-sys-python -b", stacklevel=3)
    return _agent


def around(function: Function, start: Callable[[], object], stop: Callable[[], object]) -> Function:
    """It does the work of `functools.wraps`, which would be recorded."""

    def wrapper(*arguments: Any, **options: Any) -> Any:
        start()
        try:
            return function(*arguments, **options)
        finally:
            stop()

    for name in ("__module__", "__name__", "__qualname__", "__doc__"):
        if hasattr(function, name):
            setattr(wrapper, name, getattr(function, name))
    vars(wrapper).update(getattr(function, "__dict__", {}), __wrapped__=function)
    same: Any = wrapper
    result: Function = same
    return result
