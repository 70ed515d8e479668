"""Reading Perfetto's track events. Packets are spelled with the field numbers of Perfetto's protos."""

import gzip
import random
import zlib

import pytest
from support.harness import IMPORT_ERRORS, TESTS, Run, lanescope, perfetto
from support.pftrace import (
    BEGIN,
    CLEARED,
    COUNTER,
    END,
    INSTANT,
    NEEDS_STATE,
    event,
    message,
    packet,
    process,
    thread,
    track,
)

SLICES = "SELECT name, start_ns, end_ns - start_ns FROM spans ORDER BY 2, 3, 1"
HEAD = process(1, pid=7, name="app") + thread(2, pid=7, tid=8, name="worker")


@pytest.fixture
def trace(tmp_path):
    def trace(*packets, name="trace"):
        (tmp_path / name).write_bytes(b"".join(packets))
        return Run(tmp_path / name)

    return trace


def assert_perfetto_agrees(run):
    slices, values, errors = perfetto(
        run.path,
        "SELECT name, ts, dur FROM slice ORDER BY 2, 3, 1",
        "SELECT ts, value FROM counter",
        IMPORT_ERRORS,
    )
    assert (run.rows(SLICES), run.losses(), errors) == (slices, [], [])
    assert sorted(run.rows("SELECT time_ns, value FROM counters")) == sorted(values)


def slices(count=3):
    return [
        event(time, kind, 2, f"s{n}")
        for n in range(count)
        for time, kind in [(n * 10, BEGIN), (n * 10 + 5, END)]
    ]


@pytest.mark.parametrize("seed", range(3))
def test_begins_and_ends_in_any_order(trace, seed):
    chance, packets = random.Random(seed), []
    for uuid in (2, 3):
        depth = 0
        for time in range(200):
            begins = depth == 0 or (depth < 199 - time and chance.random() < 0.5)
            depth += 1 if begins else -1
            name = f"s{time}" if begins else None
            packets.append(
                event(time * 10 + uuid, BEGIN if begins else END, uuid, name, sequence=chance.randint(1, 3))
            )
    chance.shuffle(packets)
    run = trace(*packets, HEAD, track(3, "loader", parent=1))
    assert_perfetto_agrees(run)
    assert run.rows("SELECT tid, name FROM threads ORDER BY 1") == [(8, "worker"), (4_194_305, "loader")]
    assert run.rows("SELECT pid, command FROM processes") == [(7, "app")]


def test_each_sequence_has_its_own_names_defaults_and_clock(trace):
    def start(sequence, name, zero_us):
        steps = {1: 64, 2: zero_us, 3: 1, 4: 1000}
        return packet(
            {10: sequence, 13: CLEARED, 59: {58: 64, 11: {11: 2}}, 6: {1: [{1: 3, 2: zero_us * 1000}, steps]}}
        ) + packet({10: sequence, 12: {2: {1: 1, 2: name}, 4: {1: 1, 2: "main.cc", 4: 9}}})

    def step(sequence, step_us, kind):
        named = {} if kind == END else {10: 1, 34: 1}
        return packet({10: sequence, 13: NEEDS_STATE, 8: step_us, 11: {9: kind, **named}})

    boot_is_ahead = packet({10: 9, 6: {1: [{1: 6, 2: 500}, {1: 3, 2: 0}], 2: 6}})
    run = trace(
        boot_is_ahead + HEAD,
        start(2, "outer", 10) + start(3, "mark", 12),
        step(2, 1, BEGIN) + step(3, 1, INSTANT) + step(2, 5, END),
        start(2, "again", 20) + step(2, 0, BEGIN) + step(2, 1, END),
    )
    assert run.rows(SLICES) == [("outer", 11_500, 5000), ("mark", 13_500, 0), ("again", 20_500, 1000)]
    assert run.rows("SELECT DISTINCT tid, file, line FROM spans") == [(8, "main.cc", 9)]
    assert_perfetto_agrees(run)


def test_a_snapshot_may_come_late_or_never(trace):
    on_the_wall = packet({10: 1, 8: 1010, 58: 1, 11: {9: INSTANT, 11: 2, 23: "wall"}})
    snapshot = packet({10: 1, 6: {1: [{1: 6, 2: 0}, {1: 1, 2: 1000}]}})
    assert trace(HEAD, on_the_wall, snapshot).rows(SLICES) == [("wall", 10, 0)]
    assert trace(HEAD, on_the_wall).losses() == []
    assert "no snapshot" in trace(HEAD, on_the_wall, *slices()).losses()[0]


def test_what_the_writer_lost_is_counted(trace):
    def named(flags, dropped=0):
        return packet(
            {10: 2, 13: flags, 42: dropped, 8: 1, 12: {2: {1: 1, 2: "a"}}, 11: {9: INSTANT, 11: 2, 10: 1}}
        )

    run = trace(
        HEAD
        + named(CLEARED, dropped=1)
        + named(NEEDS_STATE, dropped=1)
        + named(NEEDS_STATE)
        + named(CLEARED),
        event(5, END, 2) + event(6, BEGIN, 2, "open") + event(9, INSTANT, 2, b"caf\xe9"),
        packet({1: {}}) + packet({35: {1: {3: 4}}}),
    )
    assert run.rows("SELECT name, end_ns, unfinished FROM spans ORDER BY start_ns") == [
        *[("a", 1, 0)] * 2,
        ("open", 9, 1),
        ("caf\\xe9", 9, 0),
    ]
    assert run.rows("SELECT substr(reason, 8), count FROM losses") == [
        ("ends of slices have no begin, and were skipped", 1),
        ("events build on packets that the writer lost, and were skipped", 2),
        ("packets of ftrace events are not read", 1),
        ("the writer lost packets in some places", 1),
        ("the writer's buffer was full, and lost chunks of packets", 4),
    ]


def test_legacy_events(trace):
    def legacy(step_us, phase, name, fields=()):
        return packet({10: 2, 11: {1: step_us, 22: "c", 23: name, 6: {2: ord(phase), **dict(fields)}}})

    run = trace(
        packet({10: 2, 13: CLEARED, 44: {1: 7, 2: 8, 6: 100}}),
        legacy(1, "B", "outer") + legacy(1, "X", "whole", {3: 2}) + legacy(1, "b", "fetch", {6: 5}),
        legacy(3, "E", "outer") + legacy(1, "e", "fetch", {6: 5}) + legacy(1, "I", "elsewhere", {19: 9}),
        packet({10: 2, 11: {1: 1, 11: 0, 23: "on no track", 6: {2: ord("R")}}}),
    )
    assert run.rows("SELECT name, tid, depth, detached FROM spans ORDER BY start_ns") == [
        ("outer", 8, 0, 0),
        ("whole", 8, 1, 0),
        ("fetch", 8, 0, 1),
        ("elsewhere", 9, 0, 0),
        ("on no track", 8, 0, 0),
    ]
    assert_perfetto_agrees(run)


def test_counters(trace):
    run = trace(
        HEAD,
        packet({10: 1, 60: {1: 3, 2: "heap", 5: 1, 8: {3: 3, 4: 1024}}}),
        packet({10: 1, 13: CLEARED, 60: {1: 4, 5: 2, 8: {1: 1, 5: 1}}}),
        packet({10: 1, 8: 1, 11: {9: COUNTER, 11: 3, 30: -2}}),
        packet({10: 1, 8: 2, 11: {9: COUNTER, 11: 3, 44: 0.5}}),
        *(packet({10: 1, 8: time, 11: {9: INSTANT, 11: 2, 23: "a", 31: 4, 12: 10}}) for time in (3, 4)),
    )
    assert run.rows("SELECT name, value, unit FROM counters ORDER BY time_ns") == [
        ("heap", -2048, "bytes"),
        ("heap", 512, "bytes"),
        ("thread 8: thread time", 10, "ns"),
        ("thread 8: thread time", 20, "ns"),
    ]
    assert_perfetto_agrees(run)


def as_zstd(content):
    """A frame with one block that is not compressed."""
    return b"\x28\xb5\x2f\xfd\x00\x58" + (len(content) << 3 | 1).to_bytes(3, "little") + content


@pytest.mark.parametrize(
    "pack", [gzip.compress, lambda it: packet({50: zlib.compress(it)}), lambda it: packet({133: as_zstd(it)})]
)
def test_compressed_files_and_packets_in_a_folder(trace, tmp_path, pack):
    trace(pack(HEAD + b"".join(slices())), name="any.name")
    assert Run(tmp_path).rows(SLICES) == [("s0", 0, 5), ("s1", 10, 5), ("s2", 20, 5)]
    assert Run(tmp_path).losses() == []


def test_json_that_starts_like_a_packet_is_json(trace):
    assert trace(b'\n[{"ph": "X", "name": "@P", "ts": 0, "dur": 1}]').rows(SLICES) == [("@P", 0, 1000)]
    assert (
        "a Perfetto trace"
        in lanescope("report", trace(message({1: {1: 5, 2: "plane"}})).path, status=1).stderr
    )


def test_rocprof_sys_with_and_without_annotations(trace):
    def whole(start, end, uuid, category, name, correlation, **annotations):
        return event(start, BEGIN, uuid, name, category, flow=correlation ^ 1, **annotations) + event(
            end, END, uuid
        )

    shape = {"grid_size": "(64,4,1)", "workgroup_size": "(32,2,1)"}
    run = trace(
        HEAD
        + track(3, "GPU Kernel Dispatch [0] Queue 2", 1)
        + track(4, "GPU Memory Copy to Agent [5] Thread 0", 1),
        whole(1, 2, 2, "rocm_hip_api", "hipLaunchKernel", 10)
        + whole(3, 4, 2, "rocm_hip_api", "hipMemcpy", 11),
        whole(5, 8, 3, "rocm_kernel_dispatch", "bare", 10),
        whole(6, 9, 3, "rocm_kernel_dispatch", "full", 10, corr_id=10, stream_id=6, **shape),
        whole(10, 11, 4, "rocm_memory_copy", "MEMORY_COPY_HOST_TO_DEVICE", 11, dst_agent=5, bytes=64),
    )
    assert run.rows(
        "SELECT name, device, stream, end_ns, correlation, launch_ns, bytes, grid_y FROM device_ops"
        " ORDER BY start_ns"
    ) == [
        ("bare", "GPU 0", 2, 8, 10, 1, None, None),
        ("full", "GPU 0", 6, 9, 10, 1, None, 2),
        ("Memcpy HtoD", "GPU 0", 0, 11, 11, 3, 64, None),
    ]


@pytest.mark.parametrize("name", ["v1", "v1-queues"])
def test_our_own_export_comes_back_whole(tmp_path, name):
    run, again = Run(TESTS / "data/runs" / name), Run(tmp_path / "run.pftrace")
    lanescope("export", run.path, "--format", "perfetto", "-o", again.path)
    for columns, table in [
        (
            "tid, kind, name, s.start_ns, s.end_ns, file, line, correlation, unfinished, domain, detached",
            "spans",
        ),
        (
            "device, stream, kind, name, s.start_ns, s.end_ns, bytes, correlation, file, line, grid_x",
            "device_ops",
        ),
        ("name, time_ns, value, unit", "counters"),
    ]:
        query = f"SELECT host, pid, rank, command, {columns} FROM {table} s JOIN processes USING (process)"
        assert sorted(again.rows(query), key=repr) == sorted(run.rows(query), key=repr)
    assert sorted(again.losses()) == sorted(run.losses())


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_cut_file_gives_what_it_holds(trace, pack):
    whole = pack(HEAD + b"".join(slices(20_000)))
    run = trace(whole[: len(whole) // 2 + 2])
    count, last = run.rows("SELECT count(*), max(start_ns) FROM spans")[0]
    assert 8000 < count == last // 10 + 1
    assert any("cut short" in reason for reason in run.losses())


@pytest.mark.parametrize(
    "damaged",
    [
        b"\x0a\x02\x5a\x7f",
        packet({50: b"not zlib"}),
        packet({50: zlib.compress(packet({50: zlib.compress(HEAD)}))}),
        packet({11: b"\x22\x00" * (1 << 20)}),
        packet({11: b"\xfb\x07" * 10_000}),
    ],
    ids=["field", "zlib", "zlib twice", "a million annotations", "groups"],
)
def test_a_damaged_packet_costs_only_itself(trace, damaged):
    run = trace(HEAD, damaged, *slices())
    assert (len(run.rows(SLICES)), run.losses()) == (3, ["trace: packets are damaged, and were skipped"])


def test_lengths_are_checked(trace):
    huge = event(1, INSTANT, 2, "x" * (17 << 20))
    for content in (huge, packet({50: zlib.compress(huge)})):
        assert "limit of 16 MiB" in lanescope("report", trace(HEAD, content).path, status=1).stderr
    run = trace(HEAD, *slices(), b"\x0a" + b"\xff" * 8 + b"\x7f")
    assert len(run.rows(SLICES)) == 3
    assert "cut short" in run.losses()[0]


def test_tracks_that_are_each_others_parents(trace):
    run = trace(track(2, "a", parent=3), track(3, "b", parent=2), *slices())
    assert len(run.rows(SLICES)) == 3


def test_random_damage_never_crashes(trace, tmp_path):
    lanescope("export", TESTS / "data/runs/v1-queues", "--format", "perfetto", "-o", tmp_path / "whole")
    chance, whole = random.Random(1), (tmp_path / "whole").read_bytes()
    for _ in range(100):
        content = bytearray(whole)
        for _ in range(chance.randint(1, 20)):
            content[chance.randrange(20, len(content))] = chance.randrange(256)
        assert isinstance(trace(content).report()["spans"], int)
