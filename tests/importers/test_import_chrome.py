"""Reading Chrome JSON, in the dialects of the PyTorch profiler, viztracer and our own export."""

import gzip
import json
import random
import subprocess
import sys

import pytest
from support import pftrace
from support.harness import IMPORT_ERRORS, PUBLIC_TRACES, TESTS, Run, lanescope, needs_public_traces, perfetto
from support.tiers import needs

BASE = 1_751_410_836_000_000_000
SPANS = "SELECT tid, kind, name, start_ns, end_ns, depth, file, line, correlation FROM spans ORDER BY 4, 6, 3"
OPS = (
    "SELECT device, stream, kind, name, start_ns, end_ns, bytes, correlation, file, line, direction,"
    " grid_x, block_y, registers, shared_bytes FROM device_ops ORDER BY start_ns, name"
)


def event(category, name, start, duration, pid=7, tid=7, **args):
    return dict(ph="X", cat=category, name=name, pid=pid, tid=tid, ts=start, dur=duration, args=args)


def on_device(category, name, start, duration, **args):
    return event(category, name, start, duration, pid=0, tid=3, device=0, stream=3, **args)


KINETO = [
    on_device("kernel", "gemm", 14.001, 20, correlation=5, grid=[8, 1, 1], block=[32, 2, 1]),
    on_device("gpu_memcpy", "Memcpy DtoH (Device -> Pageable)", 40, 1, correlation=99, bytes=4),
    on_device("cuda_sync", "Event Sync", 50, 1),
    event("cuda_runtime", "cudaLaunchKernel", 15, 2, correlation=5),
    event("cpu_op", "aten::mm", 12, 8),
    event("python_function", "torch/nn/modules/linear.py(124): forward", 12, 10),
    event("python_function", "train.py(3): step", 10, 30),
    event("user_annotation", "ProfilerStep#1", 11, 40),
    event("Trace", "PyTorch Profiler (0)", 0, 100, pid="Spans", tid="PyTorch Profiler"),
    {"ph": "M", "name": "process_name", "pid": 7, "tid": 0, "args": {"name": "python3"}},
]


def document(events=KINETO, rank=2):
    lines = ",\n".join(map(json.dumps, events))
    rest = {
        "baseTimeNanoseconds": BASE,
        "distributedInfo": {"rank": rank},
        "deviceProperties": [{"id": 0, "name": "GPU"}],
    }
    return f'{{"traceEvents": [\n{lines}\n], {json.dumps(rest)[1:]}'.encode()


@pytest.fixture
def trace(tmp_path):
    def trace(content, name="trace.json"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
        return Run(tmp_path / name)

    return trace


def test_a_pytorch_trace_fills_the_tables(trace):
    run = trace(document())
    assert run.rows("SELECT pid, rank, command FROM processes") == [(7, 2, "python3")]
    assert run.rows("SELECT device, name FROM devices") == [("0", "GPU")]
    assert run.rows("SELECT kind, name, depth, self_ns, file, line FROM spans ORDER BY start_ns, depth") == [
        ("python", "step", 0, 20_000, "train.py", 3),
        ("marker", "ProfilerStep#1", 0, 40_000, None, None),
        ("python", "forward", 2, 2000, "torch/nn/modules/linear.py", 124),
        ("operator", "aten::mm", 3, 6000, "train.py", 3),
        ("api", "cudaLaunchKernel", 4, 2000, "train.py", 3),
    ]
    assert run.rows(OPS) == [
        ("0", 3, "kernel", "gemm", BASE + 14_001, BASE + 34_001, None, 5, "train.py", 3, None, 8, 2, None, 0),
        ("0", 3, "copy", KINETO[1]["name"], BASE + 40_000, BASE + 41_000, 4, 99, None, None, "DtoH")
        + (None,) * 4,
    ]
    assert run.column("SELECT launch_ns FROM device_ops ORDER BY start_ns") == [BASE + 15_000, None]
    assert run.losses() == []


def test_old_and_intel_schemas(trace):
    stack = "/env/site-packages/torch/nn/functional.py(9): relu;/home/me/train.py(41): <module>"
    old = [
        event("Operator", "aten::relu", 1, 9, tid="7", **{"Call stack": stack}),
        event("Runtime", "cudaLaunchKernel", 2, 1, tid="7", correlation=1),
        event("Kernel", "relu", 4, 1, pid=0, tid="stream 3", device=0, stream=3, correlation=1),
    ]
    intel = [
        event("xpu_runtime", "urEnqueueKernelLaunch", 2, 1, correlation=1),
        event("kernel", "relu", 4, 1, pid=0, tid=64, device=0, correlation=1, **{"sycl queue": 64}),
    ]
    query = "SELECT process, stream, launch_tid, line FROM device_ops"
    assert trace(old).rows(query) == [(0, 3, 7, 41)]
    assert trace(intel).rows(query) == [(0, 64, 7, None)]


def test_an_epoch_in_microseconds_keeps_its_nanoseconds(trace):
    run = trace(b'[{"ph": "X", "name": "a", "ts": 1712867402348628.123, "dur": 1e-3}]')
    assert run.rows("SELECT start_ns, end_ns FROM spans") == [(1712867402348628123, 1712867402348628124)]


def with_ids_as_strings(text):
    for key, value in (("pid", 7), ("tid", 7), ("correlation", 5), ("device", 0), ("stream", 3), ("rank", 2)):
        text = text.replace(f'"{key}": {value}'.encode(), f'"{key}": "{value}"'.encode())
    return text


@pytest.mark.parametrize(
    "change",
    [
        gzip.compress,
        with_ids_as_strings,
        lambda text: json.dumps(
            json.loads(text, parse_int=lambda it: float(it) if len(it) < 9 else int(it))
        ).encode(),
        lambda text: text.replace(b"\n", b"\r"),
        lambda text: b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n"),
        lambda text: json.dumps(json.loads(text), indent=2, sort_keys=True).encode(),
        lambda text: text.replace(b'"bytes": 4', b'"bytes": 4, "bandwidth": inf, "path": "C:\\dir\t\xff"'),
        lambda text: text.replace(b"\n]", b",\n{}]"),
    ],
)
def test_files_as_people_have_them(trace, change):
    clean, changed = trace(document(), "clean.json"), trace(change(document()))
    for query in (SPANS, OPS, "SELECT * FROM processes", "SELECT * FROM losses"):
        assert changed.rows(query) == clean.rows(query)


def test_an_op_with_no_end_is_counted_and_gets_none(trace):
    begin = {**on_device("kernel", "endless", 0, 0), "ph": "B"}
    run = trace(json.dumps([begin, on_device("kernel", "whole", 5, 1)]).encode())
    assert run.rows("SELECT name FROM device_ops") == [("whole",)]
    assert run.rows("SELECT count FROM losses WHERE reason LIKE '%ops have no end%'") == [(1,)]


def test_plain_chrome_events_in_an_array_that_was_never_closed(trace):
    events = [
        {"ph": "B", "name": "outer", "pid": "browser", "tid": "main", "ts": 1},
        {"ph": "B", "name": "inner", "pid": "browser", "tid": "main", "ts": 2},
        {"ph": "b", "name": "fetch", "cat": "net", "id": "0x1", "pid": 4, "tid": 0, "ts": 2},
        {"ph": "E", "pid": "browser", "tid": "main", "ts": 3},
        {"ph": "e", "name": "fetch", "cat": "net", "id": "0x1", "pid": 4, "tid": 5, "ts": 6},
        {"ph": "i", "name": "tick", "pid": 4, "tid": 0, "ts": 7},
        {"ph": "C", "name": "heap", "pid": 4, "ts": 8, "args": {"used": 1, "free": 2.5}},
        {"ph": "E", "pid": 4, "tid": 0, "ts": 9},
        {"ph": "P", "name": "sample", "pid": 4, "tid": 0, "ts": 9},
    ]
    run = trace(json.dumps(events)[:-1].encode() + b",\n")
    assert run.rows(
        "SELECT process, name, start_ns, end_ns, unfinished, detached FROM spans ORDER BY 1, 3"
    ) == [
        (0, "outer", 1000, 9000, 1, 0),
        (0, "inner", 2000, 3000, 0, 0),
        (1, "fetch", 2000, 6000, 0, 1),
        (1, "tick", 7000, 7000, 0, 0),
    ]
    assert run.rows("SELECT command, name FROM processes JOIN threads USING (process)") == [
        ("browser", "main")
    ]
    assert run.rows("SELECT name, value FROM counters ORDER BY 1") == [("heap free", 2.5), ("heap used", 1)]
    assert run.losses() == [
        "trace.json: ends of spans have no begin, and were skipped",
        "trace.json: samples, objects and other such events are not read",
    ]


def test_ranks_in_a_folder_and_in_one_file(trace, tmp_path):
    for rank in (0, 1):
        trace(document(rank=rank), f"rank{rank}.json")
    trace({"rate": 3}, "settings.json")
    merged = [{**it, "args": {**it["args"], "rank": rank}} for rank in (0, 1) for it in KINETO]
    query = (
        "SELECT rank, count(*), count(launch_ns) FROM device_ops JOIN processes USING (process) GROUP BY 1"
    )
    assert Run(tmp_path).rows(query) == [(0, 2, 1), (1, 2, 1)]
    assert Run(tmp_path).losses() == ["settings.json is no trace that lanescope reads, and was left out"]
    assert trace(document(merged)).rows(query) == [(0, 2, 1), (1, 2, 1)]


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_cut_file_gives_what_it_holds(trace, pack):
    whole = pack(document([event("cpu_op", f"op {index}", index, 1) for index in range(20_000)]))
    run = trace(whole[: len(whole) // 2])
    count, last = run.rows("SELECT count(*), max(start_ns) FROM spans")[0]
    assert 8000 < count == last // 1000 + 1
    assert "cut short" in lanescope("query", run.path, "SELECT 1").stderr


@pytest.mark.parametrize("damage", [b'"aten::mm', b"aten"])
def test_a_damaged_event_costs_only_itself(trace, damage):
    run = trace(document().replace(b'"aten::mm"', damage))
    assert run.value("SELECT count(*) FROM spans") == 4
    assert run.rows("SELECT reason, count FROM losses") == [
        ("trace.json: events are damaged, and were skipped", 1)
    ]


@pytest.mark.parametrize("lost", [b"}", b'"args": {}}'])
def test_a_torn_line_costs_only_itself(trace, lost):
    lines = document().split(b"\n")
    lines[5] = lines[5].replace(lost + b",", b",")
    run = trace(b"\n".join(lines))
    assert (run.value("SELECT count(*) FROM spans"), run.column("SELECT count FROM losses")) == (4, [1])


def test_a_tail_of_zeros_is_a_cut(trace):
    run = trace(document().split(b"train.py")[0] + bytes(17 << 20))
    assert run.value("SELECT count(*) FROM spans") == 3
    assert any("cut short" in reason for reason in run.losses())


def test_a_cut_rank_stays_on_the_clock_of_the_others(trace, tmp_path):
    trace(document(), "whole.json")
    trace(document().split(b"baseTime")[0], "cut.json")
    assert Run(tmp_path).column("SELECT start_ns FROM spans WHERE name = 'step'") == [BASE + 10_000] * 2
    assert Run(tmp_path).column("SELECT start_ns FROM processes") == [BASE + 10_000] * 2


def test_what_a_folder_holds_twice_or_elsewhere_is_reported(trace, tmp_path):
    trace(document(), "t.json")
    trace(gzip.compress(document()), "t.json.gz")
    trace(document(), "t.json.tmp")
    (tmp_path / "node2").mkdir()
    assert Run(tmp_path).value("SELECT count(*) FROM device_ops") == 2
    assert Run(tmp_path).column("SELECT count FROM losses ORDER BY reason") == [1, 2]


def test_an_end_with_a_name_ends_that_span(trace):
    order = [("b", "A", 0), ("b", "B", 1), ("e", "A", 2), ("e", "B", 9)]
    run = trace(
        {"traceEvents": [dict(ph=ph, name=name, ts=ts, id=1) for ph, name, ts in order], "samples": [{}]}
    )
    assert run.rows("SELECT name, start_ns, end_ns FROM spans ORDER BY 1") == [
        ("A", 0, 2000),
        ("B", 1000, 9000),
    ]
    assert run.column("SELECT count FROM losses") == [1]


def edges(*intervals, id=lambda index: 0):
    """An async begin and end for each interval, one interval after the other."""
    return [
        dict(ph=phase, cat="Source", name="Source", id=id(index), pid=5, tid=5, ts=time)
        for index, interval in enumerate(intervals)
        for phase, time in zip("be", interval)
    ]


def marker_total(run):
    (marker,) = run.report()["markers"]
    return marker["total_ns"]


@pytest.mark.parametrize("order", [list, reversed, lambda events: sorted(events, key=lambda it: it["ts"])])
def test_async_spans_nest_within_their_id_and_run_beside_other_ids(trace, order):
    intervals = (20, 80), (10, 90), (0, 100)
    nested = trace(list(order(edges(*intervals))))
    assert marker_total(nested) == 100_000
    assert nested.column("SELECT self_ns FROM spans ORDER BY start_ns") == [20_000, 20_000, 60_000]
    assert marker_total(trace(list(order(edges(*intervals, id=hex))))) == 240_000


def test_async_spans_nest_within_their_track_in_a_perfetto_trace_too(trace):
    def slices(*tracks):
        packets = [pftrace.process(1, 7), *(pftrace.track(uuid, None, 1) for uuid in set(tracks))]
        for level, uuid in enumerate(tracks):
            packets += [pftrace.event(10 + level, pftrace.BEGIN, uuid, "Source")]
            packets += [pftrace.event(110 - level, pftrace.END, uuid)]
        return trace(b"".join(packets))

    assert (marker_total(slices(2, 2)), marker_total(slices(2, 3))) == (100, 198)


def test_spans_of_one_name_that_half_overlap_are_no_recursion(trace):
    assert marker_total(trace([event("", "request", start, 10) for start in (0, 5)])) == 20_000


def test_an_end_finds_its_begin_among_many_that_are_open(trace):
    events = [dict(ph="b", name=f"n{index}", id=1, ts=index) for index in range(1000)]
    events += [{**begin, "ph": "e", "ts": begin["ts"] + 5000} for begin in events]
    assert trace(events).column("SELECT DISTINCT end_ns - start_ns FROM spans") == [5_000_000]


def test_deep_recursion_keeps_its_self_times(trace):
    depth = 20_000
    run = trace([event("cpu_op", "f", level, 2 * (depth - level)) for level in range(depth)])
    assert run.rows("SELECT max(depth), sum(self_ns) FROM spans") == [(depth - 1, 2000 * depth)]


def test_the_kernels_events_are_a_loss_only_if_there_are_any(trace):
    for text, losses in ("", 0), ("# tracer: nop", 1):
        assert len(trace({"traceEvents": KINETO, "systemTraceEvents": text}).losses()) == losses


def test_random_damage_never_crashes(trace):
    chance = random.Random(1)
    for _ in range(150):
        text = bytearray(document())
        for _ in range(chance.randint(1, 4)):
            at = chance.randrange(20, len(text))
            text[at : at + chance.randrange(3)] = chance.choice(
                [b"", b"9" * 15, b"-", *(bytes([it]) for it in b'{}[]"\\\n\xff')]
            )
        assert isinstance(trace(bytes(text)).report()["spans"], int)


def test_limits_and_unknown_files(trace):
    def refusal(content):
        return lanescope("report", trace(content).path, status=1).stderr

    assert "limit of 128" in refusal(b'[{"args":' + b"[" * 10_000)
    assert "limit of 16 MiB" in refusal([event("a", "x" * (17 << 20), 0, 1)])
    for content in (b"a,b\n1,2\n", {"rate": 3}, [1, 2]):
        assert "PyTorch profiler or Chrome JSON" in refusal(content)
    run = trace([event("a", "é" * 40_000, 0, 1)])
    assert (run.value("SELECT length(name) FROM spans"), run.losses()) == (
        32_768,
        ["names over 64 KiB were cut"],
    )


def exported(run, path, format):
    lanescope("export", run.path, "--format", format, "-o", path)
    return Run(path)


@pytest.mark.parametrize("seed", range(4))
def test_spans_that_overlap_in_any_way_survive_both_exports(trace, tmp_path, seed):
    chance = random.Random(seed)
    events = [
        event(
            chance.choice(["operator", "marker"]),
            f"n{index}",
            chance.randrange(200),
            chance.randrange(12),
            pid=seed % 2,
            tid=chance.randrange(3),
        )
        for index in range(300)
    ]
    expected = sorted((it["name"], it["ts"] * 1000, it["dur"] * 1000) for it in events)
    run = trace(events)
    for name, tid, start, end, depth in run.rows(
        "SELECT name, tid, start_ns / 1000, end_ns / 1000, depth FROM spans"
    ):
        others = [it for it in events if it["tid"] == tid and it["name"] != name]
        around = [it for it in others if it["ts"] <= start < it["ts"] + it["dur"] >= end]
        twins = [it for it in around if (it["ts"], it["dur"]) == (start, end - start)]
        assert len(around) - len(twins) <= depth <= len(around)

    query = "SELECT name, start_ns, end_ns - start_ns FROM spans ORDER BY 1"
    assert exported(run, tmp_path / "again.json", "chrome").rows(query) == expected
    timeline = exported(run, tmp_path / "out.pftrace", "perfetto").path
    assert perfetto(timeline, "SELECT name, ts, dur FROM slice ORDER BY 1", IMPORT_ERRORS) == [expected, []]


@pytest.mark.parametrize("name", ["v1", "v1-queues"])
def test_our_own_export_comes_back_whole(tmp_path, name):
    run = Run(TESTS / "data/runs" / name)
    again = exported(run, tmp_path / "run.json", "chrome")
    spans = (
        "SELECT kind, name, start_ns, end_ns, file, line, correlation, unfinished FROM spans ORDER BY 3, 4, 2"
    )
    assert run.rows(OPS)
    for query in (spans, OPS, "SELECT name, time_ns, value, unit FROM counters ORDER BY 2"):
        assert again.rows(query) == run.rows(query)


def test_a_trace_by_viztracer(tmp_path):
    needs("viztracer")
    (tmp_path / "job.py").write_text("def work():\n    pass\n\nfor _ in range(5):\n    work()\n")
    subprocess.run(
        [sys.executable, "-m", "viztracer", "--quiet", "-o", "out.json", "job.py"], cwd=tmp_path, check=True
    )
    rows = Run(tmp_path / "out.json").rows("SELECT kind, file, line FROM spans WHERE name = 'work'")
    assert rows == [("python", str(tmp_path / "job.py"), 1)] * 5


@needs_public_traces
@pytest.mark.parametrize(
    ("name", "devices"),
    {
        "h100-bert.json.gz": [(61, 3907825, 3598388)],
        "mi300x-bert.json.gz": [(61, 3495976, 3105228)],
        "h100-qwen.json.gz": [(1707, 49652832, 4005532)],
        "vllm-graph.json.gz": [(434, 10743181, 25473)],
        "resnet50-0-workers.json.gz": [(9096, 996477000, 392919000)],
        "resnet50-4-workers.json.gz": [(9258, 801550000, 187137000)],
        "a100-event-sync.json.gz": [(6, 19506000, 19134000)],
        "two-ranks": [(1204, 1222847000, 675191000), (1154, 1231186000, 651136000)],
    }.items(),
)
def test_public_traces_give_their_ops_span_and_idle_time(name, devices):
    report = Run(PUBLIC_TRACES / name).report()
    found = sorted(report["devices"], key=lambda it: it["rank"] or 0)
    assert [(it["ops"], it["span_ns"], it["span_ns"] - it["busy_ns"]) for it in found] == devices
    assert report["losses"] == []


@needs_public_traces
def test_a_public_trace_with_four_ranks_in_one_file():
    devices = Run(PUBLIC_TRACES / "four-ranks-collectives.json.gz").report()["devices"]
    assert sorted((it["rank"], it["ops"]) for it in devices) == [(rank, 21) for rank in range(4)]
