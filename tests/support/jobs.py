"""Starts and ends jobs of several ranks, all on loopback."""

import contextlib
import os
import signal
import socket

from .harness import ROOT, eventually, wait_until

TORCH_PYTHON = ROOT / ".tools/torch/bin/python"
ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def torchrun(ranks, python=TORCH_PYTHON):
    address = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    return [python, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *address]


def descendants(pid):
    children = []
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            with open(f"/proc/{pid}/task/{thread}/children") as listing:
                children += map(int, listing.read().split())
    return [pid, *(it for child in children for it in descendants(child))]


def has_ended(pid):
    with contextlib.suppress(FileNotFoundError, ProcessLookupError), open(f"/proc/{pid}/status") as status:
        return {"State:\tZ (zombie)\n", "Threads:\t1\n"} <= set(status)
    return True


def kill_job(job):
    """As a batch system does. Launchers give their ranks process groups of their own."""
    pids = descendants(job.process.pid)
    for number in [signal.SIGSTOP, signal.SIGKILL]:
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)
    job.process.wait()
    wait_until(lambda: all(map(has_ended, pids)))


def check_hang(job, check):
    """Waits until the live run passes `check`, then kills the job. The run must still pass."""
    try:
        eventually(lambda: check(job.run))
    finally:
        kill_job(job)
    check(job.run)
