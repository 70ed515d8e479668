"""Runs programs on ze-sim, behind a real loader."""

import json
from pathlib import Path

import pytest

from .harness import LANESCOPE, ROOT, TESTS
from .tiers import needs

PROGRAMS = TESTS / "level_zero/programs"
SIMULATOR = Path(LANESCOPE).with_name("libze_sim.so")
LOADERS = {"1.8": "", "1.33": str(ROOT / ".tools/level-zero/lib")}


class Simulator:
    def __init__(self, loader, folder):
        needs("Level Zero loader")
        self.loader, self.log = loader, folder / "truth.jsonl"

    def environment(self, settings="", **more):
        return {
            "LD_LIBRARY_PATH": LOADERS[self.loader],
            "ZE_ENABLE_ALT_DRIVERS": str(SIMULATOR),
            "ZE_SIM": f"log={self.log},{settings}",
            **more,
        }

    def take_truth(self):
        """The ops that really ran since the last call."""
        ops = [json.loads(line) for line in self.log.read_text().splitlines()]
        self.log.unlink()
        return ops


@pytest.fixture(params=LOADERS)
def simulator(request, tmp_path):
    return Simulator(request.param, tmp_path)


@pytest.fixture(scope="session")
def ze_programs(build):
    needs("Level Zero loader")
    sources = {
        "work": PROGRAMS / "ze_work.c",
        "trouble": PROGRAMS / "ze_trouble.c",
        "random": PROGRAMS / "ze_random.c",
        "gemm": ROOT / "examples/gemm/gemm.c",
    }
    return {name: build(source, name=name, libraries=["-lze_loader"]) for name, source in sources.items()}
