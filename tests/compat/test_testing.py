"""`lanescope.testing`, and AMD's names for it. Each check passes a good file and fails bad ones."""

import json
import sqlite3
import struct
import sysconfig
import time
from pathlib import Path

import pytest
from lanescope import Error, testing
from lanescope.testing import Gpu, Runner, Setup, Speedup
from support.harness import LANESCOPE, PYTHON, TESTS, lanescope, wait_until
from support.jobs import has_ended
from support.pftrace import BEGIN, END, event, process, thread
from support.tiers import needs

RUN = TESTS / "data/runs/v1"


@pytest.fixture(autouse=True)
def our_binary(monkeypatch):
    monkeypatch.setenv("LANESCOPE", LANESCOPE)


@pytest.fixture
def amd(compat, monkeypatch):
    monkeypatch.syspath_prepend(compat / "python")
    import rocprofsys

    return rocprofsys


@pytest.fixture
def good(rocprof_sys, rocprofsys_api):
    rocprof_sys("run", "-T", "-P", "--use-rocpd", "--", rocprofsys_api)
    return rocprof_sys.out


def damaged(path):
    """Copies that are cut at several lengths, and a file that is missing."""
    content = path.read_bytes()
    for length in (0, 1, len(content) // 2, len(content) - 3):
        (copy := path.with_name(f"cut-{length}-{path.name}")).write_bytes(content[:length])
        yield copy
    yield path.with_name("missing")


def failure(validation):
    assert not validation and not validation.is_valid
    return validation.message


def script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


def test_a_runner_records_and_its_result_answers_queries(tmp_path):
    runner = Runner(tmp_path, env={"WORD": "it's"})
    program = "import os\ndef f(): print(os.environ['WORD'])\nf(); f(); exit(3)"
    first, second = runner.record(PYTHON, "-c", program), runner.record(PYTHON, "-c", "pass")
    assert (first.success, first.returncode, first.output, second.success) == (False, 3, "it's\nit's\n", True)
    assert (first.run.calls("f"), second.run.calls("f"), first.run.calls("it's")) == (2, 0, 0)
    assert first.run.counts("name = 'f'") == {"f": 2} and first.run.losses() == []
    with pytest.raises(Error, match="no such column"):
        first.run.rows("SELECT absent FROM spans")
    plain = runner.plain("echo", "hello")
    assert plain.output == "hello\n"
    with pytest.raises(Error, match="recorded nothing"):
        _ = plain.run


def test_a_timeout_ends_the_children_too(tmp_path):
    started = time.monotonic()
    result = Runner(tmp_path, timeout=1).plain("sh", "-c", "sleep 100 & echo $!; wait")
    assert result.timed_out and not result.success and time.monotonic() - started < 30
    wait_until(lambda: has_ended(int(result.output)))


def test_a_setup_finds_builds_programs_and_ranks(tmp_path, monkeypatch):
    monkeypatch.delenv("CARGO_TARGET_DIR", raising=False)
    with pytest.raises(Error, match="cargo build"):
        Setup.built(tmp_path)
    script(tmp_path / "target/debug/lanescope", "")
    script(tmp_path / "examples/app", "")
    script(tmp_path / "mpiexec", 'echo "Open MPI $*"')
    setup = Setup.built(tmp_path, tmp_path / "examples")
    assert (setup.lanescope, setup.program("app")) == (
        tmp_path / "target/debug/lanescope",
        tmp_path / "examples/app",
    )
    with pytest.raises(FileNotFoundError, match="no program 'absent'"):
        setup.program("absent")
    ranked = Runner(tmp_path, Setup(setup.lanescope, setup.program_folders, tmp_path / "mpiexec"), ranks=3)
    assert ranked.plain("app").output == f"Open MPI --oversubscribe -n 3 {tmp_path}/examples/app\n"
    with pytest.raises(FileNotFoundError, match="no mpiexec"):
        Runner(tmp_path, Setup(setup.lanescope), ranks=2).plain("true")


def test_files_and_output(amd, tmp_path):
    (tmp_path / "full").write_text("x")
    (tmp_path / "empty").touch()
    assert amd.validate_file_exists(tmp_path / "full")
    assert failure(amd.validate_file_exists(tmp_path / "empty", "Trace")).startswith("Trace: ")
    assert "does not exist" in failure(testing.check_file(tmp_path / "missing"))

    result = amd.TestResult(0, "sum = 12\nExit code: 3", tmp_path, [], {})
    assert amd.validate_regex(result, [r"sum = \d+", "= 12"], ["nan"], use_abort_fail_regex=False)
    assert "Exit code: 3" in failure(amd.validate_regex(result))
    assert "'mean'" in failure(testing.check_output("sum", ["sum", "mean"]))


def test_perfetto(amd, good):
    path = good / "perfetto-trace.proto"

    def validate(path=path, **changes):
        usual = {
            "categories": ["user"],
            "labels": ["outer", "inn", "tick"],
            "counts": [1, 3, 3],
            "depths": [1, 2, 2],
        }
        return amd.validate_perfetto_trace(path, None, **usual | changes)

    assert "|_inner" in validate(key_names=["step", "absent"], key_counts=[3, 0], print_output=True).stdout
    assert validate(key_names=["step", "absent"], key_counts=[3, 0]).is_valid
    for wrong in [
        {"counts": [1, 3, 4]},
        {"depths": [1, 2, 3]},
        {"labels": ["outer", "tick", "inner"]},
        {"labels": ["outer"]},
        {"categories": ["mpi"]},
        {"key_names": ["step"], "key_counts": [2]},
        {"counter_names": ["GPU Busy"]},
    ]:
        assert not validate(**wrong).is_valid, wrong
    assert "lacks" in failure(testing.check_trace(path, [("app", 1, 0), ("more", 1, 0)], categories=["host"]))
    assert not testing.check_trace(path, [("ap",)], categories=["host"])
    assert not any(testing.check_trace(copy) for copy in damaged(path))


def test_a_trace_that_is_cut_between_packets_or_has_no_events(tmp_path):
    path, head = tmp_path / "trace.proto", process(1, 7) + thread(2, 7, 7)
    begin, end = event(1, BEGIN, 2, "main", "host"), event(2, END, 2)
    for content, problem in [(head + begin, "never ends"), (head, "no events")]:
        path.write_bytes(content)
        assert problem in failure(testing.check_trace(path))
    path.write_bytes(head + begin + end)
    assert testing.check_trace(path, [("main", 1, 0)], categories=["native"])


def test_a_run_whose_program_was_killed_fails(record):
    run = record(PYTHON, "-c", "import os; os.kill(os.getpid(), 9)", status=137)
    assert "killed" in failure(testing.check_trace(run))
    assert testing.check_trace(run, allow_losses=True)


def test_timemory(amd, good):
    path = good / "wall_clock.json"
    labels, counts, depths = ["app", "outer", "inner", "tick"], [1, 1, 3, 3], [0, 1, 2, 2]
    assert amd.validate_timemory_json(path, None, "wall_clock", labels, counts, depths)
    assert not amd.validate_timemory_json(path, None, "wall_clock", labels, [1, 1, 3, 2], depths)
    assert not amd.validate_timemory_json(path, None, "wall_clock", ["app", "out"], [1, 1], [0, 1])
    assert "trip_count" in failure(amd.validate_timemory_json(path, None, "trip_count"))
    assert not any(testing.check_timemory(copy) for copy in damaged(path))
    path.write_text(json.dumps({"timemory": {"wall_clock": {"ranks": [{"graph": []}]}}}))
    assert "no calls" in failure(testing.check_timemory(path))


def test_rocpd(amd, good, tmp_path):
    path, with_kernels, rules = good / "rocpd.db", tmp_path / "kernels.db", tmp_path / "rules.json"
    lanescope("export", RUN, "--format", "rocpd", "-o", with_kernels)
    assert testing.check_rocpd(path) and amd.validate_rocpd_database(with_kernels, None)
    assert "kernels has 0 rows" in failure(amd.validate_rocpd_database(path, None))

    def validate(table=None, **query):
        inner = {
            "query": "SELECT count(*) FROM {table_name} WHERE name = 'inner'",
            "error_message": "wrong count",
        }
        rule = {"name": "regions", "required_columns": ["tid"], "validation_queries": [inner | query]}
        rules.write_text(json.dumps({"required_tables": [rule | (table or {})]}))
        return amd.validate_rocpd_database(path, None, [rules])

    assert validate(expected_result=3) and validate(expected_result=2, comparison="greater_than")
    assert validate({"name": None, "name_prefix": "regions"}, expected_result=3)
    assert "wrong count (got 3" in failure(validate(expected_result=3, comparison="not_equals"))
    assert "malformed" in failure(validate(expected_result=3, comparison="about"))
    assert "cannot run" in failure(validate(expected_result=3, query="SELECT nothing"))
    for table in [{"name": "absent"}, {"required_columns": ["absent"]}, {"min_rows": 1000}]:
        assert not validate(table, expected_result=3), table
    assert not amd.validate_rocpd_database(path, None, [tmp_path / "missing.json"])
    assert not any(testing.check_rocpd(copy) for copy in damaged(path))

    database = sqlite3.connect(path, isolation_level=None)
    tables = "SELECT name FROM sqlite_master WHERE name GLOB 'rocpd_region_*' OR name GLOB 'rocpd_sample_*'"
    for (table,) in database.execute(tables).fetchall():
        database.execute(f"DELETE FROM {table}")
    database.close()
    assert "no events" in failure(testing.check_rocpd(path))


def causal(path, periods, samples=1):
    """`periods` has the experiments of each virtual speedup."""
    selection = {"symbol_address": 64, "info": {"dfunc": "slow()", "file": "a.c", "line": 3}}
    points = [{"name": "loop", "delta": 10, "arrival": 0, "departure": 0}]
    experiments = [
        {
            "virtual_speedup": speedup,
            "duration": 10 * period,
            "selection": selection,
            "progress_points": points,
        }
        for speedup, each in periods.items()
        for period in each
    ]
    record = {"experiments": experiments, "samples": [{"count": 5}] * samples}
    path.write_text(json.dumps({"rocprofsys": {"causal": {"records": [record]}}}))
    return path


def test_causal(amd, tmp_path):
    path = causal(tmp_path / "experiments.json", {0: [100, 100], 20: [81, 89], 50: [60]})
    assert testing.check_causal(path, [Speedup("slow", "loop", 20, 15, 0.1)])
    assert "predicts 15.0%" in failure(testing.check_causal(path, [("slow", "loop", 20, 20, 2)]))
    assert "no prediction" in failure(testing.check_causal(path, [("slow", "loop", 50, 40, 5)]))
    assert testing.check_causal(path, [("slow", "loop", 50, 40, 5)], min_experiments=1)
    # The deviation is 4.
    group = ["-n", "0", "-v", "slow", "loop", "20", "20", "2"]
    assert not amd.validate_causal_json(path, None, False, group)
    assert amd.validate_causal_json(path, None, True, group)
    assert not amd.validate_causal_json(path, None, True, group[:-1])
    assert not any(testing.check_causal(copy) for copy in damaged(path))
    assert "no samples" in failure(testing.check_causal(causal(path, {0: [1]}, samples=0)))
    assert "no experiment" in failure(testing.check_causal(causal(path, {})))


ROCMINFO = """
Agent 1
  Name:                    AMD EPYC
Agent 2
  Name:                    gfx942
  Marketing Name:          AMD Instinct MI300A
  Memory Properties:       APU
    ISA 1
      Name:                    amdgcn-amd-amdhsa--gfx9-4-generic
Agent 3
  Name:                    gfx1100
  Marketing Name:
"""


def test_gpus_of_all_three_vendors(amd, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "/nowhere")
    for variable in ("ROCM_PATH", "CUDA_HOME"):
        monkeypatch.setenv(variable, str(tmp_path))
    for name, text in {
        "class/kfd/kfd/topology/nodes/0/properties": "gfx_target_version 0",
        "class/kfd/kfd/topology/nodes/1/properties": "simd_count 4\ngfx_target_version 90010",
        "class/drm/renderD128/device/vendor": "0x8086",
        "class/drm/renderD128/device/device": "0x0bd5",
        "class/drm/renderD129/device/vendor": "0x1002",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    intel = Gpu("intel", "Intel GPU 0x0bd5", "pvc", "datacenter")
    assert testing.find_gpus(sysfs=tmp_path / "nothing") == [] and amd.get_rocminfo() is None
    assert testing.find_gpus(sysfs=tmp_path) == [Gpu("amd", "gfx90a", "gfx90a", "datacenter"), intel]

    script(tmp_path / "bin/rocminfo", f"echo '{ROCMINFO}'")
    script(tmp_path / "bin/nvidia-smi", "echo 'NVIDIA H200, 9.0'")
    assert testing.find_gpus(sysfs=tmp_path) == [
        Gpu("amd", "AMD Instinct MI300A", "gfx942", "integrated"),
        Gpu("amd", "gfx1100", "gfx1100", "desktop"),
        Gpu("nvidia", "NVIDIA H200", "sm_90", "datacenter"),
        intel,
    ]
    found = amd.detect_gpu(tmp_path)
    assert found.available and found.categories >= {"instinct", "apu", "radeon", "nvidia"}
    assert amd.get_rocminfo(tmp_path) == tmp_path / "bin/rocminfo"
    assert [amd.lookup_gpu_category(it) for it in ("gfx942", "gfx90a", "gfx1151", "dg2")] == [
        ["instinct", "apu"],
        ["instinct"],
        ["apu"],
        ["intel"],
    ]


def test_the_architectures_in_a_binary(amd, tmp_path, monkeypatch):
    needs("CUPTI")
    monkeypatch.setenv("PATH", "/nowhere")
    monkeypatch.setenv("ROCM_PATH", str(tmp_path))
    cupti = next(Path(sysconfig.get_path("purelib"), "nvidia").rglob("libcupti.so.13"))
    assert {"sm_80", "sm_90"} <= set(testing.target_architectures(cupti))
    assert testing.target_architectures(PYTHON) == []

    binary = tmp_path / "app"
    binary.write_bytes(b"\0hipv4-amdgcn-amd-amdhsa--gfx90a:xnack-\0__CLANG_OFFLOAD_BUNDLE__sycl-spir64\0")
    assert amd.get_target_gpu_arch(tmp_path, binary) == ["gfx90a", "spir64"]
    binary.write_bytes(b"CCOB" + struct.pack("<HH", 2, 1))
    with pytest.raises(FileNotFoundError, match="llvm-objdump"):
        testing.target_architectures(binary)
    assert amd.get_offload_extractor(tmp_path) == (None, None)
    tool = tmp_path / "llvm/bin/llvm-objdump"
    script(tool, "echo 'LLVM version 19; bundle binary.0.hipv4-amdgcn-amd-amdhsa--gfx942'")
    assert amd.get_offload_extractor(tmp_path) == (None, True)
    script(tool, "echo 'LLVM version 20; bundle binary.0.hipv4-amdgcn-amd-amdhsa--gfx942'")
    assert amd.get_offload_extractor(tmp_path) == (tool, False)
    assert amd.get_target_gpu_arch(tmp_path, binary) == ["gfx942"]
