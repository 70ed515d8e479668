"""CUDA, beside Nsight Systems and a CUPTI client that keeps nothing."""

from __future__ import annotations

import os
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from harness import (
    PROGRAMS,
    Contender,
    Result,
    added,
    column,
    interleave,
    lanescope,
    ratios,
    show,
    wrote_at_least,
)


def is_available() -> bool:
    return bool(shutil.which("nvcc") and shutil.which("nvidia-smi"))


def compare(command: Sequence[str | Path], kernels: int, count: int) -> None:
    toolkit = Path(shutil.which("nvcc") or "").resolve().parent.parent
    folders = [toolkit, toolkit / "extras/CUPTI"]
    flags = [
        flag
        for root in folders
        for flag in (f"-I{root}/include", f"-L{root}/lib64", f"-Wl,-rpath,{root}/lib64")
    ]
    with tempfile.NamedTemporaryFile(suffix=".so") as floor:
        subprocess.run(
            ["g++", "-O2", "-shared", "-fPIC", PROGRAMS / "floor.cpp", *flags, "-lcupti", "-o", floor.name],
            check=True,
        )
        contenders = {
            "untraced": Contender(command),
            "lanescope": lanescope(command, lambda report, _: bool(report["device_ops"] >= kernels)),
            "floor": Contender(
                ["env", f"CUDA_INJECTION64_PATH={floor.name}", *command],
                lambda _, result: bool(result["records"] >= kernels),
            ),
        }
        if nsys := shutil.which(os.environ.get("NSYS", "nsys")):
            options = ["profile", "-t", "cuda,nvtx", "-s", "none", "--cpuctxsw=none", "-o", "run"]
            contenders["nsys"] = Contender([nsys, *options, *command], wrote_at_least(kernels * 20))
        rounds = interleave(contenders, count)

    show("untraced", [ns / 1e3 for ns in column(rounds, "untraced", "ns")], "µs")
    for name in list(contenders)[1:]:
        show(f"{name} / untraced", ratios(column(rounds, name, "ns"), column(rounds, "untraced", "ns")))
        if "mb" in rounds[0][name]:
            show(f"{name}, peak memory added", added(rounds, name, "mb"), "MB")
    show("lanescope / floor", ratios(column(rounds, "lanescope", "ns"), column(rounds, "floor", "ns")))
    for name in ("lanescope", "floor") if "nsys" in contenders else ():
        show(
            f"time added by {name} / by nsys", ratios(added(rounds, name, "ns"), added(rounds, "nsys", "ns"))
        )


def train(python: str, count: int) -> None:
    print("A launch-bound training step")
    compare([python, PROGRAMS / "train.py"], 40_000, count)


def gpu_bound(python: str, count: int) -> None:
    print("A GPU-bound training step")
    compare([python, PROGRAMS / "gpu_bound.py"], 10_000, count)


def launch(_python: str, count: int) -> None:
    print("A kernel launch")
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(
            ["nvcc", "-O2", "-arch=native", PROGRAMS / "launch.cu", "-o", f"{folder}/launch"], check=True
        )
        compare([f"{folder}/launch"], 500_000, count)


def metrics(python: str, count: int) -> None:
    print("A GPU-bound training step, and the same with counters sampled at 1 kHz")
    command: list[str | Path] = [python, PROGRAMS / "gpu_bound.py"]

    def has_verdicts(report: Result, _: Result) -> bool:
        return any(kernel["metrics"] or kernel["withheld"] for kernel in report["kernel_metrics"])

    contenders = {
        "plain": lanescope(command, lambda report, _: bool(report["device_ops"] >= 10_000)),
        "sampled": lanescope(["--metrics=basic,power", *command], has_verdicts),
    }
    rounds = interleave(contenders, count)
    show("record", [ns / 1e3 for ns in column(rounds, "plain", "ns")], "µs")
    show("with --metrics / without", ratios(column(rounds, "sampled", "ns"), column(rounds, "plain", "ns")))
    show(
        "time added to the whole run", [it["sampled"]["wall_s"] - it["plain"]["wall_s"] for it in rounds], "s"
    )


BENCHMARKS = {"train": train, "gpu-bound": gpu_bound, "launch": launch, "cuda-metrics": metrics}
