"""How often `diff --fail-over 3` trips, with no change and with a planted slowdown."""

from __future__ import annotations

import json
import os
import subprocess
import tempfile
from pathlib import Path

from harness import LANESCOPE, PROGRAMS, show

TRIALS, RUNS_PER_SIDE = 20, 5
SLOWDOWNS = {"base": 0.0, "unchanged": 0.0, "slower": 0.2}


def trial(python: str, folder: Path) -> dict[str, tuple[bool, float]]:
    """For each side but the base: whether the gate tripped, and the noise in percent."""
    environment = {**os.environ, "PYTHONPATH": str(PROGRAMS.parent.parent / "python")}
    for repeat in range(RUNS_PER_SIDE):
        for side, slowdown in SLOWDOWNS.items():
            program = [python, str(PROGRAMS / "pages.py"), str(slowdown)]
            run = str(folder / side / str(repeat))
            subprocess.run([LANESCOPE, "record", "-q", "-o", run, *program], env=environment, check=True)
    outcomes = {}
    for side in list(SLOWDOWNS)[1:]:
        command = [LANESCOPE, "diff", "--json", "--fail-over", "3", "base", side]
        done = subprocess.run(command, cwd=folder, capture_output=True)
        outcomes[side] = (done.returncode == 1, json.loads(done.stdout)["time"]["noise_percent"])
    return outcomes


def gate(python: str, _rounds: int) -> None:
    print(f"diff --fail-over 3 on docutils, with {RUNS_PER_SIDE} interleaved runs a side")
    trials = []
    for _ in range(TRIALS):
        with tempfile.TemporaryDirectory() as folder:
            trials.append(trial(python, Path(folder)))
    for side in trials[0]:
        print(f"  {side}: tripped in {sum(each[side][0] for each in trials)} of {TRIALS} trials")
        show(f"{side}, noise", (each[side][1] for each in trials), "%")


BENCHMARKS = {"gate": gate}
