"""What streams and threads wait for on a real GPU. The ops' own times show whether an edge is true."""

import json
from pathlib import Path

import pytest
from support.edges import call_at
from support.gpu import NEEDS_GPU
from support.harness import PYTHON

PROGRAM = Path(__file__).resolve().parent / "programs/two_streams.py"
ORDERED = "edges e JOIN spans r ON r.name = 'ordered' AND e.to_ns BETWEEN r.start_ns AND r.end_ns"
CLOCK_ERROR_NS = 50_000

pytestmark = NEEDS_GPU


def assert_edges_hold(run):
    """All that an edge waits for has ended before its thread, or its stream's next op, goes on."""
    ops = run.objects("SELECT * FROM device_ops ORDER BY launch_ns")
    edges = run.objects("SELECT * FROM edges WHERE kind IN ('stream', 'sync')")
    print(len(edges), "edges among", len(ops), "ops")
    for edge in edges:
        awaited = [
            op["end_ns"]
            for op in ops
            if op["launch_ns"] <= edge["from_ns"] and edge["from_stream"] in (None, op["stream"])
        ]
        held = [
            op["start_ns"]
            for op in ops
            if op["launch_ns"] >= edge["to_ns"] and op["stream"] == edge["to_stream"]
        ]
        for goes_on_ns in [edge["to_ns"]] if edge["kind"] == "sync" else held[:1]:
            assert max(awaited, default=0) <= goes_on_ns + CLOCK_ERROR_NS, edge
    assert run.losses() == []


@pytest.fixture(scope="module")
def torch_run(record):
    return record(PYTHON, PROGRAM, "torch")


def test_pytorchs_waits_name_the_streams_of_its_ops(torch_run):
    side = torch_run.value("SELECT stream FROM device_ops WHERE kind = 'copy' AND NOT pageable")
    main = torch_run.value("SELECT stream FROM device_ops WHERE kind = 'copy' AND pageable")
    columns = f"e.kind, from_device, from_stream, to_stream, {call_at('to_ns')}"
    assert torch_run.rows(f"SELECT {columns} FROM {ORDERED} WHERE e.kind != 'hand-off' ORDER BY to_ns") == [
        ("stream", "0", side, main, "cudaStreamWaitEvent"),
        ("sync", "0", side, None, "cudaEventSynchronize"),
        ("sync", "0", side, None, "cudaStreamSynchronize"),
        ("sync", "0", main, None, "cudaStreamSynchronize"),
        ("sync", "0", None, None, "cudaDeviceSynchronize"),
    ]
    assert_edges_hold(torch_run)


def test_a_full_queue_lies_within_a_launch_of_its_thread(torch_run):
    waits = torch_run.rows(
        "SELECT to_tid, from_ns, to_ns FROM edges WHERE kind = 'queue' ORDER BY to_ns - from_ns"
    )
    print(len(waits), "waits, the longest", waits[-1:])
    assert {tid for tid, _, _ in waits} == {int(torch_run.stdout)}
    tid, from_ns, to_ns = waits[-1]
    assert to_ns - from_ns > 100_000_000
    around = f"tid = {tid} AND kind = 'api' AND start_ns <= {from_ns} AND {to_ns} <= end_ns"
    assert torch_run.column(f"SELECT name FROM spans WHERE {around}") == ["cudaLaunchKernel"]


def test_both_default_streams_have_the_numbers_of_their_ops(record):
    run = record(PYTHON, PROGRAM, "cupy")
    streams = run.column("SELECT stream FROM device_ops WHERE name LIKE '%cos%' ORDER BY launch_ns")
    assert len(set(streams)) == 3
    assert run.column(f"SELECT from_stream FROM {ORDERED} WHERE e.kind = 'sync' ORDER BY to_ns") == streams
    assert_edges_hold(run)


def test_jax_has_true_edges_and_says_what_it_compiled(record):
    run = record(PYTHON, PROGRAM, "jax", env={"XLA_PYTHON_CLIENT_PREALLOCATE": "false"})
    assert run.value("SELECT count(*) FROM edges WHERE kind = 'stream'") > 0
    assert_edges_hold(run)
    compiled = run.column(
        "SELECT args FROM spans WHERE args ->> 'compiled' LIKE '%lambda%' ORDER BY start_ns"
    )
    assert [json.loads(it)["argument x"] for it in compiled] == ["float32[1048576]", "float32[2097152]"]
