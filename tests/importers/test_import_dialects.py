"""The profilers whose JSON has device ops under names of its own, and XLA's protobuf."""

import gzip

import pytest
from support.chrome_json import device_totals, loss_counts, process_name, span, thread_name, write
from support.harness import Run
from support.pftrace import message

OPS = "SELECT device, kind, name, direction, bytes, grid_x, launch_ns FROM device_ops ORDER BY start_ns"
SPANS = "SELECT kind, name FROM spans ORDER BY start_ns"
GPU = 4_294_900_001
COPY, LAUNCH = "zeCommandListAppendMemoryCopy", "zeCommandListAppendLaunchKernel"


def flow(id, start):
    return dict(ph="s", name="dep", cat=f"Flow_H2D_{id}_3", pid=40, tid=41, ts=start, id=id)


def rocprof(section, name, start, **more):
    """The times in `ts` and `dur` are rounded down, and those in `args` are exact."""
    times = dict(BeginNs=str(start * 1000 + 5), EndNs=str(start * 1000 + 100_005))
    event = span(name, str(start), "100", str(section), "1")
    return event | {"args": {**times, "pid": "40", "tid": "41", **more}}


# In each, one process has a copy from 100 to 200 µs and a kernel from 500 to 600 µs.
DIALECTS = {
    "unitrace": (
        [
            process_name(40, "RANK 3 HOST<node1>"),
            process_name(GPU, "RANK 3 DEVICE<node1>[Some GPU] 0:1a:0:0 #1"),
            thread_name(GPU, GPU, "Thread 41 L0 Compute Engine<0,0>"),
            span(COPY, 80, 5, 40, 41, "cpu_op"),
            flow(1, 80),
            span(f"{COPY}(M2D)[64]", 100, 100, GPU, GPU, "gpu_op", id="1"),
            span(LAUNCH, 480, 5, 40, 41, "cpu_op"),
            flow(2, 480),
            span("blur[SIMD32 {4; 1; 1} {8; 1; 1}]", 500, 100, GPU, GPU, "gpu_op", id="2"),
        ],
        [
            ("1", "copy", f"{COPY}(M2D)", "HtoD", 64, None, 80_000),
            ("1", "kernel", "blur", None, None, 4, 480_000),
        ],
        [("api", COPY), ("api", LAUNCH)],
    ),
    "ze_tracer": (
        [
            dict(ph="M", name="start_time", pid="40", args={"CLOCK_REALTIME": "0"}),
            span(f"{COPY}[64 bytes]", 100, 100, "40", "0x5a10", id="1.1"),
            span(LAUNCH, 480, 5, "40", "41", id="2"),
            span("blur (Submitted)", 485, 15, "40", "0x5a10", id="2.1"),
            span("blur[SIMD16, {4, 1, 1}, {8, 1, 1}] (Execution)", 500, 100, "40", "0x5a10", id="2.1"),
        ],
        [("0", "copy", COPY, "unknown", 64, None, None), ("0", "kernel", "blur", None, None, 4, 480_000)],
        [("api", LAUNCH)],
    ),
    "jax": (
        [
            process_name(2, "/device:GPU:1"),
            thread_name(2, 1, "Stream #14(Compute,MemcpyH2D)"),
            thread_name(2, 2, "XLA Ops"),
            process_name(701, "/host:CPU"),
            span("$train.py:3 step", 50, 600, 701, 9),
            span("MemcpyH2D", 100, 100, 2, 1, memcpy_details="kind_src:pinned size:64"),
            span("fusion", 480, 5, 701, 9, correlation_id="2"),
            span(
                "fusion", 500, 100, 2, 1, correlation_id="2", kernel_details="regs:8 grid:4,1,1 block:8,1,1"
            ),
            span("fusion.1", 500, 100, 2, 2),
        ],
        [
            ("1", "copy", "MemcpyH2D", "HtoD", 64, None, None),
            ("1", "kernel", "fusion", None, None, 4, 480_000),
        ],
        [("python", "step"), ("api", "fusion")],
    ),
    "tensorflow": (
        [
            process_name(1, "/job:localhost/replica:0/task:0/device:GPU:1 Compute"),
            process_name(3, "/device:GPU:1/stream:all Compute"),
            process_name(5, "/device:GPU:1/memcpy Compute"),
            process_name(7, "/device:GPU:1/stream:12 Compute"),
            process_name(9, "/device:GPU:1/stream:13 Compute"),
            *(span("MEMCPYHtoD", 100, 100, pid, 0, "Op") for pid in (5, 9)),
            span("MatMul", 480, 5, 1, 0, "Op"),
            *(span("MatMul", 500, 100, pid, 0, "Op") for pid in (3, 7)),
        ],
        [
            ("1", "copy", "MEMCPYHtoD", "HtoD", None, None, None),
            ("1", "kernel", "MatMul", None, None, None, None),
        ],
        [("operator", "MatMul")],
    ),
    "mtia": (
        [
            span("dma_request", 100, 100, 9, 2, "mtia_ccp_events", direction="DEVICE_TO_HOST", size=64),
            span("event_wait", 200, 300, 9, 1, "mtia_ccp_events", stream=1),
            span("runFunction", 480, 5, 40, 41, "mtia_runtime", correlation=2),
            span("mul", 500, 100, 9, 1, "mtia_ccp_events", stream=1, correlation=2),
        ],
        [
            ("9", "copy", "dma_request", "DtoH", 64, None, None),
            ("9", "kernel", "mul", None, None, None, 480_000),
        ],
        [("api", "runFunction")],
    ),
    "rocprof v1": (
        [
            process_name(2, "CPU HIP API"),
            process_name(1, "COPY"),
            process_name(10, "GPU4"),
            rocprof(1, "CopyDeviceToHost", 100, **{"dev-id": "4"}),
            rocprof(2, "hipLaunchKernel", 380),
            rocprof(10, "scale(float*)", 500, **{"dev-id": "4"}),
        ],
        [
            ("4", "copy", "CopyDeviceToHost", "DtoH", None, None, None),
            ("4", "kernel", "scale(float*)", None, None, None, None),
        ],
        [("api", "hipLaunchKernel")],
    ),
    "no args": (
        [span("Memcpy DtoD", 100, 100, 0, 7, "gpu_memcpy"), span("scale", 500, 100, 0, 7, "kernel")],
        [
            ("0", "copy", "Memcpy DtoD", "DtoD", None, None, None),
            ("0", "kernel", "scale", None, None, None, None),
        ],
        [],
    ),
}


@pytest.mark.parametrize("order", [list, reversed], ids=["as written", "metadata last"])
@pytest.mark.parametrize("dialect", DIALECTS)
def test_each_dialect_gives_its_ops_once_in_one_process(tmp_path, dialect, order):
    events, ops, spans = DIALECTS[dialect]
    run = write(tmp_path / "trace.json", list(order(events)))
    assert (run.rows(OPS), run.rows(SPANS)) == (ops, spans)
    assert device_totals(run) == [(2, 500_000, 300_000)]
    assert (run.value("SELECT count(*) FROM processes"), run.losses()) == (1, [])


def test_unitrace_names_its_host_rank_and_device(tmp_path):
    run = write(tmp_path / "trace.json", DIALECTS["unitrace"][0])
    assert run.rows("SELECT host, pid, rank FROM processes") == [("node1", 40, 3)]
    assert run.rows("SELECT device, name FROM devices") == [("1", "Some GPU")]


def test_the_sum_of_tensorflows_streams_is_read_if_they_are_absent(tmp_path):
    run = write(tmp_path / "trace.json", [it for it in DIALECTS["tensorflow"][0] if it["pid"] < 7])
    assert device_totals(run) == [(2, 500_000, 300_000)]


def test_another_tools_process_may_have_the_name_of_a_section_of_rocprofs(tmp_path):
    run = write(tmp_path / "trace.json", [process_name(7, "GPU0"), span("draw", 1, 1)])
    assert run.rows(SPANS) == [("marker", "draw")]


def test_an_op_of_an_unknown_category_is_read_if_it_has_a_grid_and_else_reported(tmp_path):
    op = dict(device=0, stream=1, correlation=1)
    events = [span("a", 1, 1, cat="npu_task", **op, grid=[2, 1, 1]), span("b", 3, 1, cat="npu_task", **op)]
    run = write(tmp_path / "trace.json", [*events, span("c", 5, 1, cat=" \uff2bERNEL.")])
    assert run.column("SELECT name FROM device_ops ORDER BY 1") == ["a", "c"]
    assert loss_counts(run) == [("device_ops_missing", 1)]


START_NS = 1_750_000_000_000_000_000


def plane(name, lines=(), **stats):
    """`lines` maps a line's name to its events, each a name, a start and a duration in µs, and its stats."""
    event_names, stat_names = {}, {}

    def stats_of(values):
        ids = {key: stat_names.setdefault(key, len(stat_names) + 1) for key in values}
        return [{1: ids[key], 5 if isinstance(value, str) else 3: value} for key, value in values.items()]

    def event(name, start, duration, values):
        id = event_names.setdefault(name, len(event_names) + 1)
        return {1: id, 2: start * 10**6, 3: duration * 10**6, 4: stats_of(values)}

    def table(names):
        return [{1: id, 2: {1: id, 2: name}} for name, id in names.items()]

    lines = [
        {1: 2**60 + index, 2: name, 3: 1000, 4: [event(*it) for it in events]}
        for index, (name, events) in enumerate(dict(lines).items())
    ]
    stats = stats_of(stats)
    return {2: name, 3: lines, 4: table(event_names), 5: table(stat_names), 6: stats}


def xplane(warnings=()):
    kernel = {"correlation_id": 2, "kernel_details": "regs:8 grid:4,1,1 block:8,1,1"}
    stream = [("MemcpyH2D", 100, 100, {"memcpy_details": "size:64"}), ("fusion", 500, 100, kernel)]
    host = [("$train.py:3 step", 50, 600, {}), ("cuLaunchKernel", 480, 5, {"correlation_id": 2})]
    planes = [
        plane("/device:GPU:1", {"Stream #14(Compute)": stream, "XLA Modules": [("jit_step", 100, 500, {})]}),
        plane("/host:CPU", {"python": host}, process_id=40),
        plane("Task Environment", profile_start_time=START_NS),
    ]
    return message({1: planes, 3: list(warnings), 4: "node1"})


def test_an_xplane_fills_the_tables(tmp_path):
    (tmp_path / "node1.xplane.pb").write_bytes(xplane())
    run = Run(tmp_path / "node1.xplane.pb")
    assert run.rows(OPS) == [
        ("1", "copy", "MemcpyH2D", "HtoD", 64, None, None),
        ("1", "kernel", "fusion", None, None, 4, START_NS + 481_000),
    ]
    assert run.rows("SELECT stream, file, line FROM device_ops WHERE kind = 'kernel'") == [
        (14, "train.py", 3)
    ]
    assert run.rows(SPANS) == [("python", "step"), ("api", "cuLaunchKernel")]
    assert run.rows("SELECT host, pid, name FROM processes JOIN threads USING (process)") == [
        ("node1", 40, "python")
    ]
    assert run.losses() == []


def test_an_xplanes_warnings_and_its_cut_are_losses(tmp_path):
    path = tmp_path / "node1.xplane.pb"
    path.write_bytes(xplane(["12 GPU events were dropped"]))
    assert Run(path).losses() == ["node1.xplane.pb: the profiler reports: 12 GPU events were dropped"]
    whole = xplane()
    path.write_bytes(whole[: whole.index(b"/host:CPU")])
    assert (device_totals(Run(path)), loss_counts(Run(path))) == ([(2, 500_000, 300_000)], [("damaged", 1)])


@pytest.mark.parametrize(
    ("protobuf", "losses"),
    [(xplane(), []), (None, []), (xplane()[:100], [("damaged", 1)])],
    ids=["whole", "none", "cut"],
)
def test_a_jax_log_folder_counts_its_recording_once(tmp_path, protobuf, losses):
    session = tmp_path / "logs/plugins/profile/2026_01_01_00_00_00"
    session.mkdir(parents=True)
    text = write(tmp_path / "trace.json", DIALECTS["jax"][0]).path.read_bytes()
    (session / "node1.trace.json.gz").write_bytes(gzip.compress(text))
    (session / "perfetto_trace.json.gz").write_bytes(gzip.compress(text + b"\n"))
    if protobuf:
        (session / "node1.xplane.pb").write_bytes(protobuf)
    for run in Run(session), Run(tmp_path / "logs"):
        assert (device_totals(run), run.calls("step")) == ([(2, 500_000, 300_000)], 1)
        assert loss_counts(run) == losses
