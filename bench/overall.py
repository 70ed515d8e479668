"""What every use pays: starting, each child, and the report. And clpeak, as a real OpenCL program."""

from __future__ import annotations

import json
import shutil
import subprocess
import tempfile
from pathlib import Path

import ze_calls
from harness import (
    AS_FIRST_READER,
    LANESCOPE,
    PROGRAMS,
    Contender,
    Result,
    added,
    column,
    interleave,
    ratios,
    show,
)

CHILDREN = 200


def measured(python: str, *command: str | Path) -> list[str | Path]:
    return [python, PROGRAMS / "measure.py", *command]


def quietly(python: str, command: list[str], least: dict[str, int]) -> Contender:
    """`least` has fields of the report, each with its least value or length."""

    def check(folder: Path, _result: Result) -> bool:
        report = json.loads(subprocess.check_output([LANESCOPE, "report", "--json", folder / "run"]))
        sizes = {**report, "processes": len(report["processes"])}
        return not report["losses"] and all(sizes[name] >= value for name, value in least.items())

    return Contender(measured(python, LANESCOPE, "record", "-qo", "run", *command), check)


def start(python: str, count: int) -> None:
    print("Starting")
    script = ["sh", "-c", "/bin/true; " * CHILDREN]
    for label, command, processes in [
        ("record -q true", ["true"], 1),
        ("each child of a script", script, CHILDREN),
        ("each fork of Python", [python, str(PROGRAMS / "forks.py"), str(CHILDREN)], CHILDREN),
    ]:
        ours = quietly(python, command, {"processes": processes})
        rounds = interleave({"untraced": Contender(measured(python, *command)), "lanescope": ours}, 3 * count)
        show(f"{label}, added", (ns / 1e6 / processes for ns in added(rounds, "lanescope", "ns")), "ms")


def clpeak(python: str, count: int) -> None:
    if not shutil.which("clpeak"):
        print("clpeak is not installed, so its benchmark is left out")
        return
    print("clpeak's test of launch latency")
    command = ["clpeak", "--kernel-latency"]
    ours = quietly(python, command, {"device_ops": 1000})
    rounds = interleave({"untraced": Contender(measured(python, *command)), "lanescope": ours}, count)
    show("lanescope / untraced", ratios(column(rounds, "lanescope", "ns"), column(rounds, "untraced", "ns")))


def time_report(python: str, label: str, program: list[str | Path], count: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        run = Path(folder, "run")
        subprocess.run([LANESCOPE, "record", "-q", "-o", run, *program], check=True, capture_output=True)
        rounds = interleave(
            {"report": Contender([*AS_FIRST_READER, *measured(python, LANESCOPE, "report", "--json", run)])},
            count,
        )
    results = [each["report"] for each in rounds]
    show(
        f"{label}, spans and ops a second",
        (1e3 * (it["spans"] + it["device_ops"]) / it["ns"] for it in results),
        "M",
    )
    show(f"{label}, peak memory", (it["mb"] for it in results), "MB")


def report(python: str, count: int) -> None:
    print("The first report of a run, which reads a process on one core")
    time_report(python, "a recursive function", [python, PROGRAMS / "fib.py", "50000000", "1"], count)
    time_report(python, "docutils", [python, PROGRAMS / "render.py", "40"], count)
    with ze_calls.program() as loop:
        time_report(python, "launches and kernels", [loop, "100", "launch"], count)


BENCHMARKS = {"start": start, "clpeak": clpeak, "report": report}
