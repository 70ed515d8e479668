"""Level Zero on ze-sim, beside unitrace if that is on PATH."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import tempfile
import time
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


def hang(_python: str, count: int) -> None:
    print("From a call that hangs until ze_tracer -c shows it")
    with program() as loop:
        folder = Path(loop).parent
        subprocess.run([LANESCOPE, "compat", folder], check=True, capture_output=True)

        def delay_ms(mode: str) -> float:
            command = [f"{folder}/bin/ze_tracer", "-c", loop, mode]
            with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as job:
                assert job.stdout and job.stderr
                tail = b""
                while b"zeEventHostSynchronize" not in tail and (
                    more := os.read(job.stderr.fileno(), 1 << 16)
                ):
                    tail = tail[-30:] + more
                seen_ns = time.monotonic_ns()
                job.terminate()
                return (seen_ns - float(job.communicate()[0])) / 1e6

        for mode, label in [("hang", "after a few calls"), ("busy-hang", "after a million")]:
            delays = [delay_ms(mode) for _ in range(count)]
            show(f"{label} (most: {max(delays):.0f})", delays, "ms")


BENCHMARKS = {"ze-hang": hang, "ze-call": call, "ze-launch": launch}
