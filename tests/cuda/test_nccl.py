"""NCCL with no GPU: against mock_nccl.c, and on a run from a real one."""

import shutil

import pytest
from support.harness import PYTHON, TESTS, Run, line_of

PROGRAMS = TESTS / "cuda/programs"
CLIENT = PROGRAMS / "nccl_client.py"


@pytest.fixture(scope="module")
def library(build):
    return build(PROGRAMS / "mock_nccl.c", "-std=c2x", "-shared", "-fPIC", name="libnccl.so.2")


def test_each_call_has_its_communicator_sequence_bytes_and_kernel(record, library, nvidia):
    run = record(PYTHON, CLIENT, library, 0, env=nvidia)
    columns = "kind, sequence, member, size, peer, bytes, device_start_ns > start_ns, unfinished"
    assert run.rows(f"SELECT {columns} FROM collectives ORDER BY start_ns") == [
        ("create", 0, 1, 4, None, None, None, 0),
        ("allreduce", 1, 1, 4, None, 400, 1, 0),
        ("bcast", 2, 1, 4, 3, 20, 1, 0),
        ("create", 3, 1, 4, None, None, None, 0),
        ("reduce_scatter", 1, 0, 2, None, 40, 1, 0),
        ("send", None, 0, 2, 1, 8, 1, 0),
        ("allreduce", 1, None, None, None, 4, None, 1),
    ]
    assert run.value("SELECT count(DISTINCT communicator) FROM collectives") == 3
    assert run.value("SELECT line FROM collectives WHERE kind = 'bcast'") == line_of(CLIENT, "ncclBcast")
    assert (run.calls("ncclBcast"), run.calls("ncclBroadcast"), run.calls("ncclGroupEnd")) == (1, 0, 1)
    assert (run.stdout, run.losses()) == ("4\n", [])


def test_with_several_gpus_in_one_thread_each_rank_has_its_own_kernels(record, library, nvidia):
    run = record(PYTHON, PROGRAMS / "nccl_groups.py", library, env=nvidia)
    kernels = run.rows("SELECT device, start_ns, end_ns FROM device_ops ORDER BY start_ns")
    assert [device for device, _, _ in kernels] == list("01" + "011" + "011" + "0")
    (first_group, second_group, third_group) = kernels[:2], kernels[2:5], kernels[5:8]
    both_of_the_third = ("1", third_group[1][1], third_group[2][2])
    columns = "bytes, member, device, device_start_ns, device_end_ns"
    assert run.rows(f"SELECT {columns} FROM collectives WHERE kind != 'create' ORDER BY start_ns") == [
        (4, 0, *first_group[1]),
        (4, 1, *first_group[0]),
        (8, 0, *second_group[2]),
        (8, 0, *second_group[1]),
        (8, 1, *second_group[0]),
        *[(12, 0, *both_of_the_third)] * 3,
        (12, 1, *third_group[0]),
        (100, 1, *kernels[8]),
    ]
    assert run.value("SELECT kind FROM collectives WHERE bytes = 100") == "alltoallv"
    assert run.losses() == []


@pytest.mark.parametrize("is_used", [False, True])
def test_a_second_library_is_reported_only_if_it_moves_data(record, library, nvidia, tmp_path, is_used):
    second = shutil.copy(library, tmp_path / "libnccl.so.3")
    program = (
        f"import ctypes as c; c.CDLL('{nvidia['LANESCOPE_CUPTI']}', c.RTLD_GLOBAL); c.CDLL('{library}')\n"
    )
    program += f"nccl = c.CDLL('{second}'); print({is_used} and nccl.ncclAllReduce(*[None] * 7))"
    run = record(PYTHON, "-c", program, env=nvidia)
    assert run.stdout == ("4\n" if is_used else "False\n")
    assert ["second NCCL" in reason for reason in run.losses()] == [True] * is_used


def test_a_scatter_with_a_configuration_and_a_shrink_in_any_order(record, library, nvidia):
    runs = [record(PYTHON, CLIENT, library, 0, *gone, env=nvidia) for gone in [(0, 3), (3, 0)]]
    assert runs[0].value("SELECT bytes FROM collectives WHERE kind = 'scatter'") == 4 * 3 * 4
    shrunk = "SELECT communicator FROM collectives WHERE kind = 'create' ORDER BY start_ns DESC LIMIT 1"
    assert runs[0].value(shrunk) == runs[1].value(shrunk)


def test_the_last_of_each_communicator_outlasts_the_window(record, library, nvidia):
    run = record("--keep=500ms", PYTHON, CLIENT, library, 2, env=nvidia)
    assert run.rows("SELECT kind, sequence, unfinished FROM collectives ORDER BY start_ns") == [
        ("create", 3, 0),
        ("reduce_scatter", 1, 0),
        ("allreduce", 1, 1),
    ]


def test_a_hang_of_two_ranks_on_an_h200():
    """Of gpu/programs/nccl_job.py under --keep, long after the window has passed the collective."""
    state, job = Run(TESTS / "data/runs/v1-nccl").last(), TESTS / "gpu/programs/nccl_job.py"
    (absence,) = state["absences"]
    assert (absence["ranks"], absence["waiting_ranks"], absence["collective"]["bytes"]) == ([1], [0], 4000)
    assert absence["place"]["line"] == line_of(job, "for ever")
    pending = state["groups"][1]["streams"][0]["pending"]
    assert pending["where"].startswith("ncclDevKernel_AllReduce") and pending["line"] == line_of(
        job, "the last"
    )
