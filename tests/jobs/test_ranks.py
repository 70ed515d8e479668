"""Collectives, matched across ranks."""

import pytest
from support.harness import PUBLIC_TRACES, PYTHON, TESTS, Run, lanescope, needs_public_traces
from support.kineto import Trace

PROGRAMS = TESTS / "jobs/programs"
NCCL = "ncclDevKernel_AllReduce_Sum_f32_RING_LL(ncclDevKernelArgsStorage<4096ul>)"


def job(folder, traces):
    for number, trace in enumerate(traces):
        trace.write(folder / f"rank{number}.json")
    return Run(folder).why()


def columns(explanation, *keys):
    return [tuple(rank[key] for key in keys) for rank in explanation["ranks"]]


def stepping(rank, steps, arrival, **args):
    """Each step of 10 ms ends with a collective, at 9 ms."""
    trace = Trace(rank)
    for start in (10_000 * step for step in steps):
        trace.kernel(start + 10, start + 1000).kernel(
            start + arrival, start + 9000, name=NCCL, stream=20, **args
        )
    return trace


@needs_public_traces
def test_rank_3_keeps_the_others_waiting():
    path = PUBLIC_TRACES / "four-ranks-collectives.json.gz"
    explanation = Run(path).why()
    assert columns(explanation, "rank", "collectives", "arrived_last") == [
        (0, 21, 0),
        (1, 21, 0),
        (2, 21, 0),
        (3, 21, 21),
    ]
    assert [round(rank["wait_ns"] / 1e6, 1) for rank in explanation["ranks"]] == [61.0, 43.5, 46.4, 0]
    assert "Rank 3 arrived last in 21 of 21 collectives" in lanescope("why", path).stdout


def test_a_real_gloo_job_names_the_rank_that_sleeps_and_its_function():
    explanation = Run(TESTS / "data/gloo").why()
    assert columns(explanation, "rank", "arrived_last") == [(0, 0), (1, 5), (2, 0)]
    straggler = explanation["straggler"]
    assert (straggler["rank"], straggler["doing"][0]["where"]) == (1, "augment")
    assert [device["causes"][0]["cause"] for device in explanation["devices"]] == [
        "waiting for rank",
        "host busy",
        "waiting for rank",
    ]


def test_waiting_is_split_from_transfer_and_the_stragglers_time_is_explained(tmp_path):
    late = stepping(1, range(3), 8000)
    for start in range(0, 30_000, 10_000):
        late.kernel(start + 1000, start + 4000, name="extra").marker("load batch", start + 4000, start + 8000)
    explanation = job(tmp_path, [stepping(0, range(3), 2000), late])
    assert columns(explanation, "arrived_last", "wait_ns", "transfer_ns", "caused_wait_ns") == [
        (0, 18_000_000, 3_000_000, 0),
        (3, 0, 3_000_000, 18_000_000),
    ]
    assert [(it["activity"], it["where"], it["time_ns"]) for it in explanation["straggler"]["doing"]] == [
        ("data loading", "load batch", 12_000_000),
        ("device work", "extra", 6_000_000),
    ]
    assert explanation["notes"] == []


def test_a_wait_in_two_collectives_at_once_counts_once(tmp_path):
    """gloo has two worker threads, on which DDP's buckets overlap."""
    early = Trace(0).marker("gloo:all_reduce", 1000, 9500, tid=8).marker("gloo:all_reduce", 2000, 9900, tid=9)
    late = Trace(1).marker("gloo:all_reduce", 9000, 9500, tid=8).marker("gloo:all_reduce", 9100, 9900, tid=9)
    explanation = job(tmp_path, [early, late])
    assert columns(explanation, "wait_ns", "transfer_ns", "caused_wait_ns") == [
        (8_100_000, 800_000, 0),
        (0, 900_000, 8_100_000),
    ]
    assert explanation["straggler"]["late_ns"] == 8_100_000


def test_communication_is_hidden_only_while_another_kernel_runs(tmp_path):
    (device,) = job(tmp_path, [stepping(0, range(2), 600)])["devices"]
    assert (device["communication_ns"], device["unhidden_communication_ns"]) == (16_800_000, 16_000_000)


def test_traces_that_cover_other_steps_are_matched_where_they_overlap(tmp_path):
    explanation = job(tmp_path, [stepping(0, range(8), 2000), stepping(1, range(3, 6), 3000)])
    assert columns(explanation, "collectives", "wait_ns") == [(3, 3_000_000), (3, 0)]
    assert explanation["notes"] == ["5 ops of collectives have no match on the other ranks"]


def test_each_group_is_matched_by_itself(tmp_path):
    groups = [{"Process Group Name": name, "Collective name": "allreduce"} for name in "aabb"]
    arrivals = [2000, 3000, 8000, 5000]
    explanation = job(tmp_path, [stepping(rank, [0], arrivals[rank], **groups[rank]) for rank in range(4)])
    assert columns(explanation, "wait_ns") == [(1_000_000,), (0,), (0,), (3_000_000,)]


@pytest.mark.parametrize(
    ("second", "note"),
    [(stepping(1, range(50, 53), 2000), "clocks"), (stepping(0, range(3), 3000), "numbered in order")],
)
def test_what_is_in_doubt_is_said(tmp_path, second, note):
    (said,) = job(tmp_path, [stepping(0, range(3), 2000), second])["notes"]
    assert note in said


def test_a_profilers_cycles_are_one_rank(tmp_path):
    cycles = [
        stepping(rank, steps, 2000 + 1000 * rank) for rank in range(2) for steps in [range(3), range(7, 9)]
    ]
    explanation = job(tmp_path, cycles)
    assert columns(explanation, "rank", "collectives", "wait_ns") == [(0, 5, 5_000_000), (1, 5, 0)]
    assert sum(it["time_ns"] for it in explanation["straggler"]["doing"]) == 5_000_000


def test_a_guess_at_the_groups_is_noted(tmp_path):
    (note,) = job(tmp_path, [stepping(rank, range(3), 2000) for rank in range(3)])["notes"]
    assert "does not name the groups" in note


@pytest.mark.parametrize("mpi", ["openmpi"], indirect=True)
def test_a_pause_on_one_rank_pairs_nothing_wrongly(record, mpi):
    explanation = record("--mpi", *mpi.run(2), PYTHON, PROGRAMS / "mpi_paused.py", env=mpi.env).why()
    assert columns(explanation, "messages", "message_wait_ns") == [(0, 0), (0, 0)]
    assert explanation["notes"] == ["17 sends and receives have no match"]
    assert explanation["straggler"]["rank"] == 1 and explanation["ranks"][0]["wait_ns"] > 200_000_000
