"""Hands the command line to rocprof-sys-python, which starts this interpreter again under the agent."""

from __future__ import annotations

import os
import sys


def interpreter() -> list[str]:
    """Returns the command that starts this interpreter with the same options."""
    with open("/proc/self/cmdline", "rb") as file:
        words = [os.fsdecode(word) for word in file.read().split(b"\0")[1:-1]]
    options = words[: len(words) - len(sys.argv[1:])]
    return [sys.executable, *options[: -2 if options[-2:] == ["-m", "rocprofsys"] else -1]]


def main() -> None:
    name = "rocprof-sys-python"
    launcher = os.path.join(os.path.dirname(os.path.realpath(__file__)), "..", "..", "bin", name)
    dashes = [] if sys.argv[1:2] and sys.argv[1].startswith("-") else ["--"]
    try:
        os.execv(
            launcher, [name, *(f"--interpreter={word}" for word in interpreter()), *dashes, *sys.argv[1:]]
        )
    except OSError as error:
        sys.exit(f"rocprofsys: cannot start lanescope: {error}\n  fix: run `lanescope compat DIR` again")


if __name__ == "__main__":
    main()
