"""The agent's C functions. The launcher has it keep this package's files out of the trace."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, TypeVar

    from lanescope._find_agent import public_table, python_table

    Function = TypeVar("Function", bound=Callable[..., Any])
else:
    # `lanescope compat` copies that file into this package.
    from ._find_agent import public_table, python_table

_DOMAIN = b"rocprofsys"


def _connect() -> Any:
    """Returns the functions that this package needs, or None if nothing is being recorded."""
    if (public := public_table()) is None or (python := python_table()) is None:
        return None
    import ctypes as c
    from _functools import partial  # type: ignore[import-not-found]
    from types import SimpleNamespace

    process, function = c.PyDLL(None), c.PYFUNCTYPE
    return SimpleNamespace(
        set_paused=public.set_paused,
        set_tracing=python.set_tracing,
        is_tracing=python.is_tracing,
        push=partial(function(None, c.c_char_p, c.c_char_p)(("lanescope_push_named", process)), _DOMAIN),
        pop=function(None, c.c_char_p)(("lanescope_pop_named", process)),
        pause_thread=function(None)(("lanescope_pause_thread", process)),
        resume_thread=function(None)(("lanescope_resume_thread", process)),
    )


_agent = _connect()
_has_warned = False


def agent() -> Any:
    """Returns the functions, or None with one warning: AMD's package would record by itself."""
    global _has_warned
    if _agent is None and not _has_warned:
        _has_warned = True
        import warnings

        warnings.warn("nothing is being recorded; start the script with rocprof-sys-python -b", stacklevel=3)
    return _agent


def around(function: Function, start: Callable[[], object], stop: Callable[[], object]) -> Function:
    """Wraps `function` between `start` and `stop`, without `functools.wraps`, which would be recorded."""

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
