"""Intel's real Level Zero driver, which runs with no GPU but executes nothing and has no clock."""

import json
import subprocess

import pytest
from support.harness import PYTHON, ROOT, TESTS, environment, line_of
from support.level_zero import LOADERS

PROGRAMS = TESTS / "level_zero/programs"
NO_GPU = {"NEOReadDebugKeys": "1", "SetCommandStreamReceiver": "1", "ProductFamilyOverride": "tgllp"}
NO_CLOCK = "device ops were not timed: the driver cannot read the device's clock"


def compile_gemm(folder):
    options = ["-spv_only", "-output_no_suffix", "-device", "tgllp", "-q"]
    subprocess.run(["ocloc", "-file", ROOT / "examples/gemm/gemm.cl", *options], cwd=folder, check=True)


@pytest.fixture
def traced(record, tmp_path):
    def traced(loader, *command):
        env = {**NO_GPU, "LD_LIBRARY_PATH": LOADERS[loader], "ONEAPI_DEVICE_SELECTOR": "level_zero:*"}
        untraced = subprocess.check_output(command, env=environment(**env), cwd=tmp_path, text=True)
        run = record("--api", "all", "--args", *command, env=env, cwd=tmp_path)
        assert run.stdout == untraced
        return run

    return traced


@pytest.mark.parametrize("loader", LOADERS)
def test_a_c_program(traced, ze_programs, tmp_path, loader):
    compile_gemm(tmp_path)
    run = traced(loader, ze_programs["gemm"], "gemm.spv")
    # Loader 1.8 makes a zeInit of its own, to try the driver.
    assert sum(run.counts("name != 'zeInit'").values()) == 38
    assert run.column("SELECT DISTINCT args ->> 'result' FROM spans") == ["ZE_RESULT_SUCCESS"]
    assert run.rows("SELECT reason, count FROM losses") == [(NO_CLOCK, 24)]


def test_dpctl(traced):
    program = PROGRAMS / "sycl_client.py"
    run = traced("1.33", PYTHON, program)
    fill = "SELECT line, args ->> 'size' FROM spans WHERE name = 'zeCommandListAppendMemoryFill'"
    assert run.rows(fill) == [(line_of(program, "# the fill"), 4096)]
    properties = json.loads(run.value("SELECT args FROM spans WHERE name = 'zeDeviceGetProperties' LIMIT 1"))
    assert properties["*pDeviceProperties"]["name"].startswith("Intel")
    assert run.rows("SELECT reason, count FROM losses") == [(NO_CLOCK, 3)]


@pytest.mark.parametrize("loader", LOADERS)
def test_asking_for_metrics_does_not_break_the_program(record, ze_programs, tmp_path, loader):
    """Under ZET_ENABLE_METRICS=1 this driver would fail to start."""
    compile_gemm(tmp_path)
    env = {**NO_GPU, "LD_LIBRARY_PATH": LOADERS[loader]}
    options = ["--metrics", "ComputeBasic", "--device-faults"]
    run = record(*options, ze_programs["gemm"], "gemm.spv", env=env, cwd=tmp_path)
    assert "metrics were not recorded on ze:0" in run.stderr
    assert "faults were not recorded on ze:0" in run.stderr
    assert run.counts("name = 'zeModuleCreate'") == {"zeModuleCreate": 1}
