"""Reading rocprofv3's results JSON and CSV files."""

import gzip
import json
import random

import pytest
from harness import PUBLIC_TRACES, Run, lanescope, needs_public_traces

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
    assert report["losses"] == []
