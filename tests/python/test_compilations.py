"""The span of a compilation says what was compiled, and for which arguments."""

import json
import re
import subprocess

import pytest
from support.harness import ROOT, TESTS, Run, lanescope, line_of
from support.jobs import TORCH_PYTHON
from support.tiers import needs

PROGRAM = TESTS / "python/programs/compiles.py"
JIT_PYTHON = ROOT / ".tools/jit/bin/python"
pytestmark = pytest.mark.timeout(400)


def compilations(run, name):
    """Returns the arguments of each compilation of a function, less the prefix of their keys."""
    query = f"SELECT args FROM spans WHERE args ->> 'compiled' LIKE '%{name}' ORDER BY start_ns"
    texts = run.column(query)
    assert not any("31337" in text for text in texts)
    return [
        {key.removeprefix("argument "): value for key, value in json.loads(text).items()} for text in texts
    ]


def test_jax_gives_shapes_and_hashes_only_static_arguments(record):
    needs("JAX")
    run = record(JIT_PYTHON, PROGRAM, "jax", env={"JAX_PLATFORMS": "cpu"})
    updates = compilations(run, "update")
    assert [it["batch.ids"] for it in updates] == ["int32[8,4]", "int32[16,4]", "int32[24,4]"]
    assert {(it["compiled_file"], it["compiled_line"], it["step"]) for it in updates} == {
        (str(PROGRAM), line_of(PROGRAM, "def update"), "int")
    }
    (weights,) = {it["weights"] for it in updates}
    assert weights.startswith("list of 100 (contents ")
    first, second = compilations(run, "repeat")
    assert first["x"] == second["x"] == "float32[2]"
    assert first["times"] != second["times"] and re.fullmatch("int #[0-9a-f]{6}", first["times"])


def test_numba_gives_types_and_no_sizes(record):
    needs("Numba")
    totals = compilations(record(JIT_PYTHON, PROGRAM, "numba"), "total")
    assert [(it["values"], it["start"]) for it in totals] == [("float32[:,:]", "int"), ("int64[:,:]", "int")]


def test_torch_gives_shapes_and_runs_none_of_the_programs_code(record):
    needs("PyTorch")
    run = record(TORCH_PYTHON, PROGRAM, "torch")
    forwards = compilations(run, "forward")
    assert [it["batch['ids']"] for it in forwards] == ["bfloat16[8,4]", "bfloat16[16,4]", "bfloat16[24,4]"]
    assert len({it["scale"] for it in forwards}) == 1
    assert run.stdout == subprocess.check_output([TORCH_PYTHON, PROGRAM, "torch"], text=True)


STAND_IN = """
class Dispatcher:
    def __init__(self, function):
        self.py_func = function

    def _compile_for_args(self, *args):
        return len(args)
"""
AWKWARD = """
import sys, weakref
from numba.core.dispatcher import Dispatcher

class Touchy:
    def __getattr__(self, name):
        sys.exit(f"asked for {name}")

def kernel(cycle, touchy, *rest): pass

cycle, touchy = [], Touchy()
cycle.append(cycle)
gone = weakref.ref(touchy)
assert Dispatcher(kernel)._compile_for_args(cycle, touchy, {"a secret key": 1.5}) == 3
del touchy
assert gone() is None
assert Dispatcher(len)._compile_for_args() == 0
assert Dispatcher._compile_for_args(None) == 0
"""


def test_awkward_arguments_on_every_python_and_through_an_export(record, python, tmp_path):
    (tmp_path / "numba/core").mkdir(parents=True)
    (tmp_path / "numba/core/dispatcher.py").write_text(STAND_IN)
    (tmp_path / "main.py").write_text(AWKWARD)
    run = record(python, "-S", tmp_path / "main.py")
    (kernel,) = compilations(run, "kernel")
    assert (kernel["cycle"], kernel["touchy"], kernel["args[0][key 0]"]) == ("list of 1", "Touchy", "float")
    assert run.value("SELECT count(*) FROM spans WHERE args ->> 'compiled' IS NOT NULL") == 2
    lanescope("export", run.path, "--format", "perfetto", "-o", tmp_path / "out")
    assert compilations(Run(tmp_path / "out"), "kernel") == [kernel]
