"""Device ops that native code launched get its file and line."""

import pytest
from support.harness import TESTS, line_of

PROGRAMS = TESTS / "level_zero/programs"
OPS = "SELECT name, file, line, count(*) FROM device_ops GROUP BY 1, 2, 3 ORDER BY 1"


@pytest.mark.parametrize("level", ["-O0", "-O2"])
def test_a_launch_has_the_innermost_line_of_the_users(record, build, simulator, level):
    source, program = (
        PROGRAMS / "ze_lines.c",
        build(PROGRAMS / "ze_lines.c", level, "-g", libraries=["-lze_loader"]),
    )
    run = record(program, env=simulator.environment())
    program.unlink()
    names = ["direct", "first", "inlined", "second", "stubbed"]
    lines = {name: line_of(source, f'"{name}"') for name in names}
    assert run.rows(OPS) == [(name, str(source), lines[name], 3) for name in names]
    calls = "SELECT DISTINCT line FROM spans WHERE name = 'zeCommandListAppendLaunchKernel' ORDER BY 1"
    assert run.column(calls) == sorted(lines.values())
    assert run.losses() == []


def test_without_debug_info_a_launch_has_no_line(record, build, simulator):
    run = record(build(PROGRAMS / "ze_lines.c", libraries=["-lze_loader"]), env=simulator.environment())
    assert {row[1:] for row in run.rows(OPS)} == {(None, None, 3)}
    assert run.losses() == []


@pytest.mark.timeout(300)
def test_opencl_commands_have_their_lines(record, build, pocl):
    source = TESTS / "opencl/programs/cl_work.c"
    run = record(
        "--sample",
        build(TESTS / "opencl/programs/cl_work.c", "-g", libraries=["-lOpenCL"]),
        "Portable",
        env=pocl,
    )
    text = source.read_text().splitlines()
    ops = run.rows("SELECT DISTINCT call, file, line FROM device_ops")
    assert len(ops) > 5
    for call, file, line in ops:
        assert (file, call in text[line - 1]) == (str(source), True)
    assert line_of(source, "clEnqueueWriteBuffer(queue, a, CL_FALSE") in [line for _, _, line in ops]
