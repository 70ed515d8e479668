"""Reading through the store, beside DuckDB and pyarrow on our own Parquet.

Times are CPU seconds of all threads, with a warm cache unless a line says otherwise. Answers are
checked against the peer's. `--scale` changes the inputs' sizes, and `--older` adds another build.
"""

from __future__ import annotations

import json
import math
import os
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Union
from unittest import mock

import harness
import imports
import ze_calls
from harness import LANESCOPE, PROGRAMS, Contender, Result, Round, column, interleave, ratios, run_once, show

SPANS, SPANS_FOR_PYTHON, LAUNCHES, TRAINING_STEPS, PYTORCH_BYTES = 50e6, 5e6, 5e6, 50, 345e6
SPANS_PER_RENDERING, LAUNCHES_PER_TRY = 439_000, 20_000
# The older build is stopped after so many seconds, as some of its queries never end.
OLDER_LIMIT_S = 90
WITH_EMPTY_CACHE = ["sh", "-c", 'XDG_CACHE_HOME=$PWD exec "$@"', "sh"]

BY_NAME = "SELECT name, count(*), sum(self_ns) FROM spans GROUP BY name"
JOIN = "SELECT count(*) FROM spans JOIN device_ops USING (process, correlation)"
BY_LAYER = """SELECT s.name, count(*) ops, sum(o.end_ns - o.start_ns) / 1e6 ms FROM spans s JOIN device_ops o
    ON o.process = s.process AND o.launch_tid = s.tid AND o.launch_ns BETWEEN s.start_ns AND s.end_ns
    WHERE s.name LIKE '%.forward' GROUP BY 1 ORDER BY 3 DESC"""
SLOWEST_STEP = """WITH t AS (SELECT start_ns a, lead(start_ns) OVER (ORDER BY start_ns) b FROM spans
        WHERE name = 'Trainer.training_step'),
    w AS (SELECT a, b FROM t ORDER BY b - a DESC LIMIT 1)
    SELECT name, depth, (end_ns - start_ns) / 1e6 ms FROM spans, w
    WHERE start_ns >= a AND end_ns <= b AND end_ns - start_ns > 2e8 ORDER BY start_ns"""

Command = Sequence[Union[str, Path]]


@dataclass
class Recording:
    """A run, with its tables as Parquet."""

    path: Path
    tables: Path
    spans: int
    device_ops: int

    def value(self, sql: str) -> Any:
        (row,) = json.loads(subprocess.check_output([LANESCOPE, "query", "--format=json", self.path, sql]))
        (value,) = row.values()
        return value


@dataclass
class Bench:
    python: str
    rounds: int
    folder: Path

    def record(self, name: str, program: Command) -> Recording:
        run, tables = self.folder / name, self.folder / f"{name}-tables"
        subprocess.run([LANESCOPE, "record", "-q", "-o", run, *program], check=True, capture_output=True)
        subprocess.run([LANESCOPE, "export", run, "--format=parquet", "-o", tables], check=True)
        report = json.loads(subprocess.check_output([LANESCOPE, "report", "--json", run]))
        print(f"{name}: {report['spans']:,} spans and {report['device_ops']:,} device ops")
        return Recording(run, tables, report["spans"], report["device_ops"])

    def record_calls(self, name: str, spans: float) -> Recording:
        return self.record(name, [self.python, PROGRAMS / "render.py", scaled(spans / SPANS_PER_RENDERING)])

    def measured(self, command: Command) -> Contender:
        return Contender([self.python, PROGRAMS / "measure.py", *command])

    def compare(
        self, label: str, target: str, command: Callable[[str], Command], **peers: Command
    ) -> list[Round]:
        """`command` gives the command line for a build of lanescope."""
        contenders = {"lanescope": command(LANESCOPE), **peers}
        rounds = interleave({name: self.measured(line) for name, line in contenders.items()}, self.rounds)
        print(f" {label}; the target is {target}")
        ours = column(rounds, "lanescope", "cpu_s")
        show("lanescope", ours, "s")
        show("lanescope, wall time", (ns / 1e9 for ns in column(rounds, "lanescope", "ns")), "s")
        show("lanescope, peak memory", column(rounds, "lanescope", "mb"), "MB")
        for peer in peers:
            theirs = column(rounds, peer, "query_cpu_s" if "query_cpu_s" in rounds[0][peer] else "cpu_s")
            show(peer, theirs, "s")
            show(f"lanescope / {peer}", ratios(ours, theirs))
            if not have_same_rows(rounds[0]["lanescope"], rounds[0][peer]):
                raise SystemExit(f"lanescope and {peer} disagree")
        return rounds

    def time_older(self, command: Callable[[str], Command]) -> None:
        """Runs the older build once. That is enough where it takes many times as long."""
        if harness.older:
            tolerant = [
                "sh",
                "-c",
                f'timeout {OLDER_LIMIT_S} "$@" >/dev/null; echo {{\\"status\\": $?}}',
                "sh",
            ]
            result = run_once("the older build", self.measured([*tolerant, *command(harness.older)]))
            outcome = {0: "once", 124: "stopped unfinished"}.get(result["status"], "failed")
            show(f"the older build, {outcome}", [result["cpu_s"]], "s")

    def verb(self, label: str, target: str, *arguments: str | Path, **peers: Command) -> list[Round]:
        rounds = self.compare(label, target, lambda build: [build, *arguments], **peers)
        self.time_older(lambda build: [build, *arguments])
        return rounds

    def query(self, label: str, target: str, recording: Recording, sql: str) -> list[Round]:
        duckdb: Command = [self.python, PROGRAMS / "peer_sql.py", recording.tables, sql]
        return self.verb(label, target, "query", "--format=json", recording.path, sql, DuckDB=duckdb)


def scaled(count: float) -> str:
    return str(math.ceil(count * harness.scale))


def have_same_rows(ours: Result, theirs: Result) -> bool:
    return sorted(map(repr, ours.get("rows", []))) == sorted(map(repr, theirs.get("rows", [])))


@contextmanager
def bench(python: str, rounds: int) -> Iterator[Bench]:
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, XDG_CACHE_HOME=folder):
        yield Bench(python, rounds, Path(folder))


def cold_start(bench: Bench, recording: Recording) -> None:
    """Times what needs no cache, and the building of one."""

    def report(build: str) -> Command:
        return [*WITH_EMPTY_CACHE, build, "report", "--json", recording.path]

    older = {"the older build": report(harness.older)} if harness.older else {}
    bench.compare("The first `report` of a run", "no slower than before", report, **older)

    def build_cache(build: str) -> Command:
        return [*WITH_EMPTY_CACHE, build, "query", recording.path, "SELECT count(*) FROM spans"]

    target = "3 times `report`, and 4 bytes a span"
    rounds = bench.compare("Building the cache", target, build_cache, report=report(LANESCOPE))
    sizes = [each["lanescope"]["disk_bytes"] for each in rounds]
    show("the cache, a span or op", (size / (recording.spans + recording.device_ops) for size in sizes), "B")


def calls(python: str, rounds: int) -> None:
    with bench(python, rounds) as on:
        run = on.record_calls("docutils", SPANS)
        on.query("A small table", "50 ms", run, "SELECT * FROM threads")
        middle = run.value("SELECT min(id) FROM spans") + run.spans // 2
        on.query("A look-up by id", "50 ms", run, f"SELECT name, parent FROM spans WHERE id = {middle}")
        start_ns = run.value(f"SELECT end_ns FROM spans WHERE id = {middle}")
        window = (
            f"SELECT name, start_ns FROM spans WHERE start_ns <= {start_ns + 10**6} AND end_ns >= {start_ns}"
        )
        on.query("A window of 1 ms", "50 ms", run, window)
        offset_ns = start_ns - run.value("SELECT min(start_ns) FROM processes")
        for format in ("perfetto", "parquet"):
            options = [f"--format={format}", f"--from={offset_ns}ns", f"--to={offset_ns + 10**6}ns"]
            on.verb(f"A window of 1 ms, exported as {format}", "50 ms", "export", run.path, *options, "-oout")
        part = [f"--from={offset_ns}ns", f"--to={offset_ns + 10**6}ns"]
        on.verb("A window of 1 ms, as a report", "50 ms", "report", run.path, *part)
        on.query("GROUP BY name", "5 times DuckDB", run, BY_NAME)
        on.query("Spans joined to no ops", "in proportion to the smaller side", run, JOIN)
        exports = on.verb("Parquet export", "7 s", "export", run.path, "--format=parquet", "-oout")
        show("a span", (size / run.spans for size in column(exports, "lanescope", "disk_bytes")), "B")
        cold_start(on, run)


def launches(python: str, rounds: int) -> None:
    with bench(python, rounds) as on:
        with ze_calls.program() as loop:
            run = on.record("launches", [loop, scaled(LAUNCHES / LAUNCHES_PER_TRY), "launch"])
        correlation = run.value("SELECT max(correlation) / 2 FROM device_ops")
        for table in ("spans", "device_ops"):
            sql = f"SELECT name, start_ns FROM {table} WHERE correlation = {correlation}"
            on.query(f"A look-up in {table} by correlation", "50 ms", run, sql)
        joins = on.query("Spans joined to as many ops", "in proportion to the smaller side", run, JOIN)
        show("an op", (1e9 * cpu_s / run.device_ops for cpu_s in column(joins, "lanescope", "cpu_s")), "ns")
        reports = on.verb("`report`", "20 million events a second on two cores", "report", "--json", run.path)
        events = run.spans + run.device_ops
        show(
            "events a second of wall time",
            (1e3 * events / ns for ns in column(reports, "lanescope", "ns")),
            "M",
        )
        cold_start(on, run)


def training(python: str, rounds: int) -> None:
    with bench(python, rounds) as on:
        with ze_calls.program():
            run = on.record("training", [python, PROGRAMS / "layers.py", scaled(TRAINING_STEPS)])
        on.query("Spans joined to few ops", "in proportion to the smaller side", run, JOIN)
        on.query("Device time by layer", "1 s", run, BY_LAYER)
        on.query("The long calls in the slowest step", "2 s", run, SLOWEST_STEP)
        on.verb("`report --by step`", "twice `why`", "report", "--by=step", run.path)


def from_python(python: str, rounds: int) -> None:
    with bench(python, rounds) as on:
        run = on.record_calls("docutils", SPANS_FOR_PYTHON)
        check = f"assert table.num_rows == {run.spans}"
        ours = f"import sys, lanescope; table = lanescope.open(sys.argv[1]).spans; {check}"
        theirs = f"import sys, pyarrow.parquet as p; table = p.ParquetFile(sys.argv[1]).read(); {check}"
        package = PROGRAMS.parent.parent / "python"
        on.compare(
            "`lanescope.open(run).spans`",
            "no slower than pyarrow",
            lambda build: [
                "env",
                f"LANESCOPE={build}",
                f"PYTHONPATH={package}",
                python,
                "-c",
                ours,
                run.path,
            ],
            pyarrow=[python, "-c", theirs, run.tables / "spans.parquet"],
        )


def imported(python: str, rounds: int) -> None:
    with bench(python, rounds) as on:
        path = on.folder / "rank0.json"
        imports.write_trace(path, int(scaled(PYTORCH_BYTES)))
        print(f"A PyTorch trace of {path.stat().st_size / 1e6:.0f} MB")
        first = run_once("the first verb", on.measured([LANESCOPE, "report", "--json", path]))
        show("the first verb, once", [first["cpu_s"]], "s")
        for verb in ("report", "why"):
            on.verb(f"`{verb}` as a second verb", "0.5 s", verb, "--json", path)


BENCHMARKS = {
    "store-calls": calls,
    "store-launches": launches,
    "store-training": training,
    "store-python": from_python,
    "store-import": imported,
}
