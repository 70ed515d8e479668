"""What CUDA's streams and threads wait for, on a stand-in for CUPTI."""

import pytest
from support.edges import call_at
from support.harness import PYTHON, TESTS, Run, lanescope

PROGRAMS = TESTS / "cuda/programs"
EDGES = "SELECT * FROM edges ORDER BY to_ns"


@pytest.fixture(scope="module")
def ordering(record, build):
    library = build(PROGRAMS / "replay_cupti.c", "-shared", "-fPIC", name="libcupti.so.13")
    return lambda *options: record(*options, PYTHON, PROGRAMS / "ordering.py", library)


@pytest.mark.parametrize("level", ["work", "all"])
def test_each_wait_names_what_it_waited_for(ordering, level):
    run = ordering("--api", level)
    columns = f"kind, from_device, from_stream, to_stream, {call_at('to_ns')}"
    assert run.rows(f"SELECT {columns} FROM edges e WHERE kind IN ('stream', 'sync') ORDER BY to_ns") == [
        ("stream", "0", 20, 21, "cudaStreamWaitEvent"),
        ("sync", "0", 20, None, "cudaEventSynchronize"),
        ("sync", "0", 21, None, "cudaStreamSynchronize"),
        ("sync", "0", 7, None, "cuStreamSynchronize"),
        ("sync", "0", 9, None, "cudaStreamSynchronize"),
        ("sync", "0", 9, None, "cudaStreamSynchronize"),
        ("sync", "0", 7, None, "cudaStreamSynchronize"),
        ("sync", "1", 22, None, "cudaStreamSynchronize"),
        ("sync", "0", None, None, "cudaDeviceSynchronize"),
    ]
    at_record = (
        "SELECT count(*) FROM edges, spans WHERE name = 'record' AND from_ns BETWEEN start_ns AND end_ns"
    )
    assert run.value(at_record) == 2
    assert run.calls("cudaEventRecord") == (4 if level == "all" else 0)
    assert run.losses() == []


def test_a_full_queue_names_the_thread_that_it_blocked(ordering):
    run = ordering()
    blocked = "SELECT to_tid, to_ns > from_ns FROM edges WHERE kind = 'queue'"
    assert run.rows(blocked) == [(int(run.stdout.split()[-1]), 1)]


@pytest.mark.parametrize("format", ["perfetto", "chrome", "parquet", "csv", "rocpd"])
def test_edges_come_back_from_an_export(ordering, tmp_path, format):
    run = ordering()
    lanescope("export", run.path, "--format", format, "-o", tmp_path / "out")
    columns = "kind, from_stream, to_tid, to_stream, to_ns - from_ns" if format == "rocpd" else "*"
    query = EDGES.replace("*", columns)
    assert Run(tmp_path / "out").rows(query) == run.rows(query) != []


@pytest.mark.parametrize("format", [None, "perfetto", "chrome", "parquet", "csv"])
def test_a_copy_says_whether_its_host_memory_was_pageable(replay, tmp_path, format):
    run = replay()
    if format:
        lanescope("export", run.path, "--format", format, "-o", tmp_path / "out")
        run = Run(tmp_path / "out")
    copies = "SELECT direction, pageable FROM device_ops WHERE kind = 'copy' ORDER BY start_ns"
    assert run.rows(copies) == [("HtoD", 1), ("DtoD", None), ("DtoH", 0)]
