"""`record --mpi`, on Debian's Open MPI and MPICH."""

import json
import shlex
import subprocess

import pytest
from support.harness import LANESCOPE, PYTHON, TESTS, Run, environment, lanescope, line_of

PROGRAMS = TESTS / "jobs/programs"
LATE = PROGRAMS / "mpi_late.py"
MESSAGES = "messages JOIN processes USING (process)"
ENDS = f"SELECT {{}}, communicator, tag, {{}} FROM {MESSAGES} WHERE kind = '{{}}' AND NOT cancelled"
ENDS += " ORDER BY 4, 1"


def sends(run):
    return run.rows(ENDS.format("rank, peer", "sent_bytes", "send"))


def receives(run):
    return run.rows(ENDS.format("peer, rank", "received_bytes", "receive"))


@pytest.fixture(scope="module")
def work(record, mpi):
    run = record("--mpi", *mpi.run(3), mpi.build(PROGRAMS / "mpi_work.c"), env=mpi.env)
    assert (run.stdout, run.losses()) == ("done\n", [])
    return run


def test_every_send_has_its_receive(work):
    assert sends(work) == receives(work)
    expected = [(0, 1, tag) for tag in (1, 2, 3, *range(10, 24))]
    expected += [(rank, (rank + 1) % 3, tag) for rank in range(3) for tag in (4, 5)]
    expected += [(0, 2, tag) for tag in (30, 30, 30, 31, 40, 41, 42)]
    found = [(sender, receiver, tag, size) for sender, receiver, _, tag, size in sends(work)]
    assert sorted(found) == sorted((*message, 4 * message[2]) for message in expected)
    assert work.rows(f"SELECT rank, tag FROM {MESSAGES} WHERE cancelled") == [(1, 32)]


def test_collectives_have_their_roots_and_bytes(work):
    rows = work.rows(
        f"SELECT kind, peer, sent_bytes, received_bytes FROM {MESSAGES} "
        "WHERE kind NOT IN ('send', 'receive', 'create', 'free') ORDER BY rank"
    )
    found = {}
    for kind, root, *sizes in rows:
        found.setdefault((kind, root), []).append(tuple(sizes))
    assert found == {
        ("barrier", None): [(0, 0)] * 3,
        ("bcast", 1): [(0, 40), (40, 0), (0, 40)],
        ("reduce", 1): [(8, 0), (8, 8), (8, 0)],
        ("gather", 1): [(8, 0), (8, 24), (8, 0)],
        ("gatherv", 1): [(4, 0), (8, 24), (12, 0)],
        ("scatter", 1): [(0, 8), (24, 8), (0, 8)],
        ("scatterv", 1): [(0, 4), (24, 8), (0, 12)],
        ("allgather", None): [(8, 24)] * 3,
        ("allgatherv", None): [(4, 24), (8, 24), (12, 24)],
        ("alltoall", None): [(24, 24)] * 3,
        ("alltoallv", None): [(24, 12), (24, 24), (24, 36)],
        ("alltoallw", None): [(24, 12), (24, 24), (24, 36)],
        ("reduce_scatter", None): [(24, 4), (24, 8), (24, 12)],
        ("reduce_scatter_block", None): [(24, 8)] * 3,
        ("scan", None): [(8, 8)] * 3,
        ("exscan", None): [(8, 0), (8, 8), (8, 8)],
        ("allreduce", None): [(4, 4)] * 3,
    }


def test_all_members_give_a_communicator_one_name(work):
    rows = work.rows(
        "SELECT members, json_group_array(rank) FROM communicators GROUP BY communicator, members"
    )
    assert all(sorted(json.loads(members)) == sorted(json.loads(ranks)) for members, ranks in rows)
    assert sorted(members for members, _ in rows) == ["[0,1,2]", "[0,1,2]", "[0]", "[1,2]", "[2,0]", "[2,0]"]


def test_messages_lie_within_their_calls(work):
    within = (
        "EXISTS (SELECT 1 FROM calls c WHERE c.process = m.process AND m.{} BETWEEN c.start_ns AND c.end_ns)"
    )
    calls = "WITH calls AS MATERIALIZED (SELECT * FROM spans WHERE kind = 'api')"
    both = f"{within.format('start_ns')} AND {within.format('end_ns')}"
    assert work.column(f"{calls} SELECT DISTINCT {both} FROM messages m") == [1]
    assert work.value("SELECT max(depth) FROM spans") == 0


def test_spans_have_the_peer_communicator_and_bytes(work):
    first = "SELECT args FROM spans WHERE name = '{}' AND {} ORDER BY start_ns LIMIT 1"
    world = {"communicator": "MPI_COMM_WORLD"}
    sent = json.loads(work.value(first.format("MPI_Ssend", 1)))
    assert sent == {**world, "destination": 1, "tag": 2, "sent_bytes": 8}
    received = json.loads(work.value(first.format("MPI_Recv", "args ->> 'received_bytes' = 4")))
    assert received == {**world, "source": 0, "received_bytes": 4}
    assert work.value("SELECT count(*) FROM spans WHERE args ->> 'error' > 0") == 3


def test_nothing_is_recorded_without_the_option(record, mpi):
    run = record(*mpi.run(3), mpi.build(PROGRAMS / "mpi_work.c"), env=mpi.env)
    assert (run.stdout, run.counts(), sends(run)) == ("done\n", {}, [])


def test_a_call_that_hangs_shows_whom_it_waits_for(mpi, tmp_path):
    command = [
        LANESCOPE,
        "record",
        "--mpi",
        "-o",
        tmp_path,
        *mpi.run(2),
        mpi.build(PROGRAMS / "mpi_work.c"),
        "hang",
    ]
    assert subprocess.run(command, env=environment(**mpi.env), capture_output=True).returncode != 0
    hung = "SELECT unfinished, args ->> 'source', args ->> 'tag' FROM spans WHERE name = 'MPI_Recv'"
    assert Run(tmp_path).rows(hung) == [(1, 1, 5)]


def test_fortran(record, mpi):
    run = record("--mpi", *mpi.run(2), mpi.build(PROGRAMS / "mpi_ring.f90"), env=mpi.env)
    assert sends(run) == receives(run) == [(0, 1, "MPI_COMM_WORLD", 3, 12)]
    assert run.calls("MPI_Allreduce") == 2


def test_a_pmpi_tool_keeps_working(record, mpi, work):
    tool = mpi.build(PROGRAMS / "pmpi_tool.c", "-shared", "-fPIC")
    program = ["env", f"LD_PRELOAD={tool}", mpi.build(PROGRAMS / "mpi_work.c", "-no-pie")]
    run = record("--mpi", *mpi.run(3), *program, env=mpi.env)
    assert run.stdout == "the tool saw it\ndone\n"
    assert sends(run) == sends(work)


@pytest.mark.parametrize("way", ["collectives", "messages"])
def test_why_names_the_late_rank_and_its_function(record, mpi, way):
    run = record("--mpi", *mpi.run(2), PYTHON, LATE, way, env=mpi.env)
    why = run.why()
    first = why["straggler"]["doing"][0]
    assert (why["straggler"]["rank"], first["where"], first["file"]) == (1, "prepare_slowly", str(LATE))
    waiter = why["ranks"][0]
    assert waiter["wait_ns" if way == "collectives" else "message_wait_ns"] > 0.4e9
    assert (waiter["collectives"], waiter["messages"]) == ((12, 0) if way == "collectives" else (2, 10))
    assert (why["notes"], sends(run)) == ([], receives(run))
    assert "Rank 1 " in lanescope("why", run.path).stdout
    if way == "collectives":
        lines = run.column("SELECT DISTINCT line FROM spans WHERE name = 'MPI_Allreduce'")
        assert lines == [line_of(LATE, "Allreduce")]


def test_a_launcher_for_each_rank_fills_one_run(mpi, tmp_path):
    def job(*options):
        command = [*mpi.run(3), LANESCOPE, "record", "--mpi", "-o", tmp_path / "run", *options]
        command.append(mpi.build(PROGRAMS / "mpi_work.c"))
        return subprocess.run(command, env=environment(**mpi.env), capture_output=True, text=True)

    for options in [[], ["--force"]]:
        done, run = job(*options), Run(tmp_path / "run")
        assert (done.returncode, done.stdout, done.stderr.count("3 processes")) == (0, "done\n", 1)
        assert run.column("SELECT rank FROM processes ORDER BY 1") == [0, 1, 2]
        assert (len(sends(run)), sends(run), run.losses()) == (30, receives(run), [])
        assert [path.name for path in tmp_path.iterdir()] == ["run"]
    refused = job()
    assert refused.returncode != 0 and "already holds a run" in refused.stderr
    assert len(sends(run)) == 30


def test_jobs_of_different_sizes_in_one_run_are_matched_apart(record, mpi):
    jobs = [shlex.join(map(str, [*mpi.run(size), mpi.build(PROGRAMS / "mpi_one_late.c")])) for size in (2, 3)]
    ranks = record("--mpi", "sh", "-c", " && ".join(jobs), env=mpi.env).why()["ranks"]
    assert [rank["collectives"] for rank in ranks] == [6, 6, 3]
    assert ranks[0]["caused_wait_ns"] > 0.8 * sum(rank["wait_ns"] for rank in ranks)


def test_one_sided_calls_and_mpi_io_are_spans(record, mpi, tmp_path):
    run = record("--mpi", *mpi.run(2), mpi.build(PROGRAMS / "mpi_windows.c"), tmp_path / "saved", env=mpi.env)
    assert (list(memoryview((tmp_path / "saved").read_bytes()).cast("i")), run.losses()) == ([1, 0], [])
    once = "Init Win_allocate Put Win_lock Rget_accumulate Wait Win_unlock File_open File_write_at_all"
    expected = {f"MPI_{name}": 2 for name in [*once.split(), "File_close", "Win_free", "Finalize"]}
    assert run.counts("name LIKE 'MPI%'") == {**expected, "MPI_Win_fence": 4}


def test_a_library_that_is_linked_statically_is_reported(record, tmp_path):
    source = "int PMPI_Comm_rank(void) { return 0; } int main(void) { return PMPI_Comm_rank(); }"
    subprocess.run(["cc", "-xc", "-", "-o", tmp_path / "app"], input=source, text=True, check=True)
    run = record("--mpi", tmp_path / "app", env={"PMI_RANK": "0", "PMI_SIZE": "1"})
    assert run.losses() == ["MPI calls were not recorded: the library is linked into the program"]
