"""Comparing runs, and the gate."""

import json
import shutil

import pytest
from support.harness import PUBLIC_TRACES, PYTHON, TESTS, lanescope, needs_public_traces
from support.kineto import Trace


def diff(before, after, *options, status=0):
    return json.loads(lanescope("diff", before, after, "--json", *options, status=status).stdout)


def items(rows):
    return {row["name"]: (row["status"], row["before_ns"] // 1000, row["after_ns"] // 1000) for row in rows}


def training(step_us, steps=4, kernel="gemm", place="/a/train.py(10)", start_up_us=0, **trace):
    trace, now = Trace(**trace), 10**9
    for number in range(steps):
        length = step_us + (0 if number else start_up_us)
        trace.marker(f"step {number}", now, now + length).function("forward", now + 1, now + 101, place)
        trace.kernel(now + 20, now + 20 + step_us // 2, name=kernel)
        now += length
    return trace


def repeats(folder, times):
    for number, step_us in enumerate(times):
        training(step_us).write(folder / f"{number}.json")
    return folder


def test_steps_are_compared_whatever_their_number_and_start_up(tmp_path):
    before = training(1000, steps=3, start_up_us=90_000).write(tmp_path / "a.json").path
    after = training(1200, steps=9).write(tmp_path / "b.json").path
    difference = diff(before, after)
    assert (difference["per_step"], difference["before"]["steps"], difference["after"]["steps"]) == (
        True,
        2,
        8,
    )
    assert (difference["time"]["change_percent"], difference["time"]["noise_ns"]) == (20, None)
    assert items(difference["kernels"]) == {"gemm": ("kept", 500, 600)}
    assert items(difference["markers"]) == {"step": ("kept", 1000, 1200)}
    assert "noise is unknown" in lanescope("diff", before, after).stdout


def test_added_and_removed_items_are_told_from_moved_ones(tmp_path):
    before = training(1000, kernel="old").write(tmp_path / "a.json").path
    after = training(1000, kernel="new", place="/b/train.py(10)").write(tmp_path / "b.json").path
    difference = diff(before, after)
    assert items(difference["kernels"]) == {"old": ("removed", 500, 0), "new": ("added", 0, 500)}
    assert items(difference["functions"]) == {"forward": ("kept", 96, 96)}
    assert [(row["file"], row["line"], row["status"]) for row in difference["lines"]] == [
        ("/b/train.py", 10, "kept")
    ]


@pytest.mark.parametrize(
    ("before", "after", "status"),
    [
        ([1000, 1010, 990, 1004, 996], [1200, 1210, 1190, 1204, 1196], 1),
        ([1000, 1010, 990, 1004, 3000], [1200, 1210, 1190, 1204, 1196], 1),
        ([1000, 1002, 998, 1000, 1000], [1020, 1022, 1018, 1020, 1020], 0),
        ([1000, 1300, 700, 1200, 800], [1100, 1400, 800, 1300, 900], 0),
        ([1200, 1210, 1190], [1000, 1010, 990], 0),
        ([1000, 1010, 990], [1200], 1),
    ],
    ids=["slower", "one run disturbed", "under the limit", "within the noise", "faster", "one run"],
)
def test_the_gate_trips_only_beyond_both_the_limit_and_the_noise(tmp_path, before, after, status):
    folders = repeats(tmp_path / "a", before), repeats(tmp_path / "b", after)
    difference = diff(*folders, "--fail-over", 3, status=status)
    assert difference["before"]["times_ns"] == [time * 1000 for time in before]
    assert difference["time"]["noise_ns"] > 0 or status == 0
    diff(*folders)


@pytest.mark.parametrize(
    ("after", "too_noisy"), [([1000, 1002, 998, 1000, 1001], False), ([1100, 1400, 800, 1300, 900], True)]
)
def test_the_gate_says_when_the_noise_is_too_large_to_tell(tmp_path, after, too_noisy):
    folders = repeats(tmp_path / "a", [1000, 1002, 998, 1000, 1001]), repeats(tmp_path / "b", after)
    done = lanescope("diff", *folders, "--fail-over", 3, "--json")
    assert json.loads(done.stdout)["gate"] == {"limit_percent": 3, "failed": False, "too_noisy": too_noisy}
    assert ("the noise is too large to tell" in done.stderr) == too_noisy
    assert diff(*folders)["gate"] is None


def test_a_step_that_was_imported_as_an_operator_is_compared_by_total_time(tmp_path):
    for name, step_us, work_us in [("a", 1000, 900), ("b", 800, 500)]:
        trace = Trace()
        for step in range(1, 4):
            trace.span("cpu_op", f"ProfilerStep#{step}", step * step_us, (step + 1) * step_us)
            trace.span("cpu_op", "aten::mm", step * step_us + 10, step * step_us + 10 + work_us)
        trace.write(tmp_path / f"{name}.json")
    assert items(diff(tmp_path / "a.json", tmp_path / "b.json")["markers"]) == {
        "ProfilerStep": ("kept", 1000, 800)
    }


@needs_public_traces
def test_the_step_of_resnet_is_a_fifth_faster_with_workers():
    difference = diff(*[PUBLIC_TRACES / f"resnet50-{workers}-workers.json.gz" for workers in (0, 4)])
    (step,) = [row for row in difference["markers"] if row["name"] == "ProfilerStep"]
    assert step["change_percent"] == pytest.approx(-20, abs=1)


def test_self_time_from_start_up_is_not_charged_to_the_steps(tmp_path):
    trace = Trace().function("main", 0, 54_000)
    for start in range(50_000, 54_000, 1000):
        trace.marker("step", start + 50, start + 1000).function(
            "work", start + 100, start + 1000, "train.py(3)"
        )
    path = trace.write(tmp_path / "trace.json").path
    assert items(diff(path, path)["functions"])["main"] == ("kept", 100, 100)


def test_with_one_run_a_side_the_gate_says_that_it_knows_no_noise(tmp_path):
    folders = repeats(tmp_path / "a", [1000]), repeats(tmp_path / "b", [1100])
    done = lanescope("diff", *folders, "--fail-over", "3%", status=1)
    assert "noise is unknown" in done.stderr
    assert "10.0% slower, and the limit is 3%" in done.stderr
    lanescope("diff", *folders, "--fail-over=-1", status=2)


def test_a_folder_of_ranks_is_one_run_and_a_folder_of_such_folders_is_many(tmp_path):
    for repeat in "xy":
        for rank in range(2):
            training(1000, rank=rank).write(tmp_path / "many" / repeat / f"{rank}.json")
    difference = diff(tmp_path / "many/x", tmp_path / "many")
    assert (difference["before"]["runs"], difference["after"]["runs"]) == (1, 2)
    assert items(difference["kernels"]) == {"gemm": ("kept", 1000, 1000)}
    shutil.copy(tmp_path / "many/y/0.json", tmp_path / "many/x/2.json")
    assert "give each repeat a subfolder" in lanescope("diff", tmp_path / "many/x", tmp_path, status=1).stderr


def test_what_is_no_trace_is_named(tmp_path):
    folder = repeats(tmp_path / "a", [1000, 1000])
    (folder / "notes.txt").write_text("hello")
    assert "notes.txt is no trace" in lanescope("diff", folder, folder).stderr
    (tmp_path / "empty").mkdir()
    for side in ["empty", "missing"]:
        assert side in lanescope("diff", folder, tmp_path / side, status=1).stderr


def test_recordings_are_compared_by_function(tmp_path):
    program = "import sys, time\ndef nap(): time.sleep(0.3)\nif sys.argv[1] == 'b': nap()"
    for side in "ab":
        for repeat in "12":
            lanescope("record", "-q", "-o", tmp_path / side / repeat, PYTHON, "-c", program, side)
    difference = diff(tmp_path / "a", tmp_path / "b")
    assert (difference["per_step"], difference["after"]["runs"]) == (False, 2)
    assert items(difference["functions"])["nap"][0] == "added"


def test_a_run_and_its_export_have_the_same_device_work(tmp_path):
    run = TESTS / "data/faults/slow_loader"
    lanescope("export", run, "--format", "perfetto", "-o", tmp_path / "trace")
    difference = diff(run, tmp_path / "trace")
    rows = difference["kernels"] + difference["copies"] + difference["lines"]
    assert {(row["status"], row["change_ns"]) for row in rows} == {("kept", 0)}


@needs_public_traces
def test_one_model_is_compared_between_vendors():
    difference = diff(PUBLIC_TRACES / "h100-bert.json.gz", PUBLIC_TRACES / "mi300x-bert.json.gz")
    families = {
        row["name"]: (row["before_count"], row["after_count"]) for row in difference["kernel_families"]
    }
    assert (families["attention"], families["matrix multiplication"]) == ((4, 4), (26, 26))
    assert items(difference["api_calls"])["hipLaunchKernel"][0] == "kept"
    assert {row["status"] for row in difference["kernels"]} == {"added", "removed", "kept"}


def test_a_step_lasts_until_the_device_has_done_it(tmp_path):
    for side, kernel_us in [("a", 1000), ("b", 2000)]:
        trace = Trace()
        for step in range(5):
            trace.marker("step", 20 * step, 20 * step + 20)
            trace.kernel(10 + kernel_us * step, 10 + kernel_us * (step + 1), launch=20 * step + 5)
        trace.write(tmp_path / side)
    time = diff(tmp_path / "a", tmp_path / "b", "--fail-over", 3, status=1)["time"]
    assert (time["before_ns"], time["after_ns"]) == (1_000_000, 2_000_000)


def test_steps_of_another_kind_or_in_a_corner_of_the_run_are_not_compared(tmp_path):
    marked = training(1000).write(tmp_path / "marked").path
    stepping = Trace().function("train_step", 0, 1000).function("train_step", 1000, 2000)
    assert diff(*[stepping.write(tmp_path / "function").path] * 2)["per_step"]
    assert not diff(marked, tmp_path / "function")["per_step"]
    assert not diff(*[stepping.function("work", 2000, 90_000).write(tmp_path / "corner").path] * 2)[
        "per_step"
    ]


def test_a_crash_or_an_empty_trace_does_not_pass_the_gate(record, tmp_path):
    whole = record(PYTHON, "-c", "import time; time.sleep(0.2)").path
    crashed = record(PYTHON, "-c", "1 / 0", status=1).path
    assert "ended with status 1" in lanescope("diff", whole, crashed).stderr
    assert "failed with status 1" in lanescope("diff", whole, crashed, "--fail-over", 3, status=1).stderr
    assert "no events" in lanescope("diff", whole, Trace().write(tmp_path / "empty").path, status=1).stderr


def test_ranks_in_subfolders_are_not_taken_for_repeats(tmp_path):
    for rank in range(2):
        training(1000, rank=rank).write(tmp_path / f"rank{rank}/trace.json")
    assert "different ranks" in lanescope("diff", tmp_path, tmp_path, status=1).stderr


def runs_of(side):
    return lanescope("diff", side, side).stdout.splitlines()[0]


@pytest.mark.parametrize("format", ["zip", "gztar"])
def test_an_archive_of_repeats_is_read_as_its_folder(tmp_path, format):
    folder = repeats(tmp_path / "repeats", [1000, 1010, 990])
    archive = shutil.make_archive(tmp_path / "packed", format, tmp_path, "repeats")
    assert runs_of(archive).startswith("Before: 3 runs")
    assert lanescope("diff", archive, folder).stdout == lanescope("diff", folder, folder).stdout


@pytest.mark.parametrize(("folders", "runs"), [(["n1", "n2"], "1 run"), (["a/n1", "b/n1"], "2 runs")])
def test_the_host_folders_of_one_rocprofv3_job_are_no_repeats(tmp_path, folders, runs):
    for pid, folder in enumerate(folders, 100):
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / f"{pid}_kernel_trace.csv").write_text(
            f"Kind,Agent_Id,Kernel_Name,Start_Timestamp,End_Timestamp\nKERNEL_DISPATCH,1,axpy,{pid}000,{pid}500\n"
        )
    assert runs_of(tmp_path).startswith(f"Before: {runs}")
