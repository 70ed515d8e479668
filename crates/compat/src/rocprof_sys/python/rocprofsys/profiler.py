"""`profile` and `noprofile`: decorators and context managers that turn the recording of calls on and off."""

from __future__ import annotations

import sys
from _thread import _local

from ._agent import agent, around

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import CodeType
    from typing import Any

    from ._agent import Function


class _Thread(_local):
    def __init__(self) -> None:
        # For each open block, whether calls were recorded before it, and whether it is a `noprofile`.
        self.blocks: list[tuple[bool, bool]] = []


_thread = _Thread()
_is_initialized = _is_finalized = False


def _enter(records: bool | None) -> None:
    """Opens a block. `records` of None changes nothing, and nothing records within a `noprofile`."""
    if functions := agent():
        blocks = _thread.blocks
        was_on, is_barred = functions.is_tracing(True), records is False or bool(blocks and blocks[-1][1])
        blocks.append((was_on, is_barred))
        if (is_on := not is_barred and (was_on or bool(records))) != was_on:
            functions.set_tracing(is_on)


def _leave() -> None:
    if _thread.blocks and (was_on := _thread.blocks.pop()[0]) != agent().is_tracing(True):
        agent().set_tracing(was_on)


class _Block:
    def __init__(self, **_: object) -> None:
        pass

    def start(self) -> None:
        _enter(False)

    def stop(self) -> None:
        _leave()

    def __call__(self, function: Function) -> Function:
        return around(function, self.start, self.stop)

    def __enter__(self) -> None:
        self.start()

    def __exit__(self, *_: object) -> None:
        self.stop()


class FakeProfiler(_Block):
    """Records none of this thread's calls while it is open."""


class Profiler(_Block):
    """Records the calls of this thread, and of the threads that start, while it is open."""

    _condition: Callable[[], object] | None = None

    @staticmethod
    def condition(functor: Callable[[], object]) -> None:
        """Makes each later block record only if `functor` returns true."""
        Profiler._condition = functor

    @staticmethod
    def is_enabled() -> bool:
        return Profiler._condition is None or bool(Profiler._condition())

    def start(self) -> None:
        _enter(self.is_enabled() or None)

    def runcall(self, function: Callable[..., Any], /, *arguments: object, **options: object) -> Any:
        with self:
            return function(*arguments, **options)

    def runctx(
        self, code: str | CodeType, globals: dict[str, Any], locals: dict[str, Any] | None
    ) -> Profiler:
        with self:
            exec(code, globals, locals)
        return self

    def run(self, code: str | list[str]) -> Profiler:
        names = vars(sys.modules["__main__"])
        return self.runctx(code if isinstance(code, str) else " ".join(code), names, names)


profile, noprofile = Profiler, FakeProfiler


def initialize(command: object = None) -> None:
    """Only notes the call, since the recording began with the process."""
    global _is_initialized
    _is_initialized = True


def finalize() -> None:
    """Ends this process's recording. The files are written once the program ends."""
    global _is_finalized
    _is_finalized = True
    if functions := agent():
        functions.set_paused(1)


def is_initialized() -> bool:
    return _is_initialized


def is_finalized() -> bool:
    return _is_finalized
