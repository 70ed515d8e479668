"""`lanescope last`, beside the jobs of test_gloo.py."""

import os
import shlex
import time

import pytest
from support.harness import PYTHON, TESTS, Job, eventually, lanescope, line_of, wait_until
from support.jobs import check_hang, kill_job
from support.mpi import Mpi

PROGRAMS = TESTS / "jobs/programs"
LONG = TESTS / "record/programs/long_job.py"
RANKS = """
import os, subprocess, sys
code = '''
import os, time
def usual():
    time.sleep(100)
def unusual():
    time.sleep(100)
print(flush=True)
unusual() if os.environ["RANK"] == "3" else usual()
'''
for rank in range(5):
    child = subprocess.Popen([sys.executable, "-c", code], env={**os.environ, "RANK": str(rank)})
child.wait()
"""


@pytest.mark.parametrize("calls", ["calls", "off"])
def test_each_frame_has_the_line_that_it_had_reached(python, tmp_path, calls):
    def check(run):
        (group,) = run.last()["groups"]
        (thread,) = group["threads"]
        frames = [frame for frame in thread["frames"] if frame["kind"] == "python"]
        assert [(frame["where"], frame["line"], frame["reached"]) for frame in frames] == [
            ("obey", line_of(LONG, "for ever"), True),
            ("main", line_of(LONG, "obey(line"), True),
            ("<module>", line_of(LONG, "print(steps)") - 1, True),
        ]
        assert "epoch" in [frame["where"] for frame in thread["frames"]]

    with Job(tmp_path / "run", "--python", calls, python, LONG, 1) as job:
        print("hang", file=job.process.stdin, flush=True)
        job.read_line()
        check_hang(job, check)


def test_ranks_are_grouped_with_the_odd_one_first(tmp_path):
    def check(run):
        groups = [(group["ranks"], group["odd"]) for group in run.last()["groups"]]
        assert groups == [([3], True), ([0, 1, 2, 4], False), ([], False)]
        assert "    unusual at <string>:6\n" in lanescope("last", run.path).stdout

    with Job(tmp_path / "run", PYTHON, "-c", RANKS) as job:
        for _ in range(5):
            job.read_line()
        check_hang(job, check)
    text = lanescope("last", job.run.path).stdout
    assert text.startswith("Rank 3, last seen at ") and "\nRanks 0-2,4, last seen at " in text


def test_an_mpi_rank_that_skips_a_collective(mpi, tmp_path):
    def check(run):
        state = run.last()
        (absence,) = state["absences"]
        assert (absence["ranks"], absence["waiting_ranks"]) == ([1], [0, 2])
        collective = [absence["collective"][key] for key in ["kind", "communicator", "sequence"]]
        assert collective == ["allreduce", "MPI_COMM_WORLD", 4]
        assert [group["ranks"] for group in state["groups"][:2]] == [[1], [0, 2]]
        assert state["groups"][1]["threads"][0]["frames"][0]["where"] == "MPI_Allreduce"

    program = mpi.build(PROGRAMS / "mpi_rounds.c")
    with Job(tmp_path / "run", "--mpi", *mpi.run(3), program, 4, "skip", env=mpi.env) as job:
        job.read_line()
        check_hang(job, check)


@pytest.fixture(scope="module")
def rounds(tmp_path_factory):
    mpi = Mpi("openmpi", tmp_path_factory.mktemp("mpi"))
    return mpi.env, lambda ranks, *arguments: [
        *mpi.run(ranks),
        mpi.build(PROGRAMS / "mpi_rounds.c"),
        *arguments,
    ]


def blamed(run):
    return [(it["ranks"], it["waiting_ranks"], bool(it["processes"])) for it in run.last()["absences"]]


def blames(absences):
    def check(run):
        assert sorted(blamed(run)) == absences

    return check


@pytest.mark.parametrize(
    ("mode", "options", "absences"),
    [
        ("pair", [], [([1], [0], True), ([1], [2, 3], True)]),
        ("mismatch", [], [([1], [0, 2, 3], True)]),
        ("skip", ["--ranks=0,2-3"], [([1], [0, 2, 3], False)]),
    ],
)
def test_the_cause_is_blamed_and_not_those_that_it_holds_up(rounds, tmp_path, mode, options, absences):
    env, command = rounds
    with Job(tmp_path / "run", "--mpi", *options, *command(4, 4, mode), env=env) as job:
        job.read_line()
        check_hang(job, blames(absences))


def test_an_earlier_job_a_later_pause_and_a_cut_file_change_no_verdict(rounds, tmp_path):
    env, command = rounds
    script = "; ".join(shlex.join(map(str, it)) for it in [command(4, 30), command(3, 4, "skip")])
    with Job(tmp_path / "run", "--mpi", "sh", "-c", script, env=env) as job:
        job.read_line()
        eventually(lambda: blames([([1], [0, 2], True)])(job.run))
        lanescope("pause", job.run.path)
        lanescope("resume", job.run.path)
        check_hang(job, blames([([1], [0, 2], True)]))
    pid = job.run.column("SELECT pid FROM processes WHERE rank = 0")[-1]
    for lane in job.run.path.glob(f"*-{pid}-*.lane"):
        os.truncate(lane, min(lane.stat().st_size, 400))
    assert blamed(job.run) == [([1], [2], True)]


def test_a_healthy_job_that_is_killed_has_no_absences(rounds, tmp_path):
    env, command = rounds
    with Job(tmp_path / "run", "--mpi", *command(2, 100_000), env=env) as job:
        wait_until(lambda: job.run.path.exists() and job.run.value("SELECT count(*) FROM collectives") > 20)
        time.sleep(1.2)  # As long as a hang would take to show.
        kill_job(job)
    assert job.run.last()["absences"] == []


def test_a_native_thread_has_its_last_sample(tmp_path):
    def check(run):
        (group,) = run.last()["groups"]
        assert any("nanosleep" in frame["where"] for frame in group["threads"][0]["frames"])

    with Job(tmp_path / "run", "--sample=100", "sh", "-c", "echo; exec sleep 100") as job:
        job.read_line()
        check_hang(job, check)


def test_a_job_that_ended_well_has_nothing_to_show(record):
    run = record(PYTHON, "-c", "pass")
    assert (run.last()["absences"], run.last()["groups"][0]["threads"]) == ([], [])
    assert lanescope("last", run.path).stdout.startswith("Process, exit 0 at ")
