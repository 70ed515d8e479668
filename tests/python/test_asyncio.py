"""asyncio's tasks: when each was suspended, on which `await`, and who ended the wait."""

import json

import pytest
from support.harness import PYTHON, TESTS, VERSIONS, Run, interpreter, lanescope, line_of

PROGRAM = TESTS / "python/programs/suspensions.py"
LOOPS = [*VERSIONS, "uvloop"]
MS = 1_000_000


@pytest.fixture
def run_case(record):
    def run_case(loop, case, **options):
        command = [PYTHON, PROGRAM, case, loop] if loop == "uvloop" else [interpreter(loop), PROGRAM, case]
        return record(*command, **options)

    return run_case


def select(run, query):
    return json.loads(lanescope("query", run.path, query, "--format", "json").stdout)


def waits_at(run, comment):
    place = f"file = '{PROGRAM}' AND line = {line_of(PROGRAM, f'  # {comment}')}"
    return select(run, f"SELECT * FROM suspensions WHERE {place} ORDER BY start_ns")


def tasks_named(run, name):
    return select(run, f"SELECT * FROM tasks WHERE name = '{name}' ORDER BY start_ns")


def check_timelines(run):
    """A task's calls lie within its life and outside its suspensions, which do not overlap."""
    calls = "spans call USING (process, task) WHERE call.kind = 'python' AND"
    overlap = "call.start_ns < wait.end_ns AND call.end_ns > wait.start_ns"
    assert run.value(f"SELECT count(*) FROM suspensions wait JOIN {calls} {overlap}") == 0
    outside = "(call.start_ns < tasks.start_ns OR call.end_ns > tasks.end_ns)"
    assert run.value(f"SELECT count(*) FROM tasks JOIN {calls} {outside}") == 0
    assert run.value("SELECT count(*) FROM suspensions WHERE ready_ns NOT BETWEEN start_ns AND end_ns") == 0
    assert run.value("SELECT count(*) FROM tasks WHERE unfinished") == 0
    assert run.losses() == []


@pytest.mark.parametrize("loop", LOOPS)
def test_a_sleep_is_over_at_its_deadline_though_the_loop_is_blocked(run_case, loop):
    run = run_case(loop, "blocked")
    (wait,), (main,), (blocker,) = (
        waits_at(run, "held up"),
        tasks_named(run, "blocked"),
        tasks_named(run, "blocker"),
    )
    assert (wait["task"], wait["function"], wait["awaited"]) == (main["task"], "blocked", "sleep")
    assert (wait["waker"], wait["ready_ns"] - wait["start_ns"]) == ("timer", 10 * MS)
    assert wait["end_ns"] > blocker["end_ns"] > wait["start_ns"] + 200 * MS
    assert blocker["parent"] == main["task"] and blocker["start_ns"] < wait["start_ns"]
    query = "SELECT DISTINCT name, task FROM spans WHERE name IN ('work', 'request', 'blocker', 'run')"
    expected = {
        ("work", main["task"]),
        ("request", main["task"]),
        ("blocker", blocker["task"]),
        ("run", None),
    }
    assert set(run.rows(query)) == expected
    check_timelines(run)


@pytest.mark.parametrize("loop", LOOPS)
def test_a_child_that_ends_wakes_its_parent(run_case, loop):
    run = run_case(loop, "children")
    first, *gathered, third, fourth = tasks_named(run, "child")
    slowest = max(gathered, key=lambda task: task["end_ns"])
    for comment, child in [
        ("one child", first),
        ("gathered children", slowest),
        ("waited for", third),
        ("shielded", fourth),
    ]:
        (wait,) = waits_at(run, comment)
        assert (wait["waker"], wait["waker_task"]) == ("task", child["task"])
        assert wait["start_ns"] < wait["ready_ns"] <= child["end_ns"] + 1000
    (wait,) = waits_at(run, "gives way")
    assert (wait["ready_ns"], wait["waker"]) == (wait["start_ns"], None)
    check_timelines(run)


@pytest.mark.parametrize("loop", LOOPS)
def test_a_thread_that_hands_over_a_result_wakes_the_task(run_case, loop):
    run = run_case(loop, "threads")
    works = select(run, "SELECT tid, end_ns FROM spans WHERE name = 'work' ORDER BY start_ns")
    comments = ["to a thread", "gathered thread", "set by a thread", "thread and loop"]
    for comment, work in zip(comments, works, strict=True):
        (wait,) = waits_at(run, comment)
        assert (wait["waker"], wait["waker_tid"]) == ("thread", work["tid"])
        assert work["end_ns"] < wait["ready_ns"] < wait["end_ns"]
    check_timelines(run)


@pytest.mark.parametrize("loop", LOOPS)
def test_the_task_that_releases_a_lock_wakes_the_next(run_case, loop):
    run = run_case(loop, "locks")
    (wait,), (holder,) = waits_at(run, "locked out"), tasks_named(run, "holder")
    assert (wait["awaited"], wait["waker_task"]) == ("_ContextManagerMixin.__aenter__", holder["task"])


@pytest.mark.parametrize("loop", LOOPS)
def test_a_cancelled_task_stays_one_task(run_case, loop):
    run = run_case(loop, "cancels")
    (main,), (stubborn,), (_,) = (tasks_named(run, name) for name in ("cancels", "stubborn", "child"))
    (cut_short,), (cleaning,) = waits_at(run, "child sleeps"), waits_at(run, "cleans up")
    assert (cut_short["task"], cut_short["waker_task"]) == (stubborn["task"], main["task"])
    assert (cleaning["task"], cleaning["waker"]) == (stubborn["task"], "timer")
    assert waits_at(run, "cancelled")[0]["waker_task"] == stubborn["task"]
    check_timelines(run)


@pytest.mark.parametrize("loop", LOOPS)
def test_the_item_of_a_generator_is_no_suspension(run_case, loop):
    run = run_case(loop, "generates")
    (main,) = tasks_named(run, "generates")
    own = f"task = {main['task']} AND line IS NOT NULL"
    query = f"SELECT function, awaited, waker FROM suspensions WHERE {own} ORDER BY start_ns"
    assert run.rows(query) == [("numbers", "sleep", "timer"), ("generates", None, None)] * 3
    assert len(waits_at(run, "in a generator")) == len(waits_at(run, "a bare future")) == 3


@pytest.mark.parametrize("version", [version for version in VERSIONS if int(version[2:]) >= 12])
def test_an_eager_task_is_not_its_creator(run_case, version):
    run = run_case(version, "eager")
    (main,), (child,) = tasks_named(run, "eager"), tasks_named(run, "child")
    assert child["parent"] == main["task"] == run.value("SELECT task FROM spans WHERE name = 'work'")
    assert waits_at(run, "child sleeps")[0]["task"] == child["task"]
    check_timelines(run)


def test_no_suspension_outlasts_a_pause(run_case):
    run = run_case("uvloop", "pauses")
    assert len(waits_at(run, "after the pause")) == len(tasks_named(run, "child")) == 1
    assert run.value("SELECT count(*) FROM suspensions WHERE unfinished") == 0


def test_a_killed_program_shows_what_its_task_awaited(run_case):
    run = run_case("uvloop", "hangs", status=137)
    (wait,) = waits_at(run, "for ever")
    assert (wait["awaited"], wait["unfinished"], wait["ready_ns"]) == ("Event.wait", 1, None)
    assert tasks_named(run, "hangs")[0]["unfinished"]


@pytest.mark.parametrize("form", ["perfetto", "chrome", "parquet", "csv"])
def test_tasks_come_back_from_an_export(run_case, tmp_path, form):
    run = run_case("uvloop", "threads")
    lanescope("export", run.path, "--format", form, "-o", tmp_path / "out")
    for query in [
        "SELECT * FROM tasks ORDER BY task",
        "SELECT * FROM suspensions ORDER BY task, start_ns",
        "SELECT name, task, args FROM spans WHERE task ORDER BY start_ns",
    ]:
        assert Run(tmp_path / "out").rows(query) == run.rows(query) != []
