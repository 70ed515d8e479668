"""Many ranks, and a long job under `--keep`."""

from __future__ import annotations

import contextlib
import json
import subprocess
import tempfile
import time
from pathlib import Path

from harness import AS_FIRST_READER, LANESCOPE, PROGRAMS, Contender, column, interleave, ratios, show

RANKS = 1024
SPANS_EACH = 100_000
VERBS = ["report", "why", "last"]
KEEP = "10s"
MINUTES = 20


def record_job(python: str, folder: Path, ranks: int) -> Path:
    library, run = folder / "libtorch_cpu.so", folder / f"run{ranks}"
    subprocess.run(["c++", "-shared", "-fPIC", PROGRAMS / "lone_gloo.cpp", "-o", library], check=True)
    script = f'seq 0 {ranks - 1} | WORLD_SIZE={ranks} xargs -P2 -I@ env RANK=@ "$@"'
    rank: list[str | Path] = [python, PROGRAMS / "rank.py", library, str(SPANS_EACH)]
    subprocess.run([LANESCOPE, "record", "-q", "-o", run, "sh", "-c", script, "sh", *rank], check=True)
    return run


def disk_bytes(run: Path) -> int:
    total = 0
    for path in run.rglob("*.*"):
        with contextlib.suppress(FileNotFoundError):
            total += path.stat().st_size
    return total


def ranks(python: str, count: int) -> None:
    print(f"Reading {RANKS:,} ranks of {SPANS_EACH:,} spans each, and a tenth of them")
    with tempfile.TemporaryDirectory() as folder:
        runs = {
            name: record_job(python, Path(folder), size)
            for name, size in [("all", RANKS), ("tenth", RANKS // 10)]
        }
        report = json.loads(
            subprocess.check_output([*AS_FIRST_READER, LANESCOPE, "report", "--json", runs["all"]])
        )
        assert report["spans"] >= RANKS * SPANS_EACH and not report["losses"], report["losses"]
        show("on disk, a span", [disk_bytes(runs["all"]) / report["spans"]], "B")
        measured: list[str | Path] = [*AS_FIRST_READER, python, PROGRAMS / "measure.py", LANESCOPE]
        contenders = {
            f"{verb} {name}": Contender([*measured, verb, run])
            for verb in VERBS
            for name, run in runs.items()
        }
        contenders["parquet all"] = Contender(
            [*measured, "export", runs["all"], "--format=parquet", "-o", "out"]
        )
        rounds = interleave(contenders, count)
    for verb in [*VERBS, "parquet"]:
        show(f"{verb}, time", (ns / 1e9 for ns in column(rounds, f"{verb} all", "ns")), "s")
        show(f"{verb}, peak memory", column(rounds, f"{verb} all", "mb"), "MB")
    for verb in VERBS:
        show(
            f"{verb}, all / a tenth",
            ratios(column(rounds, f"{verb} all", "ns"), column(rounds, f"{verb} tenth", "ns")),
        )
    show(
        "parquet, on disk, a span",
        (size / report["spans"] for size in column(rounds, "parquet all", "disk_bytes")),
        "B",
    )


def resident_bytes(pid: int) -> int:
    status = Path(f"/proc/{pid}/status").read_text()
    return 1024 * int(status.split("VmRSS:")[1].split()[0])


def keep(python: str, _count: int) -> None:
    print(f"Nothing but Python calls for {MINUTES} minutes, under --keep {KEEP}")
    with tempfile.TemporaryDirectory() as folder:
        run, minutes = Path(folder, "run"), []
        program: list[str | Path] = [python, PROGRAMS / "fib.py", str(10**15), "1"]
        with subprocess.Popen([LANESCOPE, "record", "-q", "--keep", KEEP, "-o", run, *program]) as launcher:
            try:
                time.sleep(1)
                pid = int(next(run.glob("*.lane")).name.split("-")[-2])
                for _ in range(MINUTES):
                    readings = []
                    for _ in range(60):
                        time.sleep(1)
                        readings.append((disk_bytes(run), resident_bytes(pid), resident_bytes(launcher.pid)))
                    minutes.append([max(values) / 1e6 for values in zip(*readings)])
            finally:
                launcher.terminate()
        report = json.loads(subprocess.check_output([LANESCOPE, "report", "--json", run]))
    (process,) = report["processes"]
    show("calls a second", [report["spans"] * 1e3 / (process["end_ns"] - process["kept_from_ns"])], "M")
    for label, peaks in zip(["disk", "the program's memory", "the launcher's memory"], zip(*minutes)):
        print(f"  {label}, each minute's peak in MB: {' '.join(f'{peak:.1f}' for peak in peaks)}")


BENCHMARKS = {"ranks": ranks, "keep": keep}
