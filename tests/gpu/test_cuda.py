"""The checks that need an NVIDIA GPU, with nvcc and PyTorch. scripts/check-gpu runs them."""

import json
import os
import subprocess
import time
from pathlib import Path

import pytest
from support import one_of_each
from support.gpu import NEEDS_GPU, toolkit
from support.harness import PYTHON, ROOT, Job, lanescope, line_of

HERE = Path(__file__).resolve().parent
PROGRAMS = HERE / "programs"
TRAIN = ROOT / "bench/programs/train.py"
NEWER_CUPTIS = list(filter(None, os.environ.get("LANESCOPE_TEST_NEWER_CUPTIS", "").split(":")))

pytestmark = NEEDS_GPU


def runtimes():
    """The toolkit's CUDA runtime, and those that LANESCOPE_TEST_RUNTIMES lists."""
    return ["toolkit", *filter(None, os.environ.get("LANESCOPE_TEST_RUNTIMES", "").split(":"))]


@pytest.fixture(params=runtimes())
def runtime(request):
    return (toolkit() / "lib64/libcudart.so").resolve() if request.param == "toolkit" else Path(request.param)


def assert_whole(run):
    """Nothing was lost, and each op is linked to one API call that began before it did."""
    assert run.losses() == []
    ops = run.value("SELECT count(*) FROM device_ops")
    linked = (
        "SELECT count(*) FROM device_ops o JOIN spans s USING (process, correlation) "
        "WHERE s.start_ns < o.start_ns"
    )
    assert run.value(linked) == ops > 0


def kernels_by_line(run, where="1"):
    return dict(
        run.rows(f"SELECT line, count(*) FROM device_ops WHERE kind = 'kernel' AND {where} GROUP BY line")
    )


def test_half_a_million_launches_give_as_many_kernels(record, tmp_path):
    subprocess.run(
        ["nvcc", "-O2", "-arch=native", TRAIN.with_name("launch.cu"), "-o", tmp_path / "launch"], check=True
    )
    run = record(tmp_path / "launch")
    kernels = (
        "SELECT name, count(*), count(DISTINCT correlation) FROM device_ops WHERE kind = 'kernel' GROUP BY 1"
    )
    assert run.rows(kernels) == [("tick(int*)", 500_000, 500_000)]
    assert_whole(run)


def test_one_of_each(record, runtime):
    program = PROGRAMS / "one_of_each.py"
    run = record(PYTHON, program, runtime)
    assert run.rows(one_of_each.SQL) == one_of_each.OPS
    texts = [
        "size(1000), TO",
        "size(2000)",
        "2, 3, 4",
        "size(3000)",
        "size(4000)",
        *["5, 1, 1", "size(5000)"] * 2,
    ]
    assert run.rows("SELECT file, line FROM device_ops ORDER BY start_ns") == [
        (str(program), line_of(program, text)) for text in texts
    ]
    assert run.value("SELECT min(registers) FROM device_ops") > 0
    assert_whole(run)


@pytest.mark.parametrize(("level", "launches", "chatter"), [("off", 0, 0), ("work", 3, 0), ("all", 3, 1)])
def test_api_levels_change_the_spans_but_not_the_ops(record, level, launches, chatter):
    run = record(
        "--api",
        level,
        "--python",
        "off",
        PYTHON,
        PROGRAMS / "one_of_each.py",
        toolkit() / "lib64/libcudart.so",
    )
    assert (run.calls("cuLaunchKernel"), run.calls("cudaStreamCreate")) == (launches, chatter)
    assert run.rows("SELECT count(*), count(line) FROM device_ops") == [(9, 9)]
    assert run.value("SELECT count(correlation) - count(DISTINCT correlation) FROM spans") == 0
    assert run.losses() == []


def test_capture_for_the_replay_tests(runtime, tmp_path):
    """With LANESCOPE_CAPTURE_TO set, this refreshes tests/data/cupti."""
    folders = [runtime.parent, runtime.parent / "../../cuda_cupti/lib", toolkit() / "extras/CUPTI/lib64"]
    cupti = next(path for folder in folders for path in folder.glob("libcupti.so.1?"))
    includes = [f"-I{toolkit()}/include", f"-I{toolkit()}/extras/CUPTI/include"]
    link = [cupti, f"-Wl,-rpath,{cupti.parent}", "-o", tmp_path / "capture.so"]
    subprocess.run(["g++", "-shared", "-fPIC", *includes, HERE / "capture.cpp", *link], check=True)
    capture = Path(os.environ.get("LANESCOPE_CAPTURE_TO", tmp_path)) / f"cuda{cupti.suffix[1:]}.jsonl"
    variables = {**os.environ, "CAPTURE": str(capture), "CUDA_INJECTION64_PATH": str(tmp_path / "capture.so")}
    subprocess.run([PYTHON, PROGRAMS / "one_of_each.py", runtime], env=variables, check=True)
    assert sum("record" in json.loads(line) for line in capture.read_text().splitlines()) > len(
        one_of_each.OPS
    )


@pytest.fixture(scope="module")
def training(record):
    return record(PYTHON, TRAIN, 10)


@pytest.fixture(scope="module")
def profiled_kernels():
    return json.loads(subprocess.check_output([PYTHON, TRAIN, "10", "torch"]))["kernels"]


def test_kernel_counts_equal_torch_profilers(training, profiled_kernels):
    start, end = training.rows("SELECT start_ns, end_ns FROM spans WHERE name = 'timed steps'")[0]
    counts = (
        "SELECT name, count(*) FROM device_ops "
        f"WHERE kind = 'kernel' AND launch_ns BETWEEN {start} AND {end} GROUP BY 1"
    )
    assert dict(training.rows(counts)) == profiled_kernels != {}
    assert_whole(training)
    print(f"{sum(profiled_kernels.values())} kernels of {len(profiled_kernels)} names")
    print(lanescope("report", training.path, "--top", "5").stdout)


def test_each_phase_of_a_step_has_its_own_line(training):
    forward, loss, backward, optimiser = (
        line_of(TRAIN, text) for text in ["model(x)", ".square()", ".backward()", "optimizer.step()"]
    )
    after_set_up = "launch_ns > (SELECT min(start_ns) FROM spans WHERE name = 'step')"
    assert training.column(f"SELECT DISTINCT file FROM device_ops WHERE {after_set_up}") == [str(TRAIN)]
    by_line = kernels_by_line(training, after_set_up)
    assert by_line.keys() == {forward, loss, backward, optimiser}
    assert by_line[loss] == 2 * 30
    main_thread = training.value("SELECT DISTINCT tid FROM spans WHERE name = 'step'")
    assert kernels_by_line(training, f"launch_tid != {main_thread}").keys() == {backward}
    assert kernels_by_line(training, "name LIKE '%multi_tensor_apply%'").keys() == {optimiser}
    assert kernels_by_line(training, "name LIKE '%fused_dropout%'").keys() == {forward}


@pytest.mark.parametrize("calls", ["calls", "off"])
def test_two_training_threads_keep_their_lines(record, calls):
    program = PROGRAMS / "two_trainers.py"
    run = record("--python", calls, PYTHON, program)
    by_line = kernels_by_line(run)
    for name in ("tanh", "sigmoid"):
        forward, loss, backward, optimiser = (
            line_of(program, f"# {name} {phase}") for phase in ("forward", "loss", "backward", "optimiser")
        )
        assert kernels_by_line(run, f"name LIKE '%{name}_kernel_cuda%'") == {forward: 30 * 20}
        assert kernels_by_line(run, f"name LIKE '%{name}_backward%'") == {backward: 30 * 20}
        assert by_line[loss] == 2 * 30
        assert by_line[optimiser] % 30 == 0
    assert None not in by_line
    assert_whole(run)


def test_triton_torch_compile_and_graphs(record, tmp_path):
    program = PROGRAMS / "compiled.py"
    run = record(PYTHON, program, env={"TORCHINDUCTOR_CACHE_DIR": str(tmp_path)})
    assert kernels_by_line(run, "name = 'double' AND grid_x = 4") == {line_of(program, "double[(4,)]"): 3}
    fused = run.rows("SELECT DISTINCT file, line FROM device_ops WHERE name LIKE 'triton_poi_fused%'")
    assert {file for file, _ in fused} == {str(program)}
    assert kernels_by_line(run, "name LIKE 'triton_poi_fused%'").get(line_of(program, "y.backward(x)")) >= 4
    assert kernels_by_line(run, "graph_node IS NOT NULL") == {
        line_of(program, "x.cos()"): 5,
        line_of(program, "a.exp()"): 5,
    }
    assert run.value("SELECT count(*) FROM device_ops WHERE launch_ns IS NULL OR start_ns < launch_ns") == 0
    assert run.losses() == []


def test_a_kill_in_mid_training_loses_under_a_second(tmp_path):
    with Job(tmp_path / "run", PYTHON, PROGRAMS / "never_idle.py") as job:
        steps = [tuple(map(int, job.read_line().split())) for _ in range(80)]
        killed_ns = time.monotonic_ns()
        job.kill_group()
    assert all(queued > 0 for _, _, queued in steps[10:]), "the GPU was idle"
    due = max(step for step, finished_ns, _ in steps if finished_ns < killed_ns - 10**9)
    assert job.run.value("SELECT count(*) FROM device_ops WHERE name LIKE '%tanh_backward%'") >= due > 10
    missing_ns = killed_ns - job.run.value("SELECT max(end_ns) FROM device_ops")
    print(f"the last {missing_ns / 1e6:.0f} ms of device work are missing")
    assert missing_ns < 10**9
    # The ops that are there are an unbroken run of the launches.
    last = job.run.value("SELECT max(launch_ns) FROM device_ops")
    launches = job.run.value(
        f"SELECT count(*) FROM spans WHERE name LIKE '%LaunchKernel%' AND start_ns <= {last}"
    )
    assert job.run.value("SELECT count(*) FROM device_ops WHERE kind = 'kernel'") == launches
    assert [reason.split(":")[0] for reason in job.run.losses()] == ["launches have no device op"]


def test_what_a_stuck_kernel_holds_back_is_counted(tmp_path):
    """CUPTI times one thread's ops in the order of their launch, whatever their streams."""
    with Job(tmp_path / "run", PYTHON, PROGRAMS / "stuck_stream.py") as job:
        assert job.read_line() == "False"
        job.kill_group()
    assert job.run.value("SELECT count(*) FROM device_ops WHERE name LIKE '%cos%'") == 11
    later_on_its_thread = job.run.value("SELECT count(*) - 1 FROM device_ops WHERE name LIKE '%sin_kernel%'")
    assert job.run.column("SELECT count FROM losses") == [1 + 10 - later_on_its_thread]


def test_pauses_forks_and_a_sudden_exit(record):
    run = record("--paused", PYTHON, PROGRAMS / "pause_fork_exit.py", status=3)
    assert run.rows("SELECT name LIKE '%sin_kernel%', count(*) FROM device_ops GROUP BY 1") == [(1, 5)]
    assert_whole(run)


@pytest.mark.parametrize("preloaded_cupti", ["", *NEWER_CUPTIS[-1:]])
def test_the_programs_own_profiler_gets_its_kernels(record, profiled_kernels, preloaded_cupti):
    run = record(PYTHON, TRAIN, 10, "torch", env={"LD_PRELOAD": preloaded_cupti})
    assert json.loads(run.stdout)["kernels"] == profiled_kernels
    (reason,) = run.losses()
    assert "after the program started its own profiler" in reason
    assert reason in run.stderr
    assert kernels_by_line(run)[line_of(TRAIN, ".square()")] == 2 * 20
    assert run.calls("step") == 30


@pytest.mark.parametrize("preloaded_cupti", ["", *NEWER_CUPTIS[-1:]])
def test_jax_profiler_gets_its_kernels(record, tmp_path, preloaded_cupti):
    env = {"LD_PRELOAD": preloaded_cupti, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    lengths_us = json.loads(record(PYTHON, PROGRAMS / "jax_profiled.py", tmp_path, env=env).stdout)
    assert [0.1 < length_us < 1000 for length_us in lengths_us] == [True] * 5


def test_proton_gets_its_kernels(record, tmp_path):
    assert record(PYTHON, PROGRAMS / "proton_profiled.py", tmp_path / "profile").stdout == "5\n"


@pytest.mark.skipif(not NEWER_CUPTIS, reason="needs LANESCOPE_TEST_NEWER_CUPTIS, with CUPTI 13.3 or later")
@pytest.mark.parametrize("cupti", NEWER_CUPTIS)
def test_a_profiler_on_the_second_interface_gets_its_kernels(record, build, cupti):
    run = record(build(PROGRAMS / "second_interface.c", "-std=gnu17", name="profiled"), cupti)
    assert run.stdout == "10\n"
    assert run.value("SELECT count(*) FROM device_ops") > 0
    assert "after the program started its own profiler" in run.stderr


@pytest.mark.parametrize("devices", ["0", ""])
def test_a_program_that_only_looks_for_a_gpu_prints_no_warning(record, devices):
    run = record(
        PYTHON,
        "-c",
        "import ctypes; ctypes.CDLL('libcuda.so.1').cuInit(0)",
        env={"CUDA_VISIBLE_DEVICES": devices},
    )
    assert (run.stderr, run.losses()) == ("", [])


def test_doctor_finds_the_gpu():
    assert "CUDA       ok" in lanescope("doctor").stdout
