"""Finds and runs the `lanescope` command, which does all the reading."""

from __future__ import annotations

import contextlib
import fcntl
import io
import os
import shutil
import subprocess
import sys
import sysconfig
import threading
import weakref
from collections.abc import Callable
from typing import IO, cast

# `fcntl` names this only from Python 3.10 on.
_F_SETPIPE_SZ = 1031
_PIPE_BYTES = 1 << 20


class Error(Exception):
    """A trace cannot be read, or a query cannot run. The message names the fix."""

    __module__ = "lanescope"


def find() -> str:
    """Returns the command that LANESCOPE names, or that came with this package, or that is on PATH."""
    if chosen := os.environ.get("LANESCOPE"):
        found = shutil.which(chosen)
        problem = (
            f"LANESCOPE is {chosen}, which is not a program\n  fix: set it to the command's path, or unset it"
        )
    else:
        folders = [sysconfig.get_path("scripts"), os.path.dirname(sys.executable or "")]
        user_packages, user_scripts = (
            sysconfig.get_path(name, "posix_user") for name in ("purelib", "scripts")
        )
        if __file__.startswith(user_packages):
            folders.insert(0, user_scripts)
        found = shutil.which("lanescope", path=os.pathsep.join([*filter(None, folders), *os.get_exec_path()]))
        problem = "cannot find the lanescope command\n  fix: put it on PATH, or set LANESCOPE to its path"
    if found is None:
        raise Error(problem)
    return os.path.abspath(found)


class Command:
    """A running command, whose `output` is a pipe. It ends when this object is left or dropped."""

    def __init__(self, arguments: list[str], warn: Callable[[str], None], request: bytes = b"") -> None:
        pipe = subprocess.PIPE
        try:
            self._process = subprocess.Popen(arguments, stdin=pipe, stdout=pipe, stderr=pipe)
        except OSError as cause:
            raise Error(f"cannot run {arguments[0]}: {cause.strerror}") from cause
        self.stop = weakref.finalize(self, _stop, self._process)
        self._program = arguments[0]
        self._warn = warn
        self.output = cast(io.BufferedReader, self._process.stdout)
        # A larger pipe only saves time, and a user's allowance for pipes may be spent.
        with contextlib.suppress(OSError):
            fcntl.fcntl(self.output, _F_SETPIPE_SZ, _PIPE_BYTES)
        self._messages = bytearray()
        self._listener = threading.Thread(
            target=_read_all, args=(self._process.stderr, self._messages), daemon=True
        )
        self._listener.start()
        # A command that has failed already says why in `finish`.
        with contextlib.suppress(BrokenPipeError), cast(IO[bytes], self._process.stdin) as stdin:
            stdin.write(request)

    def __enter__(self) -> Command:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.stop()

    def finish(self) -> None:
        """Waits for the command, and passes on its warnings or raises its error."""
        self.output.close()
        status = self._process.wait()
        self._listener.join()
        messages = self._messages.decode(errors="backslashreplace").strip()
        if status < 0:
            raise Error(f"{self._program} was ended by signal {-status}\n{messages}".strip()) from None
        if status > 0:
            raise Error(messages.removeprefix("error: ")) from None
        for warning in messages.split("lanescope: warning: ")[1:]:
            self._warn(warning.strip())


def run(arguments: list[str], warn: Callable[[str], None] = lambda _warning: None) -> bytes:
    """Runs a command to its end, and returns its output."""
    with Command(arguments, warn) as command:
        output = command.output.read()
        command.finish()
    return output


def _read_all(source: IO[bytes], into: bytearray) -> None:
    with source:
        into.extend(source.read())


def _stop(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    process.wait()
    cast(IO[bytes], process.stdout).close()
