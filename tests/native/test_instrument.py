"""`instrument`: the rewritten file, where it records to, and what is refused."""

import json
import random
import shutil
import subprocess

import pytest
from support.harness import LANESCOPE, PYTHON, TESTS, Run, environment, interpreter, lanescope

PROGRAMS = TESTS / "native/programs"


@pytest.fixture(scope="module")
def cases(build):
    return build(PROGRAMS / "native_cases.cpp", "-O2", compiler="c++")


def instrument(original, output, pattern="^t_leaf$"):
    lanescope("instrument", "-o", output, "--functions", pattern, original)
    return output


def start(*command, cwd=None, **variables):
    return subprocess.run(
        command, cwd=cwd, env=environment(**variables), capture_output=True, text=True, check=True
    )


def test_it_records_by_itself_and_never_over_another_run(cases, tmp_path):
    before = cases.read_bytes()
    (tmp_path / "first").mkdir()
    instrument(cases, tmp_path / "first/app")
    assert cases.read_bytes() == before
    app = (tmp_path / "first").rename(tmp_path / "moved") / "app"
    assert start(app, "names", cwd=tmp_path).stderr == ""
    for _ in range(2):
        start(app, "names", cwd=tmp_path, LANESCOPE_OUTPUT="out")
    runs = [*tmp_path.glob("lanescope-app-*"), tmp_path / "out", *tmp_path.glob("out-*")]
    assert [(Run(path).counts(), Run(path).losses()) for path in runs] == [({"t_leaf": 3}, [])] * 3
    done = start(app, "names", LANESCOPE_OUTPUT=str(app / "run"))
    assert done.stdout == "18\n" and "this process is not recorded" in done.stderr


def test_under_record_it_fills_that_run(cases, record, tmp_path):
    app = instrument(cases, tmp_path / "app")
    assert record(app, "names", cwd=tmp_path).counts() == {"t_leaf": 3}
    both = record("--functions", "t_leaf|stepped", app, "names", cwd=tmp_path)
    assert (both.counts(), both.stderr) == ({"t_leaf": 3, "ns::Grid::stepped() const": 1}, "")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["app", "lanescope.libs"]


@pytest.mark.parametrize("flags", [[], ["-finstrument-functions"]])
def test_a_library_records_in_a_program_that_knows_nothing_of_it(cases, build, tmp_path, flags):
    library = instrument(
        build(PROGRAMS / "native_plugin.c", "-O2", "-shared", "-fPIC", *flags), tmp_path / "plugin.so", "^t_"
    )
    start(cases, "plugin", library, LANESCOPE_OUTPUT=str(tmp_path / "c"))
    assert Run(tmp_path / "c").counts() == {"t_constructor": 2, "t_plugin": 20, "t_hidden": 20}
    code = f"import ctypes, os; print(ctypes.CDLL({str(library)!r}).t_plugin(2), 'LD_PRELOAD' in os.environ)"
    done = start(PYTHON, "-c", code, LANESCOPE_OUTPUT=str(tmp_path / "python"))
    assert (done.stdout, done.stderr) == ("7 False\n", "")
    assert (Run(tmp_path / "python").calls("t_plugin"), Run(tmp_path / "python").losses()) == (1, [])


def test_real_programs_keep_their_search_path_and_their_children_are_recorded(tmp_path):
    home = tmp_path / "python"
    (home / "bin").mkdir(parents=True)
    (home / "lib").symlink_to(interpreter("3.13").replace("bin/python", "lib"))
    python = instrument(interpreter("3.13"), home / "bin/python", "^PyList_|^_PyEval_")
    code = "import os, ssl, sqlite3; os.system('/bin/true'); print(sorted([2, 1]))"
    assert start(python, "-c", code, LANESCOPE_OUTPUT=str(tmp_path / "run")).stdout == "[1, 2]\n"
    run = Run(tmp_path / "run")
    assert run.calls("_PyEval_EvalFrameDefault") > 0 and run.value("SELECT count(*) FROM processes") > 1
    shell = instrument("/bin/bash", tmp_path / "bash", ".*")
    assert start(shell, "-c", "echo $(echo $X)", X="1", LANESCOPE_OUTPUT=str(tmp_path / "sh")).stdout == "1\n"
    assert Run(tmp_path / "sh").calls("echo_builtin") == 2


def test_binutils_still_read_it(cases, tmp_path):
    app = instrument(cases, tmp_path / "app")
    listing = start("readelf", "-ldW", app)
    assert listing.stderr == "" and "[liblanescope-agent.so]" in listing.stdout


def test_the_list_gives_each_reason(cases):
    listed = json.loads(lanescope("instrument", "--list", "--json", cases).stdout)
    reasons = {function["name"]: function["reason"] for function in listed}
    assert reasons["t_leaf"] is None and reasons["arguments"] is None
    assert reasons["t_who_called"] == "it uses its own return address"
    assert (
        reasons["_start"] == reasons["t_thrower.cold"] == "it is start-up code, or a part of another function"
    )
    assert all(function["patched"] == (function["reason"] is None) for function in listed)
    lines = lanescope("instrument", "--list", "--functions", "^t_(leaf|next)$", cases).stdout.splitlines()
    assert [line.split()[3:5] for line in lines[1:]] == [["t_leaf", "patched"], ["t_next", "left"]]


def changed(path, copy, offset, value):
    data = bytearray(path.read_bytes())
    data[offset] = value
    copy.write_bytes(data)
    return copy


def test_what_cannot_be_rewritten_is_refused_by_name(cases, build, tmp_path):
    subprocess.run(["strip", cases, "-o", tmp_path / "stripped"], check=True)
    (tmp_path / "cut").write_bytes(cases.read_bytes()[:5000])
    refused = {
        tmp_path / "stripped": "it is stripped",
        tmp_path / "cut": "it is damaged",
        tmp_path / "absent": "No such file",
        tmp_path: "no ELF file",
        __file__: "no ELF file",
        changed(cases, tmp_path / "narrow", 4, 1): "32-bit",
        changed(cases, tmp_path / "arm", 18, 183): "another processor",
        build(PROGRAMS / "native_plugin.c", "-c"): "neither a program nor a shared library",
        build(PROGRAMS / "forbid_perf.c", "-static"): "linked statically",
        build(PROGRAMS / "forbid_perf.c", "-static-pie"): "linked statically",
        build(PROGRAMS / "forbid_perf.c"): "no function of",
        "/lib/x86_64-linux-gnu/libc.so.6": "C runtime",
        instrument(cases, tmp_path / "once"): "instrumented already",
    }
    for path, reason in refused.items():
        message = lanescope("instrument", "-o", tmp_path / "out", "--functions", "^t_", path, status=1).stderr
        assert reason in message and "\n  fix: " in message, path
    assert "V8" in lanescope("instrument", "--list", shutil.which("node"), status=1).stderr
    assert not (tmp_path / "out").exists()


def test_the_input_is_never_the_output(cases, tmp_path):
    before = cases.read_bytes()
    (tmp_path / "link").symlink_to(cases)
    for output in [cases, tmp_path / "link"]:
        assert (
            "never changed"
            in lanescope("instrument", "-o", output, "--functions", "t_", cases, status=1).stderr
        )
    assert cases.read_bytes() == before


def test_damage_anywhere_gives_an_error_or_a_file_and_no_crash(build, tmp_path):
    whole, chance = (
        build(PROGRAMS / "native_plugin.c", "-O2", "-shared", "-fPIC").read_bytes(),
        random.Random(7),
    )
    places = [index for index in range(len(whole) - 8) if any(whole[index : index + 8])]
    for _ in range(150):
        data = bytearray(whole)
        for place in chance.sample(places, 12):
            data[place] = chance.choice([0, 0xFF, chance.randrange(256)])
        (tmp_path / "in").write_bytes(data)
        command = [LANESCOPE, "instrument", "-o", tmp_path / "out", "--functions", ".", tmp_path / "in"]
        done = subprocess.run(command, capture_output=True, timeout=60)
        assert done.returncode in (0, 1), done.stderr
