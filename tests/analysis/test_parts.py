"""Steps as a table, and answers for a part of a trace."""

import json

import lanescope as package
import pytest
from support.harness import TESTS, Run, lanescope
from support.kineto import Trace

LOADER = Run(TESTS / "data/faults/slow_loader")


def answer(verb, run, *options):
    return json.loads(lanescope(verb, run.path, "--json", *options).stdout)


def microseconds(rows, *keys):
    return {row["name"]: tuple(row[key] // 1000 for key in keys) for row in rows}


@pytest.fixture
def loop(tmp_path):
    """After 1 ms in `main` itself come six steps of 1 ms. Step 3 takes 3 ms more, in `save`."""
    trace, now = Trace().function("main", 0, 10_000, "train.py(1)"), 1000
    for number in range(6):
        end = now + (4000 if number == 3 else 1000)
        trace.marker(f"step {number}", now, end).function("forward", now + 10, now + 410)
        trace.kernel(now + 100, now + 900)
        if number == 3:
            trace.function("save", now + 950, now + 3950, "train.py(20)")
        now = end
    return trace.write(tmp_path / "loop.json")


def test_a_call_that_crosses_an_edge_has_the_self_time_of_its_part(loop):
    report = answer("report", loop, "--from", "1.21ms", "--to", "2110us")
    assert report["duration_ns"] == report["part"]["end_ns"] - report["part"]["start_ns"] == 900_000
    assert microseconds(report["functions"], "total_ns", "self_ns") == {
        "main": (900, 600),
        "forward": (300, 296),
    }
    assert microseconds(report["kernels"], "total_ns") == {"gemm": (700,)}
    assert loop.report()["part"] is None


def test_the_parts_of_a_real_run_add_up_to_the_whole():
    whole = LOADER.report()
    middle = f"{whole['duration_ns'] * 9 // 10}ns"
    halves = [answer("report", LOADER, option, middle) for option in ("--to", "--from")]
    for table, key in [("functions", "self_ns"), ("functions", "total_ns"), ("kernels", "total_ns")]:
        sums = [sum(row[key] for row in report[table]) for report in [whole, *halves]]
        assert sums[0] == sums[1] + sums[2] and min(sums) > 0


def test_the_steps_are_a_table(loop, tmp_path):
    steps = "SELECT step, (end_ns - start_ns) / 1000, steady, device_busy_ns / 1000 FROM steps"
    expected = [(number, 4000 if number == 3 else 1000, int(number > 0), 800) for number in range(6)]
    assert loop.rows(steps) == loop.rows(steps) == expected
    slowest = """SELECT name FROM spans s JOIN (SELECT * FROM steps ORDER BY end_ns - start_ns DESC LIMIT 1) t
        ON s.start_ns BETWEEN t.start_ns AND t.end_ns WHERE kind = 'python' ORDER BY self_ns DESC LIMIT 1"""
    assert loop.value(slowest) == "save"
    opened = package.open(loop.path)
    assert opened.steps["step"].to_pylist() == list(range(6))
    assert opened.scan("steps", ["step"], [("steady", "==", 0)]).to_table().to_pylist() == [{"step": 0}]
    lanescope("export", loop.path, "--format=csv", "-o", tmp_path / "csv", "--from=4.5ms", "--to=8.5ms")
    lines = (tmp_path / "csv/steps.csv").read_text().splitlines()
    assert [line.split(",")[1] for line in lines] == ["step", "3", "4"]


def test_one_step_is_looked_at_alone(loop):
    report = package.open(loop.path).report(step=3)
    assert report["duration_ns"] == 4_000_000 and report["functions"][0]["name"] == "save"
    assert "save" not in microseconds(answer("report", loop, "--step", 4)["functions"])
    text = lanescope("why", loop.path, "--step", 3).stdout
    assert text.startswith("This is the part from 4.00 ms to 8.00 ms of a trace of 10.0 ms.")
    assert answer("why", loop, "--step", 3)["findings"][0]["where"] == "save"


def test_a_prediction_holds_for_its_part(loop):
    opened = package.open(loop.path)
    gains = [opened.predict({"save": float("inf")}, step=step)["gain_percent"] for step in (3, None)]
    assert gains == pytest.approx([75, 37.5], abs=3)


def test_the_report_has_the_median_step_and_the_tail(loop):
    steps = loop.report()["steps"]
    assert (steps["median_ns"], steps["max_ns"], steps["slowest"]) == (1_000_000, 4_000_000, 3)
    assert "median 1.00 ms" in lanescope("report", loop.path).stdout


def test_each_step_has_its_own_top_function(loop):
    by_step = answer("report", loop, "--by", "step")
    slowest, *others = by_step["rows"]
    assert (slowest["step"], slowest["top_function"]["name"]) == (3, "save")
    # The loop's own time in a step is the step's, less that of the calls in it.
    assert {(row["top_function"]["name"], row["top_function"]["time_ns"]) for row in others} == {
        ("main", 600_000)
    }
    assert by_step["imbalance"]["time"]["max_over_mean"] == 2.5
    text = lanescope("report", loop.path, "--by", "step").stdout
    assert text.startswith("Step 3 takes 4.00 ms: 2.50 times the 1.60 ms mean of 5 steady steps")
    later = answer("report", loop, "--by", "step", "--from", "7ms")
    assert [row["step"] for row in later["rows"]] == [4, 5]


@pytest.mark.parametrize("verb", ["why", "report"])
def test_a_part_that_does_not_exist_is_refused(loop, tmp_path, verb):
    def refusal(run, *options, status):
        return lanescope(verb, run.path, *options, status=status).stderr

    assert "no step 6: the trace has 6 steps\n  fix: give a number from 0 to 5" in refusal(
        loop, "--step=6", status=1
    )
    assert "the trace is 10.0 ms long" in refusal(loop, "--from=10ms", status=1)
    assert "give a later time" in refusal(loop, "--from=2ms", "--to=2ms", status=2)
    assert "cannot be used with" in refusal(loop, "--from=2ms", "--step=1", status=2)
    no_loop = Trace().function("main", 0, 100).write(tmp_path / "plain.json")
    assert "no steps were found" in refusal(no_loop, "--step=0", status=1)
