"""What CUPTI 12 and 13 said on a GPU, replayed through the agent and the reader."""

import json
import struct
import subprocess
import sysconfig

import pytest
from support import one_of_each
from support.harness import PYTHON, TESTS
from support.tiers import needs

PROGRAMS = TESTS / "cuda/programs"
START_CUDA = (
    "import ctypes, os; ctypes.CDLL(os.environ['CUDA_INJECTION64_PATH']).InitializeInjection(); print('ran')"
)


def captured(version):
    return [json.loads(line) for line in (TESTS / f"data/cupti/cuda{version}.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("version", [12, 13])
@pytest.mark.parametrize("ending", ["exit", "_exit"])
def test_every_op_arrives_with_its_details_and_launch(replay, version, ending):
    run = replay(version=version, ending=ending)
    assert run.rows(one_of_each.SQL) == one_of_each.OPS
    assert run.rows("SELECT device, name FROM devices") == [("0", "NVIDIA H200")]
    records = [bytes.fromhex(event["record"]) for event in captured(version) if "record" in event][1:]
    true_ns = [
        end - start for start, end in sorted(struct.unpack_from("QQ", record, 16) for record in records)
    ]
    assert run.column("SELECT end_ns - start_ns FROM device_ops ORDER BY start_ns") == pytest.approx(
        true_ns, rel=0.1
    )
    assert run.value("SELECT min(registers) FROM device_ops") > 0
    assert run.losses() == []


def test_ops_have_the_users_line_and_replayed_ones_the_line_of_their_capture(replay, python):
    run = replay(python=python)
    calls = [
        (event["call"].split("_")[0], event["correlation"])
        for event in captured(13)
        if event.get("site") == 0
    ]
    begin, end = (dict(calls)[f"cudaStream{edge}Capture"] for edge in ("Begin", "End"))
    captures = [
        line for name, line in calls if begin < line < end and name in ("cuLaunchKernel", "cudaMemsetAsync")
    ]
    assert run.column("SELECT DISTINCT file FROM device_ops") == ["job.py"]
    assert run.column("SELECT line = correlation FROM device_ops WHERE graph_node IS NULL") == [1] * 5
    assert (
        run.column("SELECT line FROM device_ops WHERE graph_node IS NOT NULL ORDER BY start_ns")
        == captures * 2
    )


@pytest.mark.parametrize(("level", "counts"), [("off", [0, 0, 0]), ("work", [2, 0, 0]), ("all", [2, 1, 2])])
def test_api_levels_change_the_spans_but_not_the_ops(replay, level, counts):
    run = replay("--api", level, "--python", "off")
    assert [run.calls(name) for name in ("cudaGraphLaunch", "cudaStreamCreate", "cuGraphLaunch")] == counts
    assert run.rows("SELECT count(*), count(line), count(launch_ns) FROM device_ops") == [(9, 9, 9)]
    assert (
        run.value("SELECT count(correlation) - count(DISTINCT correlation) FROM spans"),
        run.losses(),
    ) == (0, [])


def test_a_graph_captured_in_a_pause_still_has_its_lines(replay):
    run = replay("--paused", ending="paused")
    assert run.rows(one_of_each.SQL) == one_of_each.REPLAY * 2
    assert (run.value("SELECT count(*) FROM device_ops WHERE line < correlation"), run.losses()) == (4, [])


@pytest.mark.parametrize(("ending", "status"), [("killed", 137), ("stuck", 0)])
def test_finished_ops_are_taken_once_from_a_buffer_that_cupti_keeps(replay, ending, status):
    run = replay(ending=ending, status=status)
    assert run.rows(one_of_each.SQL) == one_of_each.OPS[:1] + one_of_each.OPS[2:]
    assert run.column("SELECT count FROM losses") == [1]


def test_a_fatal_error_of_cupti_is_told(replay):
    assert "only until CUPTI failed with CUPTI error 999" in replay(ending="fatal_error").stderr


@pytest.mark.parametrize(
    "ending",
    [
        "profiler_later",
        "profiler_by_dlsym",
        "profiler_looks_up_early",
        "profiler_reads_clock",
        "profiler_with_own_copy",
    ],
)
def test_cupti_is_handed_to_the_programs_own_profiler(replay, ending):
    run = replay(ending=ending)
    assert (run.stdout, run.rows(one_of_each.SQL)) == ("0\n", one_of_each.OPS)
    assert "after the program started its own profiler" in run.stderr
    assert "own profiler holds CUPTI" in replay(ending="profiler_first").stderr


def test_cupti_is_handed_over_even_if_it_is_preloaded_ahead_of_the_agent(record, build):
    cupti = build(PROGRAMS / "replay_cupti.c", "-shared", "-fPIC", name="libcupti.so.13")
    command = [PYTHON, PROGRAMS / "replay.py", cupti, TESTS / "data/cupti/cuda13.jsonl", "profiler_later"]
    run = record(*command, env={"LD_PRELOAD": str(cupti)})
    assert (run.stdout, run.rows(one_of_each.SQL)) == ("0\n", one_of_each.OPS)


def test_cupti_is_reset_for_a_profiler_on_its_second_interface(record, build):
    cupti = build(
        PROGRAMS / "replay_cupti.c", "-shared", "-fPIC", "-DSECOND_INTERFACE", name="libcupti.so.13"
    )
    driver = ["-shared", "-Wl,--no-as-needed", cupti, "-o", cupti.with_name("libcuda.so.1")]
    subprocess.run(["cc", *driver], check=True)
    run = record(PYTHON, PROGRAMS / "replay.py", cupti, TESTS / "data/cupti/cuda13.jsonl", "second_interface")
    assert (run.stdout, run.rows(one_of_each.SQL)) == ("0 0\n", one_of_each.OPS)
    assert ["its own profiler" in reason for reason in run.losses()] == [True]


def test_a_missing_cupti_is_said_once_and_the_program_runs(record):
    run = record(
        "sh",
        "-c",
        f'for _ in 1 2; do {PYTHON} -c "{START_CUDA}"; done',
        env={"LANESCOPE_CUPTI": "/no/libcupti.so"},
    )
    assert run.stdout == "ran\nran\n"
    assert (
        run.stderr.count("/no/libcupti.so, which cannot be loaded\n  fix: pip install nvidia-cuda-cupti") == 1
    )
    assert len(run.losses()) == 2


def test_the_real_cupti_of_the_python_environment_is_found(record):
    needs("CUPTI")
    run = record(PYTHON, "-c", START_CUDA + "; print(open('/proc/self/maps').read())")
    assert sysconfig.get_path("purelib") + "/nvidia/cu13/lib/libcupti.so.13" in run.stdout
    # With no driver it refuses, but only after every function of ours was found in it.
    assert all("CUPTI failed with CUPTI_ERROR_" in reason for reason in run.losses())


def test_gpu_off_and_another_tools_injection_leave_cuda_alone(record):
    show = ["sh", "-c", "echo ${CUDA_INJECTION64_PATH-unset}"]
    assert record("--gpu", "off", *show).stdout == "unset\n"
    run = record(*show, env={"CUDA_INJECTION64_PATH": "/other.so"})
    assert run.stdout == "/other.so\n"
    assert "names another tool\n  fix: unset CUDA_INJECTION64_PATH" in run.stderr
