"""Runs lanescope's tasks on a Dask cluster: driver.py ADDRESS PROGRAM.

Tasks come on stdin and results go to stdout, in the same order, each after its length in eight bytes.
A worker runs nothing but `subprocess.run`, so it needs the program and no package of ours. Dask redoes the
tasks of one that dies.
"""

from __future__ import annotations

import logging
import subprocess
import sys
import time
from collections.abc import Iterator
from typing import Any

CONNECT_SECONDS = 5
# How long the cluster may be without any worker. A batch system can take a while to grant them.
WORKERLESS_SECONDS = 120
SILENT_SECONDS = 30
NO_DASK = 3


def read_tasks() -> Iterator[bytes]:
    while length := sys.stdin.buffer.read(8):
        yield sys.stdin.buffer.read(int.from_bytes(length, "little"))


def wait_for(client: Any, future: Any) -> subprocess.CompletedProcess[bytes]:
    deadline = time.monotonic() + WORKERLESS_SECONDS
    while True:
        try:
            done: subprocess.CompletedProcess[bytes] = future.result(timeout=1)
            return done
        except Exception as cause:
            # Before Python 3.11, asyncio has a class of its own by this name.
            if type(cause).__name__ != "TimeoutError":
                raise
        if client.sync(client.scheduler.ncores, callback_timeout=SILENT_SECONDS):
            deadline = time.monotonic() + WORKERLESS_SECONDS
        elif time.monotonic() > deadline:
            sys.exit(f"the scheduler has had no worker for {WORKERLESS_SECONDS} s\n  fix: start some")


def main(address: str, program: str) -> None:
    try:
        from distributed import Client
    except ImportError:
        sys.exit(NO_DASK)
    logging.getLogger("distributed").setLevel(logging.CRITICAL)
    tasks = list(read_tasks())
    try:
        client = Client(address, timeout=CONNECT_SECONDS, name="lanescope")
    except Exception as cause:
        sys.exit(
            f"cannot reach the scheduler at {address}: {cause}\n"
            "  fix: give the address that `dask scheduler` printed, as in tcp://node1:8786"
        )
    command = ["sh", "-c", '[ -x "$0" ] && exec "$0" work; exec lanescope work', program]

    def submit(task: bytes) -> Any:
        return client.submit(subprocess.run, command, input=task, capture_output=True, pure=False)

    with client:
        futures = [submit(task) for task in tasks]
        for task, future in zip(tasks, futures):
            try:
                done = wait_for(client, future)
                # The task's process may be killed while its worker lives.
                if done.returncode < 0:
                    done = wait_for(client, submit(task))
            except Exception as cause:
                sys.exit(f"the cluster failed: {cause!r}\n  fix: see the logs of its scheduler and workers")
            if done.returncode != 0:
                said = done.stderr.decode(errors="replace").strip().removeprefix("error: ")
                sys.exit(
                    f"a worker failed with status {done.returncode}: {said}\n"
                    f"  fix: workers need the run's folder, and this lanescope at {program} or on its PATH"
                )
            sys.stdout.buffer.write(len(done.stdout).to_bytes(8, "little") + done.stdout)
            future.release()


if __name__ == "__main__":
    main(*sys.argv[1:])
