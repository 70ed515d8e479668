"""The rocprofv3 stand-in's command line."""

import json
import os
import re
import signal
import socket
import statistics
import subprocess
from collections import Counter

import pytest
from support.harness import IMPORT_ERRORS, PYTHON, TESTS, Run, perfetto
from support.rocm import ALL_FORMATS, read_csv, sqlite3

PROGRAMS = TESTS / "compat/programs"
MARKER_KINDS = ["MARKER_CORE_API", "MARKER_CONTROL_API", "MARKER_NAME_API", "MARKER_CORE_RANGE_API"]
KERNEL = "void blas::axpy<float>(float*)"
CSV = ["-o", "out", "-f", "csv"]


def marking(code):
    return ["--marker-trace", "--", PYTHON, "-c", f"import os, roctx, sys, time\n{code}"]


@pytest.fixture
def on_mock(rocprofv3, mock_rocm):
    return lambda *options: rocprofv3(
        *CSV, *options, "--", PYTHON, TESTS / "amd/programs/hip_client.py", mock_rocm[True]
    )


def assert_has_amds_markers(names):
    counts = Counter(names)
    thrice = ["main loop", "run(20)", "fib(n=20)", "inefficient(20)", "sum", "sum(nelem=1000)"]
    assert [counts[name] for name in ["iterations: 3", *thrice]] == [1] + [3] * 6
    assert (len(names), counts["fib"]) == (66_385, 65_673)
    assert next(name for name in names if "run" in name) == "run(20)"


def test_amds_acceptance_test_for_its_python_bindings(rocprofv3, tmp_path):
    line = f"--marker-trace --summary -u sec -d {tmp_path} -o out --output-format csv json pftrace"
    done = rocprofv3(*line.split(), "--log-level", "info", "--", "python3", PROGRAMS / "roctx_marker.py")
    assert re.search(r"\| main loop +\| MARKER_API +\| +3 \|", done.stderr)
    assert rocprofv3.files() == [
        "out_agent_info.csv",
        "out_marker_api_trace.csv",
        "out_results.json",
        "out_results.pftrace",
    ]

    (agent,) = rocprofv3.rows("agent_info")
    assert (len(agent), agent["Logical_Node_Id"], agent["Agent_Type"]) == (53, 0, "CPU")
    assert agent["Cpu_Cores_Count"] > 0 == agent["Simd_Count"] == agent["Max_Waves_Per_Simd"]

    rows = rocprofv3.rows("marker_api_trace")
    for row in rows:
        assert row["Domain"] in MARKER_KINDS and row["Thread_Id"] >= row["Process_Id"] > 0
        assert row["End_Timestamp"] >= row["Start_Timestamp"]
    assert_has_amds_markers([row["Function"] for row in rows])

    process = rocprofv3.json()
    for record in process["buffer_records"]["marker_api"]:
        assert process["strings"]["buffer_records"][record["kind"]]["kind"] in MARKER_KINDS
        assert record["thread_id"] >= process["metadata"]["pid"]
        assert record["end_timestamp"] >= record["start_timestamp"]
    assert_has_amds_markers([pair["value"] for pair in process["strings"]["marker_api"]])
    assert len({pair["key"] for pair in process["strings"]["marker_api"]}) == 66_385

    columns = "slice_id, track_id, category, depth, stack_id, parent_stack_id, ts, dur, name"
    on_process_track = (
        "track_id IN (SELECT t.id FROM process_track t JOIN process USING (upid) WHERE pid > 0)"
    )
    slices = f"SELECT {columns} FROM slice WHERE {on_process_track}"
    by_category = f"SELECT category, count(name), min(dur) FROM ({slices}) GROUP BY 1"
    lists = {
        name: len(process["buffer_records"][name])
        for name in ["hip_api", "hsa_api", "kernel_dispatch", "memory_copy"]
    }
    assert not any(lists.values())
    for version in [47, 52]:
        found = perfetto(tmp_path / "out_results.pftrace", by_category, IMPORT_ERRORS, version=version)
        assert found == [[("marker_api", 66_385, 0)], []]


def test_kernels_and_statistics_on_pocl(rocprofv3, cl_work, pocl):
    done = rocprofv3(*CSV, "--kernel-trace", "--stats", "--", cl_work, "Portable", env=pocl)
    assert rocprofv3.files() == [
        f"out_{it}.csv" for it in ["agent_info", "domain_stats", "kernel_stats", "kernel_trace"]
    ]
    rows = rocprofv3.rows("kernel_trace")
    shapes = Counter(
        (row["Kernel_Name"], row["Agent_Id"], row["Grid_Size_X"], row["Workgroup_Size_X"]) for row in rows
    )
    assert shapes == {("add", "Agent 1", 4096, 64): 4, ("add", "Agent 1", 4096, 0): 4}
    times = [row["End_Timestamp"] - row["Start_Timestamp"] for row in rows]
    assert int(re.findall(r"^duration (\d+)", done.stderr, re.M)[1]) in times
    (stats,) = rocprofv3.rows("kernel_stats")
    expected = [
        "add",
        8,
        sum(times),
        statistics.mean(times),
        100,
        min(times),
        max(times),
        statistics.stdev(times),
    ]
    assert list(stats.values()) == pytest.approx(expected)
    assert rocprofv3.column("agent_info", "Agent_Type") == ["CPU", "GPU"]


def test_every_domain_in_every_format(rocprofv3, on_mock, tmp_path):
    assert "HSA, rocDecode" in on_mock("--sys-trace", *ALL_FORMATS).stderr
    counts = {"hip_api": 9, "marker_api": 1, "kernel_dispatch": 4, "memory_copy": 1, "memory_allocation": 2}
    assert {name: len(rocprofv3.rows(f"{name.removesuffix('_dispatch')}_trace")) for name in counts} == counts
    assert {name: len(rows) for name, rows in rocprofv3.json()["buffer_records"].items() if rows} == counts
    tables = ["regions", "kernels", "memory_copies", "memory_allocations"]
    found = sqlite3(
        tmp_path / "out_results.db", " UNION ALL ".join(f"SELECT count(*) FROM {it}" for it in tables)
    )
    assert found == [(10,), (4,), (1,), (2,)]
    slices, counters, flows = perfetto(
        tmp_path / "out_results.pftrace",
        "SELECT category, count(*) FROM slice GROUP BY 1",
        "SELECT name, max(value) FROM counter JOIN counter_track t ON t.id = track_id GROUP BY 1",
        "SELECT count(*) FROM flow",
    )
    assert dict(slices) == {name: count for name, count in counts.items() if name != "memory_allocation"}
    assert counters == [("ALLOCATE BYTES on Agent [1] (GPU)", 4096), ("COPY BYTES to Agent [1] (GPU)", 4096)]
    assert flows == [(5,)]

    kernel = rocprofv3.rows("kernel_trace")[0]
    columns = ["Kernel_Name", "Stream_Id", "LDS_Block_Size", "VGPR_Count", "Grid_Size_X", "Grid_Size_Y"]
    assert [kernel[name] for name in columns] == [KERNEL, 3, 1024, 24, 640, 6]
    launch = next(row for row in rocprofv3.rows("hip_api_trace") if row["Function"] == "hipLaunchKernel")
    assert kernel["Correlation_Id"] == launch["Correlation_Id"]
    assert list(rocprofv3.rows("memory_copy_trace")[0].values())[:5] == [
        *["MEMORY_COPY", "MEMORY_COPY_HOST_TO_DEVICE", 3, "Agent 0", "Agent 1"]
    ]
    assert [list(row.values())[1:5] for row in rocprofv3.rows("memory_allocation_trace")] == [
        ["MEMORY_ALLOCATION_ALLOCATE", "Agent 1", 4096, "0x00007f0000001000"],
        ["MEMORY_ALLOCATION_FREE", "", 0, "0x00007f0000001000"],
    ]
    ops = "SELECT kind, start_ns, end_ns, stream, correlation, launch_ns FROM device_ops ORDER BY 2"
    read_back = [Run(tmp_path / f"out_results.{end}").rows(ops) for end in ["json", "db", "pftrace"]]
    assert read_back[0] == read_back[1] == read_back[2] != []


@pytest.mark.parametrize(
    ("options", "stems"),
    [
        ("--hip-trace", ["hip_api"]),
        ("--memory-copy-trace=on --marker-trace no", ["memory_copy"]),
        (
            "-r --hip-runtime-trace=0 --memory-allocation-trace OFF --hsa-trace=no",
            ["kernel", "marker_api", "memory_copy"],
        ),
    ],
)
def test_only_what_is_asked_for_is_written(rocprofv3, on_mock, options, stems):
    on_mock(*options.split())
    assert rocprofv3.files("*_trace.csv") == [f"out_{stem}_trace.csv" for stem in stems]


@pytest.mark.parametrize(
    ("options", "names"),
    [
        (["-M"], ["_ZN4blas4axpyIfEEvPT_"] * 4),
        (["-T"], ["axpy"] * 4),
        (["--kernel-rename"], ["solve"] * 3 + [KERNEL]),
        (["--kernel-include-regex", "ax.y", "--kernel-iteration-range", "[1, [3-4]]"], [KERNEL] * 3),
        (["--kernel-exclude-regex", ""], [KERNEL] * 4),
        (["--kernel-include-regex", "gemm"], []),
        (["--kernel-exclude-regex", "blas::"], []),
    ],
)
def test_kernel_names_and_filters(rocprofv3, on_mock, options, names):
    on_mock("--kernel-trace", *options)
    assert (rocprofv3.column("kernel_trace", "Kernel_Name") if rocprofv3.files("*kernel*") else []) == names


def test_agents_by_type_and_tracks_by_queue(rocprofv3, on_mock, tmp_path):
    on_mock("--kernel-trace", "-A", "type-relative", "--group-by-queue", *ALL_FORMATS)
    assert set(rocprofv3.column("kernel_trace", "Agent_Id")) == {"GPU 0"}
    tracks = "SELECT DISTINCT t.name FROM slice JOIN track t ON t.id = track_id"
    assert perfetto(tmp_path / "out_results.pftrace", tracks) == [[("COMPUTE GPU [0] QUEUE [3] GPU",)]]


@pytest.mark.parametrize(
    ("unit", "total", "mean", "least"),
    [
        ("nsec", "20000", "5.000e+03", "5000"),
        ("usec", "20", "5.000e+00", "5"),
        ("msec", "0.02", "5.000e-03", "0.005"),
        ("sec", "2e-05", "5.000e-06", "5e-06"),
    ],
)
def test_the_summary_in_each_unit(on_mock, unit, total, mean, least):
    done = on_mock(
        "--kernel-trace", "--memory-copy-trace", "-S", "-u", unit, "--summary-output-file", "stdout"
    )
    blank, title, _, header, rule, kernel, _copy, last = done.stdout.split("\n")[:-1]
    assert (blank, title, last) == ("", "    ROCPROFV3 SUMMARY:", "")
    assert f"DURATION ({unit})" in header
    bars = [[at for at, character in enumerate(line) if character == "|"] for line in [header, rule, kernel]]
    assert bars[0] == bars[1] == bars[2]
    cells = [cell.strip() for cell in kernel.split("|")[1:-1]]
    assert cells == [KERNEL, "KERNEL_DISPATCH", "4", total, mean, "90.909091", least, least, "0.000e+00"]


def test_summaries_by_domain_and_group_in_a_file(on_mock, tmp_path):
    on_mock(
        "-r",
        "--hip-trace=no",
        "-D",
        "--summary-groups",
        "KERNEL.*|.*COPY",
        "MEMORY",
        "--summary-output-file",
        "sums",
    )
    titles = re.findall(r"^ROCPROFV3 (.*) SUMMARY:", (tmp_path / "out_sums.txt").read_text(), re.M)
    assert titles == [
        "MARKER_API",
        "KERNEL_DISPATCH",
        "MEMORY_COPY",
        "MEMORY_ALLOCATION",
        "KERNEL_DISPATCH + MEMORY_COPY",
    ]


def test_selected_regions_and_collection_periods(rocprofv3):
    rocprofv3(
        *CSV, "--selected-regions", *marking("roctx.mark('a'); roctx.profilerResume(); roctx.mark('b')")
    )
    assert rocprofv3.column("marker_api_trace", "Function") == ["b"]
    program = marking("roctx.mark('early'); time.sleep(4); roctx.mark('late')")
    rocprofv3(*CSV, "-P", "2500:60000:1", "--collection-period-unit", "msec", *program)
    assert rocprofv3.column("marker_api_trace", "Function") == ["late"]


def test_awkward_names_give_files_that_parse(rocprofv3, tmp_path):
    names = ['say "hi", twice', "two\nlines\\", "漢字", "", "x" * 65536]
    done = rocprofv3(
        "-o",
        "out",
        *ALL_FORMATS,
        "-S",
        *marking(f"for n in {names[:-1]} + ['x' * 10**6]: roctx.mark(n)\nroctx.rangePop()"),
    )
    assert "names were cut" in done.stderr and "pops had no range" in done.stderr
    assert rocprofv3.column("marker_api_trace", "Function") == names
    assert [pair["value"] for pair in rocprofv3.json()["strings"]["marker_api"]] == names
    messages = sqlite3(tmp_path / "out_results.db", "SELECT extdata ->> 'message' FROM regions_and_samples")
    assert [name for (name,) in messages] == names
    assert perfetto(tmp_path / "out_results.pftrace", "SELECT count(*) FROM slice") == [[(5,)]]


def test_placeholders(rocprofv3):
    env = {"SLURM_JOB_ID": "7", "WHERE": "/a b/c", "ROCPROF_DATE_FORMAT": "day"}
    prefix = (
        "{hostname}-%p-%job%-%rank%of%size%-%tag%-%arg1%-%arg9%-%env{WHERE}%-%q{WHERE}-%launch_date%-%none%"
    )
    done = rocprofv3("-d", "in/%h", "-o", prefix, *marking("print(os.getpid())"), env=env)
    host, pid = socket.gethostname(), done.stdout.strip()
    assert rocprofv3.files() == [f"in/{host}/{host}-{pid}-7-0of1-python--c-a_b_c-a_b_c-day-%none%_results.db"]
    done = rocprofv3(*marking("print(os.getpid())"))
    assert f"{host}/{done.stdout.strip()}_results.db" in rocprofv3.files()


def test_children_of_a_fork_and_workers_get_files_of_their_own(rocprofv3, tmp_path):
    program = """roctx.mark('parent')
if not os.fork(): roctx.mark('child'), os._exit(0)
os.wait(), os.system(f"RANK=1 {sys.executable} -c 'import roctx; roctx.mark(str(1))'")"""
    for _ in range(2):
        rocprofv3(*CSV, *marking(program))
    marks = {name: read_csv(tmp_path / name)[0]["Function"] for name in rocprofv3.files("*marker*")}
    assert marks.pop("out_marker_api_trace.csv") == "parent"
    assert sorted(marks.values()) == ["1", "1", "child", "child"]
    rocprofv3("-o", "rank%rank%", "-f", "json", *marking(program))
    assert {"rank0_results.json", "rank1_results.json"} < set(rocprofv3.files("rank*"))


def test_launchers_side_by_side_do_not_overwrite_each_other(rocprofv3, tmp_path):
    command = [rocprofv3.command, *CSV, *marking("roctx.mark(str(os.getpid())); print(flush=True); input()")]
    jobs = [
        subprocess.Popen(command, cwd=tmp_path, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        for _ in range(4)
    ]
    for step in [lambda job: job.stdout.readline(), lambda job: job.communicate(b"\n")]:
        list(map(step, jobs))
    assert len({read_csv(tmp_path / name)[0]["Function"] for name in rocprofv3.files("*marker*")}) == 4


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_a_killed_program_still_gives_its_output(rocprofv3, ending):
    program = f"roctx.mark('done'); roctx.rangePush('open'); os.kill(os.getpid(), {ending.value})"
    rocprofv3(*CSV, *marking(program), status=128 + ending)
    assert rocprofv3.column("marker_api_trace", "Function") == ["done", "open"]


def test_preloads_come_in_order_and_the_scratch_files_go(rocprofv3, tmp_path_factory):
    scratch = tmp_path_factory.mktemp("scratch")
    env = {"ROCPROF_PRELOAD": "libm.so.6", "LD_PRELOAD": "libdl.so.2", "TMPDIR": str(scratch)}
    done = rocprofv3("--preload", "librt.so.1", *marking("print(os.environ['LD_PRELOAD'])"), env=env)
    assert done.stdout.split(":")[:3] == ["libm.so.6", "librt.so.1", "libdl.so.2"]
    assert os.listdir(scratch) == []


@pytest.mark.parametrize("name", ["jobs.json", "jobs.yaml"])
def test_each_job_is_a_pass(rocprofv3, tmp_path, name):
    jobs = [{"output_format": ["CSV"], "stats": True}, {"output_format": ["json"], "output_config": True}]
    yaml = "jobs:\n- output_format: [CSV]\n  stats: yes\n- output_format:\n  - json\n  output_config: true\n"
    (tmp_path / name).write_text(json.dumps({"jobs": jobs}, indent="\t") if name.endswith("json") else yaml)
    assert rocprofv3("-i", name, "-o", "out", *marking("roctx.mark('a'); print(1)")).stdout == "1\n1\n"
    first = [
        f"pass_1/out_{it}.csv"
        for it in ["agent_info", "domain_stats", "marker_api_stats", "marker_api_trace"]
    ]
    assert rocprofv3.files("pass*/*") == [*first, "pass_2/out_config.json", "pass_2/out_results.json"]


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ('{"jobs": [', "line"),
        ("", "no list of jobs"),
        ("jobs: [3]", "not a set of options"),
        ("jobs: [{kernel_tracing: true}]", "--kernel-tracing"),
        ("jobs: [{stats: true}, {spm: [SQ_WAVES]}]", "--spm is not supported"),
        ("pmc:\n", "--pmc"),
        ("jobs: " + "[" * 200, "deeper than 128"),
    ],
)
def test_a_bad_job_file_runs_nothing(rocprofv3, tmp_path, text, complaint):
    (tmp_path / "jobs").write_text(text)
    done = rocprofv3("-i", "jobs", "--", "echo", "ran", status=2)
    assert complaint in done.stderr and "job file jobs" in done.stderr and not done.stdout


@pytest.mark.parametrize(
    "option",
    [
        "--spm SQ_WAVES",
        "--hsa-trace",
        "--att",
        "--rocm-root /opt",
        "--att-target-cu 0",
        "--perfetto-backend system",
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(rocprofv3, option):
    done = rocprofv3("--kernel-trace", *option.split(), "--", "echo", "ran", status=2)
    assert option.split()[0] in done.stderr and not done.stdout


def test_mistakes_are_caught_before_the_application_runs(rocprofv3):
    assert "after --" in rocprofv3("--kernel-trace", status=2).stderr
    assert not rocprofv3("-d", "/proc/none", *marking("print(1)"), status=1).stdout
    rocprofv3("--kernel-trace", "--", "no-such-program", status=127)


def test_the_rank_and_size_are_the_innermost_launchers(rocprofv3):
    env = {"RANK": "1", "WORLD_SIZE": "4", "SLURM_PROCID": "0", "SLURM_NTASKS": "1"}
    rocprofv3("-d", ".", "-o", "%rank%of%size%", *marking("roctx.mark('a')"), env=env)
    assert rocprofv3.files() == ["1of4_results.db"]


def test_a_name_that_looks_like_a_formula_is_guarded_and_reads_back(rocprofv3, tmp_path):
    rocprofv3(*CSV, *marking("roctx.mark('-setup')"))
    assert rocprofv3.column("marker_api_trace", "Function") == ["'-setup"]
    assert Run(tmp_path).rows("SELECT name FROM spans") == [("-setup",)]


def test_a_rank_keeps_a_name_that_is_free_and_an_earlier_runs_files_go(rocprofv3):
    env = {"OMPI_COMM_WORLD_RANK": "1", "OMPI_COMM_WORLD_SIZE": "2", "ROCPROF_OUTPUT_FORMAT": "csv"}
    for code in ["roctx.mark('a')", "pass"]:
        rocprofv3("-d", "in", "-o", "/rank1", "--stats", *marking(code), env=env)
    assert rocprofv3.files() == ["in/rank1_agent_info.csv"]


def test_every_job_runs_and_the_last_failure_is_the_status(rocprofv3, tmp_path):
    (tmp_path / "jobs").write_text("jobs: [{stats: false}, {hsa_finalize_trace: false}]")
    assert rocprofv3("-i", "jobs", *marking("print(1); sys.exit(3)"), status=3).stdout == "1\n1\n"


def test_calls_alone_lose_no_ops(on_mock):
    assert "warning" not in on_mock("--hip-trace").stderr
