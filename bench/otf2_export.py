"""The time and memory that OTF2 and Cube take to write, beside `report` on the same run."""

from __future__ import annotations

import subprocess
import tempfile
from pathlib import Path

from harness import (
    AS_FIRST_READER,
    LANESCOPE,
    PROGRAMS,
    Contender,
    column,
    interleave,
    ratios,
    show,
    wrote_at_least,
)

CALLS = 20_000_000
THREADS = 500
BYTES_PER_CALL = 22


def measure(python: str, program: list[str | Path], count: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        run = Path(folder, "run")
        subprocess.run(
            [LANESCOPE, "record", "-q", "-o", run, python, *program], check=True, capture_output=True
        )
        measured: list[str | Path] = [*AS_FIRST_READER, python, PROGRAMS / "measure.py", LANESCOPE]
        export: list[str | Path] = [*measured, "export", run, "-o", "out", "--format"]
        contenders = {
            "report": Contender([*measured, "report", run]),
            "otf2": Contender([*export, "otf2"], wrote_at_least(BYTES_PER_CALL * CALLS)),
            "cube": Contender([*export, "cube"], wrote_at_least(1)),
        }
        rounds = interleave(contenders, count)
    for name in contenders:
        show(f"{name}, time", (ns / 1e9 for ns in column(rounds, name, "ns")), "s")
        if name != "report":
            show(f"{name} / report", ratios(column(rounds, name, "ns"), column(rounds, "report", "ns")))
        show(f"{name}, peak memory", column(rounds, name, "mb"), "MB")


def exports(python: str, count: int) -> None:
    print(f"Exporting {CALLS:,} calls of one thread")
    measure(python, [PROGRAMS / "fib.py", str(CALLS), "1"], count)
    print(f"The same, over {THREADS} threads that run at once")
    measure(python, [PROGRAMS / "fib_threads.py", str(CALLS), str(THREADS)], count)


BENCHMARKS = {"otf2": exports}
