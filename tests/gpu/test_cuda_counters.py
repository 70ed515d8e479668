"""Hardware metrics on an NVIDIA GPU with 17 GiB of memory and counters that may be read."""

import json
import subprocess
from pathlib import Path

import pytest
from support.gpu import NEEDS_GPU
from support.harness import PYTHON, Job, lanescope

PROGRAMS = Path(__file__).resolve().parent / "programs"
COPIED_BYTES = 8 << 30
LIMITS = {"copy": "memory", "singles": "compute", "doubles": "compute", "one_block": "occupancy"}
KERNELS = "SELECT count(*) FROM device_ops WHERE kind = 'kernel'"

pytestmark = NEEDS_GPU


@pytest.fixture(scope="module")
def limits(tmp_path_factory):
    program = tmp_path_factory.mktemp("build") / "limits"
    subprocess.run(["nvcc", "-O2", "-arch=native", PROGRAMS / "limits.cu", "-o", program], check=True)
    return program


def verdicts(run):
    report = json.loads(lanescope("report", "--json", run.path).stdout)
    return {kernel["name"].split("(")[0]: kernel for kernel in report["kernel_metrics"]}


@pytest.mark.parametrize(
    ("option", "estimate", "tolerance"),
    [("--metrics=basic", True, 0.1), ("--metrics-per-kernel=basic", False, 0.02)],
)
def test_each_kernel_gets_its_limit_and_the_copy_its_bytes(record, limits, option, estimate, tolerance):
    run = record(option, limits)
    kernels = verdicts(run)
    print(
        {name: {key: value for key, value in it.items() if key != "metrics"} for name, it in kernels.items()}
    )
    assert {name: kernel["limit"] for name, kernel in kernels.items()} == LIMITS
    assert kernels["copy"]["memory_bytes"] == pytest.approx(2 * COPIED_BYTES, rel=tolerance)
    assert kernels["copy"]["estimate"] == estimate
    assert (run.value(KERNELS), run.losses()) == (20, [])


@pytest.mark.parametrize("option", ["--metrics=basic", "--metrics-per-kernel=basic"])
def test_large_matrix_products_are_compute_bound(record, option):
    run = record(option, "--python", "off", PYTHON, PROGRAMS / "products.py")
    products = list(verdicts(run).values())[:2]
    print([(it["name"], it["compute_percent"], it["bandwidth_percent"]) for it in products])
    assert [product["limit"] for product in products] == ["compute"] * 2
    assert run.losses() == []


@pytest.mark.parametrize("hz", [2, 100, 5000])
def test_no_byte_is_missed_at_any_rate(record, limits, hz):
    run = record("--metrics=dram,occupancy", f"--metrics-rate={hz}", limits, 50)
    read = run.value("SELECT sum(value) FROM counters WHERE name LIKE 'dram__bytes%read.sum'")
    assert read == pytest.approx(50 * COPIED_BYTES, rel=0.02)
    assert 30 < run.value("SELECT max(value) FROM counters WHERE name LIKE 'sm__warps%'") <= 101
    assert run.losses() == []


def test_samples_stay_on_the_clock_of_the_kernels(record, limits):
    run = record("--metrics=dram", "--metrics-rate=5000", limits, 1, 15)
    edges = (
        "SELECT min(time_ns), max(time_ns) FROM counters WHERE name LIKE '%bytes%read.sum' AND value > 1e8"
    )
    (copy,) = run.rows("SELECT start_ns, end_ns FROM device_ops WHERE name LIKE 'copy%'")
    assert run.rows(edges) == [pytest.approx(copy, abs=300_000)]


def test_power_rises_under_load_and_goes_with_exact_counts(record, limits):
    run = record("--metrics=power", "--metrics-per-kernel=sm", "--metrics-kernels=^copy", limits, 60)
    ranges = {
        name: row for name, *row in run.rows("SELECT name, min(value), max(value) FROM counters GROUP BY 1")
    }
    print(ranges)
    assert 10 < ranges["power"][0] < ranges["power"][1] - 30 < 2000
    assert ranges["memory_used"][1] > 2 * COPIED_BYTES
    assert ranges["sm_clock"][1] > 500 and ranges["gpu_use"][1] > 10
    counted = "SELECT DISTINCT o.name FROM kernel_metrics JOIN device_ops o USING (process, correlation)"
    assert run.column(counted) == ["copy(float4 const*, float4*)"]
    assert (run.value(KERNELS), run.losses()) == (240, [])


def test_replay_over_several_passes_leaves_threads_and_graphs_their_results(record):
    run = record(
        "--metrics-per-kernel=sm__throughput,sm__inst_executed", PYTHON, PROGRAMS / "counted_graph.py"
    )
    assert run.stdout == "46\n"
    assert run.rows("SELECT reason, count FROM losses") == [
        ("launches of CUDA graphs have no exact counts", 3)
    ]
    adds = (
        "SELECT count(*), count(DISTINCT value) FROM kernel_metrics "
        "WHERE kernel LIKE '%add%' AND unit != 'percent'"
    )
    assert run.rows(adds) == [(40, 1)]
    assert run.value(KERNELS + " AND name LIKE '%add%'") == 46


def test_bad_names_are_left_out_with_advice(record, limits):
    run = record("--metrics=dram__bytes_raed.sum,sm__throughput,tensr,sm", limits, 1)
    print(run.stderr)
    assert "did you mean dram__bytes_read.sum" in run.stderr and "did you mean tensor" in run.stderr
    assert "passes, and sampling has one" in run.stderr
    assert run.value("SELECT count(DISTINCT name) FROM counters") == 2


@pytest.mark.parametrize("option", ["--metrics=basic", "--metrics-per-kernel=basic"])
def test_a_second_process_finds_the_counters_busy(record, limits, tmp_path, option):
    with Job(tmp_path / "first", "--metrics=basic", limits, 1, 60) as first:
        assert first.read_line() == "ready"
        run = record(option, limits, 1)
    assert "its counters are busy" in run.stderr
    assert (run.value(KERNELS), len(run.losses())) == (4, 1)


def test_the_programs_own_profiler_still_works(record):
    code = (
        "import torch; x = torch.ones(9, device='cuda'); x += 1\n"
        "with torch.profiler.profile() as profile: x += 1; torch.cuda.synchronize()\n"
        "print(sum(event.device_type.name == 'CUDA' for event in profile.events()), int(x[0]))"
    )
    for option in ["--metrics=basic,power", "--metrics-per-kernel=dram"]:
        assert record(option, "--python", "off", PYTHON, "-c", code).stdout == "1 3\n"


def test_devices_lists_presets_counters_and_sensors():
    devices = json.loads(lanescope("devices", "--json").stdout)["devices"]
    device = next(device for device in devices if device["backend"] == "cuda")
    units = {metric["name"]: metric["unit"] for group in device["groups"] for metric in group["metrics"]}
    assert device["problem"] is None
    assert {"basic", "sm", "occupancy", "tensor", "dram", "power"} <= {it["name"] for it in device["groups"]}
    assert (units["power"], units["gpu__time_duration.sum"]) == ("W", "ns") and len(units) > 1000


def test_rocprofv3_counts_each_dispatch(rocprofv3, limits):
    rocprofv3(
        "--pmc",
        "dram__bytes_read",
        "--kernel-include-regex",
        "^copy",
        "-o",
        "out",
        "-f",
        "csv",
        "--",
        limits,
        3,
    )
    assert (
        rocprofv3.column("counter_collection", "Counter_Value") == [pytest.approx(COPIED_BYTES, rel=0.02)] * 3
    )
    assert "\tdram__bytes_read.sum\n" in rocprofv3("-L").stdout
