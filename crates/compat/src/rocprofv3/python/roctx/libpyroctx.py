"""ROCTx's C functions, under the names of AMD's native module."""

from __future__ import annotations

import ctypes
import os
from typing import Any

# The functions are called with the GIL held, which is quicker for calls this short.
_library = ctypes.PyDLL(
    os.path.join(os.path.dirname(os.path.realpath(__file__)), "../../lib/librocprofiler-sdk-roctx.so.1")
)


def _function(name: str, result: Any, *parameters: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *parameters)((name, _library))


_mark = _function("roctxMarkA", None, ctypes.c_char_p)
_push = _function("roctxRangePushA", ctypes.c_int, ctypes.c_char_p)
_pop = _function("roctxRangePop", ctypes.c_int)
_start = _function("roctxRangeStartA", ctypes.c_uint64, ctypes.c_char_p)
_stop = _function("roctxRangeStop", None, ctypes.c_uint64)
_pause = _function("roctxProfilerPause", ctypes.c_int, ctypes.c_uint64)
_resume = _function("roctxProfilerResume", ctypes.c_int, ctypes.c_uint64)
_thread_id = _function("roctxGetThreadId", ctypes.c_int, ctypes.POINTER(ctypes.c_uint64))
_name_thread = _function("roctxNameOsThread", ctypes.c_int, ctypes.c_char_p)
_name_device = _function("roctxNameHipDevice", ctypes.c_int, ctypes.c_char_p, ctypes.c_int)


def _encode(text: str | bytes) -> bytes:
    if isinstance(text, str):
        return text.encode("utf-8", "backslashreplace")
    if isinstance(text, bytes):
        return text
    raise TypeError(f"a ROCTx message is a str, not {type(text).__name__}")


def _whole_number(value: int) -> int:
    if isinstance(value, int):
        return value
    raise TypeError(f"a ROCTx id is an int, not {type(value).__name__}")


def roctxMark(msg: str) -> None:
    _mark(_encode(msg))


def roctxRangePush(msg: str) -> int:
    return int(_push(_encode(msg)))


def roctxRangePop() -> int:
    return int(_pop())


def roctxRangeStart(msg: str) -> int:
    return int(_start(_encode(msg)))


def roctxRangeStop(id: int) -> None:
    _stop(_whole_number(id))


def roctxProfilerPause(tid: int) -> int:
    return int(_pause(_whole_number(tid)))


def roctxProfilerResume(tid: int) -> int:
    return int(_resume(_whole_number(tid)))


def roctxGetThreadId() -> int:
    thread = ctypes.c_uint64()
    _thread_id(ctypes.byref(thread))
    return thread.value


def roctxNameOsThread(name: str) -> int:
    return int(_name_thread(_encode(name)))


def roctxNameHipDevice(name: str, device_id: int) -> int:
    return int(_name_device(_encode(name), _whole_number(device_id)))
