"""OpenCL on PoCL, with real clients."""

import json
import re
from pathlib import Path

import pytest
from support.edges import waits_by_op
from support.harness import PYTHON, TESTS, line_of
from support.opencl import check_client, check_one_of_each, own_durations

PROGRAMS = TESTS / "opencl/programs"
pytestmark = pytest.mark.timeout(300)


def test_one_of_each_on_queues_with_and_without_profiling(record, cl_work, pocl):
    check_one_of_each(record, [cl_work, "Portable"], pocl)


def test_arguments_and_results(record, cl_work, pocl):
    run = record("--api", "all", "--args", cl_work, "Portable", env=pocl)

    def of(name):
        return [json.loads(text) for text in run.column(f"SELECT args FROM spans WHERE name = '{name}'")]

    (created,), launched = of("clCreateKernel"), of("clEnqueueNDRangeKernel")[0]
    assert (created["kernel_name"], created["result"]) == ("add", launched["kernel"])
    assert (launched["*global_work_size"], launched["*local_work_size"]) == ([4096], [64])
    assert [call["result"] for call in of("clEnqueueCopyBuffer")[:2]] == ["CL_SUCCESS", "CL_INVALID_VALUE"]
    assert [call["properties"] for call in of("clCreateCommandQueue")] == [0, 2]
    assert of("clGetDeviceIDs")[0]["*devices"] == of("clCreateContext")[0]["*devices"]
    assert not {"clRetainEvent", "clGetEventInfo", "clGetKernelInfo"} & set(run.counts())


@pytest.mark.parametrize(("ending", "status"), [("exit", 0), ("kill", 137)])
def test_work_that_never_ends_is_counted(record, cl_work, pocl, ending, status):
    run = record(cl_work, "Portable", ending, env=pocl, status=status)
    assert (run.column("SELECT name FROM device_ops"), run.column("SELECT count FROM losses")) == (
        ["add"],
        [1],
    )


def test_work_in_an_exit_handler_and_a_barrier_with_no_event(record, cl_work, pocl):
    run = record(cl_work, "Portable", "late", env=pocl)
    assert run.column("SELECT bytes FROM device_ops") == [4, 4]
    assert (run.rows("SELECT code, count FROM losses"), run.stderr) == ([("barriers_untimed", 2)], "")


def test_work_that_ends_behind_much_that_is_blocked_survives_a_kill(record, cl_work, pocl):
    run = record(cl_work, "Portable", "blocked", env=pocl, status=137)
    assert (run.column("SELECT bytes FROM device_ops"), run.column("SELECT count FROM losses")) == (
        [4],
        [1100],
    )


def test_a_copy_from_mapped_host_memory_is_not_pageable(record, cl_work, pocl):
    run = record(cl_work, "Portable", "pinned", env=pocl)
    copies = "SELECT name FROM device_ops WHERE bytes < 64 ORDER BY start_ns"
    assert run.column(copies) == ["copy HtoD", "copy DtoH (pageable)"]


def test_clpeak(record, cl_counter, pocl):
    untraced, run = check_client(record, cl_counter, ["clpeak", "--kernel-latency"], pocl)
    assert len(own_durations(run.stderr)) >= 1000
    assert re.sub(r"[\d.]+ us", "", run.stdout) == re.sub(r"[\d.]+ us", "", untraced)


def test_clblast_checks_its_own_results(record, cl_counter, pocl):
    untraced, run = check_client(record, cl_counter, ["clblast_test_xaxpy"], pocl)
    assert run.stdout == untraced
    assert set(re.findall(r"(\d+) test\(s\) failed", run.stdout)) == {"0"}


@pytest.mark.parametrize("loaders", [[], ["both"]])
def test_pyopencl_and_python_lines(record, pocl, loaders):
    program = PROGRAMS / "cl_client.py"
    run = record(PYTHON, program, *loaders, env=pocl)
    result, *durations = map(int, run.stdout.split())
    assert result == 2**20
    assert run.column("SELECT end_ns - start_ns FROM device_ops WHERE name = 'twice'") == durations
    assert run.rows("SELECT kind, file, line, count(*) FROM device_ops GROUP BY 1, 2, 3") == [
        ("copy", str(program), line_of(program, "# the copy"), 1),
        ("kernel", str(program), line_of(program, "# the launch"), 20),
    ]
    assert run.losses() == []


@pytest.mark.parametrize("is_called", [False, True])
def test_a_driver_with_no_loader_is_reported_only_if_it_is_called(record, is_called):
    program = "import ctypes; driver = ctypes.CDLL('libpocl.so.2'); ctypes.CDLL('libOpenCL.so.1')\n"
    run = record(
        PYTHON, "-c", program + is_called * "driver.clGetExtensionFunctionAddress(b'clIcdGetPlatformIDsKHR')"
    )
    assert ["without a libOpenCL" in reason for reason in run.losses()] == [True] * is_called


def test_a_loader_that_takes_no_layers(record, cl_work, pocl, tmp_path):
    """It is ocl-icd, made to look for its layers in another variable."""
    loader = Path("/usr/lib/x86_64-linux-gnu/libOpenCL.so.1").read_bytes()
    (tmp_path / "libOpenCL.so.1").write_bytes(loader.replace(b"OPENCL_LAYERS", b"UNUSED_LAYERS"))
    check_one_of_each(record, [cl_work, "Portable"], {**pocl, "LD_LIBRARY_PATH": str(tmp_path)})


@pytest.mark.parametrize("calls", [0, 2])
def test_an_extension_is_counted_when_it_is_called_and_not_before(record, pocl, calls):
    program = f"""
import ctypes as c
cl, platform = c.CDLL("libOpenCL.so.1"), c.c_void_p()
cl.clGetPlatformIDs(1, c.byref(platform), None)
cl.clGetExtensionFunctionAddressForPlatform.restype = c.CFUNCTYPE(c.c_int, *[c.c_void_p] * 6)
enqueue = cl.clGetExtensionFunctionAddressForPlatform(platform, b"clEnqueueCommandBufferKHR")
print(bool(enqueue), [enqueue(*[None] * 6) < 0 for _ in range({calls})])
"""
    run = record(PYTHON, "-c", program, env=pocl)
    assert run.stdout == f"True {[True] * calls}\n"
    lost = run.rows("SELECT reason LIKE 'calls of clEnqueueCommandBufferKHR%', count FROM losses")
    assert lost == ([(1, calls)] if calls else [])


def test_opencl_and_level_zero_in_one_process(record, pocl, simulator):
    script = "import runpy, sys; [runpy.run_path(path) for path in sys.argv[1:]]"
    clients = [TESTS / "level_zero/programs/ze_client.py", PROGRAMS / "cl_client.py"]
    run = record(PYTHON, "-c", script, *clients, env=simulator.environment(**pocl))
    sql = "SELECT device, count(*) FROM device_ops JOIN spans USING (correlation) GROUP BY 1"
    assert (run.rows(sql), run.losses()) == ([("cl:0", 21), ("ze:0", 2)], [])


def test_wait_lists_tie_kernels_together(record, pocl):
    assert waits_by_op(record(PYTHON, PROGRAMS / "cl_ordering.py", env=pocl)) == [
        ("stream", "produce", "consume"),
        ("stream", "unrelated", "finish"),
        ("sync", "consume", None),
        ("sync", "finish", None),
    ]
