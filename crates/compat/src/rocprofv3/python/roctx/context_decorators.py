"""Ranges and collection windows, each a decorator and a context manager."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from . import libpyroctx

Function = TypeVar("Function", bound=Callable[..., Any])


def _within(context: RoctxRange | RoctxProfiler, function: Function) -> Function:
    @functools.wraps(function)
    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        with context:
            return function(*arguments, **keywords)

    return cast(Function, wrapper)


class RoctxRange:
    """A pushed range. With no message, `with` records nothing, and a decorated function goes by its name."""

    def __init__(self, msg: str | None = None) -> None:
        self.msg = msg

    def __call__(self, function: Function) -> Function:
        return _within(RoctxRange(function.__name__) if self.msg is None else self, function)

    def __enter__(self) -> int | RoctxRange:
        return self if self.msg is None else libpyroctx.roctxRangePush(self.msg)

    def __exit__(self, *exception: object) -> None:
        if self.msg is not None:
            libpyroctx.roctxRangePop()


class RoctxProfiler:
    """Resumes collection on entry, and pauses it on exit."""

    def __init__(self, tid: int = 0) -> None:
        self.tid = tid

    def __call__(self, function: Function) -> Function:
        return _within(self, function)

    def __enter__(self) -> int:
        return libpyroctx.roctxProfilerResume(self.tid)

    def __exit__(self, *exception: object) -> None:
        libpyroctx.roctxProfilerPause(self.tid)
