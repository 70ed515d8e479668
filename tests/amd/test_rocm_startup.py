"""Starting rocprofiler-sdk must not change what the program, or its other tools, do."""

import shutil
import subprocess

import pytest
from support.harness import PYTHON, TESTS, environment

PROGRAMS = TESTS / "amd/programs"
PRELUDE = """
import ctypes, sys
def load(path): return ctypes.CDLL(path, ctypes.RTLD_GLOBAL)
hip = load(sys.argv[1] + "/libamdhip64.so")
def launch(): hip.mock_call(b"hipLaunchKernel", 1)
"""
PROFILER_STARTED, HSA_TOOL_STARTED = "the profiler has started\n", "the HSA tool has started\n"


@pytest.fixture(scope="module")
def profiler(build, mock_rocm):
    sdk = [f"-L{mock_rocm[True]}", f"-Wl,-rpath,{mock_rocm[True]}", "-lrocprofiler-sdk"]
    return build(PROGRAMS / "rocm_tools.c", "-shared", "-fPIC", name="libprofiler.so", libraries=sdk)


@pytest.fixture(scope="module")
def hsa_tool(build):
    return build(PROGRAMS / "rocm_tools.c", "-shared", "-fPIC", "-DHSA_TOOL", name="libhsa_tool.so")


@pytest.fixture
def rocm(mock_rocm, tmp_path):
    """A copy of the mocks, to be changed."""
    return shutil.copytree(mock_rocm[True], tmp_path / "rocm")


@pytest.fixture
def unharmed(record):
    """Records a program that launches one kernel. Returns its output, and whether the SDK was used."""

    def unharmed(folder, program, **variables):
        command = [PYTHON, "-c", PRELUDE + program, folder]
        run = record(*command, env=variables)
        assert run.stdout == subprocess.check_output(command, env=environment(**variables), text=True)
        assert (run.stderr, run.losses()) == ("", [])
        (has_shape,) = run.column("SELECT grid_x IS NOT NULL FROM device_ops")
        return run.stdout, bool(has_shape)

    return unharmed


@pytest.mark.parametrize("damage", ["cut", "lacks a library", "lacks a function", "is another library"])
def test_an_sdk_that_cannot_be_loaded_leaves_the_work_to_the_callback(unharmed, rocm, hsa_tool, damage):
    sdk = rocm / "librocprofiler-sdk.so"
    whole = sdk.read_bytes()
    damaged = {
        "cut": whole[:100],
        "lacks a library": whole.replace(b"libstdc++.so.6", b"libabsent.so.6"),
        "lacks a function": whole.replace(b"madvise", b"missing"),
        "is another library": hsa_tool.read_bytes(),
    }
    sdk.write_bytes(damaged[damage])
    assert unharmed(rocm, "launch()") == ("", False)


@pytest.mark.parametrize(("version", "is_used"), [("0.6.0", False), ("1.2.1", True), ("2.0.0", False)])
def test_only_an_sdk_of_version_1_is_loaded(record, rocm, version, is_used):
    (rocm / "librocprofiler-sdk.so").rename(rocm / f"librocprofiler-sdk.so.{version}")
    (rocm / "librocprofiler-sdk.so").symlink_to(f"librocprofiler-sdk.so.{version}")
    run = record(PYTHON, "-c", PRELUDE + "launch(); print(open('/proc/self/maps').read())", rocm)
    assert ("librocprofiler-sdk" in run.stdout, run.value("SELECT count(*) FROM device_ops")) == (is_used, 1)


def test_an_sdk_under_its_versioned_name_alone_is_used(unharmed, rocm):
    (rocm / "librocprofiler-sdk.so").rename(rocm / "librocprofiler-sdk.so.1")
    assert unharmed(rocm, "launch()") == ("", True)


def test_a_profiler_that_is_loaded_after_other_hip_code_is_started(unharmed, mock_rocm, profiler):
    assert unharmed(mock_rocm[True], f"load('{profiler}'); launch()") == (PROFILER_STARTED, True)


def test_a_profiler_that_is_loaded_after_the_first_kernel_is_started(unharmed, mock_rocm, profiler):
    program = f"launch(); load('{profiler}')"
    assert unharmed(mock_rocm[True], program, MOCK_SDK_TAKES_LATE_TOOLS="1") == (PROFILER_STARTED, True)


def test_a_profiler_that_an_older_sdk_turns_away_is_named(record, mock_rocm, profiler):
    run = record(PYTHON, "-c", PRELUDE + f"launch(); load('{profiler}')", mock_rocm[True])
    assert run.column("SELECT code FROM losses") == ["other_tool_refused"]


def test_the_callback_goes_on_if_the_sdk_starts_too_late_to_see_the_runtime(unharmed, mock_rocm, profiler):
    program = f"hip.mock_call(b'hipGetDevice', 0); load('{profiler}'); launch()"
    assert unharmed(mock_rocm[False], program) == (PROFILER_STARTED, False)


def test_an_hsa_tool_that_is_named_in_the_environment_is_started(unharmed, mock_rocm, hsa_tool):
    assert unharmed(mock_rocm[True], "launch()", HSA_TOOLS_LIB=str(hsa_tool)) == (HSA_TOOL_STARTED, False)


@pytest.mark.parametrize("sdk_is_first", [False, True])
def test_an_hsa_tool_that_the_program_loads_is_started(unharmed, mock_rocm, hsa_tool, sdk_is_first):
    program = sdk_is_first * "hip.mock_call(b'hipRuntimeGetVersion', 0); " + f"load('{hsa_tool}'); launch()"
    assert unharmed(mock_rocm[True], program) == (HSA_TOOL_STARTED, sdk_is_first)
