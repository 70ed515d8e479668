"""Where the rocprof-sys commands and the programs under test are, with the fields that AMD's tests expect."""

from __future__ import annotations

import os
import re
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

from lanescope.testing import Setup
from lanescope.testing._runner import find_mpiexec

_COMMANDS = ["instrument", "run", "sample", "causal", "avail"]
_STAND_INS = Path(__file__).resolve().parents[2]
_COMMON_SETTINGS = {
    "CI": "ON",
    "CONFIG_FILE": "",
    "TRACE": "ON",
    "PROFILE": "ON",
    "USE_SAMPLING": "ON",
    "TIME_OUTPUT": "OFF",
}


@dataclass
class RocprofsysConfig:
    rocprofsys_build_dir: Path
    rocprofsys_instrument: Path
    rocprofsys_run: Path
    rocprofsys_sample: Path
    rocprofsys_causal: Path
    rocprofsys_avail: Path
    rocm_path: Path | None
    rocprofsys_lib_dir: Path
    rocprofsys_bin_dir: Path
    rocprofsys_examples_dir: Path
    rocprofsys_tests_dir: Path
    rocpd_validation_rules: Path
    test_output_dir: Path
    mpiexec: Path | None
    is_installed: bool = False
    rocm_version: tuple[int, int, int] | None = None

    def get_llvm_lib_paths(self) -> list[Path]:
        folders = [self.rocm_path / it for it in ("llvm/lib", "lib/llvm/lib")] if self.rocm_path else []
        return [folder for folder in folders if folder.is_dir()]

    def get_library_path(self) -> str:
        parts = [self.rocprofsys_lib_dir, os.environ.get("LD_LIBRARY_PATH"), *self.get_llvm_lib_paths()]
        return os.pathsep.join(str(part) for part in parts if part)

    def get_target_executable(self, name: str) -> Path:
        """Finds a program by its path, or by its name among the examples, the commands or on PATH."""
        examples = self.rocprofsys_examples_dir
        folders = (
            examples,
            examples / "examples" / name,
            examples / "examples/rccl",
            self.rocprofsys_bin_dir,
        )
        return Setup(self.rocprofsys_run, folders).program(name)

    def get_fundamental_environment(self) -> dict[str, str]:
        names = ["PATH", "HOME", "USER", "SHELL", "TERM", "LANG"]
        return {name: os.environ.get(name, "") for name in names}

    def get_base_environment(self) -> dict[str, str]:
        threads = {"OMP_PROC_BIND": "spread", "OMP_PLACES": "threads", "OMP_NUM_THREADS": "2"}
        return threads | self._environment(
            USE_PROCESS_SAMPLING="ON",
            FILE_OUTPUT="ON",
            USE_PID="OFF",
            VERBOSE="1",
            SAMPLING_FREQ="300",
            SAMPLING_DELAY="0.05",
        )

    def get_base_binary_environment(self) -> dict[str, str]:
        return self._environment(CI_TIMEOUT="300")

    def _environment(self, **settings: str) -> dict[str, str]:
        variables = {f"ROCPROFSYS_{name}": value for name, value in (_COMMON_SETTINGS | settings).items()}
        return variables | {"LD_LIBRARY_PATH": self.get_library_path()}


def _rocm() -> tuple[Path | None, tuple[int, int, int] | None]:
    """Finds ROCm's folder and its version."""
    places = [os.environ.get("ROCM_PATH"), "/opt/rocm", "/usr/local/rocm"]
    folder = next((Path(place).resolve() for place in places if place and os.path.isdir(place)), None)
    files = [folder / name for name in (".info/version", "share/rocm/version")] if folder else []
    found = re.match(r"(\d+)\.(\d+)\.(\d+)", "".join(file.read_text() for file in files if file.is_file()))
    return folder, (int(found[1]), int(found[2]), int(found[3])) if found else None


def _discover(root: Path, examples: Path, output_dir: Path | None, is_installed: bool) -> RocprofsysConfig:
    if not root.is_dir():
        raise FileNotFoundError(f"{root} is not a folder")
    # A link's name says which command it is, so none is resolved.
    folders = os.pathsep.join(map(str, [root / "bin", _STAND_INS / "bin", *os.get_exec_path()]))
    commands = [shutil.which(f"rocprof-sys-{name}", path=folders) for name in _COMMANDS]
    if None in commands:
        missing = f"rocprof-sys-{_COMMANDS[commands.index(None)]}"
        raise FileNotFoundError(f"there is no {missing} in {folders}\n  fix: run `lanescope compat DIR`")
    instrument, run, sample, causal, avail = (Path(str(command)).absolute() for command in commands)
    output = Path(output_dir or tempfile.mkdtemp(prefix="rocprof-sys-pytest-output-"))
    output.mkdir(parents=True, exist_ok=True)
    (rocm, version), tests = _rocm(), root / "share/rocprofiler-systems/tests"
    return RocprofsysConfig(
        rocprofsys_build_dir=root,
        rocprofsys_instrument=instrument,
        rocprofsys_run=run,
        rocprofsys_sample=sample,
        rocprofsys_causal=causal,
        rocprofsys_avail=avail,
        rocm_path=rocm,
        rocprofsys_lib_dir=run.parent.with_name("lib"),
        rocprofsys_bin_dir=run.parent,
        rocprofsys_examples_dir=examples,
        rocprofsys_tests_dir=tests,
        rocpd_validation_rules=tests / "rocpd-validation-rules",
        test_output_dir=output,
        mpiexec=find_mpiexec(),
        is_installed=is_installed,
        rocm_version=version,
    )


def discover_install_config(
    install_dir: Path | None = None, output_dir: Path | None = None
) -> RocprofsysConfig:
    """Describes the given folder, or ROCPROFSYS_INSTALL_DIR, or the stand-ins around this package."""
    root = Path(install_dir or os.environ.get("ROCPROFSYS_INSTALL_DIR") or _STAND_INS).resolve()
    return _discover(root, root / "share/rocprofiler-systems/examples", output_dir, is_installed=True)


def discover_build_config(build_dir: Path | None = None, output_dir: Path | None = None) -> RocprofsysConfig:
    """Describes the test programs' folder, or ROCPROFSYS_BUILD_DIR, or else the installation."""
    given = build_dir or os.environ.get("ROCPROFSYS_BUILD_DIR")
    if not given or os.environ.get("ROCPROFSYS_INSTALL_DIR"):
        return discover_install_config(output_dir=output_dir)
    return _discover(Path(given).resolve(), Path(given).resolve(), output_dir, is_installed=False)
