"""AMD's validators, over `lanescope.testing`'s checks.

They start no script, so `tests_dir`, `trace_processor_path` and `timeout` are taken and not needed.
"""

from __future__ import annotations

import argparse
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from lanescope import testing
from lanescope._binary import Error, find
from lanescope.testing._rocpd import sound_rules

from .runners import TestResult

ROCPROFSYS_ABORT_FAIL_REGEX = [
    "### ERROR ###",
    "unknown-hash=",
    "address of faulting memory reference",
    "exiting with non-zero exit code",
    "terminate called after throwing an instance",
    "calling abort.. in ",
    "Exit code: [1-9]",
]
_UNEVEN = "there must be as many counts and depths as labels, and as many key counts as key names"
# lanescope's names for copies.
_COPIES = {
    f"MEMORY_COPY_{source}_TO_{target}": f"Memcpy {source[0]}to{target[0]}"
    for source in ("HOST", "DEVICE")
    for target in ("HOST", "DEVICE")
}


@dataclass
class ValidationResult:
    is_valid: bool
    message: str
    details: dict[str, Any] | None = None
    stdout: str = ""
    stderr: str = ""
    command: str = ""

    def __bool__(self) -> bool:
        return self.is_valid


def _result(validation: testing.Validation, lists_calls: bool = False) -> ValidationResult:
    calls = validation.details.get("calls", []) if lists_calls else []
    branches = ["  " * (depth - 1) + "|_" if depth else "" for _, _, depth in calls]
    lines = [
        f"| {branch + it.label:40} | {it.calls:6} | {it.depth:6} |" for branch, it in zip(branches, calls)
    ]
    text = "\n".join([*lines, validation.message])
    return ValidationResult(validation.is_valid, text, validation.details or None, stdout=text + "\n")


def _expected(
    labels: list[str], counts: list[int] | None, depths: list[int] | None
) -> list[testing.Calls] | None:
    """Zips the lists, or returns None if they are uneven. A list that is left out matches anything."""
    if any(given and len(given) != len(labels) for given in (counts, depths)):
        return None
    return [
        testing.Calls(label, counts[index] if counts else None, depths[index] if depths else None)
        for index, label in enumerate(labels)
    ]


def _lanescope() -> str:
    """Finds the lanescope command, or else the one behind the stand-ins around this package."""
    try:
        return find()
    except Error:
        return os.path.realpath(Path(__file__).resolve().parents[2] / "bin/rocprof-sys-run")


def validate_regex(
    test_result: TestResult,
    pass_regex: list[str] | None = None,
    fail_regex: list[str] | None = None,
    use_abort_fail_regex: bool = True,
) -> ValidationResult:
    """Checks the output against the patterns, whatever the exit status."""
    forbidden = [*(fail_regex or []), *(ROCPROFSYS_ABORT_FAIL_REGEX if use_abort_fail_regex else [])]
    return _result(testing.check_output(test_result.test_output, pass_regex or [], forbidden))


def validate_file_exists(path: Path, description: str = "File") -> ValidationResult:
    validation = testing.check_file(path)
    return ValidationResult(validation.is_valid, f"{description}: {validation.message}")


def validate_perfetto_trace(
    trace_path: Path,
    tests_dir: Path | None = None,
    categories: list[str] | None = None,
    labels: list[str] | None = None,
    counts: list[int] | None = None,
    depths: list[int] | None = None,
    label_substrings: list[str] | None = None,
    counter_names: list[str] | None = None,
    key_names: list[str] | None = None,
    key_counts: list[int] | None = None,
    trace_processor_path: Path | None = None,
    print_output: bool = False,
    timeout: int = 120,
) -> ValidationResult:
    expected = _expected([_COPIES.get(it, it) for it in labels or label_substrings or []], counts, depths)
    if expected is None or len(key_names or []) != len(key_counts or []):
        return ValidationResult(False, _UNEVEN)
    validation = testing.check_trace(
        testing.Run(trace_path, _lanescope()),
        expected,
        categories=categories or [],
        substrings=True,
        counters=counter_names or [],
        arguments=dict(zip(key_names or [], key_counts or [])),
    )
    return _result(validation, print_output)


def validate_rocpd_database(
    db_path: Path, tests_dir: Path | None = None, rules_files: list[Path] | None = None, timeout: int = 60
) -> ValidationResult:
    """Checks a rocpd database. With no rules it asks for kernels and regions, as AMD's defaults do."""
    if rules_files:
        return _result(testing.check_rocpd(db_path, *rules_files))
    return _result(testing.check_rocpd(db_path, sound_rules(least_kernels=1, least_regions=1)))


def validate_timemory_json(
    json_path: Path,
    tests_dir: Path | None = None,
    metric: str = "wall_clock",
    labels: list[str] | None = None,
    counts: list[int] | None = None,
    depths: list[int] | None = None,
    print_output: bool = False,
    timeout: int = 60,
) -> ValidationResult:
    if (expected := _expected(labels or [], counts, depths)) is None:
        return ValidationResult(False, _UNEVEN)
    return _result(testing.check_timemory(json_path, metric, expected), print_output)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(message)


def validate_causal_json(
    json_path: Path,
    tests_dir: Path | None = None,
    ci_mode: bool = False,
    additional_args: list[str] | None = None,
    timeout: int = 60,
) -> ValidationResult:
    """`additional_args` are those of AMD's script: `-v` with groups of five, `-i`, `-m`, `-n` and `--ci`."""
    parser = _Parser(add_help=False)
    parser.add_argument("-v", "--validate", nargs="*", action="extend", default=[])
    parser.add_argument("-i", "--input", nargs="*", default=[])
    parser.add_argument("-m", "--min-experiments", type=int, default=2)
    parser.add_argument("-n", "--num-points", type=int)
    parser.add_argument("--ci", action="store_true", default=ci_mode)
    try:
        options = parser.parse_args([str(word) for word in additional_args or []])
        groups = [options.validate[at : at + 5] for at in range(0, len(options.validate), 5)]
        expected = [
            testing.Speedup(selection, point, int(virtual), float(program), float(tolerance))
            for selection, point, virtual, program, tolerance in groups
        ]
    except ValueError as cause:
        return ValidationResult(False, f"cannot use the arguments {additional_args}: {cause}")
    paths, noise = list(dict.fromkeys([str(json_path), *options.input])), "full" if options.ci else "root"
    return _result(
        testing.check_causal(paths, expected, min_experiments=options.min_experiments, noise=noise)
    )
