"""The older interface, in which a script names its regions' modules by itself."""

from __future__ import annotations

from . import _measurement
from ._measurement import disable_recording, enable_recording, parameter_int, parameter_string, parameter_uint

__all__ = [
    "disable_recording",
    "enable_recording",
    "get_expiriment_dir_name",
    "oa_region_begin",
    "oa_region_end",
    "parameter_int",
    "parameter_string",
    "parameter_uint",
    "region_begin",
    "region_end",
]

_SKIPPED_MODULES = ("scorep.user", "scorep.strace")


def region_begin(module: str, name: str, file: str, line: int) -> None:
    if module not in _SKIPPED_MODULES:
        _measurement.begin_by_name(f"{module}:{name}", str(file), line)


def region_end(module: str, name: str) -> None:
    if module not in _SKIPPED_MODULES:
        _measurement.end_by_name(f"{module}:{name}")


def oa_region_begin(name: str, file: str, line: int) -> None:
    _measurement.begin_by_name(name, str(file), line, _measurement.PHASE)


def oa_region_end(name: str) -> None:
    _measurement.end_by_name(name)


def get_expiriment_dir_name() -> str:
    """The experiment directory, under the name that it has while the program runs. Empty with no launcher."""
    return _measurement.experiment_directory
