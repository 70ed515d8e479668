"""Native calls beside uftrace, and causal predictions beside coz and beside really making the change."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from harness import (
    LANESCOPE,
    PROGRAMS,
    Contender,
    Result,
    added,
    column,
    interleave,
    lanescope,
    ratios,
    show,
    wrote_at_least,
)

ROOT = PROGRAMS.parent.parent
TWO_THREADS = ROOT / "tests/native/programs/two_threads.c"
# Thousands of steps a round, and the speedup of one thread in percent.
WORK = {"longer": 4000, "shorter": 2400}
SPEEDUP = 25


def compile_c(source: Path, output: Path, *flags: str) -> Path:
    subprocess.run(
        ["cc", "-O2", f"-I{ROOT}/include", *flags, source, "-o", output, "-pthread", "-ldl"], check=True
    )
    return output


def has_all(report: Result, result: Result) -> bool:
    return bool(report["spans"] == result["count"])


def calls(_python: str, count: int) -> None:
    print("A call of a native function")

    def uftrace_has_all(folder: Path, result: Result) -> bool:
        return bool(sum(path.stat().st_size for path in folder.glob("*/*.dat")) >= 32 * result["count"])

    with tempfile.TemporaryDirectory() as folder:
        loop = compile_c(PROGRAMS / "native_loop.c", Path(folder, "loop"))
        hooked = compile_c(PROGRAMS / "native_loop.c", Path(folder, "hooked"), "-finstrument-functions")
        contenders = {
            "untraced": Contender([loop, "call"]),
            "lanescope": lanescope(["--functions", "^measured$", loop, "call"], has_all),
            "hooks": lanescope(["--functions", "^measured$", hooked, "call"], has_all),
            "floor": Contender([loop, "floor"]),
        }
        if shutil.which("uftrace"):
            peer: list[str | Path] = ["uftrace", "record", "--no-libcall", "-P", "measured", loop, "call"]
            contenders["uftrace"] = Contender(peer, uftrace_has_all)
        rounds = interleave(contenders, count)
    for key, label in [("ns", "least"), ("mean_ns", "mean")]:
        for name in list(contenders)[1:]:
            show(f"{name}, added, {label}", added(rounds, name, key), "ns")
        for name in list(contenders)[3:]:
            show(
                f"lanescope / {name}, {label}",
                ratios(added(rounds, "lanescope", key), added(rounds, name, key)),
            )
    for name in {"lanescope", "uftrace"} & set(contenders):
        show(
            f"{name}, on disk", ratios(column(rounds, name, "disk_bytes"), column(rounds, name, "count")), "B"
        )


def threads(_python: str, count: int) -> None:
    cores = min(len(os.sched_getaffinity(0)), 16)
    print("A native call, its floor and a region, on many threads at once")
    numbers = sorted({1, max(1, cores // 2), cores, 16})
    with tempfile.TemporaryDirectory() as folder:
        loop, contenders = compile_c(PROGRAMS / "native_loop.c", Path(folder, "loop")), {}
        for number in numbers:
            start: list[str | Path] = [loop, str(number)]
            contenders[f"{number} untraced"] = Contender([*start, "call"])
            contenders[f"{number} call"] = lanescope(["--functions", "^measured$", *start, "call"], has_all)
            contenders[f"{number} floor"] = Contender([*start, "floor"])
            contenders[f"{number} region"] = lanescope([*start, "region"], has_all)
        rounds = interleave(contenders, count)

    def added_on(number: int, name: str, key: str) -> list[float]:
        # Threads that share a core wait for their turns.
        turns = max(1, number / cores)
        return [(it[f"{number} {name}"][key] - it[f"{number} untraced"][key]) / turns for it in rounds]

    for name in ["call", "floor", "region"]:
        show(f"{name}, added on one thread, mean", added_on(1, name, "mean_ns"), "ns")
        for number in numbers[1:]:
            for key, label in [("mean_ns", "mean"), ("last_ns", "last thread")]:
                many, one = added_on(number, name, key), added_on(1, name, key)
                show(f"{name}, on {number} / on one, {label}", ratios(many, one))


def real_program(_python: str, count: int) -> None:
    print("A C++ program on two threads, with every function recorded")
    with tempfile.TemporaryDirectory() as folder:
        busy = Path(folder, "busy")
        subprocess.run(["c++", "-O2", "-g", "-pthread", PROGRAMS / "busy.cpp", "-o", busy], check=True)
        contenders = {
            "untraced": Contender([busy, "2"]),
            "lanescope": lanescope(
                ["--functions", ".", busy, "2"], lambda report, _: bool(report["spans"] > 1e6)
            ),
        }
        if shutil.which("uftrace"):
            peer: list[str | Path] = ["uftrace", "record", "--no-libcall", "-P", ".", busy, "2"]
            contenders["uftrace"] = Contender(peer, wrote_at_least(32_000_000))
        rounds = interleave(contenders, count)
    show("calls", (spans / 1e6 for spans in column(rounds, "lanescope", "spans")), "M")
    if "uftrace" in contenders:
        show("those that uftrace has", (size / 32e6 for size in column(rounds, "uftrace", "disk_bytes")), "M")
    for name in list(contenders)[1:]:
        show(f"{name} / untraced", ratios(column(rounds, name, "ns"), column(rounds, "untraced", "ns")))


def own_prediction(name: str) -> Callable[[Path, Result], bool]:
    def read(folder: Path, result: Result) -> bool:
        (point,) = json.loads((folder / "lanescope-causal/summary.json").read_text())["points"]
        (location,) = [each for each in point["locations"] if each["function"] == name]
        result["gain"] = location["gains"][0]["gain_percent"]
        return True

    return read


def read_coz(folder: Path, result: Result) -> bool:
    durations, visits = Counter[str](), Counter[str]()
    for line in (folder / "profile.coz").read_text().splitlines():
        kind, *pairs = line.split("\t")
        fields = dict(pair.split("=", 1) for pair in pairs)
        if kind == "experiment":
            speedup = fields["speedup"]
            durations[speedup] += int(fields["duration"])
        elif kind == "throughput-point":
            visits[speedup] += int(fields["delta"])
    result["period_ns"] = sum(durations.values()) / max(1, sum(visits.values()))
    return bool(visits)


def causal(_python: str, count: int) -> None:
    print(f"The gain from making one of two threads {SPEEDUP}% shorter")
    lines = TWO_THREADS.read_text().splitlines()
    with tempfile.TemporaryDirectory() as folder:
        # Debian's coz cannot read DWARF 5.
        flags = ["-gdwarf-4", "-gno-variable-location-views"]
        program = compile_c(TWO_THREADS, Path(folder, "two_threads"), *flags)

        def command(rounds: int, faster: str = "") -> list[str | Path]:
            work = [steps * (100 - SPEEDUP * (name == faster)) // 100 for name, steps in WORK.items()]
            return [program, "coz", str(rounds), *map(str, work)]

        contenders = {"untraced": Contender(command(500))}
        for index, name in enumerate(WORK):
            contenders[f"real {name}"] = Contender(command(500, name))
            ours = [LANESCOPE, "causal", "--speedups", str(SPEEDUP), "--functions", f"^{name}$"]
            contenders[f"lanescope {name}"] = Contender([*ours, *command(1500)], own_prediction(name))
            line = 1 + lines.index(f"    WORK(steps[{index}]);")
            for speedup in [0, SPEEDUP] if shutil.which("coz") else []:
                peer = [
                    "coz",
                    "run",
                    "--fixed-line",
                    f"{TWO_THREADS}:{line}",
                    "--fixed-speedup",
                    str(speedup),
                ]
                contenders[f"coz {name} {speedup}"] = Contender([*peer, "---", *command(750)], read_coz)
        rounds = interleave(contenders, count)

    def gains(after: str, before: str, key: str) -> list[float]:
        return [
            100 * (1 - ratio) for ratio in ratios(column(rounds, after, key), column(rounds, before, key))
        ]

    for name in WORK:
        show(f"{name}, really made", gains(f"real {name}", "untraced", "ns"), "%")
        show(f"{name}, lanescope", column(rounds, f"lanescope {name}", "gain"), "%")
        if shutil.which("coz"):
            show(f"{name}, coz", gains(f"coz {name} {SPEEDUP}", f"coz {name} 0", "period_ns"), "%")


BENCHMARKS = {"native-call": calls, "threads": threads, "c++": real_program, "causal": causal}
