"""A bound on memory never changes an answer. Each case passes one, and what matters comes after that."""

import collections

import pytest
from support.harness import TESTS, Job, Run, lanescope, wait_until
from support.jobs import kill_job
from support.kineto import Trace
from support.viewer import Viewer

PROGRAMS = TESTS / "analysis/programs"
FLOOD = 230_000
AFTER_FLOOD = 20 * FLOOD


def flames_of(run, cache):
    """Maps each call path to its total and its self time."""
    viewer = Viewer(run.path, "--no-open", cache=cache)
    try:
        flames = viewer.ask("flames")
    finally:
        viewer.stop()
    paths, totals, own = [], collections.Counter(), collections.Counter()
    for caller, label, total_ns, _ in flames["calls"]:
        above = paths[caller] if caller >= 0 else ()
        paths.append((*above, flames["labels"][str(label)]["name"]))
        totals[paths[-1]] += total_ns
        own[paths[-1]] += total_ns
        own[above] -= total_ns
    return {path: (totals[path], own[path]) for path in paths}


@pytest.fixture(scope="module")
def flooded(tmp_path_factory):
    """`warm up` holds more distinct markers than any table of names. The real work follows it."""
    trace = Trace().marker("warm up", 0, AFTER_FLOOD)
    for number in range(FLOOD):
        trace.marker(f"request {number:012}", 20 * number + 1, 20 * number + 13)
    for start in range(AFTER_FLOOD, AFTER_FLOOD + 10**7, 10**6):
        trace.marker("solve", start, start + 10**6).marker("smooth", start + 1, start + 900_001)
    return trace.write(tmp_path_factory.mktemp("flooded") / "trace.json")


def test_report_keeps_the_largest_names_and_sums_the_rest(flooded):
    markers = flooded.report()["markers"]
    assert [(row["name"], row["count"], row["total_ns"]) for row in markers[:2]] == [
        ("solve", 10, 10**10),
        ("smooth", 10, 9 * 10**9),
    ]
    assert sum(row["count"] for row in markers) == FLOOD + 21 > len(markers)


def test_why_names_a_place_that_came_after_many_others(flooded):
    (host,) = flooded.why()["hosts"]
    first = host["causes"][0]["places"][0]
    assert (first["where"], first["idle_ns"]) == ("smooth", 9 * 10**9)


def test_the_flame_graph_keeps_the_largest_paths_with_true_self_times(flooded, tmp_path):
    flames = flames_of(flooded, tmp_path)
    assert flames["solve",] == (10**10, 10**9)
    assert flames["solve", "smooth"] == (9 * 10**9, 9 * 10**9)
    assert flames["warm up",] == (20_000 * FLOOD, 8_000 * FLOOD)
    assert ("warm up", "(smaller calls)") in flames


def test_the_flame_graph_has_threads_that_share_lanes(tmp_path):
    trace = Trace()
    for number in range(3000):
        start, tid = 40 * number, 100 + number
        trace.function("handle", start, start + 100, tid=tid).function(
            "parse", start + 1, start + 31, tid=tid
        )
    assert flames_of(trace.write(tmp_path / "trace.json"), tmp_path / "cache") == {
        ("handle",): (3000 * 100_000, 3000 * 70_000),
        ("handle", "parse"): (3000 * 30_000, 3000 * 30_000),
    }


def test_the_straggler_is_found_among_many_collectives_and_many_children(tmp_path):
    steps = 70_000
    for rank in range(2):
        trace = Trace(rank)
        for step in range(steps):
            late_us = 5 if rank == 0 and step < 100 else 80 if rank == 1 and step >= steps - 100 else 0
            trace.marker("gloo:all_reduce", 100 * step + late_us, 100 * step + 90)
        trace.write(tmp_path / f"rank{rank}.json")
    for pid in range(100, 300):
        Trace(pid=pid).marker("true", 0, 1).write(tmp_path / f"child{pid}.json")
    explanation = Run(tmp_path).why()
    assert [(rank["collectives"], rank["wait_ns"]) for rank in explanation["ranks"]] == [
        (steps, 8_000_000),
        (steps, 500_000),
    ]
    assert (explanation["straggler"]["rank"], explanation["straggler"]["late_ns"]) == (1, 8_000_000)


def test_a_cause_is_found_at_the_bottom_of_a_deep_recursion(tmp_path):
    depth, trace = 5000, Trace().kernel(-100, 0).kernel(100_000, 100_100)
    for level in range(depth):
        trace.function("descend", level, 100_000 - level)
    trace.marker("load batch", 10_000, 90_000)
    (device,) = trace.write(tmp_path / "trace.json").why()["devices"]
    assert [(row["cause"], row["where"], row["idle_ns"]) for row in device["causes"]] == [
        ("data loading", "load batch", 80_000_000),
        ("host busy", "descend", 20_000_000),
    ]


def test_steps_are_one_series_wherever_their_number_stands(tmp_path):
    trace = Trace()
    for step in range(100):
        trace.marker(f"[{step}] step", 1000 * step, 1000 * step + 1000).kernel(
            1000 * step + 10, 1000 * step + 990
        )
    (device,) = trace.write(tmp_path / "trace.json").why()["devices"]
    assert device["steps"] == 100


@pytest.mark.parametrize("mpi", ["openmpi"], indirect=True)
def test_a_hang_on_a_communicator_from_long_ago(mpi, tmp_path):
    with Job(
        tmp_path / "run", "--mpi", *mpi.run(2), mpi.build(PROGRAMS / "mpi_old_communicator.c"), env=mpi.env
    ) as job:
        assert job.read_line() == "waiting"
        wait_until(lambda: lanescope("last", job.run.path).stdout.startswith("Rank 1 has not reached"))
        kill_job(job)
    assert lanescope("last", job.run.path).stdout.startswith("Rank 1 never reached barrier #2")
