"""`lanescope.zet`, through both real loaders into the simulator. The scenes are in programs/zet."""

import functools
import json
import re
import subprocess

import pytest
from support.harness import PYTHON, ROOT, TESTS, environment, interpreter
from support.level_zero import LOADERS, Simulator

PROGRAMS = TESTS / "level_zero/programs"
# The minor version of the API that each loader has.
API_OF = {"1.8": 4, "1.33": 17}


def output_of(python, *arguments, **env):
    done = subprocess.run([python, *arguments], capture_output=True, text=True, env=environment(**env))
    assert done.returncode == 0, done.stderr
    return done.stdout


SCENES = json.loads(output_of(PYTHON, PROGRAMS / "zet"))


@pytest.fixture(scope="module")
def play(build, tmp_path_factory):
    """Plays a scene, which makes its own checks, and gives the functions that succeeded in it."""
    kernels = build(PROGRAMS / "zet/kernels.c", "-g", "-c", name="kernels.o")
    (size,) = re.findall(r"(\w+) T work", subprocess.check_output(["nm", "-S", kernels], text=True))

    @functools.cache
    def play(name, loader):
        scene, simulator = SCENES[name], Simulator(loader, tmp_path_factory.mktemp("scene"))
        env = simulator.environment(scene["settings"], **scene["env"])
        python = interpreter("3.9" if loader == "1.8" else "3.14")
        return output_of(
            python, PROGRAMS / "zet", name, KERNELS=kernels, WORK_BYTES=str(int(size, 16)), **env
        ).split()

    return play


@pytest.mark.parametrize(
    ("name", "loader"),
    [(name, it) for name in SCENES for it in LOADERS if SCENES[name]["since"] <= API_OF[it]],
)
def test_scene(play, name, loader):
    assert play(name, loader)


def test_every_function_succeeds_in_some_scene(play):
    tables = (ROOT / "crates/level-zero/src/generated/each_table.rs").read_text()
    functions = set(re.findall(r"\d+ (zet\w+)\(", tables))
    assert len(functions) == 69
    assert functions - {function for name in SCENES for function in play(name, "1.33")} == set()


@pytest.mark.parametrize(
    ("loader", "version", "fix"),
    [("1.8", "", "newer Level Zero loader"), ("1.33", "0x1000C", "later version")],
)
def test_a_function_that_is_too_new_is_an_error(python_of_each_hook, loader, version, fix):
    program = f"""
from lanescope import zet
ddi = zet.ZET_DDI({version})
assert ddi.has("zetMetricGet") and not ddi.has("zetDeviceEnableMetricsExp")
try:
    ddi.zetDeviceEnableMetricsExp(None)
except zet.MissingFunctionError as error:
    print(error)
"""
    message = output_of(python_of_each_hook, "-c", program, LD_LIBRARY_PATH=LOADERS[loader])
    assert "zetDeviceEnableMetricsExp came with Level Zero 1.13" in message and fix in message


def test_a_missing_loader_is_an_error_with_a_fix():
    with pytest.raises(
        AssertionError, match=r"cannot load the Level Zero loader: absent.so.*\n +fix: install"
    ):
        output_of(PYTHON, "-c", "from lanescope.zet import *; ZET_DDI(library='absent.so')")


def test_it_loads_only_on_request_and_on_every_python(python):
    program = """
import sys, lanescope
assert "lanescope.zet" not in sys.modules
from lanescope.zet import *
print(ze_result_t(1), ze_result_t(12345), zet_profile_flags_t(3), zet_api_tracing_exp_version_v._1_0.value)
"""
    assert output_of(python, "-Werror", "-c", program) == "ze_result_v.NOT_READY 0x3039 0x3 65536\n"


def test_a_type_checker_takes_right_use_and_finds_wrong_use(tmp_path):
    (tmp_path / "tool.py").write_text("""
from ctypes import byref, c_uint32
from lanescope import zet
ddi, count, group = zet.ZET_DDI(zet.ze_api_version_v.CURRENT), c_uint32(), zet.zet_metric_group_handle_t()
properties = zet.zet_metric_group_properties_t()
properties.stype = zet.zet_structure_type_v.METRIC_GROUP_PROPERTIES
assert ddi.zetMetricGroupGetProperties(group, byref(properties)) == zet.ze_result_v.SUCCESS
ddi.zetMetricGet(group, count, (zet.zet_metric_handle_t * properties.metricCount)())
ddi.zetMetricStreamerClose(group)
name: str = properties.name
""")
    command = [PYTHON, "-m", "mypy", "--strict", "tool.py"]
    found = subprocess.run(command, cwd=tmp_path, env=environment(), capture_output=True, text=True).stdout
    assert re.findall(r"^(.*): error", found, re.M) == ["tool.py:9", "tool.py:10"], found


def test_the_example_in_the_manual_lists_the_groups(simulator):
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/zet.md").read_text(), re.S)
    printed = output_of(PYTHON, "-c", example, **simulator.environment(ZET_ENABLE_METRICS="1"))
    assert "EuStallSampling 10" in printed.splitlines()
