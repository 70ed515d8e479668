"""rocprof-sys's user API."""

from __future__ import annotations

from ._agent import agent, around

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from ._agent import Function

__all__ = [
    "Region",
    "pop_region",
    "push_region",
    "region",
    "start_thread_trace",
    "start_trace",
    "stop_thread_trace",
    "stop_trace",
]


def start_trace() -> None:
    if functions := agent():
        functions.set_paused(0)
        functions.resume_thread()


def stop_trace() -> None:
    if functions := agent():
        functions.set_paused(1)


def start_thread_trace() -> None:
    if functions := agent():
        functions.resume_thread()


def stop_thread_trace() -> None:
    if functions := agent():
        functions.pause_thread()


def push_region(label: str) -> None:
    if functions := agent():
        functions.push(label.encode(errors="backslashreplace"))


def pop_region(label: str) -> None:
    """Ends this thread's latest region with that label."""
    if functions := agent():
        functions.pop(label.encode(errors="backslashreplace"))


class Region:
    """Marks a region, as a decorator or as a context manager."""

    def __init__(self, label: str) -> None:
        self._label = label

    def start(self) -> None:
        push_region(self._label)

    def stop(self) -> None:
        pop_region(self._label)

    def __call__(self, function: Function) -> Function:
        return around(function, self.start, self.stop)

    def __enter__(self) -> None:
        self.start()

    def __exit__(self, *_: object) -> None:
        self.stop()

    def runcall(self, function: Callable[..., Any], /, *arguments: object, **options: object) -> Any:
        with self:
            return function(*arguments, **options)


region = Region
