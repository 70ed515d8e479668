"""rocprof-sys-python, `python -m rocprofsys`, and the package's `profile` and `noprofile`."""

import os

import pytest
from lanescope.testing import check_timemory, check_trace
from support.harness import PYTHON, TESTS, line_of

PROGRAMS = TESTS / "compat/programs"
SCRIPT = PROGRAMS / "rocprofsys_script.py"
RUN = [("run", 2, 1), ("fib", 2, 2), ("fib", 4, 3), ("fib", 4, 4), ("solve", 2, 2), ("fib", 4, 3)]


@pytest.fixture
def profile(rocprof_sys):
    def profile(*options, python=PYTHON):
        rocprof_sys(
            "python", *options, "--", SCRIPT, env={"PYTHON_EXECUTABLE": python}, PROFILE="ON", TRACE="ON"
        )
        return check_timemory(rocprof_sys.out / "wall_clock.json").details["calls"]

    return profile


def test_builtin_records_within_profile_and_never_within_noprofile(profile, python):
    assert profile("-b", python=python) == [("loop", 2, 0), *RUN]


def test_by_default_the_whole_script_is_recorded(profile, python_of_each_hook):
    found = profile("-MR", "rocprofsys_script", python=python_of_each_hook)
    assert found == [("Solver", 1, 0), ("loop", 2, 0), *RUN, ("outside", 1, 0)]


def test_a_script_is_found_on_the_path_and_need_not_be_executable(rocprof_sys, tmp_path):
    (tmp_path / "tools").mkdir()
    (tmp_path / "tools/job.py").write_text("print(__file__)")
    env = {"PATH": f"{tmp_path}/tools:{os.environ['PATH']}", "PYTHON_EXECUTABLE": PYTHON}
    assert rocprof_sys("python", "--", "job.py", env=env).stdout == f"{tmp_path}/tools/job.py\n"


def test_patterns(profile):
    assert profile("-b", "-E", "^solve$", "^<") == [("loop", 2, 0), *RUN[:4]]
    assert profile("-b", "-R", "^solve$") == [("loop", 2, 0), ("solve", 2, 1)]
    assert profile("-b", "-ME", "script", "-I", "^run$") == [("loop", 2, 0), RUN[0]]


def test_labels_and_annotations(profile, rocprof_sys):
    line = line_of(SCRIPT, "def fib")
    assert profile("-b", "--label", "file", "line")[2].label == f"[fib][rocprofsys_script.py:{line}]"
    assert profile("-b", "-F", "-a")[2].label == f"[fib][{SCRIPT}]"
    trace = rocprof_sys.out / "perfetto-trace.proto"
    assert check_trace(
        trace, [("[run]", 2, 1)], categories=["python"], substrings=True, arguments={"line": 18}
    )


def test_the_module_keeps_the_interpreter_the_arguments_and_the_status(rocprof_sys, compat):
    command = [PYTHON, "-O", "-m", "rocprofsys", SCRIPT, 4, "-b"]
    done = rocprof_sys(
        None, *command, status=4, env={"PYTHONPATH": str(compat / "python")}, OUTPUT_PATH="out/%tag%"
    )
    assert done.stdout == "__main__ ['4', '-b'] 1\n"
    assert "rocprofsys_script/perfetto-trace.proto" in rocprof_sys.files()


def test_a_traceback_has_only_the_scripts_frames(rocprof_sys):
    (rocprof_sys.folder / "fails.py").write_text("def f(): raise ValueError\nf()")
    lines = rocprof_sys("python", "fails.py", status=1, env={"PYTHON_EXECUTABLE": PYTHON}).stderr.splitlines()
    assert [line.rpartition(" in ")[2] for line in lines if line.startswith("  File")] == ["<module>", "f"]
    assert "perfetto-trace.proto" in rocprof_sys.files()


def test_a_setup_script_is_not_recorded(profile, rocprof_sys):
    (rocprof_sys.folder / "setup.py").write_text("def prepare(): open('ready', 'w').close()\nprepare()")
    assert "prepare" not in [label for label, _, _ in profile("-s", "setup.py")]
    assert (rocprof_sys.folder / "ready").exists()


def test_the_package_records_under_run_and_warns_by_itself(rocprof_sys, compat):
    script = rocprof_sys.folder / "own.py"
    script.write_text("import rocprofsys\n@rocprofsys.profile()\ndef f(): print(1)\nf(); f()")
    rocprof_sys("run", "--", PYTHON, script)
    assert check_trace(rocprof_sys.out / "perfetto-trace.proto", categories=["python"]).details["calls"] == [
        ("f", 2, 1)
    ]
    alone = rocprof_sys(None, PYTHON, script, env={"PYTHONPATH": str(compat / "python")})
    assert alone.stdout == "1\n1\n" and alone.stderr.count("nothing is being recorded") == 1


@pytest.mark.parametrize(
    ("words", "named"),
    [
        (["--trace-c", "--", SCRIPT], "--trace-c is not supported"),
        (["--label", "args", "--", SCRIPT], "--label args is not supported"),
        (["-E", "(", "--", SCRIPT], "--function-exclude ( is no regular expression"),
        (["--", "absent.py"], "no script absent.py"),
    ],
)
def test_refusals(rocprof_sys, words, named):
    assert named in rocprof_sys("python", *words, status=2).stderr
