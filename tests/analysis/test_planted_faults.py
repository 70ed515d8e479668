"""`why` on the quick programs of bench/faults, each of which has one known fault or none.

Other load on the machine is a true finding, and it shrinks a fault's share of the step. So a wait for a
core that is not the program's own fault is passed over, and the bound on each gain is wide.
"""

import runpy
import subprocess

import pytest
from support.harness import PYTHON, ROOT, Run

PROGRAMS = {program.name: program for program in runpy.run_path(str(ROOT / "bench/truths.py"))["PROGRAMS"]}

# What each twin really gains on two idle cores, in percent.
REAL_GAINS = {
    "fastapi_blocking": 85,
    "gc_parsing": 55,
    "gil_exporter": 65,
    "locked_refresh": 40,
    "polled_future": 85,
    "shared_core": 50,
}


def findings_of(name, folder):
    benchmark = [PYTHON, ROOT / "bench/accuracy.py", "--python", PYTHON, "--rounds", "0"]
    subprocess.run([*benchmark, "--keep", folder, name], check=True)
    passed_over = {"waiting for a core"} - {PROGRAMS[name].causes}
    findings = Run(folder / name / "run").why()["findings"]
    return [finding for finding in findings if finding["cause"] not in passed_over]


@pytest.mark.parametrize("name", REAL_GAINS)
def test_the_first_finding_is_the_fault(name, tmp_path):
    program = PROGRAMS[name]
    first = findings_of(name, tmp_path)[0]
    assert not program.mistakes(first, program.marked_lines()), first
    assert REAL_GAINS[name] / 5 < first["gain_percent"] < 100
    assert first["gain_low_percent"] <= first["gain_percent"] <= first["gain_high_percent"]


@pytest.mark.parametrize("name", ["flat_script", "pandas_rows"])
def test_plain_work_is_found_with_its_line(name, tmp_path):
    """How deep within pandas most of the time lies differs between its versions."""
    program = PROGRAMS[name]
    first = findings_of(name, tmp_path)[0]
    assert first["cause"] == "host busy"
    assert first["line"] in program.marked_lines()
    assert set(program.places.split()) & set(first["path"])


@pytest.mark.parametrize("name", ["tuned_products", "tuned_upload"])
def test_waits_that_hold_nobody_up_promise_no_gain(name, tmp_path):
    waits = {"sleeping", "network", "lock", "waiting"}
    findings = [finding for finding in findings_of(name, tmp_path) if finding["cause"] in waits]
    assert not [finding for finding in findings if (finding["gain_percent"] or 0) > 5]
