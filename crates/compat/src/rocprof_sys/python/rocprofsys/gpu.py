"""The machine's GPUs, of any vendor, in the terms of AMD's tests."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from pathlib import Path

from lanescope import testing

_CATEGORIES = {"datacenter": "instinct", "desktop": "radeon", "integrated": "apu", "unknown": "instinct"}
_FIRST_LLVM_THAT_UNPACKS = 20


@dataclass
class GPUInfo:
    """An AMD GPU's categories are instinct, radeon and apu. Another's is its vendor: nvidia or intel."""

    available: bool
    architectures: list[str]
    device_count: int
    categories: set[str]

    @property
    def counter_names(self) -> list[str]:
        is_mi300_or_later = any(re.fullmatch("gfx9[4-9].", name) for name in self.architectures)
        return (
            ["GRBM_COUNT", "SQ_WAVES", "SQ_INSTS_VALU", "TA_TA_BUSY"] if is_mi300_or_later else ["SQ_WAVES"]
        )

    @property
    def rocm_events_for_test(self) -> str:
        return ",".join(self.counter_names) + (":device=0" if len(self.counter_names) > 1 else "")

    @property
    def expected_counter_files(self) -> list[str]:
        return [f"rocprof-device-0-{name}.txt" for name in self.counter_names]


def _roots(rocm_path: Path | None) -> list[Path]:
    return [rocm_path] if rocm_path else []


def _categories(architecture: str, gpus: list[testing.Gpu]) -> list[str]:
    present = [gpu for gpu in gpus if gpu.architecture == architecture]
    if architecture.startswith(("sm_", "compute_")):
        return ["nvidia"]
    if not architecture.startswith("gfx") and (present or testing.gpu_family(architecture) != "unknown"):
        return ["intel"]
    # An MI300A has two categories.
    families = [testing.gpu_family(architecture), *(gpu.family for gpu in present)]
    return list(dict.fromkeys(_CATEGORIES[family] for family in families))


def detect_gpu(rocm_path: Path | None = None) -> GPUInfo:
    gpus = testing.find_gpus(*_roots(rocm_path))
    architectures = sorted({gpu.architecture for gpu in gpus})
    categories = {category for name in architectures for category in _categories(name, gpus)}
    return GPUInfo(bool(gpus), architectures, len(gpus), categories)


def lookup_gpu_category(arch: str, rocm_path: Path | None = None) -> list[str]:
    return _categories(arch, testing.find_gpus(*_roots(rocm_path)))


def get_rocminfo(rocm_path: Path | None = None) -> Path | None:
    return testing.find_tool("rocminfo", *_roots(rocm_path))


def get_offload_extractor(rocm_path: Path | None = None) -> tuple[Path | None, bool | None]:
    """Finds a recent llvm-objdump or else roc-obj-ls, and says whether llvm-objdump is too old."""
    given = Path(os.environ.get("ROCM_LLVM_OBJDUMP", os.devnull))
    named = next((path for path in (given, given / "llvm-objdump") if path.is_file()), None)
    tool, is_too_old = named or testing.find_tool("llvm-objdump", *_roots(rocm_path)), None
    if tool and (
        version := re.search(r"version (\d+)", testing.execute([tool, "--version"], timeout=30).output)
    ):
        is_too_old = int(version[1]) < _FIRST_LLVM_THAT_UNPACKS
    return tool if is_too_old is False else testing.find_tool("roc-obj-ls", *_roots(rocm_path)), is_too_old


def get_target_gpu_arch(rocm_path: Path | None, target_path: Path) -> list[str]:
    return testing.target_architectures(target_path, *_roots(rocm_path))
