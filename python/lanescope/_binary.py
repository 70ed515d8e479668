"""Finds and runs the `lanescope` command, which does all the reading."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import sysconfig
from typing import IO


class Error(Exception):
    """A trace cannot be read, or a query cannot run. The message names the fix."""

    __module__ = "lanescope"


def find() -> str:
    """The one that LANESCOPE names, or the one that came with this package, or the one on PATH."""
    if chosen := os.environ.get("LANESCOPE"):
        found = shutil.which(chosen)
        problem = (
            f"LANESCOPE is {chosen}, which is not a program\n  fix: set it to the command's path, or unset it"
        )
    else:
        folders = [sysconfig.get_path("scripts"), os.path.dirname(sys.executable or "")]
        user_packages, user_scripts = (sysconfig.get_path(it, "posix_user") for it in ("purelib", "scripts"))
        if __file__.startswith(user_packages):
            folders.insert(0, user_scripts)
        found = shutil.which("lanescope", path=os.pathsep.join([*filter(None, folders), *os.get_exec_path()]))
        problem = "cannot find the lanescope command\n  fix: put it on PATH, or set LANESCOPE to its path"
    if found is None:
        raise Error(problem)
    return os.path.abspath(found)


def run(command: list[str], output: IO[bytes]) -> str:
    """Returns its messages, and leaves `output` at its start."""
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=output, stderr=subprocess.PIPE)
    except OSError as cause:
        raise Error(f"cannot run {command[0]}: {cause.strerror}") from cause
    messages = done.stderr.decode(errors="backslashreplace").strip()
    if done.returncode < 0:
        raise Error(f"{command[0]} was ended by signal {-done.returncode}\n{messages}".strip())
    if done.returncode > 0:
        raise Error(messages.removeprefix("error: "))
    output.seek(0)
    return messages
