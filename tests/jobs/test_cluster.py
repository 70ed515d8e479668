"""A real Dask scheduler and two workers, on loopback."""

import contextlib
import json
import os
import signal
import subprocess
import time
from pathlib import Path

import duckdb
import pyarrow.parquet
import pytest
from support.harness import LANESCOPE, PYTHON, TESTS, Run, environment, lanescope, wait_until
from support.jobs import descendants, free_port
from support.lanes import move_to_host

PROGRAMS = TESTS / "jobs/programs"
WITH_DASK = {"LANESCOPE_PYTHON": PYTHON}
SPAWN = """
import os, subprocess, sys
for rank in range(6):
    os.environ.update(RANK=str(rank), WORLD_SIZE="7")
    subprocess.run([sys.executable, sys.argv[1], "1"])
"""


class Cluster:
    def __init__(self, folder):
        self.folder, self.address, self.workers = folder, f"tcp://127.0.0.1:{free_port()}", []
        local = ["--host=127.0.0.1", "--no-dashboard", "--dashboard-address=127.0.0.1:0"]
        self.scheduler = self.start("scheduler", *local, f"--port={self.address.rsplit(':')[-1]}")
        self.worker_options = [self.address, *local, "--nthreads=1", "--no-nanny"]

    def start(self, *arguments):
        command = [PYTHON, "-m", "dask", *arguments]
        return subprocess.Popen(
            command, cwd=self.folder, stderr=subprocess.DEVNULL, env=environment(TMPDIR=str(self.folder))
        )

    def fill(self):
        self.workers = [worker for worker in self.workers if worker.poll() is None]
        self.workers += [self.start("worker", *self.worker_options) for _ in range(2 - len(self.workers))]

    def run(self, *arguments, **options):
        return lanescope(*arguments, "--scheduler", self.address, env=WITH_DASK, **options)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    cluster = Cluster(tmp_path_factory.mktemp("dask"))
    cluster.fill()
    yield cluster
    for process in [*cluster.workers, cluster.scheduler]:
        process.kill()
        process.wait()


@pytest.fixture(scope="module")
def job(record):
    return record("--throttle", PYTHON, "-c", SPAWN, TESTS / "record/programs/tiny_calls.py")


def digest(folder):
    """Of each table's rows, in any order."""
    total = "SELECT count(*), sum(hash(t)) FROM read_parquet('{}/**/*.parquet') t"
    return {table.name: duckdb.sql(total.format(table)).fetchone() for table in Path(folder).iterdir()}


def test_parquet_is_partitioned_by_rank(job, tmp_path):
    for _ in range(2):
        lanescope("export", job.path, "--format=parquet", "-o", tmp_path / "out")
    counts = "SELECT rank, count(*) FROM {} GROUP BY 1 ORDER BY 1 NULLS FIRST"
    expected = job.rows(counts.format("spans JOIN processes USING (process)"))
    spans = tmp_path / "out/spans.parquet"
    assert len(expected) == 7 and (spans / "rank=5").is_dir()
    assert duckdb.sql(counts.format(f"read_parquet('{spans}')")).fetchall() == expected
    for table in (tmp_path / "out").iterdir():
        assert pyarrow.parquet.read_table(table).num_rows == job.value(f"SELECT count(*) FROM {table.stem}")
    (spans / "rank=5/process-notes.parquet").touch()
    refused = lanescope("export", job.path, "--format=parquet", "-o", tmp_path / "out", status=1)
    assert "not part of an earlier export" in refused.stderr


def test_the_results_equal_the_local_ones(cluster, job, tmp_path):
    for path in [job.path, TESTS / "data/runs/v1", TESTS / "data/runs/v1-metrics"]:
        assert json.loads(cluster.run("report", "--json", path).stdout) == Run(path).report()
    window = ["--format=parquet", "--from=50ms", "-o"]
    local = lanescope("export", job.path, *window, tmp_path / "local")
    assert cluster.run("export", job.path, *window, tmp_path / "remote").stderr == local.stderr
    assert digest(tmp_path / "remote") == digest(tmp_path / "local")


def test_the_workers_find_the_ties_between_clocks(cluster, record, mpi):
    run = record("--mpi", *mpi.run(2), mpi.build(PROGRAMS / "mpi_rounds.c"), 10, env=mpi.env)
    for lane in run.path.glob("*.lane"):
        move_to_host(lane, {1: ("node1", 2_000_000_000, 0)})
    remote = json.loads(cluster.run("report", "--json", run.path).stdout)
    (run.path / "run.clocks").unlink()
    assert remote == run.report() and remote["clocks"][1]["ties"] == 30


@pytest.mark.parametrize("victim", ["worker", "task"])
def test_the_share_of_one_that_is_killed_is_redone(cluster, job, tmp_path, victim):
    cluster.fill()
    command = [
        LANESCOPE,
        "export",
        job.path,
        "--format=parquet",
        "--scheduler",
        cluster.address,
        "-o",
        tmp_path / "remote",
    ]
    with subprocess.Popen(command, env=environment(**WITH_DASK)) as export:

        def kill_one_that_is_busy():
            for worker in cluster.workers:
                # A task may end between the look and the signal.
                with contextlib.suppress(ProcessLookupError):
                    if len(pids := descendants(worker.pid)) > 1:
                        os.kill(pids[victim == "task"], signal.SIGKILL)
                        return True

        wait_until(lambda: list(tmp_path.glob(".*/spans.parquet/*")) and kill_one_that_is_busy())
    assert export.returncode == 0
    lanescope("export", job.path, "--format=parquet", "-o", tmp_path / "local")
    assert digest(tmp_path / "remote") == digest(tmp_path / "local")


def test_a_module_in_the_working_folder_is_not_taken_for_dask(cluster, job, tmp_path):
    (tmp_path / "distributed.py").write_text("raise SystemExit(9)")
    cluster.fill()
    assert "Ranks:     0-5" in cluster.run("report", job.path, cwd=tmp_path).stdout


def test_what_cannot_work_says_why(job, tmp_path):
    nobody = ["--scheduler", f"tcp://127.0.0.1:{free_port()}"]
    started = time.monotonic()
    said = lanescope(
        "export", job.path, "--format=parquet", "-o", tmp_path / "out", *nobody, env=WITH_DASK, status=1
    ).stderr
    assert (
        said.startswith("error: cannot reach the scheduler at tcp://127.0.0.1:")
        and time.monotonic() - started < 60
    )
    assert list(tmp_path.iterdir()) == []
    bare = {"LANESCOPE_PYTHON": str(TESTS.parent / ".tools/python/3.9/bin/python")}
    assert (
        "pip install 'lanescope[dask]'" in lanescope("report", job.path, *nobody, env=bare, status=1).stderr
    )
    assert "is not a run" in lanescope("report", TESTS / "data/gloo", *nobody, status=1).stderr
    assert (
        "only parquet"
        in lanescope("export", job.path, "--format=csv", "-o", tmp_path, *nobody, status=2).stderr
    )
