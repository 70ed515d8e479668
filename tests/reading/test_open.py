"""`lanescope.open`, with real pyarrow, pandas, polars and DuckDB."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
import warnings
from pathlib import Path

import duckdb
import numpy
import polars
import pyarrow
import pyarrow.parquet
import pytest
from support.harness import LANESCOPE, ROOT, TESTS, Run, environment, interpreter
from support.harness import lanescope as command

RUN = TESTS / "data/runs/v1-queues"
EPOCH_NS = 1_751_410_836_000_000_001
NUMBERS = "WITH RECURSIVE numbers(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers LIMIT 300000)"

pytestmark = pytest.mark.filterwarnings("ignore:the trace has losses")


@pytest.fixture
def lanescope(monkeypatch):
    monkeypatch.setenv("LANESCOPE", LANESCOPE)
    monkeypatch.syspath_prepend(ROOT / "python")
    import lanescope

    return lanescope


@pytest.fixture
def trace(lanescope):
    return lanescope.open(RUN)


def write_chrome(path, closed=True):
    on_device = {"ph": "X", "cat": "kernel", "name": "k", "ts": 2, "dur": 1}
    events = [
        {"ph": "X", "cat": "api", "name": "launch", "ts": 0, "dur": 1, "args": {"correlation": 1}},
        *({**on_device, "args": {"device": 0, "correlation": number}} for number in (1, 2)),
    ]
    text = json.dumps({"baseTimeNanoseconds": EPOCH_NS, "traceEvents": events})
    path.write_text(text if closed else text[:-10])
    return path


def test_tables_have_the_rows_of_sql_and_the_types_of_the_export(trace, tmp_path):
    command("export", RUN, "--format", "parquet", "-o", tmp_path)
    assert sorted(trace.tables) == sorted(path.stem for path in tmp_path.iterdir())
    for name in trace.tables:
        table = getattr(trace, name)
        assert table == trace[name] == trace.table(name)
        assert table.to_pylist() == Run(RUN).objects(f"SELECT * FROM {name}")
        assert table.schema == pyarrow.parquet.read_schema(tmp_path / f"{name}.parquet")
    assert trace.samples.num_rows == 0


def test_times_stay_exact_in_pandas_and_polars(lanescope, tmp_path):
    trace = lanescope.open(write_chrome(tmp_path / "t.json"))
    for frame in (trace.device_ops.to_pandas(), trace.stream("SELECT * FROM device_ops").read_pandas()):
        assert frame.launch_ns.dropna().tolist() == [EPOCH_NS]
        assert frame.start_ns.tolist() == [EPOCH_NS + 2000] * 2
        assert frame.name.tolist() == ["k", "k"]
    frame = polars.from_arrow(trace.device_ops)
    assert frame["launch_ns"].to_list() == [EPOCH_NS, None]
    assert (frame.schema["file"], frame.schema["bytes"]) == (polars.String, polars.Int64)
    assert polars.DataFrame(trace.stream("SELECT * FROM device_ops")).equals(frame)


@pytest.mark.parametrize(
    ("sql", "types"),
    {
        "SELECT name AS a, value AS b, time_ns FROM counters WHERE 0; -- none": "string double int64",
        "SELECT stack, sqrt(tid), CAST(avg(tid) AS REAL), count(*) FROM samples": "string int64 double int64",
        "WITH s AS (SELECT file FROM spans WHERE 0) SELECT file, NULL FROM s": "string int64",
        "VALUES (1, 1, 1), (2, 0.5, 'a')": "int64 double string",
        "PRAGMA table_info(pauses)": "int64 string string int64 int64 int64",
    }.items(),
)
def test_a_querys_types(trace, sql, types):
    assert list(map(str, trace.query(sql).schema.types)) == types.split()


def test_odd_names_and_mixed_values(trace):
    table = trace.sql("-- first\nSELECT 1 AS a, 0.5 AS a, 2.5 AS 'é; _ns' UNION ALL SELECT 2, 'x', 3")
    assert table.to_pydict() == {"a": [1, 2], "a:1": ["0.5", "x"], "é; _ns": [2.5, 3.0]}


def test_a_stream_whose_last_row_decides_a_type(trace):
    reader = trace.stream(f"{NUMBERS} SELECT n, iif(n = 300000, 'last', NULL) AS note FROM numbers", 1000)
    assert reader.schema.types == [pyarrow.int64(), pyarrow.string()]
    batches = list(reader)
    assert {batch.num_rows for batch in batches} == {1000}
    assert pyarrow.Table.from_batches(batches)["n"].to_pylist() == list(range(1, 300_001))
    assert batches[-1]["note"][-1].as_py() == "last"


@pytest.mark.parametrize(
    ("filters", "where"),
    [
        ([], "1"),
        ([("name", "like", "ZE%"), ("depth", "<", 0.5)], "name LIKE 'ZE%' AND depth < 0.5"),
        ([("correlation", "in", numpy.arange(20))], "correlation < 20"),
        ([("correlation", "not in", {1, 2, 3})], "correlation NOT IN (1, 2, 3)"),
        (
            [("correlation", "==", None), ("unfinished", "==", False)],
            "correlation IS NULL AND NOT unfinished",
        ),
        ([("name", "!=", "zeInit"), ("id", ">=", numpy.int64(7))], "name != 'zeInit' AND id >= 7"),
    ],
)
def test_a_scan_has_the_rows_of_sql(trace, filters, where):
    scan = trace.scan("spans", ["id", "name", "correlation"], filters, batch_size=5)
    expected = Run(RUN).objects(f"SELECT id, name, correlation FROM spans WHERE {where} ORDER BY id")
    assert scan.to_table().to_pylist() == expected != []
    assert scan.schema.names == ["id", "name", "correlation"]
    assert max(batch.num_rows for batch in scan) <= 5


def test_a_scan_keeps_the_values_that_its_filters_had(trace):
    expected = Run(RUN).objects("SELECT id FROM spans WHERE depth IN (0, 1) ORDER BY id")
    depths = [0, 1]
    scans = [trace.scan("spans", ["id"], [("depth", "in", values)]) for values in (depths, iter(depths))]
    depths.clear()
    assert [scan.to_table().to_pylist() for scan in scans] == [expected, expected] != [[], []]


def test_duckdb_and_polars_read_one_scan_many_times(trace):
    ops = trace.scan("device_ops")
    sql = "SELECT name, count(*), max(end_ns) FROM {} GROUP BY name ORDER BY name"
    for _ in range(2):
        assert duckdb.sql(sql.format("ops")).fetchall() == Run(RUN).rows(sql.format("device_ops"))
        assert polars.DataFrame(ops).equals(polars.from_arrow(trace.device_ops))
    nothing = trace.scan("device_ops", filters=[("process", "==", -1)]).to_table()
    assert (nothing.num_rows, nothing.schema) == (0, ops.schema)


@pytest.mark.parametrize(
    ("choices", "message"),
    [
        ({"columns": ["nme"]}, "no such column: nme\n  fix: spans has"),
        ({"filters": [("name", "~", "a")]}, "cannot filter by name ~"),
        ({"filters": [("depth", "==", "1")]}, "with a number"),
        ({"filters": ["depth == 1"]}, "filters as a list like"),
        ({"batch_size": 0}, "batch size of 1 or more"),
    ],
)
def test_a_wrong_scan_fails_at_once(lanescope, trace, choices, message):
    with pytest.raises(lanescope.Error, match=message):
        trace.scan("spans", **choices)


def children_of(pid):
    return Path(f"/proc/{pid}/task/{pid}/children").read_text().split()


def test_a_reader_that_is_dropped_ends_the_command(trace):
    before = children_of(os.getpid())
    reader = trace.stream(f"{NUMBERS} SELECT n FROM numbers", 1000)
    assert len(children_of(os.getpid())) == len(before) + 1
    del reader
    assert children_of(os.getpid()) == before


def test_python_exits_while_duckdb_still_reads_ahead(lanescope):
    code = "import sys, duckdb, lanescope; rows = lanescope.open(sys.argv[1]).scan('spans', batch_size=1)"
    code += "; print(duckdb.sql('SELECT 7 FROM rows LIMIT 1').fetchall())"
    command = [sys.executable, "-c", code, TESTS / "data/faults/item_in_loop"]
    assert subprocess.check_output(command, env=environment(), timeout=60) == b"[(7,)]\n"


def test_a_command_that_dies_is_no_short_result(lanescope, trace):
    before = children_of(os.getpid())
    reader = trace.stream(f"{NUMBERS} SELECT n FROM numbers", 1000)
    (command,) = set(children_of(os.getpid())) - set(before)
    os.kill(int(command), signal.SIGKILL)
    with pytest.raises(lanescope.Error, match="ended by signal 9"):
        reader.read_all()


def test_an_interrupt_ends_an_endless_query(lanescope):
    endless = "WITH RECURSIVE n AS (SELECT 1 UNION ALL SELECT 1 FROM n) SELECT count(*) FROM n"
    code = "import sys, lanescope; t = lanescope.open(sys.argv[1]); t.threads; print(flush=True)"
    code += f"; t.query({endless!r})"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code, RUN], env=environment(), **pipes) as python:
        python.stdout.readline()
        # Python has then started the command, and waits for its output.
        while not children_of(python.pid) or "pipe" not in Path(f"/proc/{python.pid}/wchan").read_text():
            time.sleep(0.01)
        (command,) = children_of(python.pid)
        python.send_signal(signal.SIGINT)
        assert b"KeyboardInterrupt" in python.stderr.read()
    assert not Path(f"/proc/{command}").exists()


def test_the_report_and_the_causes(trace):
    assert (trace.report(), trace.why()) == (Run(RUN).report(), Run(RUN).why())


def test_errors_have_the_commands_message(lanescope, trace, tmp_path, monkeypatch):
    with pytest.raises(lanescope.Error, match="missing"):
        lanescope.open(tmp_path / "missing")
    with pytest.raises(lanescope.Error, match=r"is not a run.*\n  fix: "):
        lanescope.open(tmp_path)
    for read in (trace.query, trace.stream):
        with pytest.raises(
            lanescope.Error, match=r"^cannot run the query: no such column: nme\n  fix: spans has"
        ):
            read("SELECT nme FROM spans")
        with pytest.raises(lanescope.Error, match="overflow"):
            read(f"{NUMBERS} SELECT abs(-9223372036854475808 - n) FROM numbers")
    with pytest.raises(KeyError, match="the tables are processes, "):
        trace["span"]
    monkeypatch.setenv("LANESCOPE", str(tmp_path))
    with pytest.raises(lanescope.Error, match="LANESCOPE is"):
        lanescope.open(RUN)


def test_losses_warn_once_at_the_callers_line(lanescope, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        lanescope.open(write_chrome(tmp_path / "whole.json")).report()
        trace = lanescope.open(write_chrome(Path("-cut.json"), closed=False))
        monkeypatch.chdir("/")
        assert trace.losses.num_rows == len(trace.report()["losses"]) == 1
    (warning,) = caught
    assert (warning.category, warning.filename) == (lanescope.LossWarning, __file__)
    assert "cut short" in str(warning.message)


def run_python(python, code, **changes):
    env = {name: value for name, value in environment(**changes).items() if name != "LANESCOPE"}
    done = subprocess.run([python, "-c", code, RUN], env=env, capture_output=True, text=True)
    return done.stdout + done.stderr


def test_markers_do_not_load_the_reader():
    code = "import sys; old = set(sys.modules); from lanescope import *; print(*set(sys.modules) - old, open)"
    loaded = run_python(sys.executable, code).replace("__future__ ", "").split()
    assert sorted(loaded[:3]) == ["lanescope", "lanescope._find_agent", "lanescope._markers"]
    assert loaded[3] == "<built-in"


def test_the_oldest_python_without_pyarrow_and_where_the_command_is_found(tmp_path):
    subprocess.run([interpreter("3.9"), "-m", "venv", "--without-pip", tmp_path], check=True)
    code = "import lanescope, sys; t = lanescope.open(sys.argv[1]); print('spans' in t.report()); t.spans"
    python = tmp_path / "bin/python"
    assert "lanescope.Error: cannot find the lanescope command" in run_python(python, code, PATH="")
    assert run_python(python, code, PATH=os.path.dirname(LANESCOPE)).startswith("True")
    shutil.copy(LANESCOPE, tmp_path / "bin/lanescope")
    output = run_python(python, code, PATH="")
    assert output.startswith("True")
    assert output.endswith("fix: pip install 'lanescope[arrow]'\n")
