"""Stands in for an NVIDIA GPU, with a replay of a real capture or with mocks of its libraries."""

import os
import shutil
import sysconfig

import pytest

from .harness import PYTHON, TESTS
from .tiers import needs

PROGRAMS = TESTS / "cuda/programs"


@pytest.fixture(scope="session")
def replay(record, build):
    """Records a replay of a capture from a GPU."""
    library = build(PROGRAMS / "replay_cupti.c", "-shared", "-fPIC", name="libcupti.so.13")

    def replay(*options, version=13, ending="exit", python=PYTHON, status=0):
        capture = TESTS / f"data/cupti/cuda{version}.jsonl"
        return record(*options, python, PROGRAMS / "replay.py", library, capture, ending, status=status)

    return replay


@pytest.fixture(scope="session")
def nvidia(build, tmp_path_factory):
    """The variables that put the mock in the place of CUPTI, the driver and NVML."""
    needs("CUPTI headers")
    headers = os.environ.get(
        "LANESCOPE_TEST_CUPTI_HEADERS", sysconfig.get_path("purelib") + "/nvidia/cu13/include"
    )
    folder = tmp_path_factory.mktemp("nvidia")
    (folder / "cuda.h").write_text("typedef struct CUctx_st *CUcontext; typedef int CUdevice;\n")
    activities = build(PROGRAMS / "replay_cupti.c", "-c", "-fPIC")
    flags = ["-std=c++20", "-O0", "-shared", "-fPIC", "-isystem", headers, "-isystem", folder, activities]
    library = build(PROGRAMS / "mock_nvidia.cpp", *flags, compiler="c++", name="libcupti.so.13")
    for name in ["libcuda.so.1", "libnvidia-ml.so.1"]:
        shutil.copy(library, folder / name)
    return {"LANESCOPE_CUPTI": str(library), "LD_LIBRARY_PATH": str(folder)}
