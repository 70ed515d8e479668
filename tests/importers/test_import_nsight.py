"""Reading the SQLite export of Nsight Systems."""

import gzip
import sqlite3

import pytest
from support.harness import Run, lanescope

EPOCH = 1_779_630_014_975_716_426


def global_id(pid, tid=0):
    return 1 << 48 | pid << 24 | tid


def write(path, **tables):
    """A table is its columns and then its rows."""
    database = sqlite3.connect(path)
    for name, (columns, *rows) in tables.items():
        database.execute(f"CREATE TABLE {name} ({columns})")
        database.executemany(f"INSERT INTO {name} VALUES ({','.join('?' * len(rows[0]))})", rows)
    database.commit()
    database.close()
    return Run(path)


THREAD = global_id(5, 6)
OP = "start, end, deviceId, streamId, correlationId, globalPid"
TABLES = {
    "StringIds": [
        "id INTEGER PRIMARY KEY, value",
        (1, "cudaLaunchKernel_v7000"),
        (2, "add(int)"),
        (3, "main"),
    ],
    "TARGET_INFO_SESSION_START_TIME": ["utcEpochNs", (EPOCH,)],
    "TARGET_INFO_SYSTEM_ENV": ["name, value", ("Hostname", "node1"), ("CpuCores", "8")],
    "TARGET_INFO_GPU": ["id, name", (0, "H100"), (1, "unused")],
    "PROCESSES": ["globalPid, name", (global_id(5), "python3"), (global_id(1), "init")],
    "ThreadNames": ["nameId, globalTid", (3, THREAD), (3, global_id(5, 99))],
    "CUPTI_ACTIVITY_KIND_RUNTIME": ["start, end, globalTid, correlationId, nameId", (10, 20, THREAD, 7, 1)],
    "CUPTI_ACTIVITY_KIND_KERNEL": [
        f"{OP}, demangledName, gridX, staticSharedMemory, dynamicSharedMemory",
        (30, 40, 0, 7, 7, global_id(5), 2, 64, 8, 16),
        (31, 41, 0, 7, 7, global_id(8), 2, 64, 0, 0),
    ],
    "CUPTI_ACTIVITY_KIND_MEMCPY": [f"{OP}, bytes, copyKind", (50, 60, 0, 7, 8, global_id(5), 4, 2)],
    "CUPTI_ACTIVITY_KIND_MEMSET": [f"{OP}, bytes", (70, 80, 0, 7, 9, global_id(5), 32)],
    "NVTX_EVENTS": [
        "start, end, eventType, text, textId, domainId, globalTid",
        (-5, None, 59, None, 3, 0, THREAD),
        (5, 25, 59, "aten::add, seq = 4, op_id = 9", None, 0, THREAD),
        (6, 90, 60, "load", None, 1, THREAD),
        (26, None, 34, "tick", None, 0, THREAD),
        (1, None, 75, "io", None, 1, THREAD),
    ],
}


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_an_export_fills_the_tables(tmp_path, pack):
    run = write(tmp_path / "report.sqlite", **TABLES)
    run.path.write_bytes(pack(run.path.read_bytes()))
    assert run.rows("SELECT host, pid, command FROM processes") == [
        ("node1", 5, "python3"),
        ("node1", 8, "report.sqlite"),
    ]
    assert run.rows("SELECT * FROM threads") == [(0, 6, "main")]
    assert run.rows("SELECT * FROM devices") == [(0, "0", "H100"), (1, "0", "H100")]
    times = f"start_ns - {EPOCH} AS start, end_ns - {EPOCH} AS end"
    assert run.rows(f"SELECT name, {times}, domain, unfinished, detached FROM spans ORDER BY 2") == [
        ("main", -5, 90, None, 1, 0),
        ("aten::add", 5, 25, None, 0, 0),
        ("load", 6, 90, "io", 0, 1),
        ("cudaLaunchKernel", 10, 20, None, 0, 0),
        ("tick", 26, 26, None, 0, 0),
    ]
    assert run.rows(
        f"SELECT process, name, {times}, launch_tid, bytes, shared_bytes FROM device_ops ORDER BY 3"
    ) == [
        (0, "add(int)", 30, 40, 6, None, 24),
        (1, "add(int)", 31, 41, None, None, 0),
        (0, "Memcpy DtoH", 50, 60, None, 4, None),
        (0, "Memset", 70, 80, None, 32, None),
    ]
    assert run.losses() == []
    assert [path.name for path in tmp_path.iterdir()] == ["report.sqlite"]


def launches(*statuses):
    """Of graphs, with the correlations from 20 on."""
    rows = [(100 * (1 + n), 110 + 100 * n, THREAD, 20 + n, 4, status) for n, status in enumerate(statuses)]
    return {
        "StringIds": [
            *TABLES["StringIds"],
            (4, "cudaGraphLaunch_v10000"),
            (5, "cudaDeviceSynchronize_v3020"),
        ],
        "CUPTI_ACTIVITY_KIND_RUNTIME": [
            "start, end, globalTid, correlationId, nameId, returnValue",
            *rows,
            (900, 990, THREAD, 50, 5, 0),
        ],
    }


def test_a_graph_that_was_timed_as_a_whole_is_one_op(tmp_path):
    graphs = [f"{OP}, graphId", (120, 180, 0, 7, 20, global_id(5), 2), (220, 280, 0, 7, 21, global_id(5), 2)]
    run = write(tmp_path / "r.sqlite", **launches(0, 0), CUPTI_ACTIVITY_KIND_GRAPH_TRACE=graphs)
    assert run.rows("SELECT name, launch_ns FROM device_ops") == [
        ("CUDA graph 2", 100),
        ("CUDA graph 2", 200),
    ]
    assert run.rows("SELECT count, fix FROM losses") == [(2, "record with --cuda-graph-trace=node")]


def test_a_launch_with_no_op_is_a_loss_unless_it_failed(tmp_path):
    run = write(tmp_path / "r.sqlite", **launches(0, 9, 0))
    assert run.rows("SELECT code, count FROM losses") == [("device_ops_missing", 2)]


def test_nsights_warnings_and_errors_are_kept_whatever_they_say(tmp_path):
    routine = "No NVTX events collected. Does the process use NVTX?"
    levels = [(1, "Events were dropped."), (2, "a"), (2, "a"), (3, "b"), (4, "c"), (2, routine)]
    run = write(tmp_path / "r.sqlite", **TABLES, DIAGNOSTIC_EVENT=["severity, text", *levels])
    assert run.rows("SELECT severity, substr(reason, 33), count FROM losses ORDER BY 1, 2") == [
        ("error", "a", 2),
        ("error", "b", 1),
        ("info", routine, 1),
    ]


def test_any_other_table_of_events_is_counted(tmp_path):
    others = {"VULKAN_WORKLOAD": ["start, end", (1, 2), (3, 4)], "PROFILER_OVERHEAD": ["start, end", (1, 2)]}
    run = write(tmp_path / "r.sqlite", **TABLES, **others)
    assert run.rows("SELECT reason, count FROM losses") == [
        ("r.sqlite: records of VULKAN_WORKLOAD are not read", 2)
    ]


def test_a_cut_export_gives_what_it_holds(tmp_path):
    calls = [(index, index + 1, THREAD, 1) for index in range(20_000)]
    run = write(
        tmp_path / "r.sqlite",
        StringIds=TABLES["StringIds"],
        CUPTI_ACTIVITY_KIND_RUNTIME=["start, end, globalTid, nameId", *calls],
    )
    run.path.write_bytes(run.path.read_bytes()[: run.path.stat().st_size // 2])
    assert 9000 < run.calls("cudaLaunchKernel") < 11_000
    assert any("cut short" in reason for reason in run.losses())


def test_a_column_whose_name_is_not_text_is_passed_over(tmp_path):
    calls = ["spare_column, start, end, globalTid, nameId", (0, 1, 2, THREAD, 1)]
    run = write(tmp_path / "r.sqlite", StringIds=TABLES["StringIds"], CUPTI_ACTIVITY_KIND_RUNTIME=calls)
    run.path.write_bytes(run.path.read_bytes().replace(b"spare_column", b"\xff" * 12))
    assert run.calls("cudaLaunchKernel") == 1


def test_other_databases_are_refused_and_views_never_run(tmp_path):
    run = write(tmp_path / "r.sqlite", songs=["title", ("one",)])
    assert "nsys export" in lanescope("report", run.path, status=1).stderr
    endless = "WITH RECURSIVE r(start) AS (SELECT 1 UNION ALL SELECT start + 1 FROM r) SELECT * FROM r"
    sqlite3.connect(run.path).executescript(
        f"CREATE TABLE StringIds (id, value); CREATE VIEW NVTX_EVENTS AS {endless}"
    )
    assert run.report()["spans"] == 0


NAMES = ["cudaEventRecord", "cudaStreamWaitEvent", "cudaEventSynchronize", "cudaStreamSynchronize"]
NAMES += ["cudaLaunchKernel", "Command buffer full", "nanosleep", "sem_wait", "pread64", "poll"]
STRINGS = ["id INTEGER PRIMARY KEY, value", *enumerate(NAMES)]
CALLS = "start, end, globalTid, correlationId, nameId"


def test_syncs_events_and_a_full_queue_become_edges(tmp_path):
    process = global_id(5)
    calls = [(10 * at, 10 * at + 5, THREAD, at, name) for at, name in enumerate([0, 1, 0, 2, 3, 4], 1)]
    run = write(
        tmp_path / "report.sqlite",
        StringIds=STRINGS,
        CUPTI_ACTIVITY_KIND_RUNTIME=[CALLS, *calls],
        CUPTI_ACTIVITY_KIND_CUDA_EVENT=[
            "deviceId, streamId, correlationId, globalPid, eventId",
            (0, 9, 3, process, 1),
            (0, 7, 1, process, 1),
        ],
        CUPTI_ACTIVITY_KIND_SYNCHRONIZATION=[
            f"{OP}, syncType, eventId",
            (21, 22, 0, 8, 2, process, 2, 1),
            (41, 42, 0, 2**32 - 1, 4, process, 1, 1),
            (51, 52, 0, 8, 5, process, 3, 2**32 - 1),
        ],
        CUPTI_ACTIVITY_KIND_OVERHEAD=[
            "start, end, globalTid, nameId",
            (61, 64, THREAD, 5),
            (62, 63, THREAD, 9),
        ],
        CUPTI_ACTIVITY_KIND_MEMCPY=[
            f"{OP}, copyKind, srcKind, dstKind",
            (70, 71, 0, 7, 6, process, 1, 0, 2),
            (72, 73, 0, 7, 6, process, 2, 2, 1),
            (74, 75, 0, 7, 6, process, 8, 2, 2),
        ],
    )
    assert run.rows(
        "SELECT kind, from_stream, from_ns, to_tid, to_stream, to_ns FROM edges ORDER BY to_ns"
    ) == [
        ("stream", 7, 10, None, 8, 20),
        ("sync", 9, 30, 6, None, 45),
        ("sync", 8, 50, 6, None, 55),
        ("queue", None, 61, 6, None, 64),
    ]
    assert run.column("SELECT pageable FROM device_ops ORDER BY start_ns") == [1, 0, None]
    assert run.losses() == []


def test_blocking_calls_and_preemptions_become_waits(tmp_path):
    blocking = [(10, 20, 6), (32, 38, 7), (50, 60, 8), (70, 80, 9), (90, 95, 7)]
    switches = [
        (11, 0, 2),
        (19, 1, 0),
        (55, 0, 1),
        (65, 1, 0),
        (82, 0, 1),
        (86, 1, 0),
        (91, 0, 0),
        (94, 1, 0),
    ]
    run = write(
        tmp_path / "report.sqlite",
        StringIds=STRINGS,
        CUPTI_ACTIVITY_KIND_RUNTIME=[CALLS, (30, 40, THREAD, 1, 3)],
        OSRT_API=["start, end, nameId, globalTid", *[(*row, THREAD) for row in blocking]],
        SCHED_EVENTS=["start, isSchedIn, threadState, globalTid", *[(*row, THREAD) for row in switches]],
        ENUM_SAMPLING_THREAD_STATE=["id, name", (0, "Unknown"), (1, "Running"), (2, "Interruptible")],
    )
    assert run.rows("SELECT tid, kind, call, start_ns, end_ns FROM waits ORDER BY start_ns") == [
        (6, "sleep", "nanosleep", 10, 20),
        (6, "file", "pread64", 50, 60),
        (6, "core", None, 60, 65),
        (6, "core", None, 82, 86),
        (6, "thread", "sem_wait", 90, 95),
    ]
    assert run.rows("SELECT code, count FROM losses") == [("not_read", 1)]
