"""The cache of a trace's tables never changes an answer, whatever state it or its disk is in."""

import json
import os
import random
import resource
import shutil
import signal
import sqlite3
import stat
import subprocess

import pytest
from support import kineto
from support.harness import LANESCOPE, PYTHON, Job, Run, environment, lanescope, wait_until, with_own_mounts

CALLS = 1_500_000
PROGRAM = f"""
import random
def leaf(): pass
def branch():
    for _ in range(random.randrange(4)): leaf()
for _ in range({CALLS // 8}): branch()
"""
TOTALS = "SELECT count(*), sum(end_ns - start_ns), sum(self_ns * depth), max(name) FROM spans"


@pytest.fixture(scope="module")
def recording(record):
    return record(PYTHON, "-c", PROGRAM).path


@pytest.fixture(params=["run", "import"])
def trace(request, recording, tmp_path):
    if request.param == "run":
        shutil.copytree(recording, tmp_path / "trace")
    else:
        write_profile(tmp_path / "trace")
    return tmp_path / "trace"


def write_profile(path, name="step"):
    profile, chance = kineto.Trace(), random.Random(0)
    for step in range(3000):
        profile.function(name, step * 1000, step * 1000 + chance.randrange(100, 900))
    profile.write(path)


def limit_file_size():
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))


def totals(trace, **options):
    return lanescope("query", trace, TOTALS, **options).stdout


def tables_in(cache):
    return list(cache.glob("lanescope/traces/*/tables"))


def test_a_second_command_reads_the_first_ones_file_and_nobody_else_can(trace, private_cache):
    before = sorted(trace.parent.rglob("*"))
    first = totals(trace)
    (tables,) = tables_in(private_cache)
    built = tables.stat()
    assert totals(trace) == first and (tables.stat().st_ino, tables.stat().st_mtime) == (
        built.st_ino,
        built.st_mtime,
    )
    assert sorted(trace.parent.rglob("*")) == before
    assert {stat.S_IMODE(path.stat().st_mode) & 0o077 for path in private_cache.rglob("*")} == {0}


def test_a_first_report_does_not_wait_for_the_cache_and_later_ones_agree_with_it(recording, private_cache):
    first = lanescope("report", "--json", recording).stdout
    assert tables_in(private_cache) == []
    assert lanescope("report", "--json", recording).stdout == first
    (tables,) = tables_in(private_cache)
    assert lanescope("report", "--json", recording).stdout == first
    assert tables.stat().st_size < 4 * json.loads(first)["spans"]


def test_the_summary_after_a_recording_leaves_nothing_in_the_cache(tmp_path, private_cache):
    lanescope("record", "-o", tmp_path / "run", PYTHON, "-c", PROGRAM)
    assert not (private_cache / "lanescope/traces").exists()


def flip_a_byte(share):
    def damage(content):
        content[int((len(content) - 1) * share)] ^= 0x10
        return content

    return damage


@pytest.mark.parametrize(
    "damage",
    [
        flip_a_byte(0),
        flip_a_byte(0.6),
        flip_a_byte(1),
        lambda content: content[:-999],
        lambda content: bytes(len(content)),
    ],
)
def test_a_damaged_file_is_built_again(trace, private_cache, damage):
    expected = totals(trace)
    (tables,) = tables_in(private_cache)
    sound = tables.read_bytes()
    tables.write_bytes(damage(bytearray(sound)))
    done = lanescope("query", trace, TOTALS)
    assert (done.stdout, done.stderr) == (expected, "")
    assert tables.read_bytes() == sound


def test_a_file_that_is_rewritten_with_its_old_size_and_time_is_read_again(tmp_path, private_cache):
    path = tmp_path / "trace.json"
    for name in ["step", "stop"]:
        write_profile(path, name)
        os.utime(path, (1e9, 1e9))
        assert Run(path).column("SELECT DISTINCT name FROM spans") == [name]
        assert len(tables_in(private_cache)) == 1


def test_a_run_that_loses_a_file_is_read_again(recording, tmp_path):
    run = Run(shutil.copytree(recording, tmp_path / "run"))
    assert run.column("SELECT code FROM losses WHERE severity != 'info'") == []
    (run.path / "run.json").unlink()
    assert run.column("SELECT code FROM losses WHERE severity != 'info'") == ["damaged"]


def test_a_deleted_trace_does_not_live_on_in_the_cache(tmp_path, private_cache):
    for name in ["secret", "other"]:
        write_profile(tmp_path / "trace.json", name)
        path = (tmp_path / "trace.json").rename(tmp_path / name)
        totals(path)
        path.unlink()
    (source,) = private_cache.glob("lanescope/traces/*/source")
    assert source.read_text() == str(tmp_path / "other")


def test_a_live_run_is_not_kept(tmp_path, private_cache):
    with Job(tmp_path / "run", PYTHON, "-c", PROGRAM + "print(flush=True); input()") as job:
        job.read_line()
        lanescope("query", job.run.path, TOTALS)
        assert tables_in(private_cache) == []
        job.process.communicate("\n")
    assert job.run.calls("branch") == CALLS // 8


def test_a_hung_job_that_another_host_took_for_dead_is_alive_on_its_own(tmp_path, private_cache):
    (tmp_path / "boot_id").write_text("00000000-0000-4000-8000-000000000001\n")
    sql = "SELECT code FROM losses"
    with Job(tmp_path / "run", PYTHON, "-c", PROGRAM + "print(flush=True); input()") as job:
        job.read_line()
        wait_until(lambda: job.run.calls("branch") == CALLS // 8)
        # Nothing more is written to the run.
        os.killpg(job.process.pid, signal.SIGSTOP)
        script = f'mount --bind boot_id /proc/sys/kernel/random/boot_id; lanescope query run "{sql}"'
        assert "events_dropped" in with_own_mounts(script, tmp_path).stdout
        assert len(tables_in(private_cache)) == 1
        codes = job.run.rows(sql)
        assert ("still_running",) in codes and ("events_dropped",) not in codes


def test_a_database_behind_a_link_is_read_again_when_only_its_log_changes(tmp_path, private_cache):
    profile = kineto.Trace()
    for step in range(3):
        profile.kernel(step * 100, step * 100 + 30)
    lanescope("export", profile.write(tmp_path / "t.json").path, "--format=rocpd", "-o", tmp_path / "t.db")
    (tmp_path / "link.db").symlink_to("t.db")
    database = sqlite3.connect(tmp_path / "t.db", isolation_level=None)
    database.execute("PRAGMA journal_mode = WAL")
    find = "SELECT name FROM sqlite_master WHERE type = 'table' AND name LIKE 'rocpd_kernel_dispatch%'"
    (table,) = database.execute(find).fetchone()
    for left in (2, 1):
        database.execute(f"DELETE FROM {table} WHERE rowid = (SELECT max(rowid) FROM {table})")
        assert Run(tmp_path / "link.db").rows("SELECT count(*) FROM device_ops") == [(left,)]
    database.close()


def test_readers_at_once_agree_and_leave_one_file(trace, private_cache):
    command = [LANESCOPE, "query", trace, TOTALS]
    readers = [
        subprocess.Popen(command, env=environment(), stdout=subprocess.PIPE, text=True) for _ in range(4)
    ]
    assert {reader.communicate()[0] for reader in readers} == {totals(trace)}
    assert sorted(path.name for path in private_cache.glob("lanescope/traces/*/*")) == ["source", "tables"]
    assert len(list(private_cache.glob("lanescope/traces/*"))) == 1


def test_a_cache_that_others_could_change_is_not_believed(trace, private_cache, tmp_path):
    expected = totals(trace)
    (tables,) = tables_in(private_cache)
    os.utime(tables.parent, (1e9, 1e9))
    (private_cache / "lanescope").chmod(0o777)
    (tmp_path / "home").mkdir()
    assert totals(trace, env={"HOME": str(tmp_path / "home")}) == expected
    assert tables.parent.stat().st_mtime == 1e9 and len(tables_in(tmp_path / "home/.cache")) == 1


@pytest.mark.parametrize("disk", ["ro", "size=4k", "size=1m"])
def test_every_verb_works_with_no_disk_to_write_to(trace, tmp_path, disk):
    # The trace and the binary may lie in /tmp, so they are reached through /mnt.
    shutil.copy(LANESCOPE, tmp_path / "binary")
    script = f"""mount --bind . /mnt; cd /mnt
        for folder in /tmp /var/tmp; do mount -t tmpfs -o {disk} none $folder; done
        export HOME=/var/tmp XDG_CACHE_HOME=/tmp/cache TMPDIR=/tmp
        for verb in report why last "report --html a.html" "export -o a.json --format chrome --to 1ms"; do
            ./binary $verb trace >/dev/null
        done
        ./binary query trace "{TOTALS}" """
    done = with_own_mounts(script, tmp_path)
    assert (done.returncode, done.stdout) == (0, totals(trace)), done.stderr


def test_a_limit_on_the_size_of_files_changes_no_answer(trace):
    assert totals(trace, preexec_fn=limit_file_size) == totals(trace)


def test_a_second_report_builds_nothing_that_it_could_not_keep(recording, private_cache):
    first = lanescope("report", "--json", recording, preexec_fn=limit_file_size).stdout
    # A build would begin a file here.
    folder = private_cache / "lanescope/traces"
    os.utime(folder, (1e9, 1e9))
    assert lanescope("report", "--json", recording, preexec_fn=limit_file_size).stdout == first
    assert folder.stat().st_mtime == 1e9


def test_a_build_first_removes_what_a_killed_one_left(recording, private_cache):
    lanescope("report", recording)
    abandoned = private_cache / "lanescope/traces/.tmpAbc123"
    abandoned.write_bytes(b"half")
    os.utime(abandoned, (1e9, 1e9))
    # This build adds no entry, as when such files have taken all the room.
    totals(recording, preexec_fn=limit_file_size)
    assert not abandoned.exists() and not tables_in(private_cache)


def test_a_large_group_by_outlasts_a_limit_on_the_size_of_files(record):
    # These columns of so many rows take more than the 32 MB that a sort keeps in memory.
    run = record(PYTHON, "-c", "def leaf(): pass\nfor _ in range(4_000_000): leaf()").path
    sql = "SELECT sum(start_ns + self_ns + id > end_ns) FROM spans WHERE name = 'leaf' GROUP BY tid"
    assert lanescope("query", run, sql, preexec_fn=limit_file_size).stdout.split()[-1] == "4000000"


def test_a_sort_of_sqlites_own_names_the_limit_that_stops_it(recording):
    sql = "SELECT * FROM spans ORDER BY lower(name)"
    assert "ulimit -f" in lanescope("query", recording, sql, preexec_fn=limit_file_size, status=1).stderr


def test_a_profile_is_exported_with_no_temporary_folder(recording, tmp_path):
    lanescope("export", recording, "--format=cube", "-o", tmp_path / "with")
    without = {"TMPDIR": str(tmp_path / "missing")}
    lanescope("export", recording, "--format=cube", "-o", tmp_path / "without", env=without)
    assert (tmp_path / "without").read_bytes() == (tmp_path / "with").read_bytes()


def test_an_operator_and_its_kernel_of_the_same_name_are_reported_apart(tmp_path):
    profile = (
        kineto.Trace().span("cpu_op", "triton_fused_add", 0, 100).kernel(200, 230, name="triton_fused_add")
    )
    report = json.loads(lanescope("report", "--json", profile.write(tmp_path / "t.json").path).stdout)
    assert [(row["name"], row["total_ns"]) for row in report["kernels"]] == [("triton_fused_add", 30_000)]
    assert [(row["name"], row["total_ns"]) for row in report["functions"]] == [("triton_fused_add", 100_000)]
