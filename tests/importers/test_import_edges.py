"""What waited for what, from PyTorch's traces and from arrows in Chrome JSON and Perfetto."""

import pytest
from support import pftrace
from support.chrome_json import call, kernel, span, write
from support.harness import PUBLIC_TRACES, Run, lanescope, needs_public_traces

EDGES = (
    "SELECT kind, from_device, from_stream, from_ns / 1000, to_tid, to_stream, to_ns / 1000 FROM edges "
    "ORDER BY to_ns"
)
HAND_OFFS = (
    "SELECT a.pid, from_tid, from_ns, b.pid, to_tid, to_ns FROM edges e "
    "JOIN processes a ON a.process = from_process JOIN processes b ON b.process = e.process "
    "WHERE kind = 'hand-off' ORDER BY to_ns"
)


def sync(name, start, correlation, stream=-1, on_stream=-1, record=-1):
    waits = {"wait_on_stream": on_stream, "wait_on_cuda_event_record_corr_id": record}
    return span(
        name, start, 1, 0, stream, "cuda_sync", device=0, stream=stream, correlation=correlation, **waits
    )


@pytest.mark.parametrize("order", [list, reversed])
def test_pytorchs_syncs_become_edges(tmp_path, order):
    events = [
        call("cudaLaunchKernel", 100, 1),
        kernel(110, 50, 1),
        call("cudaEventRecord", 120, 2),
        call("cudaStreamWaitEvent", 140, 3),
        sync("Stream Wait Event", 141, 3, stream=4, on_stream=3, record=2),
        call("cudaEventQuery", 160, 4),
        sync("Event Sync", 161, 4, on_stream=3, record=2),
        call("cudaEventSynchronize", 180, 5, tid=8),
        sync("Event Sync", 181, 5, on_stream=3, record=2),
        call("cudaEventSynchronize", 200, 6),
        sync("Event Sync", 201, 6),
        call("cudaStreamSynchronize", 220, 7),
        sync("Stream Sync", 221, 7, stream=4),
        call("cudaDeviceSynchronize", 240, 8),
        sync("Context Sync", 241, 8),
        call("hipDeviceSynchronize", 260, 9),
    ]
    run = write(tmp_path / "trace.json", list(order(events)))
    assert run.rows(EDGES) == [
        ("stream", "0", 3, 120, None, 4, 140),
        ("sync", "0", 3, 120, 8, None, 190),
        ("sync", "0", 4, 220, 7, None, 230),
        ("sync", "0", None, 240, 7, None, 250),
        ("sync", None, None, 260, 7, None, 270),
    ]
    assert run.rows("SELECT start_ns / 1000, end_ns / 1000 FROM processes") == [(100, 270)]
    lanescope("export", run.path, "--format", "chrome", "-o", tmp_path / "again.json")
    assert Run(tmp_path / "again.json").rows(EDGES) == run.rows(EDGES)


def test_a_full_queue_goes_to_the_call_that_it_blocked(tmp_path):
    events = [
        call("cudaMalloc", 50, 1, duration=900, tid=6),
        call("cudaLaunchKernel", 100, 2, duration=200, tid=8),
        call("cudaStreamSynchronize", 105, 3, duration=190, tid=9),
        kernel(310, 50, 2),
        span("Command Buffer Full", 105, 190, -1, 0, "overhead"),
        span("Activity Buffer Request", 400, 10, -1, 0, "overhead"),
    ]
    assert write(tmp_path / "trace.json", events).rows(EDGES) == [("queue", None, None, 105, 8, None, 295)]


def test_a_copys_name_says_whether_it_was_pageable(tmp_path):
    names = ["HtoD (Pageable -> Device)", "DtoH (Device -> Pinned)", "DtoD (Device -> Device)", "HtoD"]
    copies = [span(f"Memcpy {name}", 10 + at, 1, 0, 3, "gpu_memcpy") for at, name in enumerate(names)]
    run = write(tmp_path / "trace.json", copies)
    assert run.column("SELECT pageable FROM device_ops ORDER BY start_ns") == [1, 0, None, None]


@needs_public_traces
def test_the_waits_of_a_real_pytorch_trace():
    assert Run(PUBLIC_TRACES / "a100-event-sync.json.gz").rows(EDGES) == [
        ("stream", "0", 20, 1712867402367666, None, 24, 1712867402367682),
        ("sync", "0", None, 1712867402368166, 3727853, None, 1712867402368186),
    ]


def arrow(phase, time, flow, pid, tid, category="task"):
    return dict(ph=phase, cat=category, name="post", id=flow, pid=pid, tid=tid, ts=time)


def test_chromes_arrows_between_threads_are_hand_offs(tmp_path):
    threads = [span("run", 1, 99, pid, tid) for pid, tid in [(1, 1), (1, 2), (5, 5)]]
    arrows = [
        arrow("f", 30, 1, 5, 5),
        arrow("s", 10, 1, 1, 1),
        arrow("t", 20, 1, 1, 2),
        # The id is used again, for an arrow that stays on its thread.
        arrow("s", 40, 1, 1, 1),
        arrow("f", 50, 1, 1, 1),
        # These have no tail, or no thread at their head.
        arrow("f", 55, 1, 1, 2, category="other"),
        arrow("s", 60, 2, 1, 1),
        arrow("f", 65, 2, 1, 77),
        span("send", 70, 1, 5, 5) | {"bind_id": "0x9", "flow_out": True},
        span("receive", 80, 1, 1, 2) | {"bind_id": "0x9", "flow_in": True},
    ]
    run = write(tmp_path / "trace.json", threads + arrows)
    expected = [(1, 1, 10_000, 1, 2, 20_000), (1, 2, 20_000, 5, 5, 30_000), (5, 5, 70_000, 1, 2, 80_000)]
    assert (run.rows(HAND_OFFS), run.losses()) == (expected, [])
    for format in ["perfetto", "parquet"]:
        lanescope("export", run.path, "--format", format, "-o", tmp_path / format)
        assert Run(tmp_path / format).rows(HAND_OFFS) == expected


def test_arrows_of_different_files_never_join(tmp_path):
    write(tmp_path / "a.json", [span("run", 1, 99, 1, 1), arrow("s", 10, 1, 1, 1)])
    write(tmp_path / "b.json", [span("run", 1, 99, 2, 2), arrow("f", 20, 1, 2, 2)])
    assert Run(tmp_path).rows(HAND_OFFS) == []


def test_perfettos_flows_between_threads_are_hand_offs(tmp_path):
    def terminating(time, uuid, flow):
        return pftrace.packet(
            {10: 1, 8: time, 11: {9: pftrace.INSTANT, 11: uuid, 48: [pftrace.Fixed64(flow)]}}
        )

    packets = [
        pftrace.process(1, 1),
        pftrace.thread(2, 1, 2),
        pftrace.thread(3, 1, 3),
        pftrace.track(4, "GPU queue", 1),
        pftrace.event(10, pftrace.INSTANT, 2, "post", flow=7),
        terminating(20, 3, 7),
        pftrace.event(30, pftrace.INSTANT, 2, "launch", flow=7),
        pftrace.event(40, pftrace.INSTANT, 4, "work", flow=7),
    ]
    (tmp_path / "trace.pftrace").write_bytes(b"".join(packets))
    assert Run(tmp_path / "trace.pftrace").rows(HAND_OFFS) == [(1, 2, 10, 1, 3, 20)]
