import itertools
import subprocess

import pytest
from harness import PROGRAMS, PYTHON, ROOT, TESTS, VERSIONS, Run, interpreter, lanescope


@pytest.fixture(scope="session")
def record(tmp_path_factory):
    """Records a command quietly, with any options in front of it, and checks its exit status."""
    folder, numbers = tmp_path_factory.mktemp("runs"), itertools.count()

    def record(*command, **options):
        path = folder / f"run{next(numbers)}"
        return Run(path, lanescope("record", "-q", "-o", path, *command, **options))

    return record


@pytest.fixture(params=VERSIONS)
def python(request):
    return interpreter(request.param)


@pytest.fixture(params=["3.11", "3.13"])
def python_of_each_hook(request):
    return interpreter(request.param)


@pytest.fixture(scope="session")
def build(tmp_path_factory):
    """Compiles a C program of tests/programs."""

    def build(source, *flags, compiler="cc", name=None):
        output = tmp_path_factory.mktemp("build") / (name or source.split(".")[0])
        strict = ["-O1", "-Wall", "-Wextra", "-Werror", f"-I{ROOT}/include"]
        subprocess.run(
            [compiler, *strict, *flags, PROGRAMS / source, "-o", output, "-pthread", "-ldl"], check=True
        )
        return output

    return build


@pytest.fixture(scope="session")
def replay(record, build):
    """Records a replay of a capture from a GPU."""
    library = build("replay_cupti.c", "-shared", "-fPIC", name="libcupti.so.13")

    def replay(*options, version=13, ending="exit", python=PYTHON, status=0):
        capture = TESTS / f"data/cupti/cuda{version}.jsonl"
        return record(*options, python, PROGRAMS / "replay.py", library, capture, ending, status=status)

    return replay
