"""Builds the events of Chrome's trace JSON. Times are in microseconds."""

import json

from .harness import Run


def span(name, start, duration, pid=7, tid=7, cat=None, **args):
    event = dict(ph="X", name=name, pid=pid, tid=tid, ts=start, dur=duration)
    return event | ({"cat": cat} if cat else {}) | ({"args": args} if args else {})


def call(name, start, correlation, duration=10, tid=7):
    return span(name, start, duration, tid=tid, cat="cuda_runtime", correlation=correlation)


def kernel(start, duration, correlation):
    return span("work", start, duration, 0, 3, "kernel", device=0, stream=3, correlation=correlation)


def process_name(pid, name):
    return dict(ph="M", name="process_name", pid=pid, args={"name": name})


def thread_name(pid, tid, name):
    return dict(ph="M", name="thread_name", pid=pid, tid=tid, args={"name": name})


def write(path, events, **header):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({**header, "traceEvents": events}))
    return Run(path)


def device_totals(run):
    """For each device: its ops, the time from the first to the last, and the idle part of that."""
    return [(it["ops"], it["span_ns"], it["span_ns"] - it["busy_ns"]) for it in run.report()["devices"]]


def loss_counts(run):
    return run.rows("SELECT code, count FROM losses ORDER BY 1, 2")
