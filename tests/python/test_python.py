"""Python calls, on every supported interpreter."""

import subprocess
from pathlib import Path

import pytest
from support.harness import PYTHON, TESTS, environment, interpreter, line_of

PROGRAMS = TESTS / "python/programs"
CALLS = PROGRAMS / "calls.py"


def untraced(*command, **options):
    return subprocess.check_output(command, text=True, env=environment(), **options)


def libpython(version):
    home = Path(untraced(interpreter(version), "-c", "import sys; print(sys.base_prefix)").strip())
    return home, next(home.glob(f"lib/**/libpython{version}.so.1.0"))


def test_every_call_is_recorded_once_under_its_qualified_name(record, python):
    run = record(python, CALLS)
    assert run.counts(f"file = '{CALLS}'") == {
        **dict.fromkeys(["<module>", "main", "Outer", "Outer.Inner", "Outer.Inner.method"], 1),
        **dict.fromkeys(["in_threading_thread", "in_bare_thread", "in_c_thread"], 1),
        "Outer.Inner.method.<locals>.nested": 1,
        "leaf": 4,
        "numbers": 3,
        "catches_what_is_thrown": 3,
        "raises": 4,
        "tasks": 2,
        "task": 6,
    }
    assert run.counts("name LIKE 'made_%'") == {f"made_{number}": 1 for number in range(50)}
    assert run.rows("SELECT DISTINCT kind, line FROM spans WHERE name = 'leaf'") == [
        ("python", line_of(CALLS, "def leaf"))
    ]
    assert run.column("SELECT depth FROM spans WHERE name = 'raises' ORDER BY start_ns") == [2, 3, 4, 5]
    assert run.value("SELECT count(DISTINCT tid) FROM spans WHERE name = 'leaf'") == 4
    assert run.value(f"SELECT sum(unfinished) FROM spans WHERE file = '{CALLS}'") == 0
    assert (run.losses(), run.stderr) == ([], "")


def test_times_are_on_the_monotonic_clock(record):
    script = "import time\ndef nap(): a = time.monotonic_ns(); time.sleep(2); print(a, time.monotonic_ns())\n"
    run = record(PYTHON, "-c", script + "print(time.monotonic_ns()); nap(); print(time.monotonic_ns())")
    before, first, last, after = map(int, run.stdout.split())
    ((start, end),) = run.rows("SELECT start_ns, end_ns FROM spans WHERE name = 'nap'")
    slack = 10_000
    assert before - slack < start < first + slack
    assert last - slack < end < after + slack


@pytest.mark.parametrize(
    "tool",
    [
        "profile",
        "set_profile",
        "set_profile_on_a_thread",
        "debug",
        "profile_under_an_audit_hook",
        "take_monitoring_ids",
    ],
)
def test_the_programs_own_tools_see_what_they_see_untraced(record, python, tool):
    run = record(python, PROGRAMS / "other_tools.py", tool)
    assert run.stdout == untraced(python, PROGRAMS / "other_tools.py", tool) != ""
    assert (run.calls("work"), run.losses()) == (7, [])


@pytest.mark.parametrize(("version", "calls"), [("3.11", 2), ("3.12", 7)])
def test_a_profiler_on_a_thread_works_and_any_gap_is_reported(record, version, calls):
    run = record(interpreter(version), PROGRAMS / "other_tools.py", "profile_on_a_thread")
    assert (run.stdout, run.calls("work")) == ("[5]\n", calls)
    assert ["set its own profiler" in reason for reason in run.losses()] == [True] * (calls < 7)


@pytest.mark.parametrize("core", ["ctrace", "sysmon"])
def test_coverage_measures_the_same(record, tmp_path, core):
    command = [
        "env",
        f"COVERAGE_CORE={core}",
        PYTHON,
        "-m",
        "coverage",
        "run",
        PROGRAMS / "other_tools.py",
        "five_calls",
    ]
    report = [PYTHON, "-m", "coverage", "report", "-m"]
    untraced(*command, cwd=tmp_path)
    expected = untraced(*report, cwd=tmp_path)
    (tmp_path / ".coverage").unlink()
    assert record(*command, cwd=tmp_path).calls("work") == 7
    assert untraced(*report, cwd=tmp_path) == expected


def test_sitecustomize_runs_and_the_modules_are_the_same(record, python, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("def customize(): print('customized')\ncustomize()")
    command = [
        "env",
        f"PYTHONPATH={tmp_path}",
        python,
        "-c",
        "import sys; print(sys.path, sorted(sys.modules))",
    ]
    run = record(*command)
    assert run.stdout == untraced(*command)
    assert run.calls("customize") == 1


@pytest.mark.parametrize("flags", [["-I", "-S"], ["-X", "dev"], ["-X", "tracemalloc"]], ids="".join)
def test_interpreter_options_change_nothing(record, python, flags):
    run = record(python, *flags, "-c", "def work(): pass\nwork()")
    assert (run.calls("work"), run.stderr) == (1, "")


@pytest.mark.parametrize("version", ["3.8", "3.14t"])
def test_an_unsupported_interpreter_runs_with_a_message_and_keeps_its_markers(record, version):
    run = record(interpreter(version), "-c", "import lanescope; lanescope.mark('here'); print('ran')")
    assert run.stdout == "ran\n"
    assert run.stderr.count("is not supported\n  fix: use CPython 3.9 to 3.14") == 1
    assert run.counts() == {"here": 1}
    assert len(run.losses()) == 1


def test_an_interpreter_that_is_opened_and_never_started_is_no_loss(record, build):
    run = record(build(PROGRAMS / "embeds_python.c", "-DONLY_OPENS"), libpython("3.12")[1])
    assert (run.stderr, run.losses()) == ("", [])


def test_an_interpreter_opened_late_is_reported_and_the_fix_works(record, build):
    (home, library), program = libpython("3.12"), build(PROGRAMS / "embeds_python.c")
    run = record(program, library, env={"PYTHONHOME": str(home)})
    assert (run.stdout, run.counts()) == ("ran\n", {})
    assert "name that libpython in LD_PRELOAD" in run.stderr
    run = record("env", f"LD_PRELOAD={library}", program, library, env={"PYTHONHOME": str(home)})
    assert (run.calls("work"), run.losses()) == (1, [])


@pytest.mark.parametrize("version", ["3.9", "3.12", "3.14"])
def test_a_restarted_interpreter_is_reported(record, build, version):
    home, library = libpython(version)
    run = record(
        "env",
        f"LD_PRELOAD={library}",
        build(PROGRAMS / "embeds_python.c"),
        library,
        library,
        env={"PYTHONHOME": str(home)},
    )
    assert (run.stdout, run.calls("work"), run.value("SELECT sum(unfinished) FROM spans")) == (
        "ran\nran\n",
        1,
        0,
    )
    assert ["restarted its interpreter" in reason for reason in run.losses()] == [True]


def test_python_off_records_no_calls(record, python_of_each_hook):
    run = record("--python", "off", python_of_each_hook, TESTS / "record/programs/markers.py")
    assert run.column("SELECT DISTINCT kind FROM spans") == ["marker"]
