"""Reading a PyTorch profiler trace, beside HolisticTraceAnalysis."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from harness import (
    AS_FIRST_READER,
    LANESCOPE,
    PROGRAMS,
    Contender,
    Result,
    column,
    has_module,
    interleave,
    ratios,
    show,
)

LAUNCHES_PER_STEP, PERIOD_US, KERNEL_US = 1000, 20, 5
HTA = (
    "import sys; from hta.trace_analysis import TraceAnalysis;"
    "print(TraceAnalysis(trace_dir=sys.argv[1]).get_temporal_breakdown(visualize=False).to_json())"
)


def step_events(step: int) -> Iterator[dict[str, Any]]:
    def event(category: str, name: str, start: int, duration: int, **args: object) -> dict[str, Any]:
        track = {"pid": 0, "tid": 7} if category == "kernel" else {"pid": 100, "tid": 100}
        return {"ph": "X", "cat": category, "name": name, **track, "ts": start, "dur": duration, "args": args}

    first = step * LAUNCHES_PER_STEP + 1
    yield event("user_annotation", f"ProfilerStep#{step}", first * PERIOD_US, LAUNCHES_PER_STEP * PERIOD_US)
    for index in range(first, first + LAUNCHES_PER_STEP):
        start, kind, ids = index * PERIOD_US, index % 50, {"External id": index, "correlation": index}
        yield event("python_function", f"model.py({kind}): forward", start + 1, 18)
        yield event("cpu_op", f"aten::op{kind}", start + 2, 16, **{"Input Dims": [[64, 1024], [1024, 1024]]})
        yield event("cuda_runtime", "cudaLaunchKernel", start + 4, 6, **ids)
        name = f"void at::native::elementwise_kernel<128, 4, at::native::Functor{kind}<float>>(int, char**)"
        yield event("kernel", name, start + 11, KERNEL_US, device=0, stream=7, grid=[64, 1, 1], **ids)


def write_trace(path: Path, size: int) -> int:
    """Returns the number of kernels."""
    steps = 0
    with path.open("w") as file:
        file.write('{"distributedInfo": {"rank": 0}, "traceEvents": [\n')
        while file.tell() < size:
            file.write((",\n" if steps else "") + ",\n".join(map(json.dumps, step_events(steps))))
            steps += 1
        file.write("\n]}")
    return steps * LAUNCHES_PER_STEP


def read_trace(python: str, count: int, megabytes: int, with_peer: bool) -> None:
    print(f"From a trace of {megabytes} MB to the device's idle time and its causes")
    with tempfile.TemporaryDirectory() as folder:
        kernels = write_trace(Path(folder) / "rank0.json", megabytes * 10**6)

        def is_exact(_folder: Path, result: Result) -> bool:
            return bool(result["devices"][0]["idle_ns"] == (kernels - 1) * (PERIOD_US - KERNEL_US) * 1000)

        measure: list[str | Path] = [*AS_FIRST_READER, python, PROGRAMS / "measure.py"]
        contenders = {"lanescope": Contender([*measure, LANESCOPE, "why", "--json", folder], is_exact)}
        if with_peer:
            command = [*measure, python, "-c", HTA, folder]
            contenders["HTA"] = Contender(command, lambda _folder, result: "idle_time(us)" in result)
        rounds = interleave(contenders, count)
    for name in contenders:
        show(f"{name}, time", (ns / 1e9 for ns in column(rounds, name, "ns")), "s")
        show(f"{name}, peak memory", column(rounds, name, "mb"), "MB")
    if with_peer:
        show("HTA / lanescope, time", ratios(column(rounds, "HTA", "ns"), column(rounds, "lanescope", "ns")))
        show(
            "lanescope / HTA, memory", ratios(column(rounds, "lanescope", "mb"), column(rounds, "HTA", "mb"))
        )


def beside_peer(python: str, count: int) -> None:
    read_trace(python, count, 100, has_module(python, "hta"))


def large(python: str, count: int) -> None:
    read_trace(python, min(count, 3), 2000, False)


BENCHMARKS = {"import": beside_peer, "import-large": large}
