"""NVIDIA's metrics with no GPU: against mock_nvidia.cpp, and the report on a real run."""

import json

import pytest
from support.harness import PYTHON, TESTS, lanescope
from support.rocm import ALL_FORMATS, read_csv, sqlite3

PROGRAMS = TESTS / "cuda/programs"
SHARE = ".avg.pct_of_peak_sustained_elapsed"
KERNELS = "SELECT count(*) FROM device_ops"
NAMES = "SELECT DISTINCT name FROM {} ORDER BY 1"
BYTES_READ = (
    "SELECT device, round(sum(value) / 1e6) FROM counters WHERE name = 'dram__bytes_read.sum' GROUP BY 1"
)
LOSSES = "SELECT reason, count FROM losses"


@pytest.fixture
def play(record, nvidia):
    def play(*options, scene="work", trouble="", status=0):
        command = ["--python", "off", PYTHON, PROGRAMS / "cuda_client.py", scene]
        return record(*options, *command, env={**nvidia, "MOCK_NVIDIA": trouble}, status=status)

    return play


def verdicts(path):
    return {it["name"]: it for it in json.loads(lanescope("report", "--json", path).stdout)["kernel_metrics"]}


@pytest.mark.parametrize(
    ("option", "chip", "estimate"),
    [
        ("--metrics=basic", "", True),
        ("--metrics=basic", "a100", True),
        ("--metrics-per-kernel=basic", "", False),
    ],
)
def test_basic_tells_what_limits_each_kernel(play, option, chip, estimate):
    run = play(option, trouble=chip)
    kernels = verdicts(run.path)
    assert {name: (it["limit"], it["estimate"]) for name, it in kernels.items()} == {
        "copy(float*)": ("memory", estimate),
        "product": ("compute", estimate),
    }
    assert kernels["copy(float*)"]["memory_bytes"] == pytest.approx(1e9, rel=0.05)
    assert (run.value(KERNELS), run.losses()) == (6, [])


def test_the_verdicts_on_a_run_from_an_h200():
    """Of gpu/programs/limits.cu, whose copy reads and writes 8 GiB."""
    kernels = {name.split("(")[0]: it for name, it in verdicts(TESTS / "data/runs/v1-metrics").items()}
    assert {name: it["limit"] for name, it in kernels.items()} == {
        "copy": "memory",
        "singles": "compute",
        "doubles": "compute",
        "one_block": "occupancy",
    }
    assert kernels["copy"]["memory_bytes"] == pytest.approx(16 << 30, rel=0.1)


@pytest.mark.parametrize("hz", [10, 200])
def test_samples_come_at_the_rate_and_cover_all_the_work(play, hz):
    run = play("--metrics=dram", f"--metrics-rate={hz}", scene="long")
    times = run.column("SELECT time_ns FROM counters WHERE name = 'dram__bytes_read.sum' ORDER BY 1")
    assert (times[-2] - times[0]) / (len(times) - 2) == pytest.approx(1e9 / hz, rel=0.1)
    assert (run.rows(BYTES_READ), run.losses()) == ([("0", 15300)], [])


def test_each_device_has_its_own_counters_and_sensors(play):
    run = play("--metrics=dram__bytes_read,power", scene="two_devices")
    assert run.rows(BYTES_READ) == [("0", 500), ("1", 1000)]
    assert run.rows("SELECT DISTINCT device, value FROM counters WHERE name = 'power' ORDER BY 1") == [
        ("0", 400),
        ("1", 300),
    ]
    assert run.stdout == "sampler closed\n" * 2


def test_power_works_where_counters_are_forbidden(play):
    run = play("--metrics=power", trouble="forbidden")
    assert run.rows("SELECT DISTINCT name, value, unit FROM counters ORDER BY 1") == [
        ("gpu_use", 90, "percent"),
        ("memory_clock", 2000, "MHz"),
        ("memory_use", 40, "percent"),
        ("memory_used", 1 << 30, "bytes"),
        ("power", 400, "W"),
        ("sm_clock", 1000, "MHz"),
    ]
    assert run.losses() == []


def test_a_pause_drops_the_samples_that_were_taken_in_it_and_no_others(play):
    assert play("--metrics=dram", scene="pauses").rows(BYTES_READ) == [("0", 1000)]
    assert (
        play("--metrics-per-kernel=dram", scene="pauses").value("SELECT max(dispatch) FROM kernel_metrics")
        == 2
    )


@pytest.mark.parametrize("trouble", ["overflow", "full_image"])
def test_overflow_is_counted_and_sampling_goes_on(play, trouble):
    run = play("--metrics=occupancy", scene="long", trouble=trouble)
    ((reason, lost),) = run.rows(LOSSES)
    assert "lost to a full buffer" in reason
    kept, span_ns = run.rows("SELECT count(*), max(time_ns) - min(time_ns) FROM counters")[0]
    assert lost > 50 and span_ns > 0.9e9
    assert kept + lost == pytest.approx(span_ns / 1e6, rel=0.2)


def test_exact_counts_are_tied_to_the_ops_that_the_filter_takes(play):
    run = play("--metrics-per-kernel=dram__bytes_read,sm__throughput", r"--metrics-kernels=^copy\(")
    joined = (
        "SELECT o.name, m.value, m.unit, o.end_ns - o.start_ns, o.start_ns >= o.launch_ns "
        "FROM kernel_metrics m JOIN device_ops o USING (process, correlation) "
        "WHERE m.name = 'dram__bytes_read.sum'"
    )
    assert run.rows(joined) == [("copy(float*)", 5e8, "bytes", pytest.approx(2e7, rel=0.1), 1)] * 3
    assert run.column(NAMES.format("kernel_metrics")) == ["dram__bytes_read.sum", "sm__throughput" + SHARE]
    assert (run.value(KERNELS), run.value("SELECT count(*) FROM counters"), run.losses()) == (6, 0, [])


def test_other_threads_launches_stay_out_of_a_count(play):
    run = play("--metrics-per-kernel=dram__bytes_read", "--metrics-kernels=copy", "--api=off", scene="crowd")
    assert run.rows("SELECT value, count(DISTINCT correlation) FROM kernel_metrics GROUP BY 1") == [
        (5e8, 100)
    ]
    assert run.rows(LOSSES) == [("launches of CUDA graphs have no exact counts", 50)]
    assert run.value(KERNELS) == 200


def test_kernels_that_counting_would_break_are_left_alone(play):
    run = play("--metrics-per-kernel=dram__bytes_read", scene="awkward")
    assert sorted(run.rows(LOSSES)) == [
        ("NCCL and NVSHMEM kernels have no exact counts, since they cannot run alone", 1),
        ("kernels have no exact counts, since a CUDA graph was being captured meanwhile", 1),
    ]
    assert (run.value(KERNELS), run.value("SELECT count(*) FROM kernel_metrics")) == (4, 2)


def test_a_dropped_range_gives_no_count(play):
    run = play("--metrics-per-kernel=dram", trouble="dropped")
    assert ("kernels have no exact counts, since CUPTI gave none", 6) in run.rows(LOSSES)
    assert run.value("SELECT count(*) FROM kernel_metrics") == 0


@pytest.mark.parametrize("option", ["--metrics=dram", "--metrics-per-kernel=dram"])
def test_metrics_survive_a_kill_and_give_way_to_the_programs_profiler(play, option):
    for run in [play(option, scene="killed", status=137), play(option, scene="own_profiler")]:
        assert verdicts(run.path)["copy(float*)"]["memory_bytes"] == pytest.approx(1e9, rel=0.05)
        assert run.value(KERNELS) == 1
    assert run.stdout.endswith("subscribed 0\n")


@pytest.mark.parametrize("option", ["--metrics", "--metrics-per-kernel"])
@pytest.mark.parametrize(
    ("trouble", "message"),
    [
        ("forbidden", "NVreg_RestrictProfilingToAdminUsers=0"),
        ("busy", "its counters are busy: another process"),
        ("mig", "it has no counters that can be read"),
    ],
)
def test_counters_that_cannot_be_had_leave_the_trace_whole(play, option, trouble, message):
    run = play(f"{option}=basic", trouble=trouble)
    assert message in run.stderr
    assert (run.value(KERNELS), len(run.losses()), verdicts(run.path)) == (6, 1, {})


@pytest.mark.parametrize(
    ("options", "trouble", "message"),
    [
        ("--metrics=tensor,drma", "", "named drma\n  fix: did you mean dram"),
        ("--metrics=tensor,dram__byte_read.sum", "", "did you mean dram__bytes_read.sum,"),
        ("--metrics=tensor,dram__bytes_read.sun", "", "did you mean dram__bytes_read.sum"),
        (
            "--metrics=tensor,sm__throughput",
            "",
            "needs 3 passes with the metrics before it, and sampling has one",
        ),
        (
            "--metrics=tensor,sm__sass_inst_executed",
            "",
            "cannot be sampled in time\n  fix: give it to --metrics-per",
        ),
        ("--metrics-per-kernel=tensor,power", "", "power cannot be counted for each kernel"),
        ("--metrics-per-kernel=tensor --metrics=dram", "", "its counters serve one purpose at a time"),
        ("--metrics=tensor,power", "no_nvml", "has no power readings: NVML failed with error 9"),
        ("--metrics=tensor", "dying", "stopped sampling: cuptiPmSamplingDecodeData failed"),
    ],
)
def test_what_cannot_be_had_is_explained_and_the_rest_is_recorded(play, options, trouble, message):
    run = play(*options.split(), trouble=trouble, scene="long" if trouble == "dying" else "work")
    assert message in run.stderr
    both = "(SELECT name FROM counters UNION SELECT name FROM kernel_metrics)"
    assert (run.column(NAMES.format(both)), len(run.losses())) == (
        ["sm__pipe_tensor_cycles_active" + SHARE],
        1,
    )


def test_an_old_cupti_is_named_as_the_cause(replay, build, nvidia):
    old = build(PROGRAMS / "replay_cupti.c", "-shared", "-fPIC", name="libcupti.so.12")
    env = {**nvidia, "LANESCOPE_CUPTI": str(old)}
    run = replay("--metrics=basic", version=12)
    assert "which came with CUDA 12.6" in run.stderr
    assert (run.value(KERNELS), len(run.losses())) == (9, 1)
    assert "which came with CUDA 12.6" in lanescope("devices", env=env).stdout


def cuda_devices(nvidia, trouble=""):
    done = lanescope("devices", "--json", env={**nvidia, "MOCK_NVIDIA": trouble})
    return [
        device for device in json.loads(done.stdout)["devices"] if device["backend"] == "cuda"
    ], done.stderr


def test_devices_lists_each_preset_as_it_comes_out(nvidia):
    (first, second), _ = cuda_devices(nvidia)
    assert (second["device"], second["name"], second["memory_bytes"], second["problem"]) == (
        "1",
        "Mock GPU",
        80 << 30,
        None,
    )
    groups = {(it["name"], it["sampled"], it["per_kernel"]): it["metrics"] for it in first["groups"]}
    assert [(it["name"], it["unit"]) for it in groups["dram", True, True]] == [
        ("dram__bytes_read.sum", "bytes"),
        ("dram__bytes_write.sum", "bytes"),
        ("dram__throughput" + SHARE, "percent"),
    ]
    assert groups["occupancy", True, False][0]["name"] == "sm__warps_active_realtime" + SHARE
    assert groups["occupancy", False, True][0]["name"] == "sm__warps_active" + SHARE
    assert [
        len(groups[key])
        for key in [("(single)", True, False), ("(single)", False, True), ("power", True, False)]
    ] == [11, 12, 6]


def test_devices_says_what_is_wrong(nvidia):
    (device, _), _ = cuda_devices(nvidia, "forbidden")
    assert "NVreg_RestrictProfilingToAdminUsers" in device["problem"]["fix"]
    assert {"basic", "power"} < {group["name"] for group in device["groups"]}
    devices, warnings = cuda_devices(nvidia, "no_device")
    assert devices == [] and "CUDA" not in warnings
    devices, warnings = cuda_devices(nvidia, "broken_driver")
    assert devices == [] and "CUDA is installed, but starting it fails with error 803" in warnings


def test_rocprofv3_counts_each_set_in_a_pass_of_its_own(rocprofv3, nvidia, tmp_path):
    sets = ["--pmc", "dram__bytes_read", "dram__bytes_write", "--pmc", "tensor"]
    command = [PYTHON, PROGRAMS / "cuda_client.py", "work"]
    rocprofv3(*sets, "--kernel-include-regex", "copy", "-o", "out", *ALL_FORMATS, "--", *command, env=nvidia)
    first, second = (read_csv(tmp_path / f"pmc_{number}/out_counter_collection.csv") for number in (1, 2))
    assert [(row["Kernel_Name"], row["Counter_Name"], row["Counter_Value"]) for row in first] == [
        ("copy(float*)", "dram__bytes_read.sum", 5e8),
        ("copy(float*)", "dram__bytes_write.sum", 5e8),
    ] * 3
    assert [row["Counter_Name"] for row in second] == ["sm__pipe_tensor_cycles_active" + SHARE] * 3

    kernels = read_csv(tmp_path / "pmc_1/out_kernel_trace.csv")
    assert {row["Dispatch_Id"] for row in first} == {
        row["Dispatch_Id"] for row in kernels if "copy" in row["Kernel_Name"]
    }
    (process,) = json.loads((tmp_path / "pmc_1/out_results.json").read_text())["rocprofiler-sdk-tool"]
    counted = process["callback_records"]["counter_collection"]
    assert [[it["value"] for it in dispatch["records"]] for dispatch in counted] == [[5e8, 5e8]] * 3
    sums = "SELECT counter_name, sum(value) FROM counters_collection GROUP BY 1"
    assert sqlite3(tmp_path / "pmc_1/out_results.db", sums) == [
        ("dram__bytes_read.sum", 15e8),
        ("dram__bytes_write.sum", 15e8),
    ]


@pytest.mark.parametrize(("style", "name"), [("-T", "copy"), ("-M", "_Z4copyPf")])
def test_rocprofv3_counts_the_kernels_that_match_as_they_are_named(rocprofv3, nvidia, style, name):
    options = [
        "--pmc",
        "dram__bytes_read",
        style,
        "--kernel-include-regex",
        f"^{name}$",
        "-o",
        "out",
        "-f",
        "csv",
    ]
    rocprofv3(*options, "--", PYTHON, PROGRAMS / "cuda_client.py", "work", env=nvidia)
    assert rocprofv3.column("counter_collection", "Kernel_Name") == [name] * 3


def test_rocprofv3_lists_the_counters_that_it_can_count(rocprofv3, nvidia):
    listed = rocprofv3("-L", env=nvidia).stdout
    assert (
        listed.count("Name : Mock GPU") == listed.count("Counter_Name        :\tdram__bytes_read.sum\n") == 2
    )
    assert "\tpower\n" not in listed


@pytest.mark.parametrize("format_name", ["otf2", "cube", "timemory"])
def test_a_format_with_no_place_for_counts_says_so(play, tmp_path, format_name):
    run = play("--metrics-per-kernel=dram__bytes_read")
    done = lanescope("export", run.path, "--format", format_name, "-o", tmp_path / "out")
    assert " 6 of kernel_metrics" in done.stderr
