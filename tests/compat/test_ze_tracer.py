"""`compat`, and every option of the ze_tracer stand-in."""

import json
import os
import re
import signal
import subprocess
import time
from collections import Counter

import pytest
from support.harness import IMPORT_ERRORS, LANESCOPE, Run, environment, lanescope, perfetto
from support.level_zero import Simulator

COPY, BARRIER = "zeCommandListAppendMemoryCopy", "zeCommandListAppendBarrier"
GEMM_OPS = {"GEMM": 4, COPY: 12, BARRIER: 8}
TIMELINE = (
    r"Device Timeline \(queue: (0x[\w.]+)\): (.*) \[ns\] = "
    r"(\d+) \(append\) (\d+) \(submit\) (\d+) \(start\) (\d+) \(end\)"
)


@pytest.fixture(scope="module")
def ze_tracer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compat") / "with space"
    found = f"eval \"$({LANESCOPE} compat '{folder}')\"; command -v ze_tracer"
    return subprocess.check_output(["sh", "-c", found], text=True).strip()


@pytest.fixture
def simulator(tmp_path):
    return Simulator("1.33", tmp_path)


@pytest.fixture
def trace(ze_tracer, simulator, ze_programs, tmp_path):
    def trace(*options, program=("gemm",), settings="", status=0):
        command = [ze_tracer, *options, ze_programs[program[0]], *program[1:]]
        env = environment(**simulator.environment(settings, TMPDIR=str(tmp_path)))
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert done.returncode == status, done.stderr
        assert not list(tmp_path.glob("lanescope-*"))
        return done

    return trace


def table(log, title):
    """The two totals, the heading, and the rows by name."""
    head, body, *_ = log.split(f"=== {title} Results: ===\n")[1].split("\n\n")
    heading, *lines = body.rstrip("\n").splitlines()
    assert len({len(line) for line in [heading, *lines]}) == 1
    columns = [name.strip() for name in heading.rstrip(",").split(",")]
    rows = [line.rstrip(",").rsplit(",", len(columns) - 1) for line in lines]
    totals = {name: int(ns) for name, ns in re.findall(r"Total (\w+) Time \(ns\): +(\d+)", head)}
    return totals, columns, {name.strip(): [float(cell) for cell in cells] for name, *cells in rows}


def calls_in(rows):
    return {name: cells[0] for name, cells in rows.items()}


def assert_timing_adds_up(totals, rows, total_name):
    times = [cells[1] for cells in rows.values()]
    assert times == sorted(times, reverse=True)
    assert totals["Execution"] > totals[total_name] == sum(times)
    for calls, time_ns, percent, average, least, most in rows.values():
        assert least <= average == time_ns // calls <= most
        assert percent == pytest.approx(100 * time_ns / sum(times), abs=0.006)


def json_of(folder):
    """The slices with the names of their tracks, once Perfetto has loaded just as many."""
    (path,) = folder.glob("zet_trace.*.json")
    events = json.loads(path.read_text())
    assert {event["pid"] for event in events} == {int(path.name.split(".")[1])}
    tracks = {event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"}
    slices = [{**event, "track": tracks.get(event["tid"])} for event in events if event["ph"] == "X"]
    errors, loaded = perfetto(path, IMPORT_ERRORS, "SELECT name, count(*) FROM slice GROUP BY 1")
    assert (errors, dict(loaded)) == ([], names_in(slices))
    return slices


def names_in(slices):
    return Counter(each["name"] for each in slices)


@pytest.mark.parametrize("option", ["-c", "--call-logging"])
def test_call_logging(trace, option):
    done = trace(option)
    assert done.stdout.startswith("ran 4 times")
    address = "0x[0-9a-f]+"
    pair = re.search(
        rf"^>>>> \[(\d+)\] zeMemAllocDevice: hContext = {address} device_desc = {address} size = 262144 "
        rf"alignment = 64 hDevice = {address} pptr = {address} \(ptr = \w+\)\n"
        rf"<<<< \[(\d+)\] zeMemAllocDevice \[(\d+) ns\] ptr = ({address}) -> ZE_RESULT_SUCCESS \(0\)$",
        done.stderr,
        re.M,
    )
    assert int(pair[2]) - int(pair[1]) == int(pair[3]) and int(pair[1]) < 30e9
    assert f"dstptr = {pair[4]} " in done.stderr
    assert re.search(rf"zeDeviceGet \[\d+ ns\] Count = 1 hDevices\[0\] = {address} -> ", done.stderr)
    assert [line[0] for line in done.stderr.splitlines()] == [">", "<"] * 39


def test_a_call_that_hangs_is_logged_while_it_hangs(ze_tracer, simulator, ze_programs):
    command = [ze_tracer, "-c", "-h", "-d", ze_programs["trouble"], "hang"]
    env = environment(**simulator.environment("hang=stuck"))
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as job:
        next(line for line in job.stderr if re.match(r">>>> \[\d+\] zeCommandQueueSynchronize:", line))
        time.sleep(0.5)
        assert job.poll() is None
        job.send_signal(signal.SIGINT)
        rest = job.stderr.read()
    assert job.returncode == 130 and "<<<<" not in rest
    assert calls_in(table(rest.split("lanescope: warning")[0], "Device Timing")[2]) == {
        "before": 1,
        "elsewhere": 1,
    }
    assert "launches have no device op" in rest


@pytest.mark.parametrize("option", ["-h", "--host-timing"])
def test_host_timing(trace, option):
    totals, columns, rows = table(trace(option).stderr, "API Timing")
    assert columns == ["Function", "Calls", "Time (ns)", "Time (%)", "Average (ns)", "Min (ns)", "Max (ns)"]
    assert (sum(calls_in(rows).values()), rows["zeCommandQueueSynchronize"][0]) == (39, 4)
    assert_timing_adds_up(totals, rows, "API")


@pytest.mark.parametrize("option", ["-d", "--device-timing"])
def test_device_timing(trace, option):
    log = trace(option, settings="kernel.GEMM=550000").stderr
    totals, columns, rows = table(log, "Device Timing")
    assert (columns[0], calls_in(rows), "API Timing" in log) == ("Kernel", GEMM_OPS, False)
    assert rows["GEMM"][3] == pytest.approx(550_000, abs=500)
    assert_timing_adds_up(totals, rows, "Device")


@pytest.mark.parametrize("options", [["-v"], ["--device-timing-verbose"], ["-d", "--verbose"]])
def test_verbose_names(trace, options):
    assert calls_in(table(trace(*options).stderr, "Device Timing")[2]) == {
        "GEMM[SIMD32, {1, 256, 1}, {256, 1, 1}]": 4,
        f"{COPY}[262144 bytes]": 12,
        BARRIER: 8,
    }


def test_verbose_alone_adds_no_table_and_opens_structures(trace):
    log = trace("-c", "--verbose").stderr
    assert 'pKernelName = "GEMM"}' in log and "Results" not in log


@pytest.mark.parametrize(
    ("timeline", "submission"), [("-t", "-s"), ("--device-timeline", "--kernel-submission")]
)
def test_the_timeline_and_the_submission_table_agree_with_the_truth(trace, simulator, timeline, submission):
    log = trace(timeline, submission).stderr
    start_ns = int(re.match(r"Device Timeline: start time \[ns\] = (\d+)\n", log)[1])
    lines = [(queue, name, *map(int, times)) for queue, name, *times in re.findall(TIMELINE, log)]
    assert Counter(line[1] for line in lines) == GEMM_OPS
    for (queue, _, append, submit, start, end), true in zip(lines, simulator.take_truth(), strict=True):
        assert (int(queue, 16), append < submit < start < end) == (true["queue"], True)
        assert start_ns + start == pytest.approx(true["start_ns"], abs=2000)

    _, columns, rows = table(log, "Kernel Submission")
    stages = [f"{stage} ({unit})" for stage in ("Append", "Submit", "Execute") for unit in ("ns", "%")]
    assert columns == ["Kernel", "Calls", *stages]
    for name, cells in rows.items():
        sums = [
            sum(line[3 + stage] - line[2 + stage] for line in lines if line[1] == name) for stage in range(3)
        ]
        assert cells[1::2] == sums


@pytest.mark.parametrize("option", ["-o", "--output"])
def test_output(trace, tmp_path, option):
    done = trace("-c", "-h", "-t", option, "log.txt")
    log = (tmp_path / "log.txt").read_text()
    assert done.stderr == "[INFO] Log was stored to log.txt\n"
    assert log.startswith(">>>>") and "Device Timeline (queue" in log and "=== API Timing" in log


def test_a_log_is_not_shared_nor_lost(ze_tracer, tmp_path):
    (log := tmp_path / "log.txt").write_text("old")
    subprocess.run([ze_tracer, "-h", "-o", log, "./nothing"], capture_output=True)
    assert log.read_text() == "old"
    inner = [ze_tracer, "-d", "-o", log, "true"]
    subprocess.run([ze_tracer, "-h", "-o", log, *inner], capture_output=True, check=True)
    (other,) = tmp_path.glob("log.*.txt")
    assert log.read_text().startswith("\n=== API") and other.read_text().startswith("\n=== Device")


def test_a_process_that_outlives_the_application_keeps_the_run(ze_tracer, tmp_path):
    command = [ze_tracer, "-h", "sh", "-c", "sleep 2 >&- 2>&- & sleep 0.3"]
    done = subprocess.run(command, env=environment(TMPDIR=str(tmp_path)), capture_output=True, text=True)
    (run,) = tmp_path.glob("lanescope-*")
    assert "still run" in done.stderr and str(run) in done.stderr


def test_pid_and_tid(trace):
    log = trace(
        "-c", "-t", "--pid", "--tid", program=("work", "threads_and_tiles"), settings="devices=2"
    ).stderr
    calls = re.findall(r"^[<>]{4} \[\d+\] <PID:(\d+)> <TID:(\d+)> ze", log, re.M)
    ops = re.findall(r"^<PID:(\d+)> Device Timeline \(queue", log, re.M)
    assert (len(calls) + len(ops) + 1, len(ops)) == (len(log.splitlines()), 600)
    assert ({pid for pid, _ in calls} | set(ops), len({tid for _, tid in calls})) == ({calls[0][1]}, 3)
    assert "<PID" not in trace("-c", "--tid").stderr and "<TID" not in trace("-c", "--pid").stderr


def test_chrome_call_logging(trace, tmp_path):
    done = trace("--chrome-call-logging")
    names = names_in(json_of(tmp_path))
    assert (names.total(), names["zeCommandQueueSynchronize"], names["GEMM"]) == (39, 4, 0)
    assert re.fullmatch(r"\[INFO\] Timeline was stored to zet_trace.\d+.json\n", done.stderr)


def test_chrome_device_timeline(trace, simulator, tmp_path):
    trace("--chrome-device-timeline")
    slices, truth = json_of(tmp_path), simulator.take_truth()
    assert (names_in(slices), {each["track"] for each in slices}) == (GEMM_OPS, {hex(truth[0]["queue"])})
    durations = [(true["end_ns"] - true["start_ns"]) / 1000 for true in truth]
    assert [each["dur"] for each in slices] == pytest.approx(durations, abs=0.5)


@pytest.mark.parametrize(
    "options",
    [["--chrome-device-timeline"], ["--chrome-kernel-timeline", "--verbose"], ["--chrome-device-stages"]],
)
def test_the_json_reads_back_with_each_op_joined_to_its_call(trace, simulator, tmp_path, options):
    trace("--chrome-call-logging", *options)
    (path,) = tmp_path.glob("zet_trace.*.json")
    run = Run(path)
    assert run.rows("SELECT kind, name, count(launch_ns) FROM device_ops GROUP BY 1, 2") == [
        ("barrier", BARRIER, 8),
        ("copy", COPY, 12),
        ("kernel", "GEMM", 4),
    ]
    busy_ns = sum(true["end_ns"] - true["start_ns"] for true in simulator.take_truth())
    assert run.value("SELECT sum(end_ns - start_ns) FROM device_ops") == pytest.approx(busy_ns, abs=24 * 500)
    assert run.rows("SELECT kind, count(*) FROM spans GROUP BY 1") == [("api", 39)]
    assert run.value("SELECT count(*) FROM losses WHERE severity = 'error'") == 0
    assert run.value("SELECT min(spans.start_ns - processes.start_ns) FROM spans, processes") > 0
    assert run.value("SELECT end_ns - start_ns FROM processes") < 60e9


def test_the_json_of_calls_alone_reads_back_with_its_ops_missing(trace, tmp_path):
    trace("--chrome-call-logging")
    losses = Run(next(tmp_path.glob("zet_trace.*.json"))).rows("SELECT code, count FROM losses")
    # The kernel is appended once, to a list that runs four times.
    assert losses == [("device_ops_missing", 1)]


def test_the_json_tells_tiles_apart_when_read_back(trace, tmp_path):
    trace("--chrome-device-timeline", "--kernels-per-tile", settings="tiles=2")
    devices = "SELECT DISTINCT device FROM device_ops WHERE name = 'GEMM' ORDER BY 1"
    assert Run(next(tmp_path.glob("zet_trace.*.json"))).column(devices) == ["ze:0.0", "ze:0.1"]


def test_chrome_kernel_timeline(trace, tmp_path):
    trace("--chrome-kernel-timeline")
    slices = json_of(tmp_path)
    assert names_in(slices) == GEMM_OPS and all(each["track"] == each["name"] for each in slices)


@pytest.mark.parametrize("more", [[], ["--chrome-kernel-timeline"]])
def test_chrome_device_stages(trace, tmp_path, more):
    trace("--chrome-device-stages", *more)
    slices, stages = json_of(tmp_path), ("Appended", "Submitted", "Execution")
    assert names_in(slices) == {
        f"{name} ({stage})": count for name, count in GEMM_OPS.items() for stage in stages
    }
    for appended, submitted, execution in zip(slices[::3], slices[1::3], slices[2::3]):
        assert appended["ts"] + appended["dur"] == pytest.approx(submitted["ts"], abs=1e-4)
        assert submitted["ts"] + submitted["dur"] == pytest.approx(execution["ts"], abs=1e-4)
        assert execution["name"].startswith(execution["track"]) == bool(more)


@pytest.mark.parametrize("other", ["--chrome-device-stages", "--chrome-kernel-timeline"])
def test_options_that_exclude_each_other(trace, other):
    done = trace("--chrome-device-timeline", other, status=2)
    assert done.stdout == "" and other in done.stderr and "--chrome-device-timeline" in done.stderr


def test_demangle(trace):
    for options, name in [([], "_ZTSN4blas4AxpyE"), (["--demangle"], "blas::Axpy")]:
        assert (
            name in table(trace("-d", *options, program=("work", "one_of_each")).stderr, "Device Timing")[2]
        )


def test_kernels_per_tile(trace):
    rows = table(trace("-d", "--kernels-per-tile", settings="tiles=2").stderr, "Device Timing")[2]
    assert calls_in(rows) == {"GEMM(0T)": 4, "GEMM(1T)": 4, COPY: 12, BARRIER: 8}
    assert [rows[name][3] for name in ("GEMM(0T)", "GEMM(1T)")] == pytest.approx([20_000, 10_000], abs=500)
    log = trace("-t", "--kernels-per-tile", program=("work", "threads_and_tiles"), settings="tiles=2").stderr
    ticks = [(queue[-2:], name) for queue, name, *_ in re.findall(TIMELINE, log) if name.startswith("tick")]
    assert Counter(ticks) == {(".0", "tick(0T)"): 200, (".1", "tick(1T)"): 200}
    assert "warning" not in log
    assert "GEMM(0T)" in trace("-d", "--kernels-per-tile").stderr


def test_conditional_collection(trace):
    log = trace("-h", "-d", "--conditional-collection", program=("trouble", "conditional")).stderr
    assert calls_in(table(log, "Device Timing")[2]) == {"listed": 1, "wanted": 1}
    calls = calls_in(table(log, "API Timing")[2])
    assert (calls["zeCommandQueueExecuteCommandLists"], "zeInit" in calls) == (1, False)
    log = trace("-d", program=("trouble", "conditional")).stderr
    assert calls_in(table(log, "Device Timing")[2]) == {"listed": 3, "wanted": 1, "unwanted": 2}


def test_the_wall_clock(trace):
    before_ns = time.time_ns()
    log = trace("-c", "-t", "--clock", "wall").stderr
    times = re.findall(r"\[(\d+)\] ze", log) + [ns for line in re.findall(TIMELINE, log) for ns in line[2:]]
    assert len(times) == 78 + 96 and all(before_ns < int(ns) < time.time_ns() for ns in times)


def test_json_keeps_its_precision_on_the_wall_clock(trace, tmp_path):
    trace("--chrome-call-logging", "--clock", "wall", program=("work", "host_reset"))
    assert max(each["ts"] for each in json_of(tmp_path)) < 60e6


def test_a_crash_still_gives_the_tables_and_valid_json(trace, tmp_path):
    options = ["-c", "-h", "-d", "--chrome-call-logging", "--chrome-device-timeline"]
    log = trace(*options, program=("trouble", "crash"), status=139).stderr.split("[INFO]")[0]
    assert calls_in(table(log, "Device Timing")[2]) == {"tick": 3}
    assert table(log, "API Timing")[2]["zeCommandListAppendLaunchKernel"][0] == 3
    assert re.search(r"<<<< \[\d+\] zeEventHostSynchronize", log)
    assert names_in(json_of(tmp_path))["tick"] == 3


def test_each_process_gets_its_json(trace, tmp_path):
    trace("--chrome-device-timeline", program=("trouble", "forks"))
    files = [json.loads(path.read_text()) for path in tmp_path.glob("zet_trace.*.json")]
    assert sorted([event["name"] for event in file if event["ph"] == "X"] for file in files) == [
        ["child"],
        ["parent"],
    ]


def test_version_help_and_bad_command_lines(ze_tracer, tmp_path):
    def run(*arguments):
        done = subprocess.run(
            [ze_tracer, *arguments],
            capture_output=True,
            text=True,
            cwd=tmp_path,
            env=environment(TMPDIR=str(tmp_path)),
        )
        return done.returncode, done.stdout + done.stderr

    assert run("--version") == (
        0,
        lanescope("--version").stdout.replace("lanescope", "ze_tracer (lanescope)"),
    )
    for arguments, status, words in [
        (["--help"], 0, "--chrome-device-stages"),
        ([], 2, "Usage: ze_tracer [options] <application> <args>"),
        (["--metrics", "true"], 2, "--metrics"),
        (["-h", "./nothing"], 127, "./nothing"),
        (["-h", "-o", "no/such/folder", "echo", "it ran"], 1, "fix: choose another path with -o"),
        (["-h", "-o", "/dev/full", "true"], 1, "the run is kept"),
        (["-h", "echo", "-d", "--pid"], 0, "-d --pid\n"),
        (["-d", "sh", "-c", "exit 7"], 7, "Total Device Time (ns):                    0"),
    ]:
        code, output = run(*arguments)
        assert (code, words in output, "it ran" in output) == (status, True, False), output


def test_compat_replaces_only_its_own_links(ze_tracer, tmp_path):
    folder = os.path.dirname(os.path.dirname(ze_tracer))
    assert lanescope("compat", folder).stdout.startswith(f"export PATH='{folder}/bin':\"$PATH\"\n")
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/ze_tracer").write_text("the real one")
    assert "is not a stand-in" in lanescope("compat", tmp_path, status=1).stderr
    assert (tmp_path / "bin/ze_tracer").read_text() == "the real one"
