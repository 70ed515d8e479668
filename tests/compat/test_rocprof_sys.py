"""The stand-ins rocprof-sys-run, -sample and -avail: their settings, the user API, and their files."""

import csv
import json
import re
import subprocess

import pytest
from lanescope.testing import check_timemory, check_trace
from support.harness import IMPORT_ERRORS, PYTHON, TESTS, Run, perfetto
from support.rocm import sqlite3

REGIONS = [("app", 1, 0), ("outer", 1, 1), ("inner", 3, 2), ("tick", 3, 2), ("worker", 1, 0)]
SLICES = "SELECT name, count(*), depth FROM slice GROUP BY 1, 3 ORDER BY min(ts)"
EVERYTHING = ["-T", "-P", "--use-rocpd"]


def calls(path, metric="wall_clock"):
    return check_timemory(path / f"{metric}.json", metric).details["calls"]


def test_every_file_has_the_regions(rocprof_sys, rocprofsys_api):
    done = rocprof_sys(
        "run", *EVERYTHING, "--", rocprofsys_api, 0, 3, status=3, TIMEMORY_COMPONENTS="wall_clock,trip_count"
    )
    out = rocprof_sys.out
    assert done.stdout == "0: success\npushing worker\n" and "warning" not in done.stderr
    assert (
        sorted(re.findall("Outputting 'out/(.*)'", done.stderr))
        == rocprof_sys.files()
        == [
            "functions.json",
            "metadata.json",
            "perfetto-trace.proto",
            "rocpd.db",
            "trip_count.json",
            "trip_count.txt",
            "wall_clock.json",
            "wall_clock.txt",
        ]
    )
    notes = """SELECT key, display_value FROM slice JOIN args USING (arg_set_id)
               WHERE key GLOB 'debug.*' ORDER BY ts, key LIMIT 3"""
    assert perfetto(out / "perfetto-trace.proto", SLICES, notes, IMPORT_ERRORS) == [
        REGIONS,
        [("debug.share", "0.5"), ("debug.step", "0"), ("debug.what", "text")],
        [],
    ]
    assert calls(out) == calls(out, "trip_count") == REGIONS
    assert sqlite3(out / "rocpd.db", "SELECT name, count(*) FROM regions GROUP BY 1 ORDER BY min(start)") == [
        region[:2] for region in REGIONS
    ]
    assert sqlite3(out / "rocpd.db", "SELECT value FROM region_args WHERE name = 'step'") == [
        ("0",),
        ("1",),
        ("2",),
    ]

    table = (out / "trip_count.txt").read_text().splitlines()
    assert len({len(line) for line in table}) == 1
    assert re.match(
        r"\| \|0>>>   \|_inner +\| +3 \| +2 \| trip_count \| +\| 3.000000 \| 1.000000 \|", table[7]
    )
    assert table[9].startswith("| |1>>> worker")

    hashes = json.loads((out / "functions.json").read_text())["rocprofiler-systems"]["functions"]
    first = json.loads((out / "wall_clock.json").read_text())["timemory"]["wall_clock"]["ranks"][0]["graph"][
        0
    ]
    assert set(hashes) == {name for name, _, _ in REGIONS} and hashes["app"] == [first["hash"]]
    about = json.loads((out / "metadata.json").read_text())["rocprofiler-systems"]["metadata"]
    assert about["settings"]["ROCPROFSYS_USE_ROCPD"]["value"] is True
    assert {"key": "wall_clock", "value": ["out/wall_clock.txt"]} in about["output"]["text"]
    assert all(variable["key"].startswith("ROCPROFSYS_") for variable in about["environment"])


def test_the_library_works_under_record_and_does_nothing_by_itself(rocprofsys_api, record):
    assert subprocess.check_output([rocprofsys_api], text=True).startswith("1: nothing is being recorded")
    run = record(rocprofsys_api)
    assert run.counts("domain = 'rocprofsys'") == {name: count for name, count, _ in REGIONS[1:]}
    assert run.losses() == []


def test_lanescope_reads_the_files_back(rocprof_sys, rocprofsys_api):
    rocprof_sys("run", *EVERYTHING, "--", rocprofsys_api, USE_PROCESS_SAMPLING="OFF")
    for path in (rocprof_sys.out, rocprof_sys.out / "perfetto-trace.proto", rocprof_sys.out / "rocpd.db"):
        assert check_trace(path).details["calls"] == REGIONS


@pytest.mark.parametrize("by_queue", [True, False])
def test_device_work_is_joined_to_its_calls(rocprof_sys, build, replay, by_queue):
    library = build(TESTS / "cuda/programs/replay_cupti.c", "-shared", "-fPIC", name="libcupti.so.13")
    program = [PYTHON, TESTS / "cuda/programs/replay.py", library, TESTS / "data/cupti/cuda13.jsonl", "exit"]
    rocprof_sys("run", *EVERYTHING, "--", *program, ROCM_GROUP_BY_QUEUE=str(by_queue))
    ops = """SELECT iif(o.kind = 'kernel', o.name, ''), bytes, grid_y, block_x, s.call FROM device_ops o
             LEFT JOIN (SELECT correlation, name AS call FROM spans) s USING (correlation)
             ORDER BY start_ns"""
    expected = replay("--api", "all").rows(ops)
    trace = rocprof_sys.out / "perfetto-trace.proto"
    for path in (trace, rocprof_sys.out / "rocpd.db"):
        assert Run(path).rows(ops) == expected
    kinds = ["rocm_kernel_dispatch", "rocm_memory_copy"] if by_queue else ["rocm_hip_stream"]
    (categories,) = perfetto(trace, "SELECT DISTINCT category FROM slice")
    assert {name for (name,) in categories} >= {"host", "rocm_hip_api", *kinds}
    assert ("void scale<float>(float*)", 3, 0) in calls(rocprof_sys.out)


def test_names_by_default_and_with_placeholders(rocprof_sys, rocprofsys_api):
    rocprof_sys("run", rocprofsys_api, OUTPUT_PATH=None, USE_PID=None, TIME_OUTPUT=None)
    (path,) = rocprof_sys.folder.rglob("*.proto")
    assert re.search(
        r"/rocprofsys-app-output/\d{4}-\d\d-\d\d_\d\d\.\d\d/perfetto-trace-\d+\.proto$", str(path)
    )
    rocprof_sys("run", "-o", "out/%tag%", "%arg1%-", "--trace-file", "t.pb", "--", rocprofsys_api, 0)
    assert rocprof_sys.files() == ["app/0-functions.json", "app/0-metadata.json", "app/0-t.pb"]


def test_children_get_files_of_their_own_and_wrappers_none(rocprof_sys, rocprofsys_api):
    rocprof_sys("run", "--", "sh", "-c", '"$0"; exec "$0"', rocprofsys_api)
    traces = [name for name in rocprof_sys.files() if name.endswith(".proto")]
    assert [re.sub(r"\d+", "N", name) for name in traces] == [
        "perfetto-trace-N.proto",
        "perfetto-trace.proto",
    ]


def test_ranks_name_their_files(rocprof_sys, mpi):
    rocprof_sys("run", "--", mpi.build(TESTS / "jobs/programs/mpi_ring.f90"), before=mpi.run(2), env=mpi.env)
    for rank in (0, 1):
        found = check_trace(
            rocprof_sys.out / f"perfetto-trace-{rank}.proto", [("MPI_Init", 1, 1)], categories=["mpi"]
        )
        assert found, found.message


def test_the_forms_of_a_profile(rocprof_sys, rocprofsys_api):
    done = rocprof_sys(
        "run",
        "-F",
        "--profile-format",
        "json",
        "console",
        "--",
        rocprofsys_api,
        COLLAPSE_THREADS="1",
        TIMING_UNITS="usec",
    )
    assert rocprof_sys.files() == ["functions.json", "metadata.json", "wall_clock.json"]
    assert calls(rocprof_sys.out) == [(name, count, 0) for name, count, _ in REGIONS]
    assert re.search(r"\|0>>> worker .*\| usec ", done.stdout)


def test_categories_periods_and_a_late_start_choose_what_is_written(rocprof_sys, rocprofsys_api):
    def names(*options, **settings):
        rocprof_sys("run", "-P", *options, "--", rocprofsys_api, **settings)
        return [name for name, _, _ in calls(rocprof_sys.out)]

    assert names(DISABLE_CATEGORIES="user") == names("--wait", "100") == ["app"]
    assert names(ENABLE_CATEGORIES="user") == ["outer", "inner", "tick", "worker"]
    assert len(names("--periods", "0:100")) == len(REGIONS)
    assert names(INIT_ENABLED="OFF") == ["app", "worker"]


def test_options_outrank_the_environment_and_that_the_files(rocprof_sys):
    (rocprof_sys.folder / "a.cfg").write_text(
        "$P = file-\nROCPROFSYS_OUTPUT_PREFIX = $P\nROCPROFSYS_PROFILE = ON\n"
    )
    (rocprof_sys.folder / "b.json").write_text(
        '{"rocprof-sys": {"settings": {"ROCPROFSYS_TEXT_OUTPUT": {"value": false}}}}'
    )
    rocprof_sys("run", "-c", "a.cfg", "b.json", "--", "true")
    rocprof_sys("run", "--", "true", CONFIG_FILE="a.cfg:b.json", OUTPUT_PREFIX="variable-")
    rocprof_sys(
        "run", "-o", "out", "option-", "--", "true", CONFIG_FILE="a.cfg:b.json", OUTPUT_PREFIX="variable-"
    )
    assert [name for name in rocprof_sys.files() if "wall" in name] == [
        f"{source}-wall_clock.json" for source in ("file", "option", "variable")
    ]


@pytest.mark.parametrize(
    ("options", "settings", "named"),
    [
        ("-D", {}, "--device is not supported"),
        ("-C PAPI_TOT_CYC", {}, "--cpu-events is not supported"),
        ("-I ompt", {}, "--include ompt is not supported"),
        ("--sample-overflow", {}, "--sample-overflow is not supported"),
        ("--use-kokkosp", {}, "--use-kokkosp is not supported"),
        ("--cputime 10 --realtime 20", {}, "one sampler serves both"),
        ("-S -f 0", {}, "--sampling-freq is not valid"),
        ("--periods 1", {}, "--trace-periods is not valid"),
        ("-c missing.cfg", {}, "missing.cfg"),
        ("-c unknown.cfg", {}, "ROCPROFSYS_TRAEC=1 in unknown.cfg is not a setting"),
        ("", {"ROCM_EVENTS": "SQ_WAVES"}, "ROCPROFSYS_ROCM_EVENTS=SQ_WAVES is not supported"),
        ("", {"ROCM_DOMAINS": "hsa_api"}, "hsa_api in ROCPROFSYS_ROCM_DOMAINS"),
        ("", {"TIMEMORY_COMPONENTS": "wall_clock peak_rss"}, "peak_rss in ROCPROFSYS_TIMEMORY_COMPONENTS"),
        ("", {"TRACE": "maybe"}, "ROCPROFSYS_TRACE=maybe is not valid"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(rocprof_sys, options, settings, named):
    (rocprof_sys.folder / "unknown.cfg").write_text("ROCPROFSYS_TRAEC = 1")
    done = rocprof_sys("run", *options.split(), "--", "echo", "ran", status=2, **settings)
    assert named in done.stderr and "fix:" in done.stderr and done.stdout == ""


def test_amds_defaults_and_unknown_variables_only_warn(rocprof_sys):
    done = rocprof_sys(
        "run", "-E", "ompt", "--", "true", USE_AMD_SMI="true", USE_KOKKOSP="OFF", TRAEC="1", CI="ON"
    )
    assert re.findall(r"warning: (\w+)", done.stderr) == ["ROCPROFSYS_TRAEC", "ROCPROFSYS_USE_AMD_SMI"]


def test_a_bad_program_or_folder_fails_before_anything_runs(rocprof_sys):
    assert "no program" in rocprof_sys("sample", "-T", status=2).stderr
    rocprof_sys("sample", "--", "./absent", status=127)
    (rocprof_sys.folder / "file").touch()
    done = rocprof_sys("run", "-o", "file/out", "--", "echo", "ran", status=1)
    assert "cannot write to" in done.stderr and done.stdout == ""


def test_avail_lists_settings_and_components(rocprof_sys):
    listed = rocprof_sys(
        "avail", "-S", "--csv", "-d", "-i", "-r", "sampling_freq$", "_domains", SAMPLING_FREQ="7"
    )
    rows = {row["ENVIRONMENT VARIABLE"]: row["VALUE"] for row in csv.DictReader(listed.stdout.splitlines())}
    assert rows["ROCPROFSYS_SAMPLING_FREQ"] == "7" and "ROCPROFSYS_TRACE" not in rows
    assert rows["ROCPROFSYS_ROCM_DOMAINS"].startswith("hip_runtime_api,")
    assert (
        rocprof_sys("avail", "-C", "-b", "-M", "-r", "trip").stdout
        == "| COMPONENT |\n| --- |\n| trip_count |\n"
    )
    assert "no hardware counters" in rocprof_sys("avail", "-H").stderr


@pytest.mark.parametrize("separator", ["_", "§"])
def test_avail_takes_any_character_for_a_separator(rocprof_sys, separator):
    usual = rocprof_sys("avail", "-S", "-d", "--csv").stdout.splitlines()
    chosen = rocprof_sys("avail", "-S", "-d", "--csv", "--csv-separator", separator).stdout.splitlines()
    assert list(csv.reader(chosen, delimiter=separator)) == list(csv.reader(usual))


@pytest.mark.parametrize("name", ["made.cfg", "made.json"])
def test_avail_writes_files_that_the_others_read(rocprof_sys, name):
    rocprof_sys("avail", "-G", name, "-d", USE_ROCPD="ON")
    assert "--force" in rocprof_sys("avail", "-G", name, status=1).stderr
    done = rocprof_sys("sample", "-c", name, "--", "true", OUTPUT_PATH=None, USE_PID=None, TIME_OUTPUT=None)
    assert "rocpd.db" in rocprof_sys.files() and "warning" not in done.stderr
