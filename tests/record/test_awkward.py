"""Programs that die, or do what tracers do not expect. Each has its exact count of calls."""

import fcntl
import os
import random
import shutil
import signal
import subprocess
import threading
import time

import pytest
from support.harness import PYTHON, TESTS, Job, Run, interpreter, lanescope
from support.jobs import kill_job

PROGRAMS = TESTS / "record/programs"
AWKWARD = PROGRAMS / "awkward.py"
BY_PROCESS = """
SELECT count(*), exit FROM spans JOIN processes USING (process)
WHERE name = 'work' GROUP BY process ORDER BY process
"""


@pytest.mark.parametrize(
    ("case", "status", "calls_and_exits"),
    [
        ("kill_self", 137, [(100_000, 137)]),
        ("segfault", 139, [(1000, 139)]),
        ("exit_in_forked_child", 0, [(3010, 0), (200, 7)]),
        ("replace_self", 0, [(210, None), (3000, 0)]),
        ("close_descriptors", 0, [(500_010, 0)]),
        ("short_threads", 0, [(10_000, 0)]),
        ("threads_at_once", 0, [(6000, 0)]),
        ("deep_recursion", 0, [(1, 0)]),
    ],
)
def test_exact_counts(record, python, case, status, calls_and_exits):
    run = record(python, AWKWARD, case, status=status)
    assert run.pools() == []
    assert run.rows(BY_PROCESS) == calls_and_exits
    assert (run.losses(), run.stderr) == ([], "")


@pytest.mark.parametrize(("case", "status"), [("kill_self", 137), ("replace_self", 0)])
def test_open_spans_are_kept_and_end_with_their_process(record, case, status):
    run = record(PYTHON, AWKWARD, case, status=status)
    open_spans = (
        "SELECT name, s.end_ns = p.end_ns FROM spans s JOIN processes p USING (process) "
        "WHERE unfinished ORDER BY depth"
    )
    assert run.rows(open_spans) == [("<module>", 1), (case, 1)]


def test_a_kill_of_the_whole_group_loses_nothing(tmp_path, python_of_each_hook):
    with Job(tmp_path / "run", python_of_each_hook, AWKWARD, "wait_to_be_killed") as job:
        assert {job.read_line(), job.read_line()} == {"ready", "child ready"}
        job.kill_group()
    assert len(job.run.pools()) == 2
    assert job.run.rows(BY_PROCESS) == [(100_000, None)] * 2
    assert (job.run.losses(), job.run.pools()) == ([], [])


def test_a_kill_at_any_moment_keeps_each_acknowledged_call_once(tmp_path):
    chance = random.Random(1)
    for attempt in range(15):
        with Job(tmp_path / str(attempt), PYTHON, AWKWARD, "call_for_ever") as job:
            first = job.read_line()
            time.sleep(chance.uniform(0, 0.15))
            acknowledged = int((first + "\n" + job.kill_group()).split()[-1])
        calls = {function["name"]: function["count"] for function in job.run.report()["functions"]}["work"]
        assert acknowledged <= calls <= acknowledged + 1000
        assert job.run.losses() == []


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGTERM])
def test_a_reader_waits_for_a_process_that_is_slow_to_die(tmp_path, ending):
    with Job(tmp_path / "run", PYTHON, AWKWARD, "be_slow_to_die") as job:
        pid = int(job.read_line())
        job.process.kill()
        os.kill(pid, ending)
        assert (job.run.losses(), job.run.calls("work"), job.run.pools()) == ([], 1000, [])


def test_a_reader_waits_for_another_that_is_salvaging(tmp_path):
    with Job(tmp_path / "run", PYTHON, AWKWARD, "wait_to_be_killed") as job:
        job.read_line(), job.read_line()
        kill_job(job)
    with job.run.pools()[0].open() as pool:
        fcntl.flock(pool, fcntl.LOCK_EX)
        threading.Timer(0.1, pool.close).start()
        assert (job.run.losses(), job.run.calls("work")) == ([], 200_000)


def test_a_process_whose_main_thread_has_ended_is_still_running(tmp_path):
    with Job(tmp_path / "run", PYTHON, AWKWARD, "end_the_main_thread") as job:
        job.read_line()
        assert ["still running" in reason for reason in job.run.losses()] == [True]
        lanescope("pause", job.run.path)


def test_a_copy_without_the_pools_has_all_but_the_last_second_and_says_so(tmp_path):
    with Job(tmp_path / "run", PYTHON, AWKWARD, "wait_to_be_killed") as job:
        job.read_line(), job.read_line()
        time.sleep(1)
        kill_job(job)
    copy = Run(shutil.copytree(job.run.path, tmp_path / "copy"))
    assert copy.calls("work") == 200_000
    assert ["up to its last second is missing" in reason for reason in copy.losses()] == [True, True]
    moved = Run(job.run.path.rename(tmp_path / "moved"))
    assert (moved.losses(), moved.pools()) == ([], [])


def test_the_next_recording_salvages_what_a_killed_one_left(record, tmp_path):
    with Job(tmp_path / "run", PYTHON, AWKWARD, "wait_to_be_killed") as job:
        job.read_line(), job.read_line()
        kill_job(job)
    record("true")
    assert job.run.pools() == []
    assert job.run.calls("work") == 200_000


def test_the_program_sees_no_descriptor_of_ours(record):
    expected = subprocess.run([PYTHON, AWKWARD, "close_descriptors"], capture_output=True, text=True).stdout
    assert record(PYTHON, AWKWARD, "close_descriptors").stdout == expected != ""


def test_deep_recursion_has_every_level_and_counts_its_time_once(record):
    run = record(PYTHON, AWKWARD, "deep_recursion")
    levels = (
        "SELECT count(*), max(depth) - min(depth), max(end_ns - start_ns) FROM spans WHERE name = 'descend'"
    )
    ((count, depth, outermost_ns),) = run.rows(levels)
    assert (count, depth) == (200_001, 200_000)
    assert [f["total_ns"] for f in run.report()["functions"] if f["name"] == "descend"] == [outermost_ns]


def test_odd_names_stay_text(record, python):
    run = record(python, AWKWARD, "odd_names")
    names = ['say "hi"', "two\nlines\x1b[2J", "=1+1", "naïve 漢字 🙂", "bad\\xff", "x" * 65_536]
    assert run.rows("SELECT name, file FROM spans WHERE file LIKE 'odd%'") == [
        (name, "odd,\\xfe'.py") for name in names
    ]
    assert run.rows("SELECT reason, count FROM losses") == [("names were cut for their length", 1)]
    for shown in (
        lanescope("report", run.path, "--top", 9999),
        lanescope("query", run.path, "SELECT name FROM spans"),
    ):
        assert "two\\nlines\\u{1b}[2J" in shown.stdout
        assert "\x1b" not in shown.stdout


@pytest.mark.parametrize("version", ["3.12", "3.13", "3.14"])
def test_fork_warns_only_of_the_programs_own_threads(record, version):
    assert record(interpreter(version), "-W", "always", AWKWARD, "fork_with_no_other_thread").stderr == ""
    with_thread = (
        "import os, threading, time; threading.Thread(target=time.sleep, args=(1,)).start(); os.fork()"
    )
    assert "multi-threaded" in record(interpreter(version), "-c", with_thread).stderr


def test_a_user_namespace_can_be_entered(record):
    expected = subprocess.check_output([PYTHON, AWKWARD, "enter_user_namespace"], text=True)
    run = record(PYTHON, AWKWARD, "enter_user_namespace")
    assert (run.stdout, run.calls("work")) == (expected, 210)


def test_a_program_that_records_nothing_gets_no_thread(record):
    assert record("grep", "Threads", "/proc/self/status").stdout == "Threads:\t1\n"


@pytest.mark.parametrize(
    ("case", "calls", "loss"),
    [("raw_fork", 1_000_010, "raw clone"), ("fork_with_no_free_descriptor", 10, "could not reach the run")],
)
def test_a_child_that_cannot_be_recorded_is_reported_and_harms_no_other(record, case, calls, loss):
    run = record(PYTHON, AWKWARD, case)
    assert run.calls("work") == calls
    assert [loss in reason for reason in run.losses()] == [True]


def test_running_out_of_memory_aborts_nothing(record):
    run = record(PYTHON, AWKWARD, "run_out_of_memory")
    assert run.stdout == "survived\n"
    assert run.calls("work") > 0


def test_a_crash_handler_can_exec_on_its_small_stack(record, build):
    run = record(build(PROGRAMS / "exec_in_handler.c"))
    assert (run.stdout, run.column("SELECT command FROM processes")) == ("handled\n", ["echo handled"])
