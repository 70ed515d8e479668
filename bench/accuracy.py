#!/usr/bin/env python3
"""Scores the first finding of `lanescope why` on programs with one known fault each.

The real gain comes from running a program and its mended twin untraced, in turns.
docs/accuracy.md has the method.
"""

from __future__ import annotations

import argparse
import json
import math
import os
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from harness import LANESCOPE
from truths import FOLDER, PROGRAMS, Program
from twins import RunError, Twins

OWN_PYTHON = FOLDER.parent.parent / ".tools/faults/bin/python"
# A program with nothing to gain may have no finding above this.
NEGLIGIBLE_PERCENT = 5


@dataclass
class Score:
    name: str
    has_fault: bool
    # The first finding of `why`. It is empty if there was none.
    finding: dict[str, Any]
    # Which of `cause`, `where` and `line` are wrong, or `gain` if one was promised in vain.
    wrong: list[str]
    # The real gain in each round, in percent.
    real_gains: list[float]

    @property
    def predicted(self) -> float | None:
        return self.finding.get("gain_percent")

    @property
    def real(self) -> float | None:
        return statistics.median(self.real_gains) if self.real_gains else None


class Kept:
    """The files of one program: its recording, the lines that were marked then, and its real gains."""

    def __init__(self, folder: Path, program: Program) -> None:
        self.folder = folder / program.name
        self.run = self.folder / "run"
        self.lines = self.folder / "lines.json"
        self.gains = self.folder / "gains.json"


def measure(program: Program, kept: Kept, arguments: argparse.Namespace) -> None:
    kept.folder.mkdir(parents=True, exist_ok=True)
    kept.lines.unlink(missing_ok=True)
    twins = Twins(program, arguments.python, kept.folder)
    if program.causes and not (arguments.reuse == "gains" and kept.gains.exists()):
        gains = []
        for number in range(arguments.rounds):
            order = ["fixed", "faulty"] if number % 2 else ["faulty", "fixed"]
            step_ns = {twin: twins.step_ns(twin) for twin in order}
            gains.append(100 * (1 - step_ns["fixed"] / step_ns["faulty"]))
        if gains:
            kept.gains.write_text(json.dumps(gains))
    record = [arguments.lanescope, "record", "-q", "--force", "-o", str(kept.run), *program.options.split()]
    twins.step_ns("faulty", record)
    kept.lines.write_text(json.dumps(program.marked_lines()))


def mistakes(program: Program, findings: list[dict[str, Any]], marked_lines: list[int]) -> list[str]:
    if not program.causes:
        promised = max((finding["gain_percent"] or 0 for finding in findings), default=0)
        return ["gain"] if promised > NEGLIGIBLE_PERCENT else []
    return program.mistakes(findings[0] if findings else {}, marked_lines)


def score(program: Program, kept: Kept, lanescope: str) -> Score:
    why = subprocess.run([lanescope, "why", "--json", kept.run], capture_output=True, text=True)
    if why.returncode:
        raise RunError(f"`why` ended with status {why.returncode}:\n{why.stderr}")
    findings = json.loads(why.stdout).get("findings", [])
    return Score(
        name=program.name,
        has_fault=bool(program.causes),
        finding=findings[0] if findings else {},
        wrong=mistakes(program, findings, json.loads(kept.lines.read_text())),
        real_gains=json.loads(kept.gains.read_text()) if kept.gains.exists() else [],
    )


def percent(value: float | None) -> str:
    return "-" if value is None else f"{value:.0f}%"


def columns(name: str, wrong: str, predicted: str, real: str, spread: str, finding: str) -> str:
    return f"{name:<22}{wrong:<18}{predicted:>9}{real:>6} {spread:<13}{finding}"


def row(result: Score) -> str:
    gains, finding = result.real_gains, result.finding
    spread = f"[{min(gains):.0f}, {max(gains):.0f}]" if gains else ""
    line = f"{Path(finding['file']).name}:{finding['line']}" if finding.get("file") else None
    said = ", ".join(filter(None, [finding.get("cause"), finding.get("where"), line])) or "none"
    wrong = " ".join(result.wrong) or "-"
    return columns(result.name, wrong, percent(result.predicted), percent(result.real), spread, said)


def summarise(scores: list[Score]) -> None:
    faulty = [result for result in scores if result.has_fault]
    tuned = [result for result in scores if not result.has_fault]
    print()
    if faulty:
        right = sum(not result.wrong for result in faulty)
        parts = [
            f"{part} {sum(part not in result.wrong for result in faulty)}"
            for part in ["cause", "where", "line"]
        ]
        print(f"The first finding is right for {right} of {len(faulty)} faults ({', '.join(parts)}).")
        print(f"No gain was predicted for {sum(result.predicted is None for result in faulty)} of them.")
    errors = sorted(
        abs(result.predicted - result.real)
        for result in faulty
        if result.predicted is not None and result.real is not None
    )
    if errors:
        median, ninetieth = statistics.median(errors), errors[math.ceil(0.9 * len(errors)) - 1]
        print(
            f"{len(errors)} predicted gains are off by {median:.1f} points at the median,"
            f" and by {ninetieth:.1f} at the 90th percentile."
        )
    if tuned:
        quiet = sum(not result.wrong for result in tuned)
        print(f"{quiet} of {len(tuned)} with nothing to gain have no finding above {NEGLIGIBLE_PERCENT}%.")


def parse_arguments() -> argparse.Namespace:
    names = [program.name for program in PROGRAMS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(names)}")
    parser.add_argument(
        "--gpu", action="store_true", help="with no names, run the GPU's programs, not the CPU's"
    )
    parser.add_argument(
        "--python", help="the interpreter to run (default: that of bench/faults/setup, or this one)"
    )
    parser.add_argument("--rounds", type=int, default=3, help="of each program and its twin; 0 only records")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep the recordings and real gains here")
    parser.add_argument(
        "--reuse",
        choices=["gains", "all"],
        help="take the real gains from that folder, or the recordings too, and so run no program",
    )
    parser.add_argument(
        "--json", action="store_true", help="print an object for each program, and no summary"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(names):
        parser.error(f"no program is called {', '.join(sorted(unknown))}")
    if arguments.reuse and not (arguments.keep and arguments.keep.is_dir()):
        parser.error("--reuse needs --keep, with the folder of an earlier run")
    has_own_python = OWN_PYTHON.exists() and not arguments.gpu
    python = arguments.python or (str(OWN_PYTHON) if has_own_python else sys.executable)
    for key, command in {"python": python, "lanescope": LANESCOPE}.items():
        found = shutil.which(command)
        if not found:
            parser.error(f"there is no {key} at {command}; --python and LANESCOPE name others")
        setattr(arguments, key, os.path.abspath(found))
    return arguments


def main() -> int:
    arguments = parse_arguments()
    # A program has a process group of its own, so it ends only if this one unwinds.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    by_name = {program.name: program for program in PROGRAMS}
    chosen = [by_name[name] for name in arguments.names]
    chosen = chosen or [program for program in PROGRAMS if program.needs_gpu == arguments.gpu]
    cores = sorted(os.sched_getaffinity(0))
    scores = []
    if not arguments.json:
        print(columns("program", "wrong", "predicted", "real", "range", "first finding"), flush=True)
    with tempfile.TemporaryDirectory(prefix="lanescope-accuracy-") as temporary:
        for program in chosen:
            kept = Kept((arguments.keep or Path(temporary)).resolve(), program)
            try:
                if arguments.reuse != "all":
                    # The faults that need no GPU are sized for two cores.
                    os.sched_setaffinity(0, cores if program.needs_gpu else cores[-2:])
                    measure(program, kept, arguments)
                elif not kept.lines.exists():
                    raise RunError(f"{kept.folder} holds no recording")
                scores.append(score(program, kept, arguments.lanescope))
            except RunError as error:
                print(f"error: {program.name} is left out: {error}", file=sys.stderr, flush=True)
                continue
            print(json.dumps(asdict(scores[-1])) if arguments.json else row(scores[-1]), flush=True)
    if not arguments.json:
        summarise(scores)
    return 0 if len(scores) == len(chosen) else 1


if __name__ == "__main__":
    sys.exit(main())
