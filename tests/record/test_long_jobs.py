"""`--keep`, `--max-size`, `--throttle`, and steering from another shell."""

import contextlib
import ctypes
import os
import shutil
import signal
import time

import pytest
from support.harness import PYTHON, TESTS, Job, Run, lanescope, line_of, wait_until

PROGRAMS = TESTS / "record/programs"
LONG = PROGRAMS / "long_job.py"
DROPPED = "the oldest events were dropped, as --keep or --max-size asks"
OUTER = (
    "SELECT name, start_ns, depth, unfinished FROM spans "
    "WHERE name IN ('<module>', 'main', 'epoch') AND file LIKE '%long_job.py' ORDER BY 2"
)


def tell(job, command):
    print(command, file=job.process.stdin, flush=True)
    return int(job.read_line())


def finish(job):
    job.process.stdin.close()
    assert job.process.wait() == 0
    return int(job.read_line())


def file_sizes(run):
    """A live run may delete a file between the listing and the look at it."""
    for path in run.path.rglob("*.*"):
        with contextlib.suppress(FileNotFoundError):
            yield path.stat().st_size


def snapshot(run):
    return Run(lanescope("snapshot", run.path).stdout.strip())


def assert_steps_are_whole(run, calls):
    """All but the first, which the window may have cut, and the last, which a kill may have."""
    steps = run.rows("SELECT start_ns, end_ns FROM spans WHERE name = 'step' AND kind = 'marker' ORDER BY 1")
    inside = f"name = 'tiny' AND start_ns BETWEEN {steps[1][0]} AND {steps[-2][1]}"
    assert run.rows(f"SELECT count(*), min(depth), max(depth) FROM spans WHERE {inside}") == [
        (calls * (len(steps) - 2), 5, 5)
    ]


@pytest.mark.parametrize("ending", ["exit", "kill"])
def test_keep_has_the_last_moments_and_what_was_open_before_them(python_of_each_hook, tmp_path, ending):
    with Job(tmp_path / "run", "--keep=1s", python_of_each_hook, LONG, 100) as job:
        tell(job, "hello")
        early = snapshot(job.run).rows(OUTER)
        time.sleep(2.5)
        tell(job, "again")
        if ending == "kill":
            tell(job, "die")
            assert job.process.wait() == 137
        else:
            finish(job)
    run = job.run
    ((start_ns, kept_from_ns, end_ns),) = run.rows("SELECT start_ns, kept_from_ns, end_ns FROM processes")
    assert start_ns + 0.5e9 < kept_from_ns <= end_ns - 1e9
    assert [row[0] for row in early] == ["<module>", "main", "epoch"]
    assert run.rows(OUTER) == [
        (name, pytest.approx(at, abs=1e5), depth, ending == "kill") for name, at, depth, _ in early
    ]
    assert_steps_are_whole(run, 100)
    assert (run.calls("fresh"), run.calls("(unknown)"), run.losses()) == (1, 0, [DROPPED])
    # What their dropped callees took is not their own time.
    assert run.value("SELECT self_ns FROM spans WHERE name = 'main' AND depth = 1") < 0.3e9
    stacks = dict(
        line.rsplit(" ", 1)
        for line in lanescope("export", run.path, "--format=folded", "-o-").stdout.splitlines()
    )
    assert sum(map(int, stacks.values())) <= end_ns - kept_from_ns
    assert run.why()["hosts"][0]["span_ns"] == end_ns - kept_from_ns
    assert run.value("SELECT name FROM threads").startswith("python")


def test_a_short_run_under_keep_is_whole(record):
    options = [[], ["--keep=1h", "--max-size=1GB"]]
    plain, kept = [record(*it, PYTHON, PROGRAMS / "tiny_calls.py", 1) for it in options]
    assert (kept.counts(), kept.losses()) == (plain.counts(), [])
    lanescope("record", "-q", "--force", "-o", kept.path, "true")
    assert not (kept.path / "window").exists()


def test_a_hung_process_keeps_what_led_up_to_it(tmp_path):
    with Job(tmp_path / "run", "--keep=500ms", PYTHON, LONG, 1) as job:
        tell(job, "hello")
        time.sleep(1.5)
        tell(job, "hang")
        time.sleep(2)
        job.kill_group()
    (group,) = job.run.last()["groups"]
    frames = [(frame["where"], frame["line"]) for frame in group["threads"][0]["frames"]]
    assert frames[:2] == [("obey", line_of(LONG, "for ever")), ("epoch", line_of(LONG, '"epoch"'))]
    assert job.run.calls("tiny") > 20


def test_children_that_have_ended_leave_the_window_too(tmp_path):
    with Job(tmp_path / "run", "--keep=500ms", PYTHON, LONG, 1) as job:
        for _ in range(3):
            tell(job, "child")
        assert len(list(job.run.path.glob("*.lane"))) > 1
        wait_until(lambda: len(list(job.run.path.glob("*.lane"))) == 1)
        finish(job)
    assert "processes that had ended were dropped whole, as --keep or --max-size asks" in job.run.losses()


def test_a_script_whose_commands_record_nothing_stays_within_its_size(tmp_path):
    """Each command leaves a tiny file that takes a whole block, so 600 of them would need 2.4 MB."""

    def blocks_bytes():
        return sum(-(-size // 4096) * 4096 for size in file_sizes(job.run))

    script = "for _ in {1..600}; do /bin/true; done; /bin/echo; read; exit 0"
    with Job(tmp_path / "run", "--max-size=1MB", "bash", "-c", script) as job:
        job.read_line()
        wait_until(lambda: blocks_bytes() <= 1e6)
        job.process.stdin.close()
        assert job.process.wait() == 0
    assert 0.25e6 < blocks_bytes() <= 1e6
    commands = job.run.column("SELECT command FROM processes ORDER BY start_ns")
    assert (commands[0].split()[0], commands[-2:]) == ("bash", ["/bin/true", "/bin/echo"])
    assert job.run.column("SELECT code FROM losses") == ["window"]


def test_the_parts_of_many_children_are_found_with_few_listings(record):
    run = record("--keep=1h", "sh", "-c", "for _ in $(seq 200); do /bin/true; done")
    libc, opened_or_closed, event_bytes = ctypes.CDLL(None), 0x30, 16
    with open(libc.inotify_init1(os.O_NONBLOCK), "rb", buffering=0) as events:
        assert libc.inotify_add_watch(events.fileno(), bytes(run.path / "window"), opened_or_closed) > 0
        assert run.value("SELECT count(*) FROM processes") > 200
        assert 0 < len(events.read()) // event_bytes < 50


def test_a_pause_holds_on_to_the_window(tmp_path):
    with Job(tmp_path / "run", "--keep=500ms", PYTHON, LONG, 1) as job:
        tell(job, "hello")
        time.sleep(1)
        lanescope("pause", job.run.path)
        before = job.run.calls("tiny")
        tell(job, "hang")
        time.sleep(2)
        assert job.run.calls("tiny") == before > 20


def test_resume_reaches_a_process_whose_threads_come_and_go(build, tmp_path):
    with Job(tmp_path / "run", "--paused", build(PROGRAMS / "short_threads.c")) as job:
        job.read_line()
        assert job.run.calls("here") == 0
        assert lanescope("resume", job.run.path).stderr == "Recording is on in 1 process.\n"
        wait_until(lambda: job.run.calls("here") > 0)


def test_runs_with_a_window_are_compared_only_by_their_steps(record):
    code = "import time\ndef work(): time.sleep(0.01)\nfor _ in range(180): work()"
    run = record("--keep=500ms", PYTHON, "-c", code)
    assert (run.stderr, run.losses()) == ("", [DROPPED])
    assert "only step by step" in lanescope("diff", run.path, run.path, status=1).stderr


def test_max_size_holds_at_full_rate(tmp_path):
    with Job(tmp_path / "run", "--max-size=2MB", PYTHON, LONG, 100_000) as job:
        sizes = []
        while tell(job, "count") < 100:
            sizes.append(sum(file_sizes(job.run)))
        copy = snapshot(job.run)
        finish(job)
    assert 1e6 < max(sizes) <= 2e6
    for run in [job.run, copy]:
        assert (run.losses(), len(run.rows(OUTER))) == ([DROPPED], 3)
        assert_steps_are_whole(run, 100_000)


def test_a_missing_or_damaged_part_is_a_loss(tmp_path):
    with Job(tmp_path / "run", "--max-size=4MB", PYTHON, LONG, 100_000) as job:
        wait_until(lambda: len(list(job.run.path.glob("window/*/*.part"))) > 3)
        finish(job)
    parts = sorted(job.run.path.glob("window/*/*.part"), key=lambda part: int(part.suffixes[-2][1:]))
    oldest = parts[0].rename(tmp_path / "aside")
    assert job.run.losses() == ["the oldest part that the window had kept is missing"]
    oldest.rename(parts[0])
    parts[1].unlink()
    assert "damaged stretches of the lane file were skipped" in job.run.losses()
    shutil.rmtree(job.run.path / "window")
    assert job.run.losses() == ["the process's events are missing with their folder, `window`"]


@pytest.mark.parametrize(
    ("option", "advice"), [("--keep=60", "a unit"), ("--keep=1ms", "500ms"), ("--max-size=10", "1MB")]
)
def test_a_window_that_cannot_be_is_refused(option, advice):
    assert advice in lanescope("record", option, "true", status=2).stderr


@pytest.mark.parametrize("options", [[], ["--keep=1h"]])
def test_pause_and_resume_have_taken_effect_when_they_return(tmp_path, options):
    with Job(tmp_path / "run", *options, "--paused", PYTHON, LONG, 1) as job:
        tell(job, "unseen")
        assert lanescope("resume", job.run.path).stderr == "Recording is on in 1 process.\n"
        tell(job, "seen")
        lanescope("pause", job.run.path)
        tell(job, "child")
        copy = snapshot(job.run)
        tell(job, "unseen")
        lanescope("resume", job.run.path)
        tell(job, "child")
        finish(job)
    assert (copy.path.name, copy.calls("fresh"), copy.losses()) == ("run-snapshot-1", 1, [])
    assert (job.run.calls("fresh"), job.run.losses()) == (2, [])
    assert job.run.column("SELECT DISTINCT process FROM spans ORDER BY 1") == [0, 2]
    assert job.run.value("SELECT count(*) FROM pauses WHERE process = 0") == 2
    for run in [job.run, copy]:
        assert "nothing is being recorded" in lanescope("pause", run.path, status=1).stderr


def test_steering_says_what_is_in_its_way(tmp_path):
    assert "is not a run" in lanescope("resume", tmp_path, status=1).stderr
    with Job(tmp_path / "run", PYTHON, LONG, 1) as job:
        tell(job, "hello")
        assert "is in the way" in lanescope("snapshot", job.run.path, "-o", tmp_path, status=1).stderr
        pid = job.run.value("SELECT pid FROM processes")
        os.kill(pid, signal.SIGSTOP)
        assert "1 process did not answer" in lanescope("pause", job.run.path, status=1).stderr
        os.kill(pid, signal.SIGCONT)
        wait_until(lambda: job.run.value("SELECT count(*) FROM pauses") == 1)


def test_throttle_drops_tiny_functions_and_names_them(record, python):
    run = record("--throttle", python, PROGRAMS / "tiny_calls.py", 40)
    counts = run.counts("process = 0")
    assert run.stdout == "6765 2560000\n"
    assert 100_000 <= counts["tiny"] < 1_000_000 and 100_000 <= counts["tree"] < 1_000_000
    assert counts["fib"] == 21_891
    assert run.rows("SELECT count(*), max(depth) FROM spans WHERE name = 'rare' AND process = 0") == [(40, 2)]
    assert run.value("SELECT count(*) FROM spans WHERE unfinished AND process = 0") == 0
    assert run.rows("SELECT depth FROM spans WHERE name = 'tree' AND NOT reentered") == [(2,)]
    assert [reason.split(" (")[0] for reason in run.losses()] == [
        *(f"--throttle left out the later calls of {name}" for name in ["tiny", "tree"]),
        "Python functions that --throttle had left out before a fork may be missing in the child",
    ]


@pytest.mark.parametrize("hooks", [False, True])
def test_throttle_drops_native_functions_too(record, build, hooks):
    program = build(PROGRAMS / "tiny_calls.c", *["-finstrument-functions"] * hooks)
    run = record("--throttle", "--functions=^(tiny|batch)$", program)
    assert (run.stdout, run.calls("batch")) == ("3000000\n", 60)
    assert 100_000 <= run.calls("tiny") < 1_500_000
    assert [reason.split(" (")[0] for reason in run.losses()] == [
        "--throttle left out the later calls of tiny"
    ]


def test_the_summary_hints_at_throttle_where_it_would_help(tmp_path):
    def summary(*options):
        return lanescope("record", "--force", "-o", tmp_path / "run", *options).stderr

    assert "--throttle would leave out 9" in summary(PYTHON, PROGRAMS / "tiny_calls.py", 1)
    assert "Hint" not in summary("--throttle", PYTHON, PROGRAMS / "tiny_calls.py", 1)
    assert "Hint" not in summary(PYTHON, "-c", "pass")
