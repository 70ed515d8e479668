"""`record --filter`, `--include` and `--exclude`, and parameters."""

import json
import subprocess

import pytest
from support.harness import PYTHON, TESTS, environment, lanescope, perfetto

PROGRAMS = TESTS / "python/programs"
PROGRAM = PROGRAMS / "filtered.py"
OWN = {"<module>", "Model", "main", "Model.forward", "leaf", "noisy", "useful"}
TINY = {"tiny", "tiny_generator", "tiny_failure", "tiny_resume"}
RECORDED = OWN | TINY - {"tiny_resume"}


def names(run):
    return set(run.column("SELECT DISTINCT name FROM spans WHERE kind != 'native'"))


def test_callees_of_a_dropped_function_nest_under_its_caller(record, python):
    run = record("--include", "__main__:*", "--exclude", "tiny*", python, PROGRAM)
    assert run.stdout == subprocess.check_output([python, PROGRAM], text=True, env=environment())
    assert names(run) == OWN
    depths = "SELECT process, depth, count(*) FROM spans WHERE name = 'leaf' GROUP BY 1, 2"
    assert run.rows(depths) == [(0, 2, 12), (0, 3, 1), (1, 0, 1)]
    assert (run.value("SELECT sum(unfinished) FROM spans"), run.losses()) == (0, [])


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--include */filtered.py", RECORDED),
        ("--include leaf --include json:dumps", {"leaf", "dumps", "noisy", "useful"}),
        ("--exclude * --include __main__.Model:* --include user:useful", {"Model.forward", "useful"}),
        (
            "--include tiny* --exclude *_* --include tiny_f[a-z]ilur? --exclude noisy",
            {"tiny_failure", "useful"},
        ),
    ],
)
def test_the_last_pattern_that_matches_decides(record, options, expected):
    assert names(record(*options.split(), PYTHON, PROGRAM)) == expected


@pytest.mark.parametrize(
    ("rules", "expected"),
    [
        (
            "SCOREP_REGION_NAMES_BEGIN\n EXCLUDE *\n INCLUDE __main__* user:*\nSCOREP_REGION_NAMES_END",
            RECORDED,
        ),
        (
            "SCOREP_FILE_NAMES_BEGIN EXCLUDE * INCLUDE */json/__init__.py SCOREP_FILE_NAMES_END # a comment\n"
            "SCOREP_REGION_NAMES_BEGIN EXCLUDE MANGLED *:<module>\n INCLUDE __main__:leaf",
            {"dumps"},
        ),
    ],
)
def test_a_filter_file(record, tmp_path, python_of_each_hook, rules, expected):
    (tmp_path / "rules").write_text(rules)
    assert names(record("--filter", tmp_path / "rules", python_of_each_hook, PROGRAM)) == expected


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ("# none\nEXCLUDE *", "rules:2: EXCLUDE is outside any block"),
        ("SCOREP_REGION_NAMES_BEGIN\n\n  exclude *", "rules:3: exclude comes before any INCLUDE or EXCLUDE"),
        ("SCOREP_REGION_NAMES_BEGIN\nSCOREP_FILE_NAMES_BEGIN", "rules:2: SCOREP_FILE_NAMES_BEGIN is inside"),
        ("SCOREP_REGION_NAMES_BEGIN SCOREP_FILE_NAMES_END", "rules:1: SCOREP_FILE_NAMES_END ends a block"),
        ("SCOREP_FILE_NAMES_BEGIN\nEXCLUDE MANGLED a", "rules:2: MANGLED is not for files"),
        ("SCOREP_FILE_NAMES_BEGIN\nEXCLUDE a \\\n b", "rules:2: the line ends with a backslash"),
        (None, "cannot read the filter"),
    ],
)
def test_a_bad_filter_names_its_line_before_anything_runs(tmp_path, rules, message):
    if rules:
        (tmp_path / "rules").write_text(rules)
    done = lanescope("record", "-o", "run", "--filter", "rules", "touch", "ran", cwd=tmp_path, status=1)
    assert message in done.stderr and "fix:" in done.stderr
    assert {path.name for path in tmp_path.iterdir()} <= {"rules"}


PARAMETERS = """
import lanescope
def solve(size):
    lanescope.parameter("size", 0)
    with lanescope.region("inner"):
        for name, value in dict(huge=2**64 - 1, vast=2**64, rate=0.5, mode="é", flag=True).items():
            lanescope.parameter(name, value)
    lanescope.parameter("size", size)
solve(-3)
"""


def test_parameters_are_arguments_of_the_innermost_span(record, tmp_path):
    run = record(PYTHON, "-c", PARAMETERS)
    found = dict(run.rows("SELECT name, args FROM spans WHERE name IN ('solve', 'inner')"))
    inner = {"huge": 2**64 - 1, "vast": str(2**64), "rate": 0.5, "mode": "é", "flag": "True"}
    assert (json.loads(found["solve"]), json.loads(found["inner"])) == ({"size": -3}, inner)
    kinds = ["int", "uint", "string", "real", "string", "string", "int"]
    assert run.column("SELECT kind FROM parameters ORDER BY time_ns") == kinds

    lanescope("export", run.path, "--format", "chrome", "-o", tmp_path / "json")
    events = json.loads((tmp_path / "json").read_text())["traceEvents"]
    assert [event["args"]["size"] for event in events if event["name"] == "solve"] == [-3]
    for format in ["perfetto", "rocprof-pftrace"]:
        lanescope("export", run.path, "--format", format, "-o", tmp_path / format)
        sql = "SELECT extract_arg(arg_set_id, 'debug.mode') FROM slice WHERE name = 'inner'"
        assert perfetto(tmp_path / format, sql) == [[("é",)]]


def test_parameters_from_c(record, build):
    run = record(build(PROGRAMS / "parameters.c"))
    expected = {"rows": -1, "cells": 2**63, "rate": 0.25, "mode": "fast"}
    assert json.loads(run.value("SELECT args FROM spans")) == expected
