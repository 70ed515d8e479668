"""Each fault gets its cause and its fix. Once started, the program runs on, and the run stays readable."""

import json
import random
import resource
import shutil
import signal
import subprocess

import pytest
from support.harness import LANESCOPE, PYTHON, TESTS, Run, lanescope, wait_until, with_own_mounts

PROGRAMS = TESTS / "record/programs"
AWKWARD = PROGRAMS / "awkward.py"


def refused(*arguments, status=1, **options):
    done = lanescope(*arguments, status=status, **options)
    assert done.stderr.startswith("error: ")
    assert "\n  fix: " in done.stderr
    assert done.stdout == ""
    return done.stderr


@pytest.fixture(scope="module")
def long_run(record):
    return record(PYTHON, AWKWARD, "many_calls")


@pytest.fixture
def copy(long_run, tmp_path):
    return Run(shutil.copytree(long_run.path, tmp_path / "copy"))


def work_calls(run):
    return sum(function["count"] for function in run.report()["functions"] if function["name"] == "work")


def test_a_program_that_cannot_run_leaves_no_folder(tmp_path):
    (tmp_path / "job.py").touch()
    (tmp_path / "script").write_text("#!/no/such/shell\n")
    (tmp_path / "script").chmod(0o755)
    for program, status, message in [
        ("no-such-program", 127, "check the spelling"),
        ("job.py", 127, "python job.py"),
        ("./job.py", 126, "chmod +x"),
        ("./script", 127, "install the interpreter"),
    ]:
        assert message in refused("record", "-o", "run", program, status=status, cwd=tmp_path)
        assert not (tmp_path / "run").exists()


def test_wrong_usage_is_status_2(long_run):
    export = ["export", long_run.path, "--format", "csv", "-o", "/no/such/folder"]
    for arguments in (
        ["record"],
        ["record", "--api", "some", "true"],
        [*export, "--to", "2"],
        [*export, "--from", "2s", "--to", "1s"],
    ):
        assert "error" in lanescope(*arguments, status=2).stderr


def test_only_force_replaces_a_run_and_it_removes_nothing_else(record, tmp_path):
    run = record("echo", "first")
    (run.path / "notes.txt").write_text("mine")
    assert "already holds a run" in refused("record", "-o", run.path, "echo", "second")
    lanescope("record", "--force", "-o", run.path, "echo", "third")
    assert run.column("SELECT command FROM processes") == ["echo third"]
    assert (run.path / "notes.txt").read_text() == "mine"
    (tmp_path / "run.json").write_text("another tool's")
    assert "is not empty" in refused("record", "-o", tmp_path, "true")
    refused("record", "--force", "-o", tmp_path, "true")
    assert (tmp_path / "run.json").read_text() == "another tool's"


@pytest.mark.parametrize(
    ("prepare", "cause"),
    [
        ("mount -t tmpfs -o ro none small", "Read-only"),
        ("mount -t tmpfs -o size=4k none small; echo >small/full", "No space"),
    ],
)
def test_a_disk_that_cannot_be_written_is_refused_before_the_start(tmp_path, prepare, cause):
    done = with_own_mounts(f"{prepare}; lanescope record -o small/run echo started", tmp_path)
    assert (done.returncode, done.stdout) == (1, "")
    assert cause in done.stderr
    assert "fix: choose a folder" in done.stderr


@pytest.fixture(scope="module")
def known_events(build):
    """A command with a known count of events. Waits and Python's lines add more the longer a run takes."""
    return f"--waits off --functions '^work$' {build(TESTS / 'record/programs/many_calls.c')}"


@pytest.mark.parametrize("inodes", [6, 7])
def test_a_disk_that_fills_up_has_every_event_saved_or_counted(tmp_path, known_events, inodes):
    """Old events cannot be dropped: there is no inode for a part, or none for a summary after it."""
    script = (
        f"mount -t tmpfs -o size=512k,nr_inodes={inodes} none small; "
        f"lanescope record -qo small/run {known_events}"
    )
    done = with_own_mounts(f"{script}; cp -r small/run run", tmp_path)
    assert (done.returncode, done.stdout) == (0, "done\n")
    assert "No space left on device" in done.stderr
    assert "fix: record to a disk with room" in done.stderr
    run = Run(tmp_path / "run")
    saved, dropped = run.calls("work"), run.value("SELECT count FROM losses WHERE reason LIKE '%No space%'")
    assert saved > 10_000
    assert 0 <= 2 * saved + dropped - 2 * 3_000_000 < 100
    assert run.pools() == []


def test_a_disk_with_no_room_for_a_block_has_every_event_saved_or_counted(tmp_path, known_events):
    script = f"mount -t tmpfs -o size=32k none small; lanescope record -qo small/run {known_events}"
    done = with_own_mounts(f"{script}; cp -r small/run run", tmp_path)
    assert (done.returncode, done.stdout) == (0, "done\n")
    assert "No space left on device" in done.stderr
    assert "fix: record to a disk with room" in done.stderr
    run = Run(tmp_path / "run")
    dropped = run.value("SELECT count FROM losses WHERE reason LIKE '%No space%'")
    # The definitions of the thread and the function are events too.
    assert 0 <= 2 * run.report()["spans"] + dropped - 2 * 3_000_000 < 100
    assert run.pools() == []


@pytest.fixture
def unpacked_agent(record):
    """The agent's file is larger than the limits below, so it must be in the cache already."""
    record("true")


@pytest.mark.usefixtures("unpacked_agent")
def test_a_file_size_limit_raises_no_signal_and_loses_nothing(record):
    run = record(
        PYTHON,
        AWKWARD,
        "many_calls",
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20)),
    )
    assert run.stdout == "done\n"
    assert (work_calls(run), run.losses()) == (3_000_000, [])


@pytest.mark.usefixtures("unpacked_agent")
def test_a_tiny_file_size_limit_is_not_met_with_a_flood_of_files(record):
    run = record(
        PYTHON,
        AWKWARD,
        "many_calls",
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000)),
    )
    assert run.stdout == "done\n" and list(run.path.rglob("*.part")) == []
    assert run.value("SELECT count FROM losses WHERE reason LIKE '%File too large%'") > 1_000_000


def test_with_a_tiny_dev_shm_a_kill_still_loses_nothing(tmp_path):
    script = (
        "mount -t tmpfs -o size=1m none /dev/shm; TMPDIR=$PWD "
        f"lanescope record -qo run {PYTHON} {AWKWARD} kill_self"
    )
    done = with_own_mounts(script, tmp_path)
    assert done.returncode == 137
    assert f"buffers go to {tmp_path}" in done.stderr
    assert "fix: enlarge /dev/shm" in done.stderr
    assert (work_calls(Run(tmp_path / "run")), Run(tmp_path / "run").losses()) == (100_000, [])
    assert list(tmp_path.glob("*.pool")) == []


@pytest.mark.parametrize(("case", "calls", "losses"), [("replace_self", 3210, 0), ("kill_self", None, 1)])
def test_with_no_place_for_a_pool_only_a_kill_loses_events(tmp_path, case, calls, losses):
    script = (
        "mount -t tmpfs -o size=1m none /dev/shm; TMPDIR=/dev/shm "
        f"lanescope record -qo run {PYTHON} {AWKWARD} {case}"
    )
    assert "buffers stay in memory" in with_own_mounts(script, tmp_path).stderr
    run = Run(tmp_path / "run")
    assert ["buffer died with it" in reason for reason in run.losses()] == [True] * losses
    assert calls in (None, work_calls(run))


def test_a_noexec_cache_is_passed_over(tmp_path):
    done = with_own_mounts(
        "mount -t tmpfs -o noexec none small; XDG_CACHE_HOME=$PWD/small lanescope record -qo run true",
        tmp_path,
    )
    assert (done.stderr, Run(tmp_path / "run").column("SELECT command FROM processes")) == ("", ["true"])


@pytest.mark.parametrize("wrapper", [[], ["sh", "-c", '"$0"; exit $?']], ids=["first", "child"])
def test_a_static_binary_runs_with_a_message(record, build, wrapper):
    program = build(PROGRAMS / "hello.c", "-static")
    run = record(*wrapper, program, status=3)
    assert run.stdout == "hello\n"
    assert run.stderr.count(f"{program} was not traced: it is linked statically") == 1
    assert "fix: link it dynamically" in run.stderr
    assert (len(run.losses()), run.value("SELECT exit FROM processes WHERE process = 0")) == (1, 3)


def test_what_is_not_a_run(tmp_path):
    (tmp_path / "file").write_text("text")
    assert "No such file" in refused("report", tmp_path / "absent")
    for path in (tmp_path, tmp_path / "file"):
        assert "is not a run" in refused("report", path)


@pytest.mark.parametrize("where", ["manifest", "lane"])
def test_a_newer_run_asks_for_an_upgrade(copy, where):
    manifest, (lane,) = copy.path / "run.json", copy.path.glob("*.lane")
    if where == "manifest":
        manifest.write_text(
            json.dumps({**json.loads(manifest.read_text()), "version": 3, "id": ["new", "shape"]})
        )
    else:
        manifest.unlink()
        lane.write_bytes(lane.read_bytes()[:8] + b"\3" + lane.read_bytes()[9:])
    assert "run format 3, and this lanescope reads up to 2\n  fix: upgrade" in refused("report", copy.path)


def test_a_cut_run_gives_what_it_holds(copy):
    (lane,) = copy.path.glob("*.lane")
    whole = lane.read_bytes()
    lane.write_bytes(whole[: len(whole) // 2])
    assert 1_000_000 < work_calls(copy) < 2_000_000
    assert copy.rows("SELECT reason, count FROM losses") == [
        ("bytes are missing from the end of the lane file", len(whole) - len(whole) // 2)
    ]
    assert "fix: if this is a copy" in lanescope("report", copy.path).stdout


def test_damage_costs_only_its_blocks(copy):
    (lane,) = copy.path.glob("*.lane")
    with lane.open("r+b") as file:
        file.seek(lane.stat().st_size // 2)
        file.write(bytes(100_000))
    (copy.path / "run.json").write_text("{")
    assert 2_500_000 < work_calls(copy) < 3_000_000
    assert [reason.split(" ")[0] for reason in copy.losses()] == ["run.json", "damaged"]
    assert "the trace has losses" in lanescope("query", copy.path, "SELECT count(*) FROM counters").stderr


def test_no_damage_goes_unmentioned_or_crashes_a_reader(replay, tmp_path):
    original, chance = replay(), random.Random(2)
    (name,) = [path.name for path in original.path.glob("*.lane")]
    whole, spans = (original.path / name).read_bytes(), original.report()["spans"]
    for attempt in range(60):
        run = Run(shutil.copytree(original.path, tmp_path / str(attempt)))
        # From 12 on: the bytes before are the version, and another version is refused.
        at = chance.randrange(12, 400 if attempt % 2 else len(whole))
        rest = whole[at + 1 :] if attempt % 3 else b""
        (run.path / name).write_bytes(whole[:at] + bytes([whole[at] ^ chance.randrange(1, 256)]) + rest)
        report = run.report()
        assert report["losses"] != []
        assert report["spans"] <= spans


@pytest.mark.parametrize(
    ("sql", "fix"),
    [
        ("SELEC 1", "SQLite's"),
        ("SELECT * FROM span", "the tables are processes, threads, spans"),
        ("SELECT duration FROM spans", "spans has process, tid, kind"),
        ('SELECT "nmae" FROM spans', "spans has process"),
        ("SELECT sum(1 << 62) FROM spans", "use total()"),
        ("", "give one statement"),
        ("SELECT 1; SELECT 2", "give one statement"),
        ("DELETE FROM spans", "use SELECT"),
        ("ATTACH 'other.db' AS other", "use SELECT"),
        ("VACUUM INTO 'other.db'", "SELECT"),
    ],
)
def test_bad_sql(long_run, tmp_path, sql, fix):
    assert fix in refused("query", long_run.path, sql, cwd=tmp_path)
    assert list(tmp_path.iterdir()) == []


def test_a_failed_export_leaves_no_half_file_and_keeps_the_old_one(long_run, tmp_path):
    (tmp_path / "old.json").write_text("old")
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/thesis.tex").touch()
    limit = {
        "preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000)),
        "cwd": tmp_path,
    }
    for format, output, cause in [
        ("chrome", "old.json", "File too large"),
        ("parquet", "tables", "File too large"),
        ("csv", "mine", "thesis.tex"),
        ("perfetto", "mine", "is a folder"),
        ("chrome", long_run.path / "run.json", "is part of the run"),
        ("perfetto", "absent/trace", "No such file"),
    ]:
        assert cause in refused("export", long_run.path, "--format", format, "-o", output, **limit)
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["mine", "old.json", "thesis.tex"]
    assert (tmp_path / "old.json").read_text() == "old"


@pytest.mark.parametrize("format", ["table", "csv", "json"])
def test_a_closed_pipe_is_no_error(long_run, format):
    script = (
        f"set -o pipefail; {LANESCOPE} query {long_run.path} 'SELECT * FROM spans' "
        f"--format {format} | head -1"
    )
    done = subprocess.run(["bash", "-c", script], capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")


@pytest.mark.parametrize("format", ["chrome", "csv"])
def test_an_interrupted_export_leaves_nothing(long_run, tmp_path, format):
    export = subprocess.Popen(
        [LANESCOPE, "export", long_run.path, "--format", format, "-o", tmp_path / "out"]
    )
    wait_until(lambda: any(tmp_path.iterdir()))
    export.terminate()
    assert (export.wait(), list(tmp_path.iterdir())) == (-signal.SIGTERM, [])
