"""Runs a program plainly, or under each of the rocprof-sys commands."""

from __future__ import annotations

import os
import shutil
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lanescope.testing import execute
from lanescope.testing._runner import with_ranks

from .config import RocprofsysConfig

_LISTING = ["--print-instrumented", "functions"]


def _keeps_output() -> bool:
    return os.environ.get("ROCPROFSYS_KEEP_TEST_OUTPUT", "1") == "1"


@dataclass
class TestResult:
    """`test_output` has stdout and stderr together. After a timeout, `returncode` is -1."""

    __test__ = False

    returncode: int
    test_output: str
    output_dir: Path
    command: list[str]
    environment: dict[str, str]
    extra_output: str | None = None
    duration: float | None = None
    _instrumented_files: list[Path] = field(default_factory=list)

    @property
    def success(self) -> bool:
        return self.returncode == 0

    @property
    def perfetto_file(self) -> Path | None:
        return self.get_output_file("perfetto-trace.proto") or self.get_output_file("perfetto-trace*.proto")

    @property
    def rocpd_file(self) -> Path | None:
        return self.get_output_file("rocpd.db") or self.get_output_file("*.db")

    @property
    def timemory_files(self) -> list[Path]:
        return [path for ending in ("json", "txt") for path in sorted(self.output_dir.glob(f"*.{ending}"))]

    def get_output_file(self, pattern: str) -> Path | None:
        return min(self.output_dir.glob(pattern), default=None)

    def cleanup(self, keep_on_failure: bool = True) -> None:
        """Removes outputs if ROCPROFSYS_KEEP_TEST_OUTPUT is 0, as the other ways to clean up do."""
        if not _keeps_output() and (self.success or not keep_on_failure):
            self.cleanup_instrumented_binaries()
            shutil.rmtree(self.output_dir, ignore_errors=True)

    def cleanup_instrumented_binaries(self) -> None:
        for path in [] if _keeps_output() else self._instrumented_files:
            path.unlink(missing_ok=True)


class BaseRunner(ABC):
    def __init__(
        self,
        config: RocprofsysConfig,
        target: str,
        output_dir: Path,
        run_args: list[str] | None = None,
        env: dict[str, str] | None = None,
        timeout: int = 300,
        mpi_ranks: int = 0,
        working_directory: Path | None = None,
    ) -> None:
        self.config, self.target, self.output_dir = config, target, Path(output_dir).absolute()
        self.target_exe = config.get_target_executable(target)
        self.run_args, self.timeout, self.mpi_ranks = run_args or [], timeout, mpi_ranks
        self.working_directory = working_directory or config.rocprofsys_build_dir
        is_command = str(target).startswith("rocprof-sys-")
        settings = config.get_base_binary_environment() if is_command else config.get_base_environment()
        output = {"ROCPROFSYS_OUTPUT_PATH": str(self.output_dir)}
        self.env = config.get_fundamental_environment() | settings | output | (env or {})

    @abstractmethod
    def build_command(self) -> list[str]: ...

    def run(self) -> TestResult:
        return self._execute([*with_ranks(self.config.mpiexec, self.mpi_ranks), *self.build_command()])

    def _under(self, command: Path, options: list[str], program: Path | None = None) -> list[str]:
        return [str(command), *options, "--", str(program or self.target_exe), *self.run_args]

    def _execute(self, command: list[str]) -> TestResult:
        self.output_dir.mkdir(parents=True, exist_ok=True)
        done = execute(command, env=self.env, cwd=self.working_directory, timeout=self.timeout)
        status, remark = (-1, f"Timeout after {self.timeout}s") if done.timed_out else (done.returncode, None)
        return TestResult(status, done.output, self.output_dir, done.command, self.env, remark, done.seconds)


class BaselineRunner(BaseRunner):
    """Runs the program by itself, or `command` in its place."""

    def __init__(
        self,
        config: RocprofsysConfig,
        target: str,
        output_dir: Path,
        command: list[str] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(config, target, output_dir, **kwargs)
        self.command = command

    def build_command(self) -> list[str]:
        return [*(self.command or [str(self.target_exe)]), *self.run_args]


class SamplingRunner(BaseRunner):
    def __init__(
        self,
        config: RocprofsysConfig,
        target: str,
        output_dir: Path,
        sample_args: list[str] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(config, target, output_dir, **kwargs)
        self.sample_args = sample_args or []

    def build_command(self) -> list[str]:
        return self._under(self.config.rocprofsys_sample, self.sample_args)


class SysRunRunner(BaseRunner):
    def __init__(
        self,
        config: RocprofsysConfig,
        target: str,
        output_dir: Path,
        sysrun_args: list[str] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(config, target, output_dir, **kwargs)
        self.sysrun_args = sysrun_args or []

    def build_command(self) -> list[str]:
        return self._under(self.config.rocprofsys_run, self.sysrun_args)


class RuntimeInstrumentRunner(BaseRunner):
    def __init__(
        self,
        config: RocprofsysConfig,
        target: str,
        output_dir: Path,
        instrument_args: list[str] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(config, target, output_dir, **kwargs)
        self.instrument_args = instrument_args or []

    def build_command(self) -> list[str]:
        return self._under(self.config.rocprofsys_instrument, [*self.instrument_args, *_LISTING])


class BinaryRewriteRunner(BaseRunner):
    """Rewrites the program into the output folder, and runs that."""

    def __init__(
        self,
        config: RocprofsysConfig,
        target: str,
        output_dir: Path,
        rewrite_args: list[str] | None = None,
        cleanup_on_success: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(config, target, output_dir, **kwargs)
        self.rewrite_args, self.cleanup_on_success = rewrite_args or [], cleanup_on_success
        self.instrumented_exe = self.output_dir / f"{Path(target).name}.inst"

    def rewrite(self) -> TestResult:
        options = ["-o", str(self.instrumented_exe), *self.rewrite_args, *_LISTING]
        result = self._execute([str(self.config.rocprofsys_instrument), *options, "--", str(self.target_exe)])
        result._instrumented_files.append(self.instrumented_exe)
        return result

    def build_command(self) -> list[str]:
        return self._under(self.config.rocprofsys_run, [], self.instrumented_exe)

    def run(self) -> TestResult:
        if not (first := self.rewrite()).success:
            return first
        result = super().run()
        result._instrumented_files = first._instrumented_files
        result.test_output = (
            f"=== REWRITE PHASE ===\n{first.test_output}\n=== RUN PHASE ===\n{result.test_output}"
        )
        result.duration = (first.duration or 0) + (result.duration or 0)
        if self.cleanup_on_success and result.success:
            self.cleanup()
        return result

    def cleanup(self) -> None:
        if not _keeps_output():
            self.instrumented_exe.unlink(missing_ok=True)
