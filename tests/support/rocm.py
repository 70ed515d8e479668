"""Runs the rocprofv3 stand-in, reads its files, and builds the mocks of AMD's libraries."""

import csv
import json
import shutil
import subprocess

import pytest

from .harness import ROOT, TESTS, environment
from .tiers import needs

PROGRAMS = TESTS / "amd/programs"
ALL_FORMATS = ["-f", "csv", "json", "pftrace", "rocpd"]


def read_csv(path):
    """Unquoted fields must be numbers."""
    csv.field_size_limit(1 << 20)
    with open(path, newline="") as file:
        return list(csv.DictReader(file, quoting=csv.QUOTE_NONNUMERIC))


def sqlite3(path, sql):
    """Through SQLite's own shell."""
    needs("SQLite shell")
    output = subprocess.check_output(["sqlite3", "-json", "-readonly", path, sql], text=True)
    return [tuple(row.values()) for row in json.loads(output or "[]")]


class Rocprofv3:
    def __init__(self, compat, folder):
        self.command, self.folder = compat / "bin/rocprofv3", folder

    def __call__(self, *arguments, status=0, env=None):
        done = subprocess.run(
            [self.command, *map(str, arguments)],
            capture_output=True,
            text=True,
            cwd=self.folder,
            env=environment(**(env or {})),
        )
        assert done.returncode == status, done.stdout + done.stderr
        return done

    def files(self, pattern="**/*"):
        return sorted(
            str(path.relative_to(self.folder)) for path in self.folder.glob(pattern) if path.is_file()
        )

    def rows(self, stem):
        return read_csv(self.folder / f"out_{stem}.csv")

    def column(self, stem, name):
        return [row[name] for row in self.rows(stem)]

    def json(self):
        (process,) = json.loads((self.folder / "out_results.json").read_text())["rocprofiler-sdk-tool"]
        return process


def build_mocks(folder):
    needs("AMD headers")

    def library(name, part, *libraries):
        flags = ["-shared", "-fPIC", "-Wall", "-Werror", "-D__HIP_PLATFORM_AMD__", f"-DMOCK_{part}"]
        source = [f"-isystem{ROOT}/.tools/amd-headers", PROGRAMS / "mock_rocm.cpp", "-Wl,-rpath,$ORIGIN"]
        subprocess.run(["c++", *flags, *source, "-o", whole / name, f"-L{whole}", *libraries], check=True)

    whole, bare = folder / "sdk", folder / "runtime"
    whole.mkdir()
    library("librocprofiler-register.so", "REGISTER")
    library("libamdhip64.so", "RUNTIME", "-lrocprofiler-register")
    shutil.copytree(whole, bare)
    library("librocprofiler-sdk.so", "SDK")
    return {True: whole, False: bare}


@pytest.fixture
def rocprofv3(compat, tmp_path):
    return Rocprofv3(compat, tmp_path)


@pytest.fixture(scope="session")
def mock_rocm(tmp_path_factory):
    """Folders with a mock of HIP's runtime, by whether rocprofiler-sdk lies beside it."""
    return build_mocks(tmp_path_factory.mktemp("rocm"))
