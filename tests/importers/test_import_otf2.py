"""OTF2 archives as input."""

import random
import re
import shutil
from collections import defaultdict

import otf2
import pytest
from support.harness import PUBLIC_TRACES, TESTS, Run, lanescope, needs_public_traces
from support.otf2_archives import printed, printed_events, write_job

PING_PONG = PUBLIC_TRACES / "scorep-ping-pong"
SUBSTRATE_AT, COMPRESSION_AT = 28, 29


@pytest.fixture
def job(tmp_path):
    return Run(write_job(tmp_path / "job"))


def write_calls(folder, count, **options):
    with otf2.writer.open(str(folder), timer_resolution=10**9, **options) as archive:
        group = archive.definitions.location_group(
            "p", system_tree_parent=archive.definitions.system_tree_node("n")
        )
        events, region = archive.event_writer("main", group=group), archive.definitions.region("work")
        for number in range(count):
            events.enter(2 * number, region)
            events.leave(2 * number + 1, region)
    return Run(folder)


@needs_public_traces
def test_score_ps_archive_reads_as_the_library_prints_it():
    ticks_per_second = int(
        re.search(r"Ticks per Seconds: (\d+)", printed(PING_PONG / "traces.otf2", "-G"))[1]
    )
    stacks, spans, messages = defaultdict(list), [], []
    for kind, rank, tick, rest in printed_events(PING_PONG / "traces.otf2"):
        time = tick * 10**9 // ticks_per_second
        if kind == "ENTER":
            stacks[rank].append(time)
        elif kind == "LEAVE":
            spans.append((rank, rest.split('"')[1], stacks[rank].pop(), time, len(stacks[rank])))
        elif kind in ("MPI_SEND", "MPI_RECV"):
            peer, name, tag, size = re.search(
                r'r: (\d+).*r: "(\w+)".*Tag: (\d+), Length: (\d+)', rest
            ).groups()
            messages.append((rank, kind == "MPI_SEND", time, int(peer), name, int(tag), int(size)))

    run, of_rank = Run(PING_PONG), "JOIN (SELECT process, rank FROM processes) USING (process)"
    assert (len(spans), len(messages)) == (42, 32)
    assert sorted(run.rows(f"SELECT rank, name, start_ns, end_ns, depth FROM spans {of_rank}")) == sorted(
        spans
    )
    event_ns = "iif(kind = 'send', start_ns, end_ns)"
    columns = f"kind = 'send', {event_ns}, peer, communicator, tag, sent_bytes + received_bytes"
    assert sorted(run.rows(f"SELECT rank, {columns} FROM messages {of_rank}")) == sorted(messages)
    assert run.rows("SELECT rank, pid, host FROM processes ORDER BY 1") == [
        (0, 26601, "quartz10"),
        (1, 26602, "quartz10"),
    ]
    assert run.rows("SELECT DISTINCT kind, line FROM spans ORDER BY 1") == [("api", 5), ("native", 5)]
    assert run.rows("SELECT communicator, members FROM communicators WHERE rank = 1") == [
        ("MPI_COMM_WORLD", "[0,1]"),
        ("MPI_COMM_SELF", "[1]"),
    ]
    assert run.losses() == []


def test_every_table_is_filled_from_the_librarys_archive(job):
    assert job.rows("SELECT host, pid, rank, command, start_ns, end_ns, exit FROM processes") == [
        ("node7", 50 + rank, rank, "app 'a b'", 1000, 61_000, rank) for rank in range(2)
    ]
    assert job.rows("SELECT tid, kind, name, file, line, args FROM spans WHERE process = 0") == [
        (50, "api", "MPI_Start", "/a.py", 4, None),
        (50, "api", "MPI_Wait", "/a.py", 4, None),
        (50, "python", "__main__:main", "/a.py", 4, '{"mode":"fast","size":-3}'),
    ]
    columns = "process, kind, peer, tag, sent_bytes, received_bytes, start_ns, wait_start_ns, end_ns"
    assert job.rows(f"SELECT {columns} FROM messages") == [
        (0, "send", 1, 5, 100, 0, 11_000, 20_000, 22_000),
        (0, "bcast", 1, None, 0, 8, 12_000, 20_000, 23_000),
        (1, "receive", 0, 5, 0, 100, 11_000, 20_000, 22_000),
        (1, "bcast", 1, None, 8, 0, 12_000, 20_000, 23_000),
    ]
    assert job.rows("SELECT rank, members FROM communicators") == [(0, "[1,0]"), (1, "[1,0]")]
    assert job.rows("SELECT kind, path, bytes, position, end_ns - start_ns FROM file_ops") == [
        ("open", "/data/in", None, None, 0),
        ("seek", "/data/in", None, 96, 0),
        ("read", "/data/in", 4, None, 3000),
        ("close", "/data/in", None, None, 0),
    ]
    assert job.rows("SELECT process, device, stream, kind, name, start_ns FROM device_ops") == [
        (1, "0", 7, "kernel", "gemm", 30_000),
        (1, "0", 7, "copy", "copy", 40_000),
    ]
    assert job.rows("SELECT name, value, unit FROM counters") == [
        ("thread 51: cycles", -2000, "#"),
        ("thread 51: power", 1.5, "W"),
    ]
    assert job.rows("SELECT name, kind, value FROM parameters") == [
        ("size", "int", "-3"),
        ("mode", "string", "fast"),
    ]
    assert job.rows("SELECT process, start_ns, end_ns FROM pauses") == [(1, 50_000, 55_000)]
    ((reason, count),) = job.rows("SELECT reason, count FROM losses")
    assert ("locks" in reason, count) == (True, 1)


def test_every_verb_takes_an_experiment_directory(job):
    folder = job.path.parent
    for name in ["MANIFEST.md", "scorep.cfg", "profile.cubex"]:
        (folder / name).write_text("not a trace")
    assert Run(folder).report() == job.report()
    assert Run(folder).why()["devices"][0]["ops"] == 2
    assert "no trace" not in lanescope("diff", folder, job.path).stderr


@pytest.mark.parametrize("size", [256 * 1024, 300_001])
def test_chunks_of_any_size(tmp_path, size):
    run = write_calls(tmp_path / "calls", 40_000, chunk_size_events=size)
    assert run.rows("SELECT count(*), sum(end_ns - start_ns), max(end_ns) FROM spans") == [
        (40_000, 40_000, 79_999)
    ]
    assert run.losses() == []


def test_a_damaged_chunk_and_a_cut_cost_only_themselves(tmp_path):
    size = 256 * 1024
    run = write_calls(tmp_path / "calls", 40_000, chunk_size_events=size)
    events = tmp_path / "calls/traces/0.evt"
    whole = events.read_bytes()
    events.write_bytes(whole[:size] + bytes(size) + whole[2 * size : -22 * 100])
    assert 40_000 - size // 22 - 103 <= run.calls("work") <= 40_000 - size // 22 - 97
    assert any("cut short or damaged" in reason for reason in run.losses())


def test_events_are_read_though_their_definitions_are_cut(job):
    spans = job.value("SELECT count(*) FROM spans")
    definitions = job.path.with_suffix(".def")
    definitions.write_bytes(definitions.read_bytes()[:40])
    assert job.calls("(unknown)") >= spans
    assert any("cut short or damaged" in reason for reason in job.losses())


def test_a_missing_location_is_a_loss(job):
    (job.path.parent / "traces/0.evt").unlink()
    assert job.column("SELECT rank FROM processes") == [1]
    assert any("missing" in reason for reason in job.losses())


@pytest.mark.parametrize(
    ("at", "byte", "complaint"),
    [
        (SUBSTRATE_AT, 2, "SIONlib"),
        (COMPRESSION_AT, 2, "compressed"),
        (1, 0x23, "big-endian"),
        (19, 1, "damaged"),
    ],
)
def test_forms_that_are_not_read_are_named(job, at, byte, complaint):
    anchor = bytearray(job.path.read_bytes())
    anchor[at] = byte
    job.path.write_bytes(anchor)
    stderr = lanescope("report", job.path, status=1).stderr
    assert complaint in stderr and "fix: " in stderr


def test_seeded_damage_never_crashes(job, tmp_path):
    ours = tmp_path / "ours"
    lanescope("export", TESTS / "data/runs/v1-queues", "--format", "otf2", "-o", ours)
    originals, chance, noticed = (
        [job.path.parent, ours, *PUBLIC_TRACES.glob("scorep-ping-pong")],
        random.Random(6),
        0,
    )
    for attempt in range(240):
        copy = shutil.copytree(
            originals[attempt % len(originals)], tmp_path / str(attempt), copy_function=shutil.copyfile
        )
        path = chance.choice(sorted(it for it in copy.rglob("*.*") if it.suffix != ".otf2"))
        content = bytearray(path.read_bytes())
        for _ in range(chance.randrange(1, 6)):
            content[chance.randrange(len(content))] = chance.choice([0, 8, 0xFF, chance.randrange(256)])
        path.write_bytes(content[: chance.randrange(len(content))] if attempt % 5 == 0 else content)
        noticed += any("damaged" in it["reason"] for it in Run(copy).report()["losses"])
        lanescope(
            "export", copy, "--format", ["otf2", "cube"][attempt % 2], "-o", tmp_path / f"{attempt}.out"
        )
    assert noticed >= 240 // 5
