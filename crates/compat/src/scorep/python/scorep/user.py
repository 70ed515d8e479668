"""Regions, parameters and rewinds. With no measurement under way they record nothing."""

from __future__ import annotations

import sys
from types import FunctionType, ModuleType

from . import _measurement
from ._measurement import agent, place_of
from ._measurement import disable_recording as disable_recording
from ._measurement import enable_recording as enable_recording
from ._measurement import force_finalize as force_finalize
from ._measurement import parameter_int as parameter_int
from ._measurement import parameter_string as parameter_string
from ._measurement import parameter_uint as parameter_uint

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from ._measurement import Function


def region_begin(name: str, file_name: str | None = None, line_number: int | None = None) -> None:
    """Enters the region `user:name`."""
    _measurement.begin_by_name(f"user:{name}", *place_of(sys._getframe(1), file_name, line_number))


def region_end(name: str) -> None:
    _measurement.end_by_name(f"user:{name}")


def oa_region_begin(name: str, file_name: str | None = None, line_number: int | None = None) -> None:
    """Enters a phase: a region that has no prefix, and is marked as one."""
    _measurement.begin_by_name(name, *place_of(sys._getframe(1), file_name, line_number), _measurement.PHASE)


def oa_region_end(name: str) -> None:
    _measurement.end_by_name(name)


class region:
    """A block or a decorator. A decorator with no name records the function even while tracing is off."""

    def __init__(self, region_name: str = "") -> None:
        self.region_name = region_name

    def __enter__(self) -> region:
        if not self.region_name:
            raise RuntimeError("a region needs a name, unless it decorates a function")
        _measurement.begin_by_name(f"user:{self.region_name}", *place_of(sys._getframe(1)))
        return self

    def __exit__(self, *exception: object) -> None:
        region_end(self.region_name)

    def __call__(self, function: Function) -> Function:
        place = _measurement.place_of_function(function, sys._getframe(1))
        module, code = str(getattr(function, "__module__", "unknown")), getattr(function, "__code__", None)
        own_name = f"{module}:{getattr(function, '__name__', type(function).__name__)}"
        name = f"user:{self.region_name}" if self.region_name else own_name

        def as_region(*args: Any, **kwargs: Any) -> Any:
            if not agent or (not self.region_name and agent.is_tracing(True)):
                return function(*args, **kwargs)
            token = _measurement.begin(name, *place)
            try:
                return function(*args, **kwargs)
            finally:
                agent.end(token)

        def as_call(*args: Any, **kwargs: Any) -> Any:
            if not agent or agent.is_tracing(True):
                return function(*args, **kwargs)
            _measurement.enter_function(function.__code__, module)
            try:
                return function(*args, **kwargs)
            finally:
                agent.exit_function(code)

        # The code of another decorator's wrapper is shared by all the functions that it wraps.
        is_plain = type(function) is FunctionType and not hasattr(function, "__wrapped__")
        return _measurement.disguised(as_call if is_plain and not self.region_name else as_region, function)


def instrument_function(fun: Function, instrumenter_fun: Callable[[], Any] = region) -> Function:
    """Wraps `fun` in `region`, or in `scorep.instrumenter.enable` or `disable`."""
    wrapped: Function = instrumenter_fun()(fun)
    return wrapped


def instrument_module(module: ModuleType, instrumenter_fun: Callable[[], Any] = region) -> None:
    """Replaces each plain function among the module's attributes with its instrumented form."""
    for name, value in list(vars(module).items()):
        if isinstance(value, FunctionType):
            setattr(module, name, instrument_function(value, instrumenter_fun))


def rewind_begin(name: str, file_name: str | None = None, line_number: int | None = None) -> None:
    """Marks this place in the thread's trace."""
    _measurement.rewind_begin(name)


def rewind_end(name: str, value: bool) -> None:
    """If `value` is true, drops the thread's calls, regions and parameters since the mark."""
    _measurement.rewind_end(name, value)


def reregister_exit_handler() -> None:
    """Has nothing to do: another process writes the output, however this one ends."""
