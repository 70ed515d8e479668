"""Runs contenders in turn, round after round, and compares them within each round.

A machine's speed drifts, so only ratios from one round mean anything. Each figure is their median.
"""

from __future__ import annotations

import json
import os
import random
import shutil
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

PROGRAMS = Path(__file__).resolve().parent / "programs"
LANESCOPE = os.environ.get("LANESCOPE", str(PROGRAMS.parent.parent / "target/release/lanescope"))

# For the rounds of one comparison.
most_seconds = float("inf")
# The benchmarks of the store multiply their inputs' sizes by this, and time an older build if there is one.
scale = 1.0
older: str | None = None

# A prefix for a command that reads a trace, so that no round profits from the cache of an earlier one.
AS_FIRST_READER = ["sh", "-c", 'c=$(mktemp -d); trap \'rm -r "$c"\' EXIT; XDG_CACHE_HOME=$c "$@"', "sh"]

# What a program printed, with `wall_s` and `disk_bytes`.
Result = dict[str, Any]
Round = dict[str, Result]


@dataclass
class Contender:
    # Runs in an empty folder, and may write there.
    command: Sequence[str | Path]
    # Given that folder and the result: whether the events were really recorded.
    recorded: Callable[[Path, Result], bool] = lambda _folder, _result: True


def lanescope(command: Sequence[str | Path], recorded: Callable[[Result, Result], bool]) -> Contender:
    """Summary included. The command may start with options. `recorded` is given the report and the result."""

    def check(folder: Path, result: Result) -> bool:
        report = json.loads(subprocess.check_output([LANESCOPE, "report", "--json", folder / "run"]))
        result.update(spans=report["spans"], cost=report["cost"])
        return recorded(report, result) and not report["losses"]

    return Contender([LANESCOPE, "record", "-o", "run", *command], check)


def has_module(python: str, module: str) -> bool:
    return subprocess.run([python, "-c", f"import {module}"], capture_output=True).returncode == 0


def wrote_at_least(size: int) -> Callable[[Path, Result], bool]:
    return lambda _folder, result: bool(result["disk_bytes"] >= size)


def run_once(name: str, contender: Contender) -> Result:
    folder = Path(tempfile.mkdtemp(prefix="lanescope-bench-"))
    try:
        started = time.perf_counter()
        done = subprocess.run(contender.command, cwd=folder, capture_output=True, text=True)
        result: Result = {"wall_s": time.perf_counter() - started}
        result["disk_bytes"] = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
        for line in done.stdout.splitlines():
            result.update(json.loads(line) if line.startswith("{") else {})
        if "ns" not in result or not contender.recorded(folder, result):
            raise SystemExit(f"{name} did not run, or did not record its events:\n{done.stdout}{done.stderr}")
        return result
    finally:
        shutil.rmtree(folder)


def interleave(contenders: dict[str, Contender], rounds: int) -> list[Round]:
    order, started, done = random.Random(0), time.monotonic(), list[Round]()
    while len(done) < rounds:
        names = order.sample(list(contenders), len(contenders))
        done.append({name: run_once(name, contenders[name]) for name in names})
        if len(done) < rounds and (time.monotonic() - started) * (1 + 1 / len(done)) > most_seconds:
            print(f"  There was time for only {len(done)} of the rounds")
            break
    return done


def show(label: str, values: Iterable[float], unit: str = "") -> None:
    """The median, with its 90% bootstrap interval."""
    sample, chance = list(values), random.Random(0)
    medians = sorted(statistics.median(chance.choices(sample, k=len(sample))) for _ in range(2000))
    low, middle, high = medians[100], statistics.median(sample), medians[-101]
    print(f"  {label:<50}{middle:>9.5g} {unit:<3} [{low:.5g}, {high:.5g}]", flush=True)


def added(rounds: list[Round], name: str, key: str) -> list[float]:
    return [each[name][key] - each["untraced"][key] for each in rounds]


def ratios(ours: Iterable[float], theirs: Iterable[float]) -> list[float]:
    return [a / b for a, b in zip(ours, theirs)]


def column(rounds: list[Round], name: str, key: str) -> list[float]:
    return [each[name][key] for each in rounds]
