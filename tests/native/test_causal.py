"""`causal`. How near its predictions come depends on an idle machine, so the benchmarks measure that."""

import json
import subprocess

import pytest
from support.harness import TESTS, lanescope, line_of
from support.tiers import needs

PROGRAMS = TESTS / "native/programs"
SOURCE = PROGRAMS / "two_threads.c"
LONGER, SHORTER = (f"{SOURCE}:{line_of(SOURCE, f'WORK(steps[{index}])')}" for index in range(2))
WORK = ["3000", "1500"]


@pytest.fixture(scope="module")
def program(build):
    needs("coz.h")
    return build(PROGRAMS / "two_threads.c", "-O2", "-g")


class Profile:
    def __init__(self, folder, *words, status=0):
        self.done = lanescope("causal", "-o", folder, *words, status=status)
        self.records = json.loads((folder / "experiments.json").read_text())["rocprofsys"]["causal"][
            "records"
        ]
        self.experiments = self.records[-1]["experiments"]
        self.coz = [line.split("\t") for line in (folder / "experiments.coz").read_text().splitlines()]
        self.summary = json.loads((folder / "summary.json").read_text())

    def selected(self):
        return {fields[1].removeprefix("selected=") for fields in self.coz if fields[0] == "experiment"}


@pytest.mark.parametrize("point", ["mark", "roctx", "coz"])
def test_each_kind_of_point_gives_experiments_whose_delays_fit_their_samples(program, tmp_path, point):
    profile = Profile(
        tmp_path, "--speedups", "50", "--functions", "longer|shorter", program, point, "400", *WORK
    )
    assert profile.selected() == {LONGER, SHORTER} and '{"ns": ' in profile.done.stdout
    assert {each["virtual_speedup"] for each in profile.experiments} == {0, 50}
    for each in profile.experiments:
        ((name, visits),) = [(seen["name"], seen["delta"]) for seen in each["progress_points"]]
        assert name == "round" and visits >= 3
        assert each["duration"] == each["experiment_time"] - each["total_delay"]
        assert (each["total_delay"] == 0) == (each["virtual_speedup"] == 0)
    sped_up = [each for each in profile.experiments if each["virtual_speedup"]]
    delay_ns, samples = (sum(each[key] for each in sped_up) for key in ["total_delay", "selected"])
    assert delay_ns >= 0.45 * samples * 1e6
    measures = [(each["name"], each["measure"]) for each in profile.summary["points"]]
    assert measures == [("round", "period"), ("round", "latency")][: 1 + (point == "roctx")]
    assert any(fields[0] == "latency-point" for fields in profile.coz) == (point == "roctx")
    assert "if 50% less" in profile.done.stdout


def test_functions_end_to_end_through_a_shell_and_a_second_profile_is_added(program, tmp_path):
    words = ["--end-to-end", "--by", "function", "--speedups", "100", "-n", "4", "--functions", "^longer$"]
    # A run is dropped if 3% of its samples are at new addresses, so it needs some hundreds of them.
    words += ["sh", "-c", f"{program} none 100 {' '.join(WORK)}; true"]
    Profile(tmp_path, *words)
    profile = Profile(tmp_path, *words)
    assert [[each["virtual_speedup"] for each in it["experiments"]] for it in profile.records] == [
        [100, 0, 100]
    ] * 2
    assert profile.selected() == {"longer"} and [fields[0] for fields in profile.coz].count("startup") == 2
    assert all(each["selection"]["symbol_address"] != 0 for each in profile.experiments)
    ((location,),) = [point["locations"] for point in profile.summary["points"]]
    assert (location["name"], location["line"]) == ("longer", line_of(SOURCE, "void longer"))
    assert len(Profile(tmp_path, "--reset", *words).records) == 1


def test_a_thread_that_is_held_back_computes_the_same(build, tmp_path):
    cases = build(PROGRAMS / "native_cases.cpp", "-O2", "-g", compiler="c++")
    for case in ["cancellation", "children", "arguments"]:
        script = f"{cases} {case}; {cases} tail_calls; {cases} signals"
        expected = subprocess.run(["sh", "-c", script], capture_output=True, text=True).stdout
        done = lanescope("causal", "-o", tmp_path, "--end-to-end", "-n", "6", "sh", "-c", script)
        assert done.stdout.startswith(expected * 6)


def test_profiles_with_nothing_to_learn_from(program, tmp_path):
    def error(*words, status=1):
        return lanescope("causal", "-o", tmp_path, *words, status=status).stderr

    assert "reached no progress point" in error(program, "none", "20", *WORK)
    assert "reached no progress point" in error("--progress", "other", program, "mark", "20", *WORK)
    assert "no sample fell in code that is in scope" in error(
        "--sources", "other", program, "mark", "20", *WORK
    )
    assert "three or more" in error("--end-to-end", "-n", "1", program, "mark", "20", *WORK)
    assert "0..=100" in error("--speedups", "120", program, status=2)
    assert "failed with status 7" in error("sh", "-c", "exit 7", status=7)
    error("./absent", status=127)
    assert list(tmp_path.iterdir()) == []
    (tmp_path / "experiments.json").write_text("[]")
    assert "is no causal profile" in error("touch", tmp_path / "ran") and not (tmp_path / "ran").exists()


def test_coz_points_do_nothing_under_record(program, record):
    assert record(program, "coz", "3", *WORK).counts() == {}
