"""Spans' ids and parents, and the recipes in docs/sql.md. crates/sql compares SQL with plain tables."""

import os
import pty
import re
import signal
import subprocess

import duckdb
import pyarrow.ipc
import pytest
from support.harness import LANESCOPE, ROOT, TESTS, Run, environment, lanescope

RUN = Run(TESTS / "data/faults/item_in_loop")
RECIPES = re.findall(r"```sql\n(.*?)```", (ROOT / "docs/sql.md").read_text(), re.DOTALL)


@pytest.fixture(scope="module")
def peer(tmp_path_factory):
    """DuckDB, over the run's Parquet."""
    folder = tmp_path_factory.mktemp("tables")
    lanescope("export", RUN.path, "--format", "parquet", "-o", folder)
    connection = duckdb.connect()
    for table in ("spans", "device_ops"):
        connection.read_parquet(f"{folder}/{table}.parquet").create_view(table)
    return connection


@pytest.mark.parametrize("sql", RECIPES, ids=range(len(RECIPES)))
def test_a_recipe_gives_what_duckdb_does(peer, sql):
    """Rows that tie at the limit could be any, so the whole result is compared."""
    whole = re.sub(r"LIMIT 10\s*$", "", sql)
    assert sorted(RUN.rows(whole), key=repr) == sorted(peer.execute(whole).fetchall(), key=repr) != []


def test_a_parent_is_the_innermost_enclosing_span():
    count, distinct = RUN.rows("SELECT count(*), count(DISTINCT id) FROM spans")[0]
    innermost = """SELECT p.id FROM spans p WHERE p.process = c.process AND p.tid = c.tid
        AND p.start_ns <= c.start_ns AND p.end_ns >= c.end_ns AND p.depth < c.depth
        AND (p.kind = 'marker') = (c.kind = 'marker') AND NOT p.detached AND NOT c.detached
        ORDER BY p.depth DESC LIMIT 1"""
    assert RUN.value(f"SELECT sum(parent IS ({innermost})) FROM spans c") == count == distinct
    assert RUN.value("SELECT count(parent) FROM spans") > count / 2


@pytest.mark.parametrize("format", ["parquet", "csv"])
def test_a_window_keeps_the_ids_of_the_whole_trace(tmp_path, format):
    origin = RUN.value("SELECT min(start_ns) FROM processes")
    start, end = RUN.column("SELECT end_ns FROM spans ORDER BY id LIMIT 101 OFFSET 20000")[::100]
    window = ["--from", f"{start - origin}ns", "--to", f"{end - origin}ns"]
    lanescope("export", RUN.path, "--format", format, "-o", tmp_path, *window)
    expected = RUN.rows(
        f"SELECT id, parent, start_ns FROM spans WHERE start_ns <= {end} AND end_ns >= {start} ORDER BY id"
    )
    assert duckdb.sql(f"SELECT id, parent, start_ns FROM '{tmp_path}/spans.{format}'").fetchall() == expected
    assert Run(tmp_path).value("SELECT count(*) FROM spans") == len(expected) > 100


def test_a_result_as_arrow():
    sql = "SELECT name, avg(self_ns) AS ns FROM spans GROUP BY name"
    stream = subprocess.check_output([LANESCOPE, "query", RUN.path, sql, "--format", "arrow"])
    assert pyarrow.ipc.open_stream(stream).read_all().to_pylist() == RUN.objects(sql)


def test_a_long_query_shows_progress_on_a_terminal_and_stops_at_ctrl_c():
    endless = "WITH RECURSIVE n AS (SELECT 1 UNION ALL SELECT 1 FROM n) SELECT count(*) FROM n"
    screen, terminal = pty.openpty()
    command = [LANESCOPE, "query", RUN.path, endless]
    with subprocess.Popen(command, stderr=terminal, env=environment(TERM="xterm")) as query:
        try:
            shown = b""
            while b"1s" not in shown:
                shown += os.read(screen, 1000)
        finally:
            query.send_signal(signal.SIGINT)
    assert query.returncode == -signal.SIGINT
    os.close(screen)
    os.close(terminal)
