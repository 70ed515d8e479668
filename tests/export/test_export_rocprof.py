"""`export` to AMD's formats."""

import json

import pytest
from support.harness import IMPORT_ERRORS, PUBLIC_TRACES, TESTS, Run, lanescope, needs_public_traces, perfetto
from support.rocm import read_csv, sqlite3

CUDA_RUN = TESTS / "data/faults/slow_loader"
KERNELS = "SELECT name, start_ns, end_ns, stream, grid_x, block_x FROM device_ops ORDER BY 2, 1"
VIEWS = {
    "code_objects": 14,
    "kernel_symbols": 22,
    "processes": 14,
    "threads": 13,
    "regions": 17,
    "region_args": 7,
    "samples": 15,
    "sample_regions": 17,
    "regions_and_samples": 17,
    "kernels": 38,
    "pmc_info": 11,
    "pmc_events": 14,
    "events_args": 12,
    "stream_args": 10,
    "memory_copies": 31,
    "memory_allocations": 25,
    "scratch_memory": 24,
    "counters_collection": 49,
    "top_kernels": 5,
    "busy": 5,
    "top": 5,
}


def export(trace, name, path, *options):
    return lanescope("export", trace, "--format", name, "-o", path, *options)


def assert_top_kernels_agree(database, trace):
    reported = {it["name"]: (it["count"], it["total_ns"]) for it in Run(trace).report()["kernels"]}
    top = sqlite3(database, "SELECT name, total_calls, total_duration, percentage FROM top_kernels")
    assert {name: (calls, round(micros * 1000)) for name, calls, micros, _ in top} == reported
    assert ([row[0] for row in top[:3]], sum(row[3] for row in top)) == (
        list(reported)[:3],
        pytest.approx(100),
    )


@needs_public_traces
def test_amds_own_trace_keeps_every_dispatch(tmp_path):
    trace = PUBLIC_TRACES / "rocprofv3-results.json.gz"
    export(trace, "rocpd", tmp_path / "out.db")
    export(trace, "rocprof-csv", tmp_path / "csv")
    (rows,) = map(read_csv, tmp_path.glob("csv/*_kernel_trace.csv"))
    assert [(len(rows),)] == sqlite3(tmp_path / "out.db", "SELECT count(*) FROM kernels") == [(43_915,)]
    assert_top_kernels_agree(tmp_path / "out.db", trace)
    assert (
        Run(tmp_path / "csv").rows(KERNELS)
        == Run(tmp_path / "out.db").rows(KERNELS)
        == Run(trace).rows(KERNELS)
    )


def test_a_cuda_run_as_a_database(tmp_path):
    database = tmp_path / "out.db"
    assert "no place for" in export(CUDA_RUN, "rocpd", database).stderr
    assert_top_kernels_agree(database, CUDA_RUN)
    assert sqlite3(database, "PRAGMA foreign_key_check") == []
    assert sqlite3(
        database, "SELECT count(*) FROM sqlite_master WHERE type = 'table' AND name LIKE 'rocpd%'"
    ) == [(20,)]
    assert {view: len(sqlite3(database, f"PRAGMA table_info({view})")) for view in VIEWS} == VIEWS
    filled = {view for view in VIEWS if sqlite3(database, f"SELECT 1 FROM {view} LIMIT 1")}
    assert filled >= {
        "code_objects",
        "kernel_symbols",
        "processes",
        "threads",
        "regions",
        "memory_copies",
        "busy",
        "top",
    }
    metadata = dict(sqlite3(database, "SELECT tag, value FROM rocpd_metadata"))
    assert (metadata["schema_version"], metadata["uuid"]) == ("3", "_" + metadata["guid"].replace("-", "_"))
    assert (len(metadata["guid"]), metadata["guid"][14]) == (36, "7")


@pytest.mark.parametrize("name", ["rocpd", "rocprof-json", "rocprof-csv", "rocprof-pftrace"])
def test_several_processes_and_a_window(tmp_path, name):
    trace, path = TESTS / "data/gloo", tmp_path / "out"
    counts = "SELECT count(*), sum(end_ns - start_ns) FROM device_ops GROUP BY process ORDER BY 2"
    export(trace, name, path, "--to", "50ms")
    early = Run(path).rows(counts)
    export(trace, name, path)
    assert early != Run(path).rows(counts)
    assert Run(path).rows(counts) == Run(trace).rows(counts)
    if name == "rocprof-json":
        assert len(json.loads(path.read_text())["rocprofiler-sdk-tool"]) == 3
    if name == "rocprof-pftrace":
        assert perfetto(path, IMPORT_ERRORS, "SELECT count(*) FROM slice WHERE dur < 0") == [[], [(0,)]]


def test_a_folder_of_rocprofv3s_own_files_is_not_replaced(tmp_path):
    (tmp_path / "out_kernel_trace.csv").write_text("precious")
    assert (
        "not part of an earlier export"
        in lanescope("export", CUDA_RUN, "--format", "rocprof-csv", "-o", tmp_path, status=1).stderr
    )
