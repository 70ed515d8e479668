"""ROCTx beside its floor, and the memory that AMD's formats take to write."""

from __future__ import annotations

import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from harness import (
    AS_FIRST_READER,
    LANESCOPE,
    PROGRAMS,
    Contender,
    column,
    interleave,
    lanescope,
    show,
    wrote_at_least,
)
from ze_calls import compare

RANGES = 10_000_000


@contextmanager
def program() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([LANESCOPE, "compat", folder], check=True, capture_output=True)
        linking = [f"-I{folder}/include", f"-L{folder}/lib", f"-Wl,-rpath,{folder}/lib", "-lroctx64"]
        subprocess.run(["cc", "-O2", PROGRAMS / "roctx_loop.c", "-o", f"{folder}/loop", *linking], check=True)
        yield Path(folder, "loop")


def push_and_pop(_python: str, count: int) -> None:
    print("A ROCTx push and pop")
    with program() as loop:
        ours = lanescope([loop, "range"], lambda report, result: report["spans"] == result["count"])
        compare(
            {"untraced": Contender([loop, "range"]), "lanescope": ours, "floor": Contender([loop, "floor"])},
            count,
        )


def exports(python: str, _count: int) -> None:
    print(f"Exporting {RANGES:,} ranges")
    with program() as loop:
        run = loop.with_name("run")
        subprocess.run([LANESCOPE, "record", "-q", "-o", run, loop, "range"], check=True, capture_output=True)
        command: list[str | Path] = [
            *AS_FIRST_READER,
            python,
            PROGRAMS / "measure.py",
            LANESCOPE,
            "export",
            run,
            "-o",
            "out",
        ]
        formats = ["rocprof-csv", "rocprof-json", "rocprof-pftrace", "rocpd"]
        rounds = interleave(
            {it: Contender([*command, "--format", it], wrote_at_least(40 * RANGES)) for it in formats}, 1
        )
    for name in formats:
        show(f"{name}, time", (ns / 1e9 for ns in column(rounds, name, "ns")), "s")
        show(f"{name}, peak memory", column(rounds, name, "mb"), "MB")


BENCHMARKS = {"roctx": push_and_pop, "amd-exports": exports}
