"""Programs that are hard to patch: they keep working, and what cannot be recorded is said."""

import json

import pytest
from support.harness import TESTS, lanescope
from support.tiers import needs

PROGRAMS = TESTS / "native/programs"


@pytest.fixture(scope="module")
def awkward(build):
    return build(PROGRAMS / "awkward.c", "-O2")


@pytest.fixture(scope="module")
def plugin(build):
    return build(PROGRAMS / "native_plugin.c", "-O2", "-shared", "-fPIC")


def test_a_child_that_is_forked_during_patching_finds_the_loader_free(record, awkward):
    run = record("--functions", ".*", "--functions-in", "libgfortran", awkward, "forks", "libgfortran.so.5")
    assert run.stdout == "1\n"


def test_a_breakpoint_does_not_pass_for_an_unload(record, awkward, plugin):
    run = record("--functions", "^t_first$", awkward, "breakpoint", plugin)
    assert (run.stdout, run.counts(), run.losses()) == ("5\n", {"t_first": 1}, [])


@pytest.mark.parametrize("flags", [[], ["-fPIC", "-fno-asynchronous-unwind-tables"]])
def test_a_tail_call_hands_on_the_real_return_address(record, build, flags):
    run = record("--functions", "^t_forwards$", build(PROGRAMS / "awkward.c", "-O2", *flags), "forwards")
    assert run.stdout == "1\n" and "t_forwards (it passes its return address on" in run.stderr


def test_another_namespace_is_reported(record, awkward, plugin):
    run = record("--functions", "^t_", "--skip-functions", "forwards", awkward, "namespace", plugin)
    assert (run.stdout, run.losses()) == ("7\n", ["libraries that dlmopen loaded were not patched"])


def test_a_library_that_may_be_running_is_not_patched_late(record, build, awkward, plugin):
    silent = build(PROGRAMS / "native_plugin.c", "-O2", "-shared", "-fPIC", "-nostartfiles")
    run = record("--functions", "^t_plugin$", awkward, "two_loads", silent, plugin)
    assert (run.stdout, run.counts()) == ("14\n", {"t_plugin": 1})
    assert run.losses() == [f"{silent} was not patched: it gave no notice of its loading"]


@pytest.mark.parametrize("flags", [["-DHUGE", "-mcmodel=medium"], ["-fsanitize=address", "-static-libasan"]])
def test_huge_data_and_a_sanitizer_that_is_linked_in_are_no_obstacle(record, build, flags):
    run = record(
        "--functions",
        ".*",
        build(PROGRAMS / "awkward.c", "-O2", *flags),
        env={"ASAN_OPTIONS": "detect_leaks=0"},
    )
    assert (run.stdout, run.calls("t_first"), run.counts("name GLOB '*__asan*'")) == ("5\n", 1, {})


@pytest.mark.parametrize(
    ("flag", "reason"), [("-pg", "built with -pg"), ("-fsanitize=thread", "ThreadSanitizer")]
)
def test_what_patches_would_mislead_is_refused(record, build, tmp_path, flag, reason):
    needs("setarch")
    run = record(
        "--functions", "^t_first$", "setarch", "-R", build(PROGRAMS / "awkward.c", "-O2", flag), cwd=tmp_path
    )
    assert (run.stdout, run.counts()) == ("5\n", {}) and reason in run.stderr


def test_loops_stay_in_place_where_a_thread_may_be_cancelled_in_one(build):
    def is_patched(*flags):
        program = build(PROGRAMS / "awkward.c", "-O2", *flags)
        listed = lanescope("instrument", "--list", "--json", "--functions", "^t_spins$", program)
        return json.loads(listed.stdout)[0]["patched"]

    assert is_patched() and not is_patched("-Wl,-u,pthread_setcanceltype")
