"""Reading rocprofv3's database, results JSON, CSV files and Perfetto trace."""

import gzip
import json
import random
import sqlite3
from contextlib import closing

import pytest
from support import pftrace
from support.harness import PUBLIC_TRACES, Run, lanescope, needs_public_traces

T = 342_331_487_000_000
SPANS = "SELECT tid, kind, name, start_ns, end_ns, depth, correlation FROM spans ORDER BY start_ns"
OPS = (
    "SELECT device, stream, kind, name, start_ns, end_ns, launch_ns, direction, grid_x, block_x, registers"
    " FROM device_ops ORDER BY start_ns"
)
EXPECTED = {
    SPANS: [
        (9, "marker", "step, 1", T, T + 90, 0, None),
        (9, "api", "hipLaunchKernel", T + 10, T + 20, 1, 2),
    ],
    OPS: [
        ("1", 4, "kernel", "scale(float*, int)", T + 31, T + 47, T + 10, None, 96, 256, 8),
        ("1", 4, "copy", "Memcpy HtoD", T + 50, T + 60, None, "HtoD", None, None, None),
    ],
    "SELECT pid FROM processes": [(9,)],
    "SELECT device, name FROM devices": [("1", "MI300X")],
    "SELECT reason FROM losses": [],
}
CALLS = "Domain,Function,Process_Id,Thread_Id,Correlation_Id,Start_Timestamp,End_Timestamp"
CSV = {
    "agent_info": ["Node_Id,Logical_Node_Id,Product_Name", [0, 0, "EPYC"], [5, 1, "MI300X"]],
    "hip_api_trace": [CALLS, ["HIP_RUNTIME_API_EXT", "hipLaunchKernel", 9, 9, 2, T + 10, T + 20]],
    "marker_api_trace": [CALLS, ["MARKER_CORE_RANGE_API", "step, 1", 9, 9, 1, T, T + 90]],
    "kernel_trace": [
        "Agent_Id,Queue_Id,Stream_Id,Kernel_Name,Correlation_Id,Start_Timestamp,End_Timestamp,VGPR_Count,"
        "Workgroup_Size_X,Grid_Size_X",
        ["Agent 1", 2, 4, "scale(float*, int)", 2, T + 31, T + 47, 8, 256, 24576],
    ],
    "memory_copy_trace": [
        "Direction,Stream_Id,Source_Agent_Id,Destination_Agent_Id,Correlation_Id,Start_Timestamp,End_Timestamp",
        ["MEMORY_COPY_HOST_TO_DEVICE", 4, "Agent 0", "Agent 1", 3, T + 50, T + 60],
    ],
    "kernel_stats": ["Name,Calls", ["scale(float*, int)", 1]],
}


def as_written(header, rows):
    return "".join(",".join(map(json.dumps, row)) + "\n" for row in [header.split(","), *rows]).encode()


def as_saved_again(header, rows):
    empty = ";" * header.count(",")
    lines = [
        "My run" + empty,
        header.upper().replace(",", ";"),
        empty,
        *(";".join(map(str, it)) for it in rows),
        "",
    ]
    return ("\r\n".join(lines) + "\r\n").encode("utf-8-sig")


def write_csv(folder, style=as_written, prefix="out"):
    for stem, (header, *rows) in CSV.items():
        (folder / f"{prefix}_{stem}.csv").write_bytes(style(header, rows))


def results():
    def entry(kind, operation, correlation, start, end, **rest):
        times = {"start_timestamp": T + start, "end_timestamp": T + end}
        return dict(
            kind=kind,
            operation=operation,
            thread_id=9,
            correlation_id={"internal": correlation},
            **times,
            **rest,
        )

    cpu, gpu, stream = {"handle": 70}, {"handle": 71}, {"handle": 4}
    dispatch = {
        "agent_id": gpu,
        "queue_id": {"handle": 2},
        "kernel_id": 6,
        "group_segment_size": 0,
        "workgroup_size": {"x": 256, "y": 1, "z": 1},
        "grid_size": {"x": 24576, "y": 1, "z": 1},
    }
    kinds = [["hipLaunchKernel"], ["roctxMarkA", "roctxThreadRangeA"], ["MEMORY_COPY_HOST_TO_DEVICE"], []]
    process = {
        "metadata": {"pid": 9, "node": {"hostname": "node1"}, "command": ["./app", "a b"]},
        "agents": [
            {"id": cpu, "logical_node_id": 0, "product_name": "EPYC"},
            {"id": gpu, "logical_node_id": 1, "product_name": "MI300X"},
        ],
        "strings": {
            "buffer_records": [{"operations": it} for it in kinds],
            "marker_api": [{"key": 1, "value": "step, 1"}],
        },
        "kernel_symbols": [
            {"kernel_id": 6, "formatted_kernel_name": "scale(float*, int)", "arch_vgpr_count": 8}
        ],
        "buffer_records": {
            "kernel_dispatch": [entry(3, 0, 2, 31, 47, stream_id=stream, dispatch_info=dispatch)],
            "hip_api": [entry(0, 0, 2, 10, 20)],
            "marker_api": [entry(1, 1, 1, 0, 90)],
            "memory_copy": [
                entry(2, 0, 3, 50, 60, stream_id=stream, src_agent_id=cpu, dst_agent_id=gpu, bytes=64)
            ],
            "scratch_memory": [],
        },
    }
    return {"rocprofiler-sdk-tool": [process]}


def rocpd_tables(pid=9):
    """Ids differ from the pids, tids and nodes that they stand for, as rocprof-sys has them."""
    strings = ["HIP_RUNTIME_API_EXT", "hipLaunchKernel", "MARKER_CORE_RANGE_API", "roctxThreadRangeA"]
    strings += ["MEMORY_COPY_HOST_TO_DEVICE", "roctxProcessRangeA"]
    return {
        "metadata": ["tag value", ["schema_version", "3"]],
        "string": ["string", *([it] for it in strings)],
        "info_node": ["hostname", ["node1"]],
        "info_process": ["nid pid command environment", [1, pid, "./app", '{"PMI_RANK": "3"}']],
        "info_thread": ["pid tid name", [1, 9, "main"]],
        "info_agent": ["logical_index product_name", [0, "EPYC"], [1, "MI300X"]],
        "info_kernel_symbol": [
            "kernel_name display_name arch_vgpr_count",
            ["_Z5scale", "scale(float*, int)", 8],
        ],
        "event": [
            "category_id stack_id correlation_id extdata",
            *([1, 2, 0, "{}"], [3, 1, 0, '{"message": "step, 1"}'], [None, 2, 0, "{}"], [None, 3, 0, "{}"]),
        ],
        "region": [
            "pid tid start end name_id event_id",
            [1, 1, T + 10, T + 20, 2, 1],
            [1, 1, T, T + 90, 4, 2],
        ],
        "kernel_dispatch": [
            "pid agent_id kernel_id queue_id stream_id start end workgroup_size_x grid_size_x event_id",
            [1, 2, 1, 2, 4, T + 31, T + 47, 256, 24576, 3],
        ],
        "memory_copy": [
            "pid start end name_id src_agent_id dst_agent_id size stream_id event_id",
            [1, T + 50, T + 60, 5, 1, 2, 64, 4, 4],
        ],
        "track": ["pid tid", [1, 1]],
        "sample": ["track_id timestamp event_id"],
        "memory_allocate": ["size"],
    }


def write_rocpd(path, content=None, suffix="_0198_a", key="INTEGER PRIMARY KEY"):
    with closing(sqlite3.connect(path)) as database, database:
        for name, (header, *rows) in (content or rocpd_tables()).items():
            table, columns = '"' + f"rocpd_{name}{suffix}".replace('"', '""') + '"', header.split()
            database.execute(f"CREATE TABLE {table} (id {key}, {', '.join(map(json.dumps, columns))})")
            numbered = [[number, *row] for number, row in enumerate(rows, 1)]
            database.executemany(f"INSERT INTO {table} VALUES (?{', ?' * len(columns)})", numbered)
    return path


def write_pftrace(path):
    def whole(start, end, uuid, name, category, **annotations):
        begin = pftrace.event(T + start, pftrace.BEGIN, uuid, name, category, tid=9, **annotations)
        return begin + pftrace.event(T + end, pftrace.END, uuid)

    shape = {"workgroup_size": 256, "grid_size": 24576, "VGPR_Count": 8}
    agents = {"src_agent": "Agent-0", "dst_agent": "Agent-1"}
    packets = [
        pftrace.process(1, pid=9)
        + pftrace.track(2, "THREAD 1 (9)", 1)
        + pftrace.track(3, 'STREAM [" 4 "] ', 1),
        whole(10, 20, 2, "hipLaunchKernel", "hip_api", corr_id=2, kind=21),
        whole(0, 90, 2, "step, 1", "marker_api", corr_id=1, kind=32, operation=1),
        whole(
            50,
            60,
            3,
            "MEMORY_COPY_HOST_TO_DEVICE",
            "memory_copy",
            corr_id=3,
            stream_ID=4,
            copy_bytes=64,
            **agents,
        ),
        whole(
            31,
            47,
            3,
            "scale(float*, int)",
            "kernel_dispatch",
            corr_id=2,
            stream_ID=4,
            agent="Agent-1",
            **shape,
        ),
    ]
    path.write_bytes(b"".join(packets))
    return path


def tables(path):
    return {query: Run(path).rows(query) for query in EXPECTED}


@pytest.mark.parametrize(
    "style", [as_written, as_saved_again, lambda *table: gzip.compress(as_written(*table))]
)
def test_csv_files_fill_the_tables(tmp_path, style):
    write_csv(tmp_path, style)
    assert tables(tmp_path) == EXPECTED


@pytest.mark.parametrize("records_first", [False, True])
def test_the_json_gives_the_same_and_is_not_counted_twice(tmp_path, records_first):
    (tmp_path / "out_results.json").write_text(json.dumps(results(), sort_keys=records_first))
    write_csv(tmp_path)
    assert tables(tmp_path) == EXPECTED
    assert Run(tmp_path).rows("SELECT host, command FROM processes") == [("node1", "./app 'a b'")]
    assert Run(tmp_path).value("SELECT sum(bytes) FROM device_ops") == 64


def test_a_cut_json_gives_way_to_the_csv_files(tmp_path):
    (tmp_path / "out_results.json").write_text(json.dumps(results())[:200])
    write_csv(tmp_path)
    assert Run(tmp_path).rows(OPS) == EXPECTED[OPS]
    assert Run(tmp_path).losses() == ["out_results.json is cut short, so the CSV files beside it were read"]


@pytest.mark.parametrize("suffix", ["_0198_a", "", '"; DROP TABLE x; --'])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_the_database_gives_the_same(tmp_path, suffix, pack):
    path = write_rocpd(tmp_path / "out_results.db", suffix=suffix)
    path.write_bytes(pack(path.read_bytes()))
    assert tables(tmp_path) == EXPECTED
    assert Run(path).rows("SELECT host, rank, command FROM processes") == [("node1", 3, "./app")]
    assert Run(path).rows("SELECT tid, name FROM threads") == [(9, "main")]
    assert Run(path).value("SELECT sum(bytes) FROM device_ops") == 64


def test_the_perfetto_trace_gives_the_same_but_for_the_devices_name(tmp_path):
    write_pftrace(tmp_path / "out_results.pftrace")
    assert tables(tmp_path) == {**EXPECTED, "SELECT device, name FROM devices": []}
    assert Run(tmp_path).value("SELECT sum(bytes) FROM device_ops") == 64


def test_no_format_is_counted_beside_a_fuller_one(tmp_path):
    write_pftrace(tmp_path / "out_results.pftrace")
    write_csv(tmp_path)
    assert tables(tmp_path) == EXPECTED
    database = write_rocpd(tmp_path / "out_results.db")
    assert (tables(tmp_path), Run(tmp_path).value("SELECT rank FROM processes")) == (EXPECTED, 3)
    (tmp_path / "out_results.json").write_text(json.dumps(results()))
    assert tables(tmp_path) == EXPECTED

    (tmp_path / "out_results.json").unlink()
    database.write_bytes(database.read_bytes()[:-5000])
    assert Run(tmp_path).rows(OPS) == EXPECTED[OPS]
    assert Run(tmp_path).losses() == ["out_results.db is cut short, so the CSV files beside it were read"]


def test_rocprof_sys_files_are_counted_once(tmp_path):
    for name in ("perfetto-trace-0.proto", "perfetto-trace-1.proto", "merged.proto"):
        write_pftrace(tmp_path / name)
    write_rocpd(tmp_path / "rocpd-1.db")
    assert Run(tmp_path).rows("SELECT process, count(*) FROM device_ops GROUP BY 1") == [(0, 2), (1, 2)]


def test_several_processes_in_a_database_and_a_merged_one_beside_its_parts(tmp_path):
    two = rocpd_tables(pid=20)
    two["info_process"].append([1, 21, "child", "{}"])
    two["region"].append([2, 1, T, T + 5, 2, 1])
    for path in ("merged.db", "20_results.db"):
        write_rocpd(tmp_path / path, two, suffix="_0198_b")
    write_rocpd(tmp_path / "merged.db")
    query = "SELECT pid, count(*) FROM spans JOIN processes USING (process) GROUP BY 1"
    assert Run(tmp_path / "merged.db").rows(query) == Run(tmp_path).rows(query) == [(9, 2), (20, 2), (21, 1)]


def test_marks_ranges_and_what_the_database_has_besides(tmp_path):
    content = rocpd_tables()
    content["metadata"][1][1] = "4.1"
    content["region"][1:] = [[1, 1, T, T + 5, 6, 2], [1, 1, T, None, 2, 1]]
    content["sample"] += [[1, T + 7, 2], [1, T + 8, None]]
    content["memory_allocate"] += [[1], [2]]
    run = Run(write_rocpd(tmp_path / "r.db", content))
    assert run.rows("SELECT name, end_ns - start_ns, detached FROM spans ORDER BY start_ns") == [
        ("step, 1", 5, 1),
        ("step, 1", 0, 0),
    ]
    assert run.rows("SELECT reason, count FROM losses") == [
        ("r.db has rocpd's schema 4.1, and was read as schema 3", 1),
        ("r.db: records are damaged, and were skipped", 1),
        ("r.db: records of memory_allocate are not read", 2),
        ("r.db: samples of stacks and counters are not read", 1),
    ]


@pytest.mark.timeout(20)
def test_a_database_with_no_keys_or_with_endless_views_is_read_in_time(tmp_path):
    content, count = rocpd_tables(), 50_000
    content["event"] += [[1, 9, 0, "{}"]] * count
    content["region"][1:] = [[1, 1, n, n + 1, 2, count] for n in range(count)]
    del content["memory_copy"], content["info_agent"]
    path = write_rocpd(tmp_path / "r.db", content, suffix="", key="")
    endless = "WITH RECURSIVE n(id) AS (SELECT 1 UNION ALL SELECT 1 FROM n) SELECT * FROM n"
    with closing(sqlite3.connect(path)) as database:
        for name in ("memory_copy", "info_agent"):
            database.execute(f"CREATE VIEW rocpd_{name} AS {endless}")
    assert Run(path).counts() == {"hipLaunchKernel": count}


def test_a_cut_database_gives_what_it_holds(tmp_path):
    content = rocpd_tables()
    content["region"] = content.pop("region")[:1] + [[1, 1, n, n + 1, 2, 1] for n in range(20_000)]
    path = write_rocpd(tmp_path / "r.db", content)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    assert 5000 < Run(path).calls("hipLaunchKernel") < 20_000
    assert any("cut short" in reason for reason in Run(path).losses())


def test_each_prefix_is_a_process(tmp_path):
    for prefix in ("100", "200"):
        write_csv(tmp_path, prefix=prefix)
    assert Run(tmp_path).rows("SELECT process, count(*) FROM device_ops GROUP BY 1") == [(0, 2), (1, 2)]


def test_rounded_times_and_cut_rows_are_reported(tmp_path):
    path = tmp_path / "calls.csv"
    path.write_bytes(
        as_saved_again(CALLS, [["HIP", "hipFree", 9, 9, 1, "3,42331E+14", "3,42331E+14"], ["HIP", "hip"]])
    )
    assert Run(path).rows("SELECT name, start_ns FROM spans") == [("hipFree", 342_331_000_000_000)]
    assert Run(path).losses() == [
        "calls.csv: records are damaged, and were skipped",
        "calls.csv: times were rounded, as a spreadsheet does, so durations are wrong",
    ]
    path.write_bytes(CALLS.encode() + b'\n"' + b"x" * (17 << 20))
    assert "limit of 16 MiB" in lanescope("report", path, status=1).stderr


def test_what_is_not_read_is_counted(tmp_path):
    document = results()
    document["rocprofiler-sdk-tool"][0]["buffer_records"]["scratch_memory"] = [{}, {}]
    (tmp_path / "r.json").write_text(json.dumps(document))
    losses = Run(tmp_path).rows("SELECT reason, count FROM losses")
    assert losses == [("r.json: records of scratch_memory are not read", 2)]


def test_json_that_is_cut_anywhere_says_so(tmp_path):
    text, path = json.dumps(results()), tmp_path / "r.json"
    for cut in random.Random(1).sample(range(30, len(text)), 60):
        path.write_text(text[:cut])
        report = Run(path).report()
        assert any("cut short" in loss["reason"] for loss in report["losses"])
        assert (report["kernels"] != []) == (cut >= text.index('], "hip_api"'))


@needs_public_traces
@pytest.mark.parametrize(
    ("name", "figures"),
    {
        "rocprofv3-results.json.gz": (43915, 15122023494, 10888911160, 0),
        "rocprofv3-csv": (144, 180266420, 178409039, 920),
    }.items(),
)
def test_public_traces_give_their_ops_span_idle_time_and_calls(name, figures):
    report = Run(PUBLIC_TRACES / name).report()
    (device,) = report["devices"]
    assert (
        device["ops"],
        device["span_ns"],
        device["span_ns"] - device["busy_ns"],
        report["spans"],
    ) == figures
    # The CSV files hold a thin sample of their recording, so few of the 181 launches have their kernel.
    expected = [("device_ops_missing", 178)] if name == "rocprofv3-csv" else []
    assert [(loss["code"], loss["count"]) for loss in report["losses"]] == expected


def test_a_sync_in_the_json_names_its_stream(tmp_path):
    document = results()
    (process,) = document["rocprofiler-sdk-tool"]
    process["strings"]["buffer_records"][0]["operations"] += ["hipStreamSynchronize", "hipDeviceSynchronize"]
    calls = process["buffer_records"]["hip_api"]
    for operation in [1, 2]:
        own = {
            "operation": operation,
            "correlation_id": {"internal": 10 + operation},
            "stream_id": {"handle": 4},
        }
        calls.append(
            calls[0] | own | {"start_timestamp": T + 30 * operation, "end_timestamp": T + 31 * operation}
        )
    path = tmp_path / "out_results.json"
    path.write_text(json.dumps(document))
    assert Run(path).rows(
        "SELECT kind, from_device, from_stream, to_tid, to_ns FROM edges ORDER BY to_ns"
    ) == [
        ("sync", "1", 4, 9, T + 31),
        ("sync", None, None, 9, T + 62),
    ]
