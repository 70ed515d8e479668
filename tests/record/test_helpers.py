"""A program that cannot be traced is a loss only if it is a part of the job."""

import pytest
from support.harness import PYTHON, TESTS, Job, wait_until

PROGRAMS = TESTS / "record/programs"
WAYS_TO_START = [
    "subprocess.run([helper, task])",
    "os.waitpid(os.posix_spawn(helper, [helper, task], os.environ), 0)",
    "os.system(f'{helper} {task}')",
]


@pytest.fixture(scope="module")
def helper(build):
    return build(PROGRAMS / "static_helper.c", "-static")


def starting(helper, task, *ways):
    return PYTHON, "-c", "\n".join(["import os, subprocess", f"helper, task = '{helper}', '{task}'", *ways])


def test_brief_and_idle_helpers_leave_no_trace(record, helper):
    finding = "import ctypes.util; assert ctypes.util.find_library('m')"
    run = record(*starting(helper, "nothing", *WAYS_TO_START, finding, "subprocess.run([helper, 'sleep'])"))
    assert (run.stderr, run.losses(), list(run.path.glob("*.helper"))) == ("", [], [])


@pytest.mark.parametrize("way", WAYS_TO_START)
def test_a_helper_that_works_is_reported(helper, tmp_path, way):
    with Job(tmp_path / "run", *starting(helper, "work", way)) as job:
        wait_until(lambda: list(job.run.path.glob("*.note")))
        job.kill_group()
    assert job.run.column("SELECT reason FROM losses WHERE code = 'process_untraced'") == [
        f"{helper} was not traced: it is linked statically, so no library can be preloaded into it"
    ]


def test_a_program_that_the_command_names_is_reported_however_brief(record, helper):
    run = record("env", helper)
    assert run.column("SELECT code FROM losses") == ["process_untraced"]
    assert run.stderr.count("was not traced") == 1
