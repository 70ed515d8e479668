"""Input far past each limit, under a cap on memory and time; and a user who may write almost nowhere."""

import csv
import gzip
import json
import resource
import shutil
import struct
import subprocess
import zlib

import pytest
from support.harness import LANESCOPE, PYTHON, TESTS, Run, environment
from support.lanes import sealed, varint
from support.tiers import needs

GIGABYTE = 1 << 30
EVENT = b'{"ph":"X","pid":1,"tid":1,"ts":1,"dur":1,"name":"f"}'


def capped(*arguments, status=0):
    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (256 << 20,) * 2)
        resource.setrlimit(resource.RLIMIT_CPU, (20,) * 2)

    done = subprocess.run([LANESCOPE, *arguments], preexec_fn=cap, capture_output=True, env=environment())
    assert done.returncode == status, done.stderr[-1000:]
    return (done.stdout + done.stderr).decode()


def bomb(path, head, filler):
    """A gzip file that is `head` and then a gigabyte of `filler`."""
    path.write_bytes(gzip.compress(head) + gzip.compress(filler * (1 << 20)) * (1024 // len(filler)))
    return path


@pytest.mark.parametrize(
    ("head", "filler", "limit"),
    [
        (b"[" + EVENT + b',{"args":', b"[", "limit of 128"),
        (b'{"traceEvents":[' + EVENT + b'],"other":', b'{"a":', "limit of 128"),
        (b"[" + EVENT + b',{"name":"', b"x", "limit of 16 MiB"),
        (b"[" + EVENT + b',{"args":{"list":[', b"1,", "limit of 16 MiB"),
        (b'{"rocprofiler-sdk-tool":[{"metadata":{"a":', b"[", "limit of 128"),
        (b'"Kind","Agent_Id","Queue_Id","Kernel_Name","Start_Timestamp","End_Timestamp"\n"', b"x", "16 MiB"),
        (b"\x0a\x02\x50\x01" * 9 + b"\x0a" + varint(GIGABYTE), b"\0", "limit of 16 MiB"),
    ],
    ids=["arrays", "objects", "name", "event", "rocprofv3", "csv", "perfetto"],
)
def test_what_is_too_deep_or_too_large_is_refused_at_once(tmp_path, head, filler, limit):
    assert limit in capped("report", bomb(tmp_path / "trace.gz", head, filler), status=1)


@pytest.mark.parametrize("field", ["identity", "block", "column"])
def test_a_length_in_a_lane_is_checked_before_it_is_believed(tmp_path, field):
    run = shutil.copytree(TESTS / "data/faults/garbage", tmp_path / "run")
    (lane,) = run.glob("*.lane")
    data = lane.read_bytes()
    column = varint(64 * GIGABYTE) + varint(1) + b"\0"
    length = len(column) if field == "column" else 2**32 - 1
    block = sealed(b"\xf5LSB" + struct.pack("<IIIQq", 0, length, zlib.crc32(column), 1, 1)) + column
    first = 64 + struct.unpack_from("<I", data, 12)[0]
    lane.write_bytes(
        data[:12] + b"\xff" * 4 + data[16:] if field == "identity" else data[:first] + block + data[first:]
    )
    assert json.loads(capped("report", "--json", run))["losses"]


def test_a_long_name_is_cut_and_counted(tmp_path):
    (tmp_path / "t.json").write_bytes(b"[" + EVENT.replace(b'"f"', b'"%b"' % (b"x" * (15 << 20))) + b"]")
    capped(
        "record", "-qo", tmp_path / "run", PYTHON, "-c", "import lanescope; lanescope.mark('x' * (50 << 20))"
    )
    for trace in ["t.json", "run"]:
        report = json.loads(capped("report", "--json", tmp_path / trace))
        assert max(len(it["name"]) for it in report["markers"] + report["functions"]) == 64 << 10
        assert [(loss["count"], "cut" in loss["reason"]) for loss in report["losses"]] == [(1, True)]


def test_endless_threads_names_and_depth_need_little_memory(tmp_path):
    count = 30_000
    events = [{"tid": 9 + n, "ts": n, "dur": 5, "name": f"thread {n}"} for n in range(count)]
    events += [{"tid": 1, "ts": n, "dur": 2 * (count - n), "name": f"deep {n}"} for n in range(count)]
    (tmp_path / "t.json").write_text(json.dumps([{"ph": "X", "pid": 1, **it} for it in events]))
    assert json.loads(capped("report", "--json", tmp_path / "t.json"))["spans"] == 2 * count
    capped("export", tmp_path / "t.json", "--format=perfetto", "-o", tmp_path / "out")
    capped("report", tmp_path / "t.json", "--html", tmp_path / "out")


def test_a_name_is_no_escape_sequence_and_no_formula(tmp_path):
    (tmp_path / "t.json").write_bytes(b"[" + EVENT.replace(b'"f"', rb'"=1+1\u001b[2J\u009b\r"') + b"]")
    for verb, *rest in [["report"], ["why"], ["last"], ["query", "SELECT name FROM spans"]]:
        assert not set(capped(verb, tmp_path / "t.json", *rest)) & set("\x1b\x9b\r")
    capped("export", tmp_path / "t.json", "--format=csv", "-o", tmp_path / "out")
    assert next(csv.DictReader((tmp_path / "out/spans.csv").open()))["name"].startswith("'=1+1")


def test_every_verb_works_with_no_privileges_and_a_home_that_is_read_only(tmp_path):
    needs("user namespaces")
    home, scratch = tmp_path / "home", tmp_path / "scratch"
    home.mkdir(0o555), scratch.mkdir()
    script = f"""set -e; lanescope() {{ {LANESCOPE} "$@"; }}
        [ $(id -u) != 0 ]; touch ~/x 2>/dev/null && exit 9
        lanescope doctor; lanescope devices; lanescope demo; lanescope compat compat
        lanescope record -o run --sample --io {PYTHON} -c 'sum(range(9_000_000))'
        chmod -R a-w run
        for verb in report why last; do lanescope $verb run; done
        lanescope diff run run; lanescope query run 'SELECT count(*) FROM spans a JOIN samples USING (tid)'
        lanescope export run --format=perfetto -o trace; lanescope report run --html report.html
        mkfifo said; {LANESCOPE} view --no-open run 2>said & grep -m1 ssh said; kill $!"""
    env = {name: value for name, value in environment().items() if not name.startswith("XDG_")}
    done = subprocess.run(
        ["unshare", "--map-user=1000", "--map-group=1000", "sh", "-c", script],
        cwd=scratch,
        env={**env, "HOME": str(home), "TMPDIR": str(scratch)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0 and "lanescope: warning" not in done.stderr, done.stderr
    assert Run(scratch / "run").report()["samples"] > 20 and list(home.iterdir()) == []
    assert {it.stat().st_mode & 0o777 for it in scratch.glob("lanescope-cache-1000/**")} == {0o700, 0o600}
