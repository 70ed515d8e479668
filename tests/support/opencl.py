"""Checks that hold on any OpenCL runtime."""

import re
import subprocess
from collections import Counter
from pathlib import Path

import pytest

from .harness import TESTS, environment
from .tiers import needs

PROGRAMS = TESTS / "opencl/programs"
ONE_QUEUE = [
    ("copy HtoD (pageable)", 16384, None, None),
    ("add", None, 64, 64),
    ("add", None, 4096, None),
    ("barrier", None, None, None),
    ("fill", 16384, None, None),
    ("copy DtoD", 64, None, None),
    ("copy DtoH (pageable)", 128, None, None),
]


def own_durations(stderr):
    return [int(ns) for ns in re.findall(r"^duration (\d+)", stderr, re.M)]


def check_one_of_each(record, command, env, times_barriers=True):
    untraced = subprocess.run(command, env=environment(**env), capture_output=True, text=True, check=True)
    run = record(*command, env=env)
    assert run.stdout == untraced.stdout
    assert run.stdout.count("values 2 7, profiling -7") == 3
    ops = run.objects("SELECT * FROM device_ops ORDER BY correlation")
    expected = [op for op in ONE_QUEUE if times_barriers or op[0] != "barrier"]
    found = [(op["name"], op["bytes"], op["grid_x"], op["block_x"]) for op in ops]
    assert found == expected * 4, found
    profiled = [ops[3 * len(expected)], ops[3 * len(expected) + 1], ops[-2]]
    assert [op["end_ns"] - op["start_ns"] for op in profiled] == own_durations(run.stderr)
    ended_ns = int(re.search(r"ended (\d+)", run.stderr)[1])
    for op in ops:
        assert (
            op["launch_ns"] <= op["append_ns"] <= op["submit_ns"] <= op["start_ns"] <= op["end_ns"] < ended_ns
        )
    lost = run.rows("SELECT reason LIKE '%no sound times%', count FROM losses")
    assert lost == ([] if times_barriers else [(1, 4)]), lost


def check_client(record, counter, command, env):
    """Returns the untraced and the traced output."""
    untraced = subprocess.run(command, env=environment(**env), capture_output=True, text=True, check=True)
    run = record(*command, env={**env, "LD_PRELOAD": f"{counter} {env.get('LD_PRELOAD', '')}".strip()})
    ours = run.column("SELECT end_ns - start_ns FROM device_ops WHERE kind = 'kernel'")
    assert len(ours) == run.stderr.count("launch\n") > 0
    assert Counter(own_durations(run.stderr)) <= Counter(ours)
    assert run.losses() == []
    print(f"{len(ours)} kernels, {len(own_durations(run.stderr))} of them profiled by the program")
    return untraced.stdout, run


@pytest.fixture(scope="session")
def cl_work(build):
    needs("OpenCL")
    return build(PROGRAMS / "cl_work.c", libraries=["-lOpenCL"])


@pytest.fixture(scope="session")
def cl_counter(build):
    return build(PROGRAMS / "cl_counter.c", "-shared", "-fPIC")


@pytest.fixture(scope="session")
def pocl(tmp_path_factory):
    needs("OpenCL")
    vendors = tmp_path_factory.mktemp("vendors")
    (vendors / "pocl.icd").write_text(Path("/etc/OpenCL/vendors/pocl.icd").read_text())
    return {"OCL_ICD_VENDORS": str(vendors), "POCL_CACHE_DIR": str(tmp_path_factory.mktemp("cache"))}
