"""Optimised programs give the same results, and exact counts, patched in memory and rewritten alike."""

import subprocess

import pytest
from support.harness import TESTS, Run, environment, lanescope

PROGRAMS = TESTS / "native/programs"
PATTERN = "^t_"
CASES = {
    "exceptions": {"t_exceptions": 1, "t_rethrower": 100, "t_thrower": 300, "t_leaf": 300, "t_after": 100},
    "longjmp": {"t_longjmp": 1, "t_jumper": 400, "t_after": 100},
    "tail_calls": {
        "t_tail_calls": 1,
        "t_even": 500_001,
        "t_odd": 500_000,
        "t_forwarder": 1,
        "t_leaf": 1,
        "t_after": 1,
    },
    "contexts": {"t_schedule": 2, "t_resume": 204, "t_task": 4, "t_yield": 200, "t_leaf": 200},
    "cancellation": {"t_worker": 40, "t_blocked": 20, "t_leaver": 20, "t_leaf": 80},
    "children": {"t_spawn": 10, "t_exec": 10, "t_after": 10, "t_fork": 1, "t_leaf": 1},
    "plugin": {"t_constructor": 2, "t_plugin": 20, "t_hidden": 20},
    "tiny": {"t_empty": 100, "t_same": 100, "t_zero": 100, "t_call_at_entry": 100, "t_loop_at_entry": 100},
    "small_stacks": {"t_on_small_stack": 2, "t_leaf": 200_000},
    "deep": {"t_deep": 100_000},
    "arguments": dict.fromkeys(["t_vectors", "t_complex", "t_long_double", "t_variadic", "t_wide"], 30_000),
    "registers": {"t_keeps_all": 100_000},
    "return_addresses": {"t_backtrace": 1},
}
BUILDS = {
    "pie": [],
    "static libstdc++, no pie": ["-static-libstdc++", "-fno-pie", "-no-pie", "-fcf-protection"],
    "hooks": ["-finstrument-functions"],
}


class Subject:
    def __init__(self, build, flags, folder):
        # Binding a function lazily takes more stack than the smallest here has.
        flags = ["-O2", "-g", "-Wl,-z,now", *flags]
        self.program = build(PROGRAMS / "native_cases.cpp", *flags, compiler="c++")
        self.plugin = build(
            PROGRAMS / "native_plugin.c", "-O2", "-shared", "-fPIC", *set(flags) & {"-finstrument-functions"}
        )
        self.rewritten = [folder / "program", folder / "plugin.so"]
        for original, output in zip([self.program, self.plugin], self.rewritten):
            lanescope("instrument", "-o", output, "--functions", PATTERN, original)

    def untraced(self, case):
        return subprocess.run([self.program, case, self.plugin], capture_output=True, text=True, check=True)

    def on_its_own(self, case, path):
        program, plugin = self.rewritten
        env = environment(LANESCOPE_OUTPUT=str(path))
        return Run(
            path, subprocess.run([program, case, plugin], env=env, capture_output=True, text=True, check=True)
        )


@pytest.fixture(scope="module")
def subjects(build, tmp_path_factory):
    return {
        name: Subject(build, flags, tmp_path_factory.mktemp("rewritten")) for name, flags in BUILDS.items()
    }


@pytest.fixture
def trace(subjects, record, tmp_path):
    def trace(case, built="pie", way="patched"):
        subject = subjects[built]
        if way == "patched":
            run = record("--functions", PATTERN, subject.program, case, subject.plugin)
        else:
            run = subject.on_its_own(case, tmp_path / "run")
        assert run.stdout == subject.untraced(case).stdout
        return run

    return trace


def each_way(test):
    builds = pytest.mark.parametrize("built", ["pie", "static libstdc++, no pie"])
    return builds(pytest.mark.parametrize("way", ["patched", "rewritten"])(test))


def depths(run):
    return {
        row[0]: row[1:] for row in run.rows("SELECT name, min(depth), max(depth) FROM spans GROUP BY name")
    }


def losses(run):
    return [reason for reason in run.losses() if "t_next" not in reason]


@each_way
@pytest.mark.parametrize("case", CASES)
def test_results_and_counts_are_exact(trace, case, built, way):
    run = trace(case, built, way)
    assert run.counts("kind = 'native'") == CASES[case]
    assert ["as a coroutine does" in reason for reason in losses(run)] == [True] * (case == "contexts")


@pytest.mark.parametrize(
    "case", ["exceptions", "longjmp", "contexts", "cancellation", "children", "plugin", "tiny"]
)
def test_hooks_count_exactly_too(trace, case):
    assert trace(case, "hooks").counts() == CASES[case]


@pytest.mark.parametrize("built", ["pie", "hooks"])
def test_calls_that_an_exception_or_a_jump_ends_enclose_nothing_later(trace, built):
    thrown, jumped = trace("exceptions", built), trace("longjmp", built)
    assert depths(thrown) == {
        "t_exceptions": (0, 0),
        "t_rethrower": (1, 1),
        "t_thrower": (2, 4),
        "t_leaf": (3, 5),
        "t_after": (1, 1),
    }
    assert depths(jumped)["t_jumper"] == (1, 4) and depths(jumped)["t_after"] == (1, 1)
    assert thrown.value("SELECT sum(unfinished) FROM spans") == 0


def test_a_tail_call_lies_in_its_caller_and_a_loop_of_them_stays_shallow(trace):
    found = depths(trace("tail_calls"))
    assert (found["t_forwarder"], found["t_leaf"], found["t_after"]) == ((1, 1), (2, 2), (1, 1))
    assert max(found["t_even"][1], found["t_odd"][1]) == 8


def test_a_scheduler_stays_open_while_its_tasks_run(trace):
    found = depths(trace("contexts"))
    assert (found["t_schedule"], found["t_resume"], found["t_leaf"][0]) == ((0, 0), (1, 1), 2)


@each_way
def test_signal_handlers(trace, built, way):
    check_signals(trace("signals", built, way))


def test_signal_handlers_with_hooks(trace):
    check_signals(trace("signals", "hooks"))


def check_signals(run):
    counts = run.counts()
    assert counts.pop("t_handler") >= 500
    assert counts == {
        "t_interrupted": 1,
        "t_in_handler": 500,
        "t_leaf": int(run.stderr.split("t_leaf ")[1].split()[0]),
    }
    assert depths(run)["t_leaf"] == (1, 1) and losses(run) == []


@pytest.mark.parametrize("built", ["pie", "hooks"])
def test_recording_goes_on_after_a_handler_jumps_out_of_the_tracer(trace, built):
    run = trace("escapes", built)
    counts = run.counts()
    assert (counts["t_escape"], counts["t_in_handler"], counts["t_after"]) == (200, 200, 1000)
    assert run.value("SELECT count(DISTINCT depth) FROM spans WHERE name = 't_after'") == 1


def test_every_function_may_be_patched_even_with_the_unwinder_linked_in(build, record):
    program = build(
        PROGRAMS / "native_cases.cpp", "-O2", "-static-libstdc++", "-static-libgcc", compiler="c++"
    )
    run = record("--functions", ".*", program, "exceptions")
    assert (run.stdout, run.counts("name GLOB 't_*'")) == ("600\n", CASES["exceptions"])
    assert run.calls("__gxx_personality_v0") > 0 and run.calls("uw_frame_state_for") > 0
