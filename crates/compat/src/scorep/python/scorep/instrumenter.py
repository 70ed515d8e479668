"""Turns the automatic tracing of functions on and off, for the calling thread and those that start later."""

from __future__ import annotations

import sys
from _thread import get_ident

from . import _measurement
from ._measurement import agent

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from ._measurement import Function


class Instrumenter:
    """Switches tracing. It does nothing with no measurement under way, or with the type `dummy`."""

    def register(self) -> None:
        if agent:
            agent.set_tracing(True)

    def unregister(self) -> None:
        if agent:
            agent.set_tracing(False)

    def get_registered(self) -> bool | None:
        return agent.is_tracing(False) if agent else None


_INSTRUMENTER = Instrumenter()
register, unregister = _INSTRUMENTER.register, _INSTRUMENTER.unregister


def get_instrumenter(enable_instrumenter: bool = False, instrumenter_type: str = "dummy") -> Instrumenter:
    """The process's one instrumenter. It is the launcher that chooses its type."""
    return _INSTRUMENTER


def has_c_instrumenter() -> bool:
    return sys.implementation.name == "cpython"


class _Switch:
    """A block or a decorator. Each use saves the earlier state by itself, so uses may nest and overlap."""

    _turns_on: bool

    def __init__(self, region_name: str = "") -> None:
        self.region_name = region_name
        # For each thread, the region's token of each use that changed the state.
        self._uses: dict[int, list[int | None]] = {}

    def _enter(self, file: str, line: int) -> int | None:
        if not agent or agent.is_tracing(True) == self._turns_on:
            return None
        agent.set_tracing(self._turns_on)
        return (
            _measurement.begin(f"user_instrumenter:{self.region_name}", file, line) if self.region_name else 0
        )

    def _exit(self, token: int | None) -> None:
        if token is not None:
            agent.end(token)
            agent.set_tracing(not self._turns_on)

    def __enter__(self) -> None:
        self._uses.setdefault(get_ident(), []).append(self._enter(*_measurement.place_of(sys._getframe(1))))

    def __exit__(self, *exception: object) -> None:
        uses = self._uses.get(get_ident())
        self._exit(uses.pop() if uses else None)

    def __call__(self, function: Function) -> Function:
        place = _measurement.place_of_function(function, sys._getframe(1))

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            token = self._enter(*place)
            try:
                return function(*args, **kwargs)
            finally:
                self._exit(token)

        return _measurement.disguised(wrapper, function)


class enable(_Switch):
    """Tracing is on inside. With a name, a use that changes the state is a region."""

    _turns_on = True


class disable(_Switch):
    """Tracing is off inside. With a name, a use that changes the state is a region."""

    _turns_on = False
