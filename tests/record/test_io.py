"""`record --io`."""

import errno
import json
import os
import subprocess

import pytest
from support.harness import PYTHON, TESTS

PROGRAMS = TESTS / "record/programs"
OPS = "SELECT kind, bytes, position, errno FROM file_ops WHERE path = '{}' ORDER BY start_ns"


@pytest.fixture(scope="module", params=["-D_FORTIFY_SOURCE=2", "-no-pie", "-fno-plt"])
def work(request, record, build, tmp_path_factory):
    folder, program = tmp_path_factory.mktemp("io"), build(PROGRAMS / "io_work.c", request.param)
    plain = subprocess.run(program, cwd=folder, capture_output=True, text=True, check=True)
    run = record("--io", program, cwd=folder)
    assert (run.stdout, run.stderr, run.losses()) == (plain.stdout, "", [])
    return run, folder


def test_each_call_has_its_path_and_bytes(work):
    run, folder = work
    assert run.rows(OPS.format(folder / "data")) == [
        ("open", None, None, None),
        ("write", 10, None, None),
        ("seek", None, 6, None),
        ("read", 4, None, None),
        ("write", 2, 2**33, None),
        ("read", 3, 2, None),
        ("write", 3, None, None),
        ("sync", None, None, None),
        ("close", None, None, None),
    ]
    assert run.rows(OPS.format("missing")) == [("open", None, None, 2)]
    arguments = json.loads(run.value("SELECT args FROM spans WHERE name = 'pwrite'"))
    assert arguments == {"path": str(folder / "data"), "bytes": 2, "position": 2**33}
    assert (folder / "data").stat().st_mode & 0o777 == 0o640


def test_a_reused_descriptor_has_its_new_path(work):
    run, folder = work
    opened, closed = ("open", None, None, None), ("close", None, None, None)
    assert run.rows(OPS.format(folder / "by-stdio")) == [opened, ("write", 1, None, None), closed]
    assert run.rows(OPS.format(folder / "by-stdio-2")) == [opened, ("write", 2, None, None)]
    assert run.rows(OPS.format(folder / "kept")) == [("open", None, None, None), ("write", 5, None, None)]


def test_no_call_is_lost_among_signal_handlers(work):
    run, folder = work
    written = dict(run.rows("SELECT path, sum(bytes) FROM file_ops WHERE kind = 'write' GROUP BY path"))
    assert (written["/dev/null"], written[str(folder / "alarms")]) == (
        50000,
        (folder / "alarms").stat().st_size,
    )
    assert run.column("SELECT name FROM spans WHERE unfinished") == ["read"]


def test_python_and_the_libraries_that_it_loads(record, tmp_path):
    program = (
        "import sqlite3\nsqlite3.connect('db').execute('CREATE TABLE t(x)')\nopen('text', 'w').write('abc')"
    )
    run = record("--io", PYTHON, "-c", program, cwd=tmp_path)
    writes = "SELECT sum(args ->> 'bytes'), line FROM spans WHERE name LIKE '%write%'"
    writes += f" AND args ->> 'path' = '{tmp_path}/"
    assert run.rows(writes + "db'") == [((tmp_path / "db").stat().st_size, 2)]
    assert run.rows(writes + "text'") == [(3, 3)]
    assert record(PYTHON, "-c", "print(1)").value("SELECT count(*) FROM file_ops") == 0


def bytes_by_name(run, kind, folder):
    sums = run.rows(f"SELECT path, sum(bytes) FROM file_ops WHERE kind = '{kind}' AND bytes GROUP BY path")
    return {"stdout" if "pipe:" in path else os.path.relpath(path, folder): count for path, count in sums}


def sizes_by_name(run, folder):
    return {"stdout": len(run.stdout)} | {path.name: path.stat().st_size for path in folder.iterdir()}


@pytest.mark.parametrize("flag", ["-D_FORTIFY_SOURCE=2", "-no-pie"])
def test_stdio_counts_each_byte_once(record, build, tmp_path_factory, flag):
    program, folder = build(PROGRAMS / "stdio_work.c", flag), tmp_path_factory.mktemp("traced")
    plain = subprocess.check_output(program, cwd=tmp_path_factory.mktemp("plain"), text=True)
    run = record("--io", "--sample", program, cwd=folder)
    assert (run.stdout, run.losses()) == (plain, [])
    assert (folder / "left open").read_text() == "from a handler\nfrom a destructor\n"
    sizes = sizes_by_name(run, folder)
    assert bytes_by_name(run, "write", folder) == sizes
    read = {name: sizes[name] for name in ["fwrite", "small", "wide", "reopened"]}
    assert bytes_by_name(run, "read", folder) == read
    calls = {call["name"]: call["count"] for call in run.report()["api_calls"]}
    assert calls["copy_file_range"] == 1
    failures = "SELECT path, kind, errno FROM file_ops WHERE errno ORDER BY start_ns"
    assert run.rows(failures) == [("/dev/full", "write", errno.ENOSPC), ("missing", "open", errno.ENOENT)]


@pytest.mark.parametrize(("source", "compiler"), [("streams.cpp", "c++"), ("streams.f90", "gfortran")])
def test_the_streams_of_other_languages(record, build, tmp_path, source, compiler):
    run = record("--io", build(PROGRAMS / source, compiler=compiler), cwd=tmp_path)
    assert bytes_by_name(run, "write", tmp_path) == sizes_by_name(run, tmp_path)


def test_python_does_not_warn_of_our_threads_after_a_library_is_unloaded(record):
    reload = (
        "import ctypes, _ctypes, os; _ctypes.dlclose(ctypes.CDLL('libanl.so.1')._handle); import sqlite3\n"
    )
    assert record("--io", PYTHON, "-c", reload + "os.fork() and os.wait()").stderr == ""
