"""NCCL, as PyTorch calls it."""

import time
from pathlib import Path

import pytest
from support.gpu import NEEDS_GPU
from support.harness import PYTHON, Job, lanescope, line_of
from support.jobs import kill_job, torchrun

JOB = Path(__file__).resolve().parent / "programs/nccl_job.py"

pytestmark = NEEDS_GPU


@pytest.mark.parametrize("ranks", [1, 2])
def test_each_collective_has_its_communicator_sequence_bytes_and_kernel(record, ranks):
    run = record(*torchrun(ranks, PYTHON), JOB)
    calls = (
        "SELECT kind, bytes, count(*), min(size) FROM collectives WHERE kind != 'create' AND NOT unfinished "
        "GROUP BY 1, 2 ORDER BY 1"
    )
    assert run.rows(calls) == [
        ("allgather", 4000, ranks, ranks),
        ("allreduce", 4000, 10 * ranks, ranks),
        ("bcast", 4000, ranks, ranks),
    ]
    matched = "SELECT count(DISTINCT process) FROM collectives GROUP BY communicator, sequence, kind"
    assert set(run.column(matched)) == {ranks}
    assert run.value("SELECT count(DISTINCT communicator) FROM collectives") == 2
    steps = "FROM collectives WHERE kind = 'allreduce'"
    assert run.column(f"SELECT DISTINCT line {steps}") == [line_of(JOB, "each step")]
    assert run.losses() == []
    if ranks > 1:
        assert run.value(f"SELECT count(*) {steps} AND device_start_ns > start_ns") == 10 * ranks
        straggler = run.why()["straggler"]
        assert (straggler["rank"], straggler["doing"][0]["where"]) == (1, "dawdle")


def test_the_straggler_is_found_in_the_replays_of_a_graph(record):
    explanation = record(*torchrun(2, PYTHON), JOB.with_name("nccl_graph.py")).why()
    assert [rank["collectives"] for rank in explanation["ranks"]] == [12, 12]
    assert explanation["straggler"]["rank"] == 1 and explanation["straggler"]["late_ns"] > 1_500_000_000


def test_the_communicators_of_a_group_each_have_their_own_kernel(record):
    run = record(*torchrun(2, PYTHON), JOB.with_name("nccl_group.py"))
    kernels = (
        "SELECT c.bytes, o.name LIKE '%f16%', count(*) FROM collectives c JOIN device_ops o "
        "ON (o.process, o.start_ns, o.end_ns) = (c.process, device_start_ns, device_end_ns) GROUP BY 1, 2"
    )
    assert (run.rows(kernels), run.losses()) == ([(2000, 1, 10), (4000, 0, 10)], [])


@pytest.mark.parametrize("options", [[], ["--keep=500ms"]])
def test_last_names_the_rank_that_a_kernel_waits_for(tmp_path, options):
    with Job(tmp_path / "run", *options, *torchrun(2, PYTHON), JOB, "hang") as job:
        while "stuck" not in job.read_line():
            assert job.process.poll() is None
        time.sleep(3)
        kill_job(job)
    print(lanescope("last", job.run.path).stdout)
    state = job.run.last()
    (absence,) = state["absences"]
    assert (absence["ranks"], absence["waiting_ranks"], absence["collective"]["kind"]) == (
        [1],
        [0],
        "allreduce",
    )
    assert absence["place"]["line"] == line_of(JOB, "for ever")
    pending = state["groups"][1]["streams"][0]["pending"]
    assert pending["where"].startswith("ncclDevKernel_AllReduce") and pending["line"] == line_of(
        JOB, "the last"
    )
