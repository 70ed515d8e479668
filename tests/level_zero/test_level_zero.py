"""Level Zero on the simulator, behind both real loaders. The simulator's log is the truth."""

import json
import re
import subprocess
import time
from collections import Counter

import pytest
from support.harness import PYTHON, ROOT, TESTS, Job, environment, lanescope, line_of, perfetto
from support.level_zero import LOADERS, SIMULATOR, Simulator

PROGRAMS = TESTS / "level_zero/programs"
TOLERANCE_NS = 2000
SCENARIOS = [
    "one_of_each",
    "synchronous",
    "repeated_list",
    "back_to_back",
    "host_reset",
    "device_reset",
    "counter_based",
    "refused_calls",
    "reset_ahead",
    "many_resets",
    "sycl_events",
]
OPS = "SELECT * FROM device_ops ORDER BY stream, start_ns"
AHEAD = "device ops seem to start before their launch"


def identity(op):
    name = op["name"].replace("_ZTSN4blas4AxpyE", "blas::Axpy") if op["kind"] == "kernel" else None
    return op["kind"], name, op["bytes"], op["device"].removeprefix("ze:")


def assert_at_true_times(ops, truth):
    assert ops
    unmatched = {}
    for true in truth:
        unmatched.setdefault((true["queue"], identity(true)), []).append(true)
    for op in ops:
        candidates = unmatched[op["stream"], identity(op)]
        true = min(candidates, key=lambda true: abs(true["start_ns"] - op["start_ns"]))
        candidates.remove(true)
        assert abs(op["start_ns"] - true["start_ns"]) <= TOLERANCE_NS, (op, true)
        assert abs(op["end_ns"] - true["end_ns"]) <= TOLERANCE_NS, (op, true)
        assert op["append_ns"] <= op["submit_ns"] <= true["submit_ns"] + TOLERANCE_NS
        assert op["launch_ns"] <= op["submit_ns"] + TOLERANCE_NS


@pytest.fixture
def compare(record, simulator, ze_programs):
    def compare(scenario, settings="", *options):
        env, command = simulator.environment(settings), [ze_programs["work"], scenario]
        subprocess.run(command, env=environment(**env), check=True, capture_output=True)
        untraced = simulator.take_truth()
        run = record(*options, *command, env=env)
        assert run.stdout == "done\n"
        # The truth also has the barriers and copies that the tracer adds, and the untraced run has not.
        ops = run.objects(OPS)
        assert Counter(map(identity, ops)) == Counter(map(identity, untraced))
        assert_at_true_times(ops, simulator.take_truth())
        return run

    return compare


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_every_op_appears_once_at_its_true_time(compare, scenario):
    assert compare(scenario).losses() == []


@pytest.mark.parametrize(
    "settings",
    [
        f"offset={2**32 - 3_000_000}",
        f"offset={2**36 - 3_000_000},drift_ppm=-300",
        "kernel_bits=23,global_bits=23,drift_ppm=800",
        "hertz=1000000000,kernel_bits=64,global_bits=64,offset=9223372036500000000",
    ],
    ids=["kernel wrap", "both wraps and drift", "a wrap every 0.7 s", "64 bits"],
)
def test_times_hold_across_wraps_and_with_drift(compare, settings):
    assert compare("steady", settings).losses() == []


@pytest.mark.parametrize("scenario", ["host_reset", "repeated_list"])
def test_stamps_before_the_submit_are_kept_where_they_are(compare, scenario):
    run = compare(scenario, "latency=-10000,drift_ppm=50")
    assert run.value("SELECT count(*) FROM device_ops WHERE start_ns < submit_ns") > 0
    assert all(reason.startswith(AHEAD) for reason in run.losses())


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("simulator", ["1.33"], indirect=True)
def test_random_programs_lose_only_what_is_counted_and_misplace_nothing(record, simulator, ze_programs, seed):
    has_copy_engine = seed % 2
    run = record(ze_programs["random"], seed, has_copy_engine, env=simulator.environment())
    truth = [true for true in simulator.take_truth() if true["kind"] in ("kernel", "fill")]
    ops = run.objects("SELECT * FROM device_ops WHERE kind IN ('kernel', 'fill')")
    assert_at_true_times(ops, truth)
    lost = run.rows("SELECT reason LIKE '%reset, reused or destroyed%', count FROM losses")
    assert lost == ([(1, len(truth) - len(ops))] if len(truth) > len(ops) else [])
    missing = Counter(map(identity, truth)) - Counter(map(identity, ops))
    reset_by_a_copy_engine = Counter(run.stdout.split())
    assert Counter(name for _, name, _, _ in missing.elements()) <= reset_by_a_copy_engine


def test_threads_queues_and_tiles_each_have_their_own_clock(compare):
    run = compare("threads_and_tiles", "devices=2,tiles=2,drift_ppm=100")
    assert sorted(run.column("SELECT device FROM devices")) == ["ze:0", "ze:1", "ze:1.0", "ze:1.1"]
    assert run.value("SELECT count(DISTINCT launch_tid) FROM device_ops") == 4
    assert run.losses() == []


@pytest.mark.parametrize("simulator", ["1.33"], indirect=True)
def test_functions_of_later_versions(compare):
    run = compare("newer_functions", "", "--args")
    shape = "SELECT grid_x, grid_z, block_x, block_z FROM device_ops WHERE name = 'with arguments'"
    assert (run.rows(shape), run.losses()) == ([(7, 9, 1, 3)], [])
    assert (
        run.value("SELECT args ->> '$.groupSizes.groupSizeY' FROM spans WHERE name LIKE '%WithArguments'")
        == 2
    )


def test_ops_carry_their_shape_size_and_direction(compare):
    run = compare("one_of_each")
    assert run.rows("SELECT name, bytes, substr(call, 20) FROM device_ops ORDER BY start_ns") == [
        ("copy HtoD (pageable)", 4096, "MemoryCopy"),
        ("copy DtoD", 2048, "MemoryCopyRegion"),
        ("fill", 16, "MemoryFill"),
        ("barrier", None, "Barrier"),
        ("blas::Axpy", None, "LaunchKernel"),
        ("copy DtoH", 1024, "MemoryCopy"),
        ("copy HtoD", 512, "ImageCopyFromMemory"),
        ("copy DtoS", 512, "ImageCopyToMemory"),
        ("copy StoH (pageable)", 256, "MemoryCopy"),
    ]
    shape = "simd_width, grid_x, grid_y, grid_z, block_x, block_y, block_z, registers"
    assert run.rows(f"SELECT {shape} FROM device_ops WHERE kind = 'kernel'") == [
        (32, 5, 4, 3, 64, 2, 1, None)
    ]
    joined = (
        "FROM device_ops o JOIN spans s USING (correlation) WHERE s.name = o.call AND append_ns = submit_ns"
    )
    assert run.value(f"SELECT count(*) {joined}") == 9


@pytest.mark.parametrize("options", [["--api", "off"], ["--api", "all"], ["--api", "all", "--args"]])
def test_each_level_records_the_programs_calls_and_no_others(record, simulator, ze_programs, options):
    run = record(*options, ze_programs["gemm"], env=simulator.environment())
    calls = run.counts("kind = 'api'")
    source = (ROOT / "examples/gemm/gemm.c").read_text()
    assert set(calls) == (set() if "off" in options else set(re.findall(r"CHECK\((ze\w+)", source)))
    if calls:
        assert (calls["zeKernelSetArgumentValue"], calls["zeCommandListAppendBarrier"]) == (4, 2)
    assert (run.value("SELECT count(*) FROM device_ops"), run.losses()) == (24, [])


def test_by_default_only_work_is_recorded(record, simulator, ze_programs):
    names = record(ze_programs["gemm"], env=simulator.environment()).counts()
    assert {"zeMemAllocDevice", "zeModuleCreate", "zeCommandQueueSynchronize"} < set(names)
    assert not {"zeInit", "zeKernelSetArgumentValue", "zeCommandListClose"} & set(names)


def test_arguments_outputs_and_results(record, simulator, ze_programs):
    run = record("--api", "all", "--args", ze_programs["gemm"], env=simulator.environment())

    def of(name):
        return [json.loads(text) for text in run.column(f"SELECT args FROM spans WHERE name = '{name}'")]

    (got,), (created,), allocated = of("zeDeviceGet"), of("zeKernelCreate"), of("zeMemAllocDevice")
    assert (got["*pCount"], got["*phDevices"]) == (1, [allocated[0]["hDevice"]])
    assert (created["*desc"]["pKernelName"], created["result"]) == ("GEMM", "ZE_RESULT_SUCCESS")
    assert [call["*pptr"] for call in allocated] == [call["ptr"] for call in of("zeMemFree")]
    (launched,) = of("zeCommandListAppendLaunchKernel")
    assert launched["*pLaunchFuncArgs"] == {"groupCountX": 1, "groupCountY": 256, "groupCountZ": 1}
    assert (launched["hKernel"], launched["hSignalEvent"]) == (created["*phKernel"], "0x0")


def test_tools_and_sysman_calls(record, simulator, ze_programs):
    run = record("--api", "all", "--args", ze_programs["trouble"], "other_apis", env=simulator.environment())
    assert run.calls("zetMetricGroupGet") == run.calls("zesDeviceEnumPowerDomains") == 1
    arguments = json.loads(run.value("SELECT args FROM spans WHERE name = 'zesFrequencyOcSetVoltageTarget'"))
    assert (arguments["CurrentVoltageTarget"], arguments["CurrentVoltageOffset"]) == (1.25, -0.5)
    assert arguments["result"] == "ZE_RESULT_ERROR_UNSUPPORTED_FEATURE"


def test_every_function_that_the_loader_exports_is_traced(record, simulator):
    library = (LOADERS[simulator.loader] or "/usr/lib/x86_64-linux-gnu") + "/libze_loader.so.1"
    exported = set(subprocess.check_output(["nm", "-Dj", "--defined-only", library], text=True).split())
    table = (ROOT / "crates/level-zero/src/generated/each_table.rs").read_text()
    # These start the loader, or ask it and not the driver.
    names = exported & set(re.findall(r"\d (ze\w+)\(", table)) - {"zeInit", "zesInit", "zeInitDrivers"}
    program = (
        "import ctypes, sys; ze = ctypes.CDLL('libze_loader.so.1'); ze.zeInit(0)\n"
        "for name in sys.argv[1:]: getattr(ze, name)(*[None] * 20)"
    )
    run = record("--api", "all", "--args", PYTHON, "-c", program, *sorted(names), env=simulator.environment())
    assert len(names) > 280
    assert run.counts("kind = 'api' AND name != 'zeInit'") == dict.fromkeys(names, 1)


def test_null_and_wild_pointers(record, simulator, ze_programs):
    run = record(
        "--api", "all", "--args", ze_programs["trouble"], "wild_pointers", env=simulator.environment()
    )
    assert (run.stdout, run.calls("zeKernelCreate"), run.losses()) == ("done\n", 10, [])
    groups = run.column("SELECT args ->> '*pLaunchFuncArgs' FROM spans WHERE name LIKE '%LaunchKernel'")
    assert groups[1:] == ["(unreadable)"] * 4
    names = run.column("SELECT args -> '*desc' ->> 'pKernelName' FROM spans WHERE name = 'zeKernelCreate'")
    assert names[::2] == ["0x0", "0x8", "0xdead0000beef", "0xffffffffffffffff", "xx"]


@pytest.mark.parametrize("how", ["once", "reload"])
def test_a_loader_that_is_opened_late_and_python_lines(record, simulator, how):
    program = PROGRAMS / "ze_client.py"
    run = record(PYTHON, program, how, env=simulator.environment())
    at_once, appended, executed = (
        line_of(program, f"# {it}") for it in ("at once", "into a list", "runs the")
    )
    sql = (
        "SELECT o.file, o.line, s.line FROM device_ops o JOIN spans s USING (correlation) ORDER BY o.start_ns"
    )
    each_time = [(str(program), at_once, at_once), (str(program), appended, executed)]
    assert (run.rows(sql), run.losses()) == (each_time * (2 if how == "reload" else 1), [])


def test_the_users_own_validation_still_works(record, simulator, ze_programs):
    env = simulator.environment(ZE_ENABLE_VALIDATION_LAYER="1", ZE_ENABLE_PARAMETER_VALIDATION="1")
    program = "import ctypes; ze = ctypes.CDLL('libze_loader.so.1'); ze.zeInit(0); ze.zetMetricGet(0, 0, 0)"
    run = record("--api", "all", "--args", PYTHON, "-c", program, env=env)
    refusal = run.value("SELECT args ->> 'result' FROM spans WHERE name = 'zetMetricGet'")
    assert refusal == "ZE_RESULT_ERROR_INVALID_NULL_HANDLE"
    run = record(ze_programs["work"], "repeated_list", env=env)
    assert (run.value("SELECT count(*) FROM device_ops"), run.losses()) == (120, [])


@pytest.mark.parametrize(
    "variable", ["ZEL_LIBRARY_PATH", "ZE_ENABLE_TRACING_LAYER", "ZE_ENABLE_LOADER_INTERCEPT"]
)
def test_the_loaders_other_routes(record, simulator, ze_programs, variable):
    env = simulator.environment(**{variable: "/nowhere" if "PATH" in variable else "1"})
    run = record(ze_programs["gemm"], env=env)
    assert (run.value("SELECT count(*) FROM device_ops"), run.losses()) == (24, [])


def test_two_drivers(record, simulator, ze_programs, tmp_path):
    (copy := tmp_path / "libze_second.so").write_bytes(SIMULATOR.read_bytes())
    env = simulator.environment(ZE_ENABLE_ALT_DRIVERS=f"{SIMULATOR},{copy}")
    run = record(ze_programs["work"], "back_to_back", env=env)
    assert (run.value("SELECT count(*) FROM device_ops"), run.losses()) == (65, [])


def test_a_function_that_is_looked_up_is_traced(record, simulator, ze_programs):
    run = record(ze_programs["trouble"], "extension", env=simulator.environment())
    assert (run.column("SELECT name FROM device_ops"), run.losses()) == (["tick"], [])


def test_an_unknown_extension_is_counted_when_it_is_called_and_not_before(record, simulator, ze_programs):
    assert record(ze_programs["trouble"], "only_look_up", env=simulator.environment()).losses() == []
    run = record(ze_programs["trouble"], "unknown_extension", env=simulator.environment())
    assert run.stdout == "xxx\ndone\n"
    assert run.rows("SELECT reason LIKE 'calls of zexCommandListAppendMemoryFill%', count FROM losses") == [
        (1, 2)
    ]


@pytest.mark.parametrize(
    ("simulator", "scenario"),
    [("1.8", "experimental_graph"), ("1.33", "experimental_graph"), ("1.33", "standard_graph")],
    indirect=["simulator"],
)
def test_a_capture_is_left_alone_and_its_replays_are_counted(record, simulator, ze_programs, scenario):
    run = record(ze_programs["trouble"], scenario, env=simulator.environment())
    ops, truth = run.objects(OPS), simulator.take_truth()
    assert [op["name"] for op in ops] == ["before", "between", "between", "between"]
    assert_at_true_times(ops, truth)
    assert [true["name"] for true in truth] == ["before", *["between", "captured", "captured"] * 3]
    assert run.rows("SELECT reason LIKE '%graphs were replayed%', count FROM losses") == [(1, 3)]


@pytest.mark.parametrize(
    ("function", "words"),
    [
        ("zeDriverGet", []),
        ("zeCommandListAppendLaunchKernelOfTheFuture", ["the function is unknown"]),
        ("zeCommandListCreate", ["no loader that could be hooked"]),
    ],
)
def test_a_strange_loader_is_reported_only_if_it_is_given_work(record, tmp_path, function, words):
    names = ["zeDriverGet", "zeCommandListCreate", "zeCommandListAppendLaunchKernelOfTheFuture"]
    source, loader = (
        "".join(f"int {name}(void) {{ return 5; }}" for name in names),
        tmp_path / "libze_loader.so.1",
    )
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", loader], input=source, text=True, check=True)
    run = record(PYTHON, "-c", f"import ctypes; print(ctypes.CDLL('{loader}').{function}())")
    assert run.stdout == "5\n"
    assert [word in reason for word, reason in zip(words, run.losses(), strict=True)] == [True] * len(words)


@pytest.mark.parametrize("uses_second_adapter", ["0", "1"])
def test_sycl_through_dpctl(record, tmp_path, uses_second_adapter):
    program = PROGRAMS / "sycl_client.py"
    variables = {"ONEAPI_DEVICE_SELECTOR": "level_zero:*", "SYCL_UR_USE_LEVEL_ZERO_V2": uses_second_adapter}
    simulator = Simulator("1.33", tmp_path)
    run = record("--api", "all", PYTHON, program, env=simulator.environment(**variables))
    assert (run.calls("zexCounterBasedEventCreate2") > 0) == (uses_second_adapter == "1")
    assert_at_true_times(run.objects(OPS), simulator.take_truth())
    assert (run.stdout, run.losses()) == ("True\n", [])
    assert run.rows("SELECT name, bytes, line FROM device_ops ORDER BY start_ns") == [
        ("fill", 4096, line_of(program, "# the fill")),
        ("copy DtoD", 4096, line_of(program, "# the copy")),
        ("copy DtoH (pageable)", 4096, line_of(program, "# the read")),
    ]


def test_gpu_off_leaves_the_loader_alone(record, simulator, ze_programs):
    run = record("--gpu", "off", ze_programs["gemm"], env=simulator.environment())
    assert (run.counts(), run.rows(OPS), run.losses()) == ({}, [], [])


def test_work_submitted_in_a_pause_is_left_out(record, simulator, ze_programs):
    run = record("--paused", ze_programs["trouble"], "paused", env=simulator.environment())
    assert (sorted(run.column("SELECT name FROM device_ops")), run.losses()) == (["listed", "wanted"], [])


def test_a_forked_child_times_its_own_work(record, simulator, ze_programs):
    run = record(ze_programs["trouble"], "forks", env=simulator.environment())
    assert (run.rows("SELECT process, name FROM device_ops"), run.losses()) == (
        [(0, "parent"), (1, "child")],
        [],
    )


def test_the_wall_clock(record, simulator, ze_programs, tmp_path):
    before_ns = time.time_ns()
    run = record("--clock", "wall", ze_programs["gemm"], env=simulator.environment())
    tables = "SELECT start_ns, end_ns FROM {0} UNION ALL ".format
    ((first_ns, last_ns),) = run.rows(
        f"SELECT min(start_ns), max(end_ns) FROM ({tables('spans')}{tables('waits')}{tables('device_ops')}"
        "SELECT append_ns, submit_ns FROM device_ops)"
    )
    assert before_ns < first_ns < last_ns < time.time_ns()

    lanescope("export", run.path, "--format", "chrome", "-o", tmp_path / "trace")
    base_ns = json.loads((tmp_path / "trace").read_text())["baseTimeNanoseconds"]
    assert perfetto(tmp_path / "trace", "SELECT min(ts) FROM slice") == [[(first_ns - base_ns,)]]


@pytest.mark.parametrize(
    ("settings", "printed", "timed", "reasons"),
    [
        ("fault=no_stamps", "0", 0, {"timestamps never came": 9, "reset, reused or destroyed": 1}),
        ("fault=no_clock", "0", 0, {"cannot read the device's clock": 10}),
        ("lose_after=4", "0x70000001", 4, {"the device was lost": 6}),
        ("api=1.99", "0", 10, {}),
    ],
)
def test_a_faulty_driver(record, simulator, ze_programs, settings, printed, timed, reasons):
    run = record(ze_programs["trouble"], "ten_kernels", env=simulator.environment(settings))
    assert (run.stdout, run.value("SELECT count(*) FROM device_ops")) == (f"{printed}\ndone\n", timed)
    assert run.calls("zeCommandListAppendLaunchKernel") == 10
    losses = run.rows("SELECT reason, count FROM losses")
    assert len(losses) == len(reasons)
    assert {words: count for words in reasons for reason, count in losses if words in reason} == reasons


@pytest.mark.parametrize(("kernel_ms", "lost"), [(100, []), (800, [("device_ops_missing", 1)])])
def test_a_kernel_that_outlasts_a_wrap_of_the_counter_is_reported(
    record, ze_programs, tmp_path, kernel_ms, lost
):
    """The stamps wrap after 0.7 s. The last kernel waits for longer than that, but behind the others."""
    env = Simulator("1.33", tmp_path).environment(
        f"kernel_bits=23,kernel.first={kernel_ms}000000,kernel.filler=350000000"
    )
    run = record(ze_programs["trouble"], "long_queue", env=env)
    assert (run.value("SELECT count(*) FROM device_ops"), run.rows("SELECT code, count FROM losses")) == (
        4,
        lost,
    )


def test_an_exit_does_not_wait_for_a_kernel_that_never_ends(record, simulator, ze_programs):
    run = record(ze_programs["trouble"], "leave_running", env=simulator.environment("hang=stuck"))
    assert run.column("SELECT name FROM device_ops") == ["before"]
    assert run.rows("SELECT reason LIKE '%had not finished%', count FROM losses") == [(1, 1)]


def test_a_kill_in_a_hang_keeps_what_finished(simulator, ze_programs, tmp_path):
    with Job(
        tmp_path / "run", ze_programs["trouble"], "hang", env=simulator.environment("hang=stuck")
    ) as job:
        assert job.read_line() == "waiting"
        time.sleep(1)
        job.kill_group()
    assert sorted(job.run.column("SELECT name FROM device_ops")) == ["before", "elsewhere"]
    assert job.run.column("SELECT name FROM spans WHERE unfinished") == ["zeCommandQueueSynchronize"]
    assert job.run.rows("SELECT reason LIKE 'launches have no device op%', count FROM losses") == [(1, 2)]


def test_nothing_is_lost_where_there_is_no_driver(record, simulator, ze_programs):
    env = simulator.environment(ZE_ENABLE_ALT_DRIVERS="/nowhere/driver.so")
    run = record(ze_programs["gemm"], env=env, status=1)
    assert "from zeInit" in run.stderr
    assert run.losses() == []


def test_a_program_that_never_calls_its_loader_has_no_losses(record, simulator, ze_programs):
    run = record(ze_programs["work"], "no such scenario", env=simulator.environment(), status=98)
    assert (run.stderr, run.losses()) == ("", [])


def test_the_simulator_refuses_what_is_forbidden(simulator, ze_programs):
    subprocess.run(
        [ze_programs["trouble"], "forbidden"], env=environment(**simulator.environment()), check=True
    )


def test_the_simulator_names_a_bad_setting(simulator, ze_programs):
    env = environment(**simulator.environment("hertz=fast"))
    done = subprocess.run([ze_programs["gemm"]], env=env, capture_output=True, text=True)
    assert done.returncode == 1 and '"hertz=fast"' in done.stderr
