"""`record --functions`: which functions it takes, what it says of the others, and real programs under it."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
from support.harness import TESTS, interpreter, lanescope, line_of
from support.tiers import needs

PROGRAMS = TESTS / "native/programs"
SOURCE = PROGRAMS / "native_cases.cpp"
STEPS = {"ns::Grid::step(int) const": 1, "ns::Grid::step(double) const": 1}


@pytest.fixture(scope="module")
def cases(build):
    return build(PROGRAMS / "native_cases.cpp", "-O2", "-g", compiler="c++")


@pytest.fixture(scope="module")
def plugin(build):
    return build(PROGRAMS / "native_plugin.c", "-O2", "-g", "-shared", "-fPIC", name="libplugin.so")


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (["^ns::Grid::step$"], STEPS),
        (["step\\(double\\)"], {"ns::Grid::step(double) const": 1}),
        (["ns::Grid::step(int) const"], {"ns::Grid::step(int) const": 1}),
        (["_ZNK2ns4Grid4stepEi"], {"ns::Grid::step(int) const": 1}),
        (["Grid::stepped", "--functions", "t_leaf"], {"ns::Grid::stepped() const": 1, "t_leaf": 3}),
        (["Grid", "--skip-functions", "stepped"], STEPS),
        (["Grid", "--exclude", "*stepped"], STEPS),
        (["Grid|^main$", "--min-instructions", "15"], {"main": 1}),
    ],
)
def test_names_match_with_and_without_parameters(record, cases, options, expected):
    run = record("--functions", *options, cases, "names")
    assert (run.counts(), run.stderr, run.losses()) == (expected, "", [])


def test_a_filter_file_may_name_symbols(record, cases, tmp_path):
    rules = tmp_path / "filter"
    rules.write_text("SCOREP_REGION_NAMES_BEGIN\nEXCLUDE MANGLED *7stepped*\nSCOREP_REGION_NAMES_END\n")
    assert record("--functions", "Grid", "--filter", rules, cases, "names").counts() == STEPS


def test_a_span_has_the_file_and_line_of_its_function_after_the_binary_is_gone(record, cases, tmp_path):
    copy = Path(shutil.copy(cases, tmp_path))
    run = record("--functions", "^t_leaf$", copy, "names")
    copy.unlink()
    expected = ("native", str(SOURCE), line_of(SOURCE, "TRACED long t_leaf"))
    assert run.rows("SELECT DISTINCT kind, file, line FROM spans") == [expected]


def test_the_search_may_be_kept_to_some_libraries(record, cases, plugin):
    run = record("--functions", ".*", "--functions-in", "^libplugin", cases, "plugin", plugin)
    assert (run.counts(), run.stderr) == ({"t_constructor": 2, "t_plugin": 20, "t_hidden": 20}, "")


def test_children_are_patched_and_a_pause_holds(record, cases):
    assert record("--functions", "^t_leaf$", "sh", "-c", f"{cases} names; {cases} names").calls("t_leaf") == 6
    assert record("--functions", "^t_leaf$", "--paused", cases, "names").counts() == {}


def test_hooks_need_no_option_and_obey_one(record, build):
    program = build(PROGRAMS / "native_cases.cpp", "-O2", "-finstrument-functions", compiler="c++")
    assert record(program, "names").counts("name NOT GLOB '*lambda*' AND name NOT GLOB '*$_*'") == {
        **STEPS,
        "ns::Grid::stepped() const": 1,
        "t_leaf": 3,
        "main": 1,
    }
    chosen = record("--functions", "step$", program, "names")
    assert (chosen.counts(), chosen.stderr) == (STEPS, "")
    subprocess.run(["strip", program], check=True)
    assert sorted(record(program, "longjmp").counts("name GLOB 'native_cases+0x*'").values())[-2:] == [
        100,
        400,
    ]


def test_fortran_and_rust(record, build, tmp_path):
    fortran = build(
        PROGRAMS / "languages.f90", "-O2", "-fno-inline", "-Wno-error", f"-J{tmp_path}", compiler="gfortran"
    )
    run = record("--functions", "^solver::relax$", fortran)
    assert (run.stdout, list(run.counts().values())) == ("1.998\n", [10])
    subprocess.run(["rustc", "-O", PROGRAMS / "languages.rs", "-o", tmp_path / "rust"], check=True)
    run = record("--functions", ".*", tmp_path / "rust")
    assert (run.stdout, run.calls("languages::solver::relax")) == ("14\n", 10)


def test_a_program_with_its_own_malloc(record, build):
    run = record("--functions", ".*", build(PROGRAMS / "own_malloc.c", "-O2", "-fno-builtin"), timeout=120)
    assert (run.stdout, run.calls("work"), run.losses()) == ("0\n", 701, [])
    assert run.calls("malloc") == run.value("SELECT count(*) FROM spans WHERE name GLOB 'carve*'") >= 70100
    assert run.value("SELECT count(DISTINCT tid) FROM spans") == 702


def test_the_pool_may_fill_under_the_lock_of_the_programs_malloc(record, build):
    run = record("--functions", "^carve", build(PROGRAMS / "own_malloc.c", "-O2", "-fno-builtin"), "locked")
    assert run.value("SELECT count(*) FROM spans") >= 3_000_000 and run.losses() == []


def test_threads_that_outrun_the_saver_help_it_and_lose_nothing(record, build):
    # With one arena, a handler that waits for room may hold the lock that the saver's malloc would need.
    program, env = build(PROGRAMS / "crowd.c", "-O2", "-pthread"), {"MALLOC_ARENA_MAX": "1"}
    run = record("--functions", "^(work|in_handler)$", program, env=env)
    assert (run.stdout, run.losses()) == ("1800000\n", [])
    assert run.rows("SELECT count(*) FROM spans WHERE name = 'work' GROUP BY tid") == [(300_000,)] * 12


@pytest.mark.parametrize("flags", [[], ["-fsanitize=address"], ["-fsanitize=thread"]])
def test_threads_with_no_native_calls_help_too(record, build, flags):
    needs("setarch")
    run = record(
        "setarch",
        "-R",
        build(PROGRAMS / "crowd.c", "-O2", "-DREGIONS", *flags),
        env={"MALLOC_ARENA_MAX": "1"},
    )
    assert (run.stdout, run.stderr, run.losses()) == ("360000\n", "", [])
    assert run.rows("SELECT count(*) FROM spans WHERE name = 'work' GROUP BY tid") == [(60_000,)] * 12


def test_sleepers_with_all_the_large_chunks_leave_a_busy_thread_whole_small_ones(record, build):
    run = record(build(PROGRAMS / "parked.c"))
    assert (run.calls("work"), run.losses()) == (221_000, [])
    # A chunk for each event would take several times as much.
    assert sum(path.stat().st_size for path in run.path.iterdir()) < 221_000 * 8


def test_thread_sanitizer_sees_no_race_when_the_pool_fills(record, build):
    program = build(PROGRAMS / "crowd.c", "-O2", "-pthread", "-fsanitize=thread", "-finstrument-functions")
    run = record("setarch", "-R", program)
    assert (run.stdout, run.calls("work")) == ("1800000\n", 3_600_000) and "Sanitizer" not in run.stderr


def test_functions_that_cannot_be_patched_are_named(record, cases):
    run = record("--functions", "t_who_called|t_next|t_backtrace", cases, "return_addresses")
    (loss,) = run.losses()
    assert "t_who_called (it uses its own return address)" in loss and "t_next (it passes" in loss
    assert loss in run.stderr and run.counts() == {"t_backtrace": 1}


def test_patterns_that_find_nothing(record, cases, build, tmp_path):
    assert "no native function matched\n" in record("--functions", "absent", cases, "names").stderr
    assert "the C library's" in record("--functions", "^printf$", cases, "names").stderr
    subprocess.run(["strip", cases, "-o", tmp_path / "bare"], check=True)
    assert (
        f"{tmp_path}/bare is stripped" in record("--functions", "t_leaf", tmp_path / "bare", "names").stderr
    )
    static = record(
        "--functions",
        "main",
        build(PROGRAMS / "languages.f90", "-static", "-w", f"-J{tmp_path}", compiler="gfortran"),
    )
    assert (
        static.stdout == "1.998\n" and "linked statically" in static.stderr and "matched" not in static.stderr
    )


def test_a_bad_pattern_stops_everything(tmp_path):
    done = lanescope(
        "record", "-o", tmp_path / "run", "--functions", "*solve", "touch", tmp_path / "ran", status=2
    )
    assert "is no regular expression" in done.stderr and list(tmp_path.iterdir()) == []


def test_a_library_that_gives_no_notice_is_reported(record, build):
    silent = build(PROGRAMS / "native_plugin.c", "-O2", "-shared", "-fPIC", "-nostartfiles")
    code = f"import ctypes; print(ctypes.CDLL({str(silent)!r}).t_plugin(2))"
    run = record(
        "--functions", "t_plugin", "--functions-in", "native_plugin", interpreter("3.13"), "-c", code
    )
    assert run.stdout == "7\n" and "gave no notice of its loading" in run.stderr


def test_native_calls_nest_in_pythons(record, plugin, python_of_each_hook):
    code = f"import ctypes\ndef outer(): return ctypes.CDLL({str(plugin)!r}).t_plugin(2)\nouter()"
    run = record("--functions", "^t_(plugin|hidden)", python_of_each_hook, "-c", code)
    rows = run.rows(
        "SELECT name, depth FROM spans WHERE name IN ('outer', 't_plugin', 't_hidden') ORDER BY start_ns"
    )
    assert (rows, run.losses()) == ([("outer", 1), ("t_plugin", 2), ("t_hidden", 3)], [])


def test_pythons_calls_stay_whole_while_its_own_functions_are_recorded(record, python_of_each_hook):
    code = "def fib(n): return n if n < 2 else fib(n - 1) + fib(n - 2)\nprint(fib(10))"
    run = record("--functions", ".*", python_of_each_hook, "-I", "-S", "-c", code)
    assert run.rows("SELECT count(*), sum(unfinished) FROM spans WHERE name = 'fib'") == [(177, 0)]
    outermost = run.value("SELECT max(end_ns - start_ns) FROM spans WHERE name = 'fib'")
    assert outermost == run.value("SELECT max(end_ns) - min(start_ns) FROM spans WHERE name = 'fib'")
    assert run.calls("Py_BytesMain") == 1 and all("were not patched" in loss for loss in run.losses())


def test_a_real_cpp_program_with_every_function_patched(record, tmp_path):
    """Debian's gold, whose symbols are in a separate debug file, links the same bytes."""
    needs("c++")
    subprocess.run(["c++", "-O1", "-g", "-fPIC", "-c", SOURCE, "-o", tmp_path / "cases.o"], check=True)
    link = ["x86_64-linux-gnu-ld.gold", "-shared", "--threads", "--build-id", tmp_path / "cases.o", "-o"]
    subprocess.run([*link, tmp_path / "plain.so"], check=True)
    run = record("--functions", ".*", *link, tmp_path / "patched.so")
    assert (tmp_path / "patched.so").read_bytes() == (tmp_path / "plain.so").read_bytes()
    assert len(run.counts("name GLOB '*gold::*'")) > 400 and run.calls("main") == 1
    listed = json.loads(lanescope("instrument", "--list", "--json", shutil.which(link[0])).stdout)
    assert sum(function["patched"] for function in listed) > 5000
