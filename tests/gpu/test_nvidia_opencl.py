"""OpenCL on NVIDIA's driver, behind the system's loader."""

import shutil

import pytest
from support.gpu import NEEDS_GPU, toolkit
from support.opencl import check_client, check_one_of_each, own_durations

pytestmark = NEEDS_GPU


@pytest.fixture
def nvidia(tmp_path):
    (tmp_path / "nvidia.icd").write_text("libnvidia-opencl.so.1\n")
    return {"OCL_ICD_VENDORS": str(tmp_path), "LD_PRELOAD": "/usr/lib/x86_64-linux-gnu/libOpenCL.so.1"}


def test_one_of_each(record, cl_work, nvidia):
    check_one_of_each(record, [cl_work, "NVIDIA"], nvidia, times_barriers=False)


def test_clpeak(record, cl_counter, nvidia):
    assert shutil.which("clpeak"), "clpeak is missing"
    _, run = check_client(record, cl_counter, ["clpeak", "--kernel-latency"], nvidia)
    assert "NVIDIA" in run.value("SELECT name FROM devices")
    assert len(own_durations(run.stderr)) >= 1000


def test_the_toolkits_loader_which_takes_no_layers(record, cl_work, nvidia):
    env = {**nvidia, "LD_PRELOAD": str(toolkit() / "lib64/libOpenCL.so.1")}
    check_one_of_each(record, [cl_work, "NVIDIA"], env, times_barriers=False)
