"""ROCTx: AMD's own library, ours under both its names, and the Python package."""

import subprocess

import pytest
from support.harness import LANESCOPE, PYTHON, ROOT, TESTS, environment, line_of
from support.tiers import needs

PROGRAMS = TESTS / "compat/programs"
DEBIAN = ROOT / ".tools/roctx/usr/lib/x86_64-linux-gnu"
RETURNED = "0 1 1 2 0 0 1 0 -1 4.1\n"
MARKERS = "SELECT name, depth, detached, start_ns = end_ns FROM spans WHERE kind = 'marker' ORDER BY start_ns"


def untraced(*command, **env):
    done = subprocess.run(command, capture_output=True, text=True, env=environment(**env))
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


@pytest.mark.parametrize(
    ("linked_to", "runs_with"),
    [
        ("debian", "debian"),
        ("debian", "ours"),
        ("libroctx64.so", "ours"),
        ("librocprofiler-sdk-roctx.so", "ours"),
    ],
)
def test_a_linked_program_gets_the_same_values_and_is_recorded(record, build, compat, linked_to, runs_with):
    if "debian" in (linked_to, runs_with):
        needs("ROCTx of AMD")
    library = DEBIAN / "libroctx64.so.4" if linked_to == "debian" else compat / "lib" / linked_to
    program = build(PROGRAMS / "roctx_client.c", f"-I{compat}/include", libraries=[library])
    env = {"LD_LIBRARY_PATH": str(DEBIAN if runs_with == "debian" else compat / "lib")}
    run = record(program, env=env)
    assert run.stdout == untraced(program, **env) == RETURNED
    assert run.rows(MARKERS) == [
        ("outer", 0, 0, 0),
        ("inner", 1, 0, 0),
        ("mark", 2, 0, 1),
        ("first", 0, 1, 0),
        ("second", 0, 1, 0),
        ("worker", 0, 0, 0),
    ]
    assert (run.value("SELECT sum(unfinished) FROM spans"), run.losses()) == (
        0,
        ["ROCTx pops had no range to end"],
    )


def test_a_program_that_opens_amds_library_is_recorded_with_its_lines(record):
    needs("ROCTx of AMD")
    program = f"import ctypes\nlib = ctypes.CDLL('{DEBIAN}/libroctx64.so.4')\nlib.roctxMarkA(b'a')"
    assert record(PYTHON, "-c", program).rows("SELECT name, line FROM spans WHERE kind = 'marker'") == [
        ("a", 3)
    ]


def test_bad_calls_return_what_they_should_and_are_counted(record, compat):
    program = f"""import ctypes
lib = ctypes.CDLL('{compat}/lib/librocprofiler-sdk-roctx.so')
lib.roctxRangeStop(ctypes.c_uint64(77)), lib.roctxMarkA(None), lib.roctxMarkA(b'x' * 10**7)
print(lib.roctxRangePop(), lib.roctxRangePushA(None), lib.roctxRangePop(), lib.roctxGetThreadId(None))"""
    run = record(PYTHON, "-c", program)
    assert run.stdout == untraced(PYTHON, "-c", program) == "-1 0 0 0\n"
    assert run.column("SELECT length(name) FROM spans WHERE kind = 'marker'") == [0, 65536, 0]
    assert dict(run.rows("SELECT reason, count FROM losses")) == {
        "ROCTx messages were null, and are recorded as empty": 2,
        "ROCTx pops had no range to end": 1,
        "ROCTx stops named no open range": 1,
        "names were cut for their length": 1,
    }


def test_the_python_package_with_a_recording_and_with_none(record, compat, python):
    program, env = PROGRAMS / "roctx_api.py", {"PYTHONPATH": str(compat / "python")}
    untraced(python, program, **env)
    run = record(python, program, env=env)
    assert [row[0] for row in run.rows(MARKERS)] == [
        "mark",
        "a",
        "b",
        "started",
        "failing",
        "with",
        "window 0",
        "last",
    ]
    assert run.rows("SELECT file, line FROM spans WHERE name = 'with'") == [
        (str(program), line_of(program, '"with"'))
    ]
    assert run.counts("file LIKE '%/roctx/%'") == {}
    assert (run.column("SELECT name FROM threads"), run.losses()) == (["named"], [])


def test_the_package_can_be_imported_only_by_those_who_ask(record, tmp_path):
    assert "No module named 'roctx'" in record(PYTHON, "-c", "import roctx", status=1).stderr
    script = f"""eval "$({LANESCOPE} compat '{tmp_path}/a b')"
        {PYTHON} -c 'import roctx' &&
        cc {PROGRAMS}/roctx_client.c -lroctx64 -o {tmp_path}/client && {tmp_path}/client"""
    assert untraced("sh", "-c", script) == RETURNED


def test_short_and_long_forms_of_a_range_mix(record, build, compat):
    program = build(
        PROGRAMS / "roctx_mixed.c", f"-I{compat}/include", libraries=[compat / "lib/libroctx64.so"]
    )
    run = record(program, env={"LD_LIBRARY_PATH": str(compat / "lib")}, status=137)
    kinds = "SELECT process, rtrim(name, ' 0123456789'), depth, unfinished, reentered, count(*) FROM spans"
    assert run.rows(f"{kinds} GROUP BY 1, 2, 3, 4, 5") == [
        (0, "inner", 3, 0, 0, 5000),
        (0, "outer", 0, 1, 0, 1),
        (0, "outer", 1, 1, 1, 1),
        (0, "region", 1, 0, 0, 1),
        (0, "step", 2, 0, 0, 5000),
        (1, "inner", 0, 0, 0, 1),
    ]
    assert run.value("SELECT count(DISTINCT name) FROM spans") == 5003
    assert (run.column("SELECT exit FROM processes"), run.losses()) == ([137, 0], [])
