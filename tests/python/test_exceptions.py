"""The exception that ended the program, and its line."""

import json

import pytest
from support.harness import PYTHON, Run, lanescope

PROGRAM = """\
import json, sys, threading

class Refused(ValueError):
    def __str__(self):
        print("asked for its text")
        return "refused"

def parse():
    try:
        return json.loads("{")
    finally:
        pass

def refuse():
    raise Refused("the password is " + "fish"[::-1], 7)

def catch():
    try:
        parse()
    except ValueError:
        sys.excepthook(*sys.exc_info())
    thread = threading.Thread(target=parse)
    thread.start()
    thread.join()
    sys.exit(3)

class OutOfMemoryError(RuntimeError):
    pass

def exhaust():
    raise OutOfMemoryError("CUDA out of memory. \\x1b[31m" + "!" * 500 + "\\nand a second line")

def give_up():
    raise OutOfMemoryError("no room for " + "fish"[::-1])

globals()[sys.argv[1]]()
"""
EXCEPTIONS = "SELECT name, message, function, file, line FROM exceptions"


@pytest.fixture
def program(tmp_path):
    (tmp_path / "raises.py").write_text(PROGRAM)
    return tmp_path / "raises.py"


def test_the_line_is_the_users_innermost(record, python, program):
    ((name, message, *place),) = record(python, program, "parse", status=1).rows(EXCEPTIONS)
    assert (name, place) == ("JSONDecodeError", ["parse", str(program), 10])
    assert message is None


def test_no_code_of_the_programs_is_run(record, python, program):
    run = record(python, program, "refuse", status=1)
    assert run.rows(EXCEPTIONS) == [("Refused", None, "refuse", str(program), 15)]
    assert run.stdout == "asked for its text\n"


@pytest.mark.parametrize("function", ["refuse", "give_up"])
def test_a_message_that_the_program_wrote_is_left_out(record, program, function):
    run = record(PYTHON, program, function, status=1)
    assert run.rows("SELECT function, message FROM exceptions") == [(function, None)]
    assert not any(b"hsif" in path.read_bytes() for path in run.path.rglob("*") if path.is_file())


def test_the_start_of_an_allocators_message_is_kept(record, python, program):
    run = record(python, program, "exhaust", status=1)
    assert run.value("SELECT message FROM exceptions") == "CUDA out of memory. \x1b[31m".ljust(200, "!")
    assert "\x1b" not in lanescope("last", run.path).stdout + lanescope("why", run.path).stdout


def test_what_is_caught_or_ends_only_a_thread_is_none(record, python, program):
    run = record(python, program, "catch", status=3)
    assert run.rows(EXCEPTIONS) == []
    assert [failure["exception"] for failure in run.report()["failures"]] == [None]


def test_an_interactive_session_goes_on_after_one(record, program):
    assert record(PYTHON, "-i", program, "parse", input="").rows(EXCEPTIONS) == []


def test_it_is_recorded_with_calls_off(record, program):
    assert record("--python", "off", PYTHON, program, "parse", status=1).rows(EXCEPTIONS)[0][-1] == 10


def test_every_verdict_shows_it(tmp_path, program):
    run = tmp_path / "run"
    summary = lanescope("record", "-o", run, PYTHON, program, "parse", status=1, cwd=tmp_path).stderr
    lanescope("export", run, "--format", "perfetto", "-o", tmp_path / "export")
    texts = [
        lanescope(verb, trace).stdout
        for verb in ("last", "why", "report")
        for trace in (run, tmp_path / "export")
    ]
    for text in [summary, *texts]:
        assert "uncaught JSONDecodeError in parse at " in text and "raises.py:10\n" in text
    (group,) = json.loads(lanescope("last", run, "--json").stdout)["groups"]
    (failure,) = json.loads(lanescope("why", run, "--json").stdout)["failures"]
    assert group["exception"] == failure["exception"] == Run(run).report()["failures"][0]["exception"]
    assert (failure["exception"]["file"], failure["exception"]["line"]) == (str(program), 10)
