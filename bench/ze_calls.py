"""Level Zero on ze-sim, beside unitrace if that is on PATH."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from harness import LANESCOPE, PROGRAMS, Contender, Result, added, column, interleave, lanescope, ratios, show

LOADER = PROGRAMS.parent.parent / ".tools/level-zero/lib"


@contextmanager
def program() -> Iterator[str]:
    """Kernels are so short that the host sets the pace."""
    before = dict(os.environ)
    simulator = Path(LANESCOPE).with_name("libze_sim.so")
    os.environ.update(
        LD_LIBRARY_PATH=str(LOADER), ZE_ENABLE_ALT_DRIVERS=str(simulator), ZE_SIM="hertz=1000000000,kernel=20"
    )
    try:
        with tempfile.TemporaryDirectory() as folder:
            subprocess.run(
                ["cc", "-O2", PROGRAMS / "ze_loop.c", "-o", f"{folder}/loop", "-lze_loader"], check=True
            )
            yield f"{folder}/loop"
    finally:
        os.environ.clear()
        os.environ.update(before)


def unitrace(option: str, command: list[str], name: str) -> dict[str, Contender]:
    """With an option that only sums up, which is its cheapest."""

    def has_every_call(folder: Path, result: Result) -> bool:
        log = "".join(path.read_text() for path in folder.glob("log*"))
        return bool(re.search(rf'{name}"?, +{result["count"]},', log))

    found = shutil.which("unitrace")
    return (
        {"unitrace": Contender([found, option, "-o", "log.txt", *command], has_every_call)} if found else {}
    )


def compare(contenders: dict[str, Contender], count: int) -> None:
    rounds = interleave(contenders, count)
    show("untraced", column(rounds, "untraced", "ns"), "ns")
    for name in list(contenders)[1:]:
        show(f"{name}, added", added(rounds, name, "ns"), "ns")
        show(f"{name}, added CPU time of all threads", added(rounds, name, "cpu_ns"), "ns")
    for name in list(contenders)[2:]:
        show(f"lanescope / {name}", ratios(added(rounds, "lanescope", "ns"), added(rounds, name, "ns")))


def call(_python: str, count: int) -> None:
    print("A Level Zero call")
    with program() as loop:
        command = [loop, "call"]
        ours = lanescope(["--api", "all", *command], lambda report, result: report["spans"] > result["count"])
        contenders = {"untraced": Contender(command), "lanescope": ours, "floor": Contender([loop, "floor"])}
        compare({**contenders, **unitrace("-h", command, "zeKernelSetArgumentValue")}, count)


def launch(_python: str, count: int) -> None:
    print("A timed Level Zero launch")
    with program() as loop:
        command = [loop, "launch"]
        ours = lanescope(command, lambda report, result: report["device_ops"] == result["count"])
        compare({"untraced": Contender(command), "lanescope": ours, **unitrace("-d", command, "tick")}, count)


BENCHMARKS = {"ze-call": call, "ze-launch": launch}
