"""AMD's `roctx` package, as lanescope provides it. With no recording, the calls only return their values."""

from __future__ import annotations

import os

from . import context_decorators, libpyroctx

__all__ = [
    "context_decorators",
    "getThreadId",
    "libpyroctx",
    "mark",
    "nameHipDevice",
    "nameOsThread",
    "profilerPause",
    "profilerResume",
    "rangePop",
    "rangePush",
    "rangeStart",
    "rangeStop",
    "version_info",
]

# The version is that of the interface which this follows. No ROCm or compiler stands behind it.
version_info: dict[str, str | int] = {
    "version": "1.0.0",
    "major": 1,
    "minor": 0,
    "patch": 0,
    "git_revision": "",
    "library_arch": f"{os.uname().machine}-linux-gnu",
    "system_name": os.uname().sysname,
    "system_processor": os.uname().machine,
    "system_version": os.uname().release,
    "compiler_id": "lanescope",
    "compiler_version": "",
    "rocm_version": "",
}


def mark(msg: str | None) -> None:
    if msg is not None:
        libpyroctx.roctxMark(msg)


def rangePush(msg: str) -> int:
    """Returns the level of the new range on this thread, from 0."""
    return libpyroctx.roctxRangePush(msg)


def rangePop() -> int:
    """Returns the level of the range that ended, or -1 if none was open."""
    return libpyroctx.roctxRangePop()


def rangeStart(msg: str | None) -> int | None:
    """Returns an id for `rangeStop`, which any thread may call."""
    return None if msg is None else libpyroctx.roctxRangeStart(msg)


def rangeStop(id: int | None = 0) -> None:
    if id is not None:
        libpyroctx.roctxRangeStop(id)


def profilerPause(tid: int = 0) -> int:
    return libpyroctx.roctxProfilerPause(tid)


def profilerResume(tid: int = 0) -> int:
    return libpyroctx.roctxProfilerResume(tid)


def getThreadId() -> int:
    return libpyroctx.roctxGetThreadId()


def nameOsThread(name: str) -> int:
    return libpyroctx.roctxNameOsThread(name)


def nameHipDevice(name: str, device_id: int = 0) -> int:
    return libpyroctx.roctxNameHipDevice(name, device_id)
