"""What recording waits adds to programs that do nothing but call the C library."""

from __future__ import annotations

import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from harness import LANESCOPE, PROGRAMS, Contender, Result, column, interleave, lanescope, ratios, show


def has_waits(folder: Path, _result: Result) -> bool:
    query = [LANESCOPE, "query", "--format", "csv", str(folder / "run"), "SELECT count(*) > 0 FROM waits"]
    return subprocess.check_output(query, text=True).split()[-1] == "1"


def compare(label: str, command: Sequence[str | Path], count: int, *, waits: bool = True) -> None:
    """`waits` says whether the program must leave rows."""
    print(label)
    off = lanescope(["--waits", "off", *command], lambda _report, _result: True)
    on = lanescope(command, lambda _report, _result: True)
    rounds = interleave({"off": off, "on": Contender(on.command, has_waits) if waits else on}, count)
    each = {name: ratios(column(rounds, name, "ns"), column(rounds, name, "count")) for name in ["off", "on"]}
    show("each, with --waits off", each["off"], "ns")
    show(
        "added to each", (with_waits - without for with_waits, without in zip(each["on"], each["off"])), "ns"
    )
    show("time, on / off", ratios(each["on"], each["off"]))


def waits(python: str, count: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        program = f"{folder}/small_calls"
        subprocess.run(["cc", "-O2", "-g", "-pthread", PROGRAMS / "small_calls.c", "-o", program], check=True)
        compare("A million writes to /dev/null, in C", [program, "/dev/null"], count)
        compare("A million writes to a file, in C", [program, "file"], count)
        compare("Locking and unlocking a free mutex", [program, "mutexes"], count, waits=False)
        compare("Sleeps of 100 µs, by their time on the CPU", [program, "sleeps"], count)
    script = PROGRAMS / "small_calls.py"
    compare("A million writes to /dev/null, in Python", [python, script, "/dev/null"], count)
    compare("A million writes to a file, in Python", [python, script, "file"], count)


BENCHMARKS = {"waits": waits}
