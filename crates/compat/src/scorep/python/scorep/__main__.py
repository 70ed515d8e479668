"""Hands the command line to lanescope, which starts this interpreter again under its agent."""

from __future__ import annotations

import os
import sys


def runner() -> list[str]:
    """Returns this interpreter's own command line, with the runner in place of the module."""
    with open("/proc/self/cmdline", "rb") as file:
        words = [os.fsdecode(word) for word in file.read().split(b"\0")[1:-1]]
    options = words[: len(words) - len(sys.argv[1:])]
    if not options or not options[-1].endswith("scorep"):
        options = ["-m", "scorep"]
    return [sys.executable, *options[:-1], options[-1] + "._script"]


def main() -> None:
    launcher = os.path.join(os.path.dirname(os.path.realpath(__file__)), "..", "..", "libexec", "scorep")
    command = runner()
    try:
        os.execv(launcher, ["scorep", str(len(command)), *command, *sys.argv[1:]])
    except OSError as error:
        sys.exit(f"scorep: cannot start lanescope: {error}\n  fix: run `lanescope compat DIR` again")


if __name__ == "__main__":
    main()
