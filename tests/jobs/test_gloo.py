"""Four ranks of real PyTorch under torchrun."""

import subprocess

import pytest
from support.harness import LANESCOPE, TESTS, Job, Run, environment, eventually, lanescope, line_of
from support.jobs import ON_LOOPBACK, TORCH_PYTHON, kill_job, torchrun

pytestmark = pytest.mark.timeout(300)
PROGRAMS = TESTS / "jobs/programs"
TRAIN = PROGRAMS / "gloo_train.py"
FOR_EVER = {"file": str(TRAIN), "line": line_of(TRAIN, "for ever"), "where": "load"}


@pytest.fixture(scope="module")
def slow(tmp_path_factory):
    """Each rank has a launcher of its own."""
    path = tmp_path_factory.mktemp("gloo") / "run"
    command = [*torchrun(4), "--no-python", LANESCOPE, "record", "-o", path, TORCH_PYTHON, TRAIN, "slow"]
    done = subprocess.run(command, env=environment(**ON_LOOPBACK), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return Run(path, done)


def test_the_launchers_fill_one_run_and_print_one_summary(slow):
    assert slow.stderr.count("Losses:    none") == 1 and "Ranks:     0-3\n" in slow.stderr
    assert [path.name for path in slow.path.parent.iterdir()] == ["run"]


def test_all_ranks_agree_on_each_collective(slow):
    sizes = "SELECT count(*), max(size), count(DISTINCT kind), count(DISTINCT member) FROM collectives"
    assert set(slow.rows(f"{sizes} GROUP BY communicator, sequence")) == {(4, 4, 1, 4), (2, 2, 1, 2)}
    assert slow.value("SELECT count(DISTINCT communicator) FROM collectives WHERE library = 'gloo'") == 3
    calls = slow.rows(
        "SELECT DISTINCT kind, bytes, peer, sequence FROM collectives WHERE size = 4 ORDER BY sequence"
    )
    first = [call[:3] for call in calls].index(("bcast", 12, 1))
    assert [call[:3] for call in calls[first : first + 9]] == [
        ("bcast", 12, 1),
        ("reduce", 20, 3),
        ("allgather", 16, None),
        ("gather", 16, 2),
        ("scatter", 16, 1),
        ("alltoall", 32, None),
        ("alltoallv", 48, None),
        ("barrier", 0, None),
        ("allreduce", 4 * (64 * 64 + 64), None),
    ]
    assert [call[3] for call in calls] == list(range(len(calls)))
    assert slow.value("SELECT sum(unfinished) FROM collectives") == 0


def test_why_names_the_slow_rank_and_its_line(slow):
    explanation = slow.why()
    doing = explanation["straggler"]["doing"][0]
    assert (explanation["straggler"]["rank"], explanation["absences"]) == (2, [])
    assert (doing["where"], doing["line"]) == ("augment", line_of(TRAIN, "time.sleep(0.1)"))


def assert_names_rank_2(run, verdict):
    state = run.last()
    for absences in [state["absences"], run.why()["absences"]]:
        (absence,) = absences
        assert (absence["ranks"], absence["waiting_ranks"], absence["place"]) == ([2], [0, 1, 3], FOR_EVER)
        assert absence["collective"]["kind"] == "allreduce"
    odd, others = state["groups"][:2]
    assert [(group["ranks"], group["odd"]) for group in (odd, others)] == [([2], True), ([0, 1, 3], False)]
    waiting = [frame for frame in others["threads"][0]["frames"] if not frame["library"]]
    assert [(frame["where"], frame["line"]) for frame in waiting] == [
        ("<module>", line_of(TRAIN, "backward"))
    ]
    assert run.why()["straggler"]["rank"] == 2
    for verb in ["last", "why"]:
        first, second = lanescope(verb, run.path).stdout.splitlines()[:2]
        assert first.startswith(f"Rank 2 {verdict} allreduce #") and "ranks 0-1,3 waited" in first
        assert second.endswith(f"gloo_train.py:{FOR_EVER['line']}.")


@pytest.mark.parametrize("options", [[], ["--keep=500ms"]])
def test_a_hang_is_explained_while_it_lasts_and_after_a_kill(tmp_path, options):
    with Job(tmp_path / "run", *options, *torchrun(4), TRAIN, "hang", env=ON_LOOPBACK) as job:
        try:
            while "stuck" not in job.read_line():
                assert job.process.poll() is None
            eventually(lambda: assert_names_rank_2(job.run, "has not reached"))
            assert job.run.last()["groups"][0]["running"]
        finally:
            kill_job(job)
    assert_names_rank_2(job.run, "never reached")
    assert not job.run.last()["groups"][0]["running"]


def test_a_rank_that_dies_is_named_before_those_that_it_takes_along(record):
    run = record("--python=off", *torchrun(4), TRAIN, "die", env=ON_LOOPBACK, status=1)
    assert "Ranks:     0-3; rank 2 ended with exit 137 at" in lanescope("report", run.path).stdout
    state = run.last()
    assert (state["absences"][0]["ranks"], state["groups"][0]["ranks"], state["groups"][0]["exit"]) == (
        [2],
        [2],
        137,
    )
