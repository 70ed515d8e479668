"""Score-P's regions, parameters and rewinds, through the agent's C functions.

The launcher has the agent keep the functions of this package's files out of the trace. Nothing here calls
other Python code once it is imported, since that would show.
"""

from __future__ import annotations

import os
import sys
from _operator import index
from _thread import get_ident

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import CodeType, FrameType
    from typing import Any, TypeVar

    from lanescope._find_agent import public_table, python_table

    Function = TypeVar("Function", bound=Callable[..., Any])
else:
    # `lanescope compat` copies that file into this package.
    from ._find_agent import public_table, python_table

PLAIN, PHASE, ERROR = range(3)
SIGNED, UNSIGNED, TEXT = 0, 1, 3

_kind, _socket_name, experiment_directory = os.environ.get("LANESCOPE_SCOREP", "::").split(":", 2)


def _connect() -> Any:
    """Returns the agent's functions that this package needs, or None if nothing is being recorded."""
    if _kind == "dummy" or (public := public_table()) is None or (python := python_table()) is None:
        return None
    import ctypes as c
    from types import SimpleNamespace

    functions = {name: getattr(python, name) for name, _ in python._fields_}
    functions.update(end=public.end, set_paused=public.set_paused, parameter=public.parameter_in_task)

    # The agent's `Style`: a domain, a category, whether the filter applies, and whether the file is a path.
    style_types = (c.c_char_p, c.c_char_p, c.c_bool, c.c_bool)
    style = type("Style", (c.Structure,), {"_fields_": list(zip("abcd", style_types))})
    styles = [
        [style(None, None, True, has_path), style(None, b"phase", True, has_path), style(b"error", None)]
        for has_path in (False, True)
    ]
    addresses = [[c.addressof(each) for each in by_kind] for by_kind in styles]
    return SimpleNamespace(**functions, styles=styles, style_addresses=addresses)


agent = _connect()

# A region keeps the place of its first use. Programs may put a step's number in each name.
_MAX_PLACES = 100_000
_places: dict[str, tuple[bytes, int, bytes, int]] = {}
# The thread and the token of each open region, by name. The latest comes last.
_open_regions: dict[str, list[tuple[int, int]]] = {}
# The name and the time of each thread's rewind marks.
_rewind_marks: dict[int, list[tuple[str, int]]] = {}
_has_complained = False
_is_finalized = False


def _encode(text: str) -> tuple[bytes, int]:
    try:
        encoded = text.encode("utf-8", "surrogateescape")
    except UnicodeEncodeError:
        encoded = text.encode("utf-8", "surrogatepass")
    return encoded, len(encoded)


def place_of(caller: FrameType, file: object = None, line: int | None = None) -> tuple[str, int]:
    """Returns the file and the line, or the caller's if either is missing."""
    if file is None or line is None:
        file, line = caller.f_globals.get("__file__"), caller.f_lineno
    return str(file), line or 0


def place_of_function(function: object, caller: FrameType) -> tuple[str, int]:
    while hasattr(function, "__wrapped__") and hasattr(function.__wrapped__, "__code__"):
        function = function.__wrapped__
    code = getattr(function, "__code__", None)
    return (code.co_filename, code.co_firstlineno) if code else place_of(caller)


def disguised(wrapper: Callable[..., Any], function: Function) -> Function:
    """Does the work of `functools.update_wrapper`, which would be traced."""
    for name in ("__module__", "__name__", "__qualname__", "__doc__"):
        if hasattr(function, name):
            setattr(wrapper, name, getattr(function, name))
    vars(wrapper).update(getattr(function, "__dict__", {}), __wrapped__=function)
    same: Any = wrapper
    result: Function = same
    return result


def begin(name: str, file: str, line: int, kind: int = PLAIN) -> int:
    """Enters a region, and returns the token for `agent.end`."""
    place = _places.get(name)
    if place is None:
        if len(_places) >= _MAX_PLACES:
            _places.clear()
        place = _places[name] = (*_encode(name), _encode(file)[0], line)
    token: int = agent.begin(*place, agent.style_addresses[place[2] != b"None"][kind])
    return token


def begin_by_name(name: str, file: str, line: int, kind: int = PLAIN) -> None:
    if agent:
        _open_regions.setdefault(name, []).append((get_ident(), begin(name, file, line, kind)))


def end_by_name(name: str) -> None:
    """Ends this thread's latest region of that name, or else another thread's."""
    if not agent:
        return
    regions, thread = _open_regions.get(name, [])[::-1], get_ident()
    for region in [region for region in regions if region[0] == thread] + regions:
        try:
            _open_regions[name].remove(region)
        except (KeyError, ValueError):
            continue  # Another thread has just ended it.
        agent.end(region[1])
        if len(_open_regions) >= _MAX_PLACES and not _open_regions.get(name):
            _open_regions.pop(name, None)
        return
    _report_end_without_begin(name)


def _report_end_without_begin(name: str) -> None:
    global _has_complained
    token = begin("error_region", "scorep.cpp", 0, ERROR)
    parameter_string("leave-region", name)
    agent.end(token)
    if not _has_complained:
        _has_complained = True
        _say("SCOREP_BINDING_PYTHON ERROR: There was a region exit without an enter!")
        _say('SCOREP_BINDING_PYTHON ERROR: For details look for "error_region" in the trace or profile.')


def _say(line: str) -> None:
    try:  # noqa: SIM105 (contextlib would be traced)
        os.write(2, _encode(line + "\n")[0])
    except OSError:
        pass


def enter_function(code: CodeType, module: str) -> None:
    agent.enter_function(code, *_encode(module))


def rewind_begin(name: str) -> None:
    if agent:
        _rewind_marks.setdefault(get_ident(), []).append((name, agent.now()))


def rewind_end(name: str, drops: object) -> None:
    if not agent:
        return
    marks = _rewind_marks.get(get_ident(), [])
    for place in range(len(marks) - 1, -1, -1):
        if marks[place][0] == name:
            if drops and not _is_finalized:
                agent.rewind(marks[place][1])
            del marks[place:]
            return
    _say(f"scorep: Warning: rewind_end({name!r}) has no rewind_begin on this thread, and drops nothing")


def _parameter(name: str, kind: int, value: bytes) -> None:
    agent.parameter(*_encode(str(name)), kind, value, len(value))


def parameter_int(name: str, val: int) -> None:
    """Records a signed 64-bit value inside the current region."""
    if agent:
        _parameter(name, SIGNED, index(val).to_bytes(8, sys.byteorder, signed=True))


def parameter_uint(name: str, val: int) -> None:
    """Records an unsigned 64-bit value inside the current region."""
    if agent:
        _parameter(name, UNSIGNED, index(val).to_bytes(8, sys.byteorder))


def parameter_string(name: str, string: str) -> None:
    """Records a text inside the current region."""
    if agent:
        _parameter(name, TEXT, _encode(str(string))[0])


def enable_recording() -> None:
    """Stores events again."""
    if agent and not _is_finalized:
        agent.set_paused(0)


def disable_recording() -> None:
    """Stops the storing of all events in this process. What has begun still gets its end."""
    if agent:
        agent.set_paused(1)


def force_finalize() -> None:
    """Ends this process's measurement, and returns once the output is written."""
    global _is_finalized
    if not agent or _is_finalized:
        return
    _is_finalized = True
    disable_recording()
    agent.save()
    if _socket_name:
        import socket

        try:
            with socket.socket(socket.AF_UNIX) as launcher:
                launcher.settimeout(None)
                launcher.connect("\0" + _socket_name)
                launcher.recv(1)
        except OSError as error:
            _say(f"scorep: Warning: force_finalize cannot reach the launcher: {error}; see MANIFEST.md")
