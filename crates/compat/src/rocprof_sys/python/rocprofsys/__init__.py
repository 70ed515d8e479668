"""AMD's two packages of this name, over lanescope: the profiler's, and that of its tests.

The agent knows this file by its name, and keeps its functions out of the trace.
"""

from . import user
from .profiler import (
    FakeProfiler,
    Profiler,
    finalize,
    initialize,
    is_finalized,
    is_initialized,
    noprofile,
    profile,
)

__all__ = [
    "FakeProfiler",
    "Profiler",
    "finalize",
    "initialize",
    "is_finalized",
    "is_initialized",
    "noprofile",
    "profile",
    "user",
]

# These need the lanescope package, and a program that is being profiled does not pay for them.
_FOR_TESTS = {
    "config": "RocprofsysConfig discover_build_config discover_install_config",
    "runners": "TestResult BaselineRunner SamplingRunner BinaryRewriteRunner "
    "RuntimeInstrumentRunner SysRunRunner",
    "validators": "ValidationResult validate_perfetto_trace validate_rocpd_database validate_timemory_json "
    "validate_causal_json validate_file_exists validate_regex",
    "gpu": "GPUInfo detect_gpu get_rocminfo lookup_gpu_category get_target_gpu_arch get_offload_extractor",
}


def __getattr__(name: str) -> object:
    for module, names in _FOR_TESTS.items():
        if name in names.split():
            import importlib.util

            if importlib.util.find_spec("lanescope") is None:
                raise ImportError(
                    f"rocprofsys.{name} needs the lanescope package\n  fix: install it with pip"
                )
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    hint = "; give options to rocprof-sys-python instead" if name.lower() == "config" else ""
    raise AttributeError(f"lanescope's rocprofsys has no attribute {name!r}{hint}")
