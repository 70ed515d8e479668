"""Ranks on hosts whose clocks differ."""

import shutil

import pytest
from support.harness import PYTHON, TESTS, Run, lanescope
from support.lanes import move_to_host

PROGRAMS = TESTS / "jobs/programs"
HOSTS = {1: ("node1", 7_000_000_000, 80e-6), 2: ("node2", -3_000_000_000, -150e-6)}
MESSAGES = "messages m JOIN processes USING (process)"
TIMES = f"SELECT rank, m.start_ns, m.end_ns FROM {MESSAGES} ORDER BY 1, 2, 3"


def assert_no_message_arrives_before_it_is_sent(run, ranks, rounds):
    times = f"SELECT m.{{}} FROM {MESSAGES} WHERE kind = '{{}}' AND rank = {{}} ORDER BY 1"
    for rank in range(ranks):
        sent, arrived = (
            run.column(times.format("start_ns", "send", rank)),
            run.column(times.format("end_ns", "receive", (rank + 1) % ranks)),
        )
        assert [start < end for start, end in zip(sent, arrived)] == [True] * rounds


@pytest.mark.parametrize("mode", ["", "ring"])
def test_hosts_that_are_seconds_apart_line_up_within_the_stated_error(record, mpi, tmp_path, mode):
    truth = record("--mpi", *mpi.run(3), mpi.build(PROGRAMS / "mpi_rounds.c"), 60, mode, env=mpi.env)
    run = Run(shutil.copytree(truth.path, tmp_path / "run"))
    for lane in run.path.glob("*.lane"):
        move_to_host(lane, HOSTS)
    clocks = run.objects("SELECT * FROM clocks")
    assert [clock["violations"] for clock in clocks] == [0] * 3 and run.losses() == []
    assert_no_message_arrives_before_it_is_sent(run, 3, 60)

    # The host whose wall clock is furthest behind seems to start first, and gives the trace its clock.
    assert (clocks[0]["host"], clocks[0]["error_ns"]) == ("node2", 0)
    errors = {{"node1": 1, "node2": 2}.get(clock["host"], 0): clock["error_ns"] for clock in clocks}
    pairs = list(zip(truth.rows(TIMES), run.rows(TIMES)))
    (_, true_zero, _), (_, zero, _) = next(pair for pair in pairs if pair[0][0] == 2)
    for (rank, true_ns, _), (_, found_ns, _) in pairs:
        assert abs(found_ns - zero - (true_ns - true_zero) * (1 + HOSTS[2][2])) <= errors[rank] + 1000
    assert max(errors.values()) < 50_000_000
    assert "Clocks:    2 hosts within " in lanescope("report", run.path).stdout

    # The fits are kept, and a damaged copy of them is only worked out again.
    (run.path / "run.clocks").write_bytes((run.path / "run.clocks").read_bytes()[:-1])
    assert run.objects("SELECT * FROM clocks") == clocks


def test_a_time_namespace_is_a_clock_of_its_own(record, mpi):
    rank = [mpi.build(PROGRAMS / "mpi_rounds.c"), 20]
    shifted = ["unshare", "--user", "--map-root-user", "--time", "--monotonic=5", "--fork", *rank]
    run = record("--mpi", *mpi.run(1), *rank, ":", "-n", 1, *shifted, env=mpi.env)
    assert_no_message_arrives_before_it_is_sent(run, 2, 20)
    ((offset_ns, error_ns),) = run.rows("SELECT offset_ns, error_ns FROM clocks")[1:]
    # The two share a wall clock, so the true offset is 0.
    assert abs(offset_ns) <= error_ns + 100_000 < 50_000_000


def test_hosts_that_exchange_nothing_keep_their_wall_clocks_and_say_so(record):
    run = record("sh", "-c", f"RANK=1 {PYTHON} -c pass; RANK=0 {PYTHON} -c pass")
    before = run.value("SELECT start_ns FROM processes WHERE rank = 1")
    for lane in run.path.glob("*.lane"):
        move_to_host(lane, {1: ("node1", 7_000_000_000, 0)})
    assert run.value("SELECT max(start_ns) FROM processes WHERE rank = 1") == pytest.approx(
        before + 7e9, abs=5e7
    )
    assert run.rows("SELECT host, offset_ns, error_ns, ties FROM clocks")[1] == ("node1", 0, None, 0)
    assert "1 host with no bound on the error" in lanescope("report", run.path).stdout
