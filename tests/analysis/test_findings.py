"""Findings and steps, on traces whose times are exact, and on recordings from a GPU."""

import pytest
from support.faults import FAULTS, PROGRAMS
from support.harness import PUBLIC_TRACES, PYTHON, TESTS, Run, lanescope, line_of, needs_public_traces
from support.kineto import Trace

WAITING = TESTS / "analysis/programs/waiting.py"
LIBRARY = "/env/site-packages/unheard_of/core.py(5)"


@pytest.fixture
def why(tmp_path):
    return lambda trace: trace.write(tmp_path / "trace.json").why()


def first(explanation):
    finding = explanation["findings"][0]
    return finding["cause"], finding["where"], finding["gain_percent"]


def loop(body, rounds=20, trace=None, place="train.py(10)"):
    """Calls the functions that `body(round)` lists with their lengths, from a module's top level."""
    trace, now = trace or Trace(), 10
    for number in range(rounds):
        for name, length in body(number):
            trace.function(name, now, now + length, place)
            now += length + 1
    return trace.function("<module>", 0, now + 10, "train.py(1)")


@pytest.mark.parametrize("name", [name for name in FAULTS if FAULTS[name]])
def test_each_planted_fault_is_the_first_finding_of_its_recording(name):
    finding = Run(TESTS / "data/faults" / name).why()["findings"][0]
    cause, code = FAULTS[name]
    line = line_of(PROGRAMS / f"{name}.py", "in loader" if name == "slow_loader" else code)
    assert (finding["cause"], finding["line"]) == (cause, line)
    assert 10 < finding["gain_percent"] <= finding["gain_high_percent"]
    assert finding["gain_low_percent"] < finding["gain_percent"]


def test_a_job_with_nothing_to_gain_is_told_its_largest_kernel_and_no_gain():
    (finding,) = Run(TESTS / "data/faults/well_fed").why()["findings"]
    assert (finding["cause"], finding["gain_percent"], finding["line"]) == ("device work", None, 9)


def test_a_loop_with_no_name_has_steps_that_hold_all_of_its_body(tmp_path):
    def body(number):
        return [("load", 1000), ("fit", 4000), *[("save", 50_000)] * (number % 10 == 9)]

    run = loop(body, 30).write(tmp_path / "trace.json")
    rows = run.rows("SELECT (end_ns - start_ns) / 1000000 AS ms, steady FROM steps ORDER BY step")
    assert rows == [(55 if n % 10 == 9 else 5, int(n > 0)) for n in range(30)]
    explanation = run.why()
    assert (explanation["steps"]["median_ns"], explanation["steps"]["slow"]) == (5_002_000, 3)
    assert first(explanation) == ("host busy", "save", pytest.approx(100 * 150 / 295, abs=0.2))
    assert explanation["findings"][0]["slow_steps"] == [9, 19, 29]


def test_one_slow_step_in_a_thousand_is_a_finding_however_little_it_costs(why):
    explanation = why(loop(lambda n: [("fit", 2000), *[("flush", 15_000)] * (n == 700)], 1000))
    (rare,) = [finding for finding in explanation["findings"] if finding["slow_steps"]]
    assert (rare["where"], rare["slow_steps"], rare["gain_percent"]) == ("flush", [700], 0.7)
    assert "step 700" in rare["advice"]


def test_a_function_that_is_slow_in_some_steps_gains_only_what_it_takes_beyond_usual(why):
    explanation = why(loop(lambda n: [("fit", 2000), ("search", 42_000 if n % 10 == 5 else 2000)], 21))
    assert first(explanation) == ("host busy", "search", pytest.approx(50, abs=0.2))


def test_irregular_calls_are_no_steps(why):
    assert why(loop(lambda n: [("visit", 1000 * 2**n)], 10))["steps"] is None


def test_the_place_in_a_framework_that_no_table_knows_is_its_slow_call(why):
    trace = loop(lambda n: [("Engine.advance", 3000), ("Engine.persist", 9000)], place=LIBRARY)
    trace.function("Engine.run", 5, 240_055, LIBRARY)
    finding = why(trace)["findings"][0]
    assert finding["path"] == ["<module>", "Engine.run", "Engine.persist"]
    assert (finding["gain_percent"], finding["file"], finding["line"]) == (75, "train.py", None)


def test_work_that_does_not_stand_out_claims_no_gain(why):
    findings = why(loop(lambda n: [("a", 3000), ("b", 2500), ("c", 2000)]))["findings"]
    assert [(it["where"], it["gain_percent"], round(it["share_percent"])) for it in findings] == [
        ("a", None, 40),
        ("b", None, 33),
        ("c", None, 27),
    ]


def test_calls_too_short_to_follow_are_still_found(why):
    trace = Trace().function("<module>", 0, 400_100, "train.py(1)").function("main", 50, 400_050)
    for start in range(50, 400_050, 10):
        trace.function("tiny", start + 1, start + 8, "train.py(3)")
    finding = why(trace)["findings"][0]
    assert (finding["where"], finding["share_percent"]) == ("tiny", pytest.approx(70, abs=4))


def with_copies(memory):
    trace = Trace()
    for step, start in enumerate(range(0, 500_000, 50_000)):
        trace.marker(f"ProfilerStep#{step + 1}", start, start + 50_000)
        trace.kernel(
            start + 10, start + 40_010, start, f"Memcpy HtoD ({memory} -> Device)", bytes=250_000_000
        )
        trace.events[-1]["cat"] = "gpu_memcpy"
        trace.kernel(start + 40_011, start + 49_990, start + 20)
        trace.call("cudaDeviceSynchronize", start + 30, start + 49_995)
    return trace


def test_a_pageable_copy_gains_what_pinned_memory_would_save(why):
    finding = why(with_copies("Pageable"))["findings"][0]
    assert (finding["cause"], finding["gain_percent"]) == ("exposed copy", pytest.approx(60, abs=0.2))
    assert "from pageable memory" in finding["advice"]
    assert "6.25 GB/s" in finding["advice"]


def test_a_pinned_copy_gains_only_as_much_as_there_is_work_to_hide_it_behind(why):
    assert first(why(with_copies("Pinned")))[::2] == ("exposed copy", pytest.approx(20, abs=0.2))


def test_host_work_that_the_device_hides_is_no_finding(why):
    trace = Trace()
    for step, start in enumerate(range(0, 100_000, 10_000)):
        trace.marker(f"ProfilerStep#{step + 1}", start, start + 10_000).kernel(
            start + 10, start + 9990, start
        )
        trace.function("prepare", start + 10, start + 9000).call(
            "cudaDeviceSynchronize", start + 9000, start + 9995
        )
    assert [finding["cause"] for finding in why(trace)["findings"]] == ["device work"]


def test_a_trace_with_no_host_events_says_what_to_record(why):
    trace = Trace()
    for start in range(0, 100_000, 10_000):
        trace.kernel(start, start + 1000, launch=False)
    finding = why(trace)["findings"][0]
    assert (finding["cause"], finding["gain_percent"]) == ("unknown", None)
    assert "Record the host's calls" in finding["advice"]


def test_a_rank_is_faster_only_until_another_is_the_slowest(tmp_path):
    for rank, work in enumerate([4000, 10_000, 7000]):
        trace = Trace(rank)
        for step, start in enumerate(range(0, 110_000, 11_000)):
            trace.marker(f"ProfilerStep#{step + 1}", start, start + 11_000)
            trace.function("solve", start, start + 4000)
            trace.function(f"extra{rank}", start + 4000, start + work)
            trace.marker("gloo:all_reduce", start + work, start + 11_000)
        trace.write(tmp_path / f"job/rank{rank}.json")
    finding = Run(tmp_path / "job").why()["findings"][0]
    assert (finding["cause"], finding["where"]) == ("imbalance", "extra1")
    assert finding["gain_percent"] == pytest.approx(100 * 3 / 11, abs=0.2)
    assert "Rank 1" in finding["advice"]
    assert "a gain of 27%" in lanescope("predict", tmp_path / "job", "--faster", "extra1=inf").stdout
    assert "a gain of 0%" in lanescope("predict", tmp_path / "job", "--faster", "extra2=inf").stdout


@needs_public_traces
def test_the_public_traces_get_the_findings_that_their_owners_drew():
    assert first(Run(PUBLIC_TRACES / "resnet50-0-workers.json.gz").why())[0] == "data loading"
    assert first(Run(PUBLIC_TRACES / "h100-bert.json.gz").why())[0] == "launch bound"
    finding = Run(PUBLIC_TRACES / "four-ranks-collectives.json.gz").why()["findings"][0]
    assert finding["cause"] == "imbalance"
    assert "Rank 3" in finding["advice"]


def first_of_recording(record, loop_name):
    """A loaded machine adds waits for a core, which are no part of these programs."""
    explanation = record(PYTHON, WAITING, loop_name).why()
    return explanation, next(it for it in explanation["findings"] if it["cause"] != "waiting for a core")


@pytest.mark.parametrize(
    ("loop_name", "cause", "where", "code", "steps"),
    [
        ("twice", "sleeping", "nap", "the nap", 12),
        ("pool", "sleeping", "nap", "the nap", 20),
        ("launcher", "sleeping", "nap", "the nap", 12),
        ("command", "waiting", "run_command", "the command", 20),
    ],
)
def test_a_wait_is_followed_to_the_line_to_change(record, loop_name, cause, where, code, steps):
    explanation, finding = first_of_recording(record, loop_name)
    assert (finding["cause"], finding["where"], finding["line"]) == (cause, where, line_of(WAITING, code))
    assert finding["gain_percent"] > 55
    assert explanation["steps"]["count"] == steps


def test_the_function_that_holds_the_time_is_found_in_a_library_beside_idle_threads(record):
    _, finding = first_of_recording(record, "idle_threads")
    assert finding["where"].endswith("find_longest_match")
    assert (finding["file"], finding["line"]) == (str(WAITING), line_of(WAITING, "the comparison"))


def test_one_step_with_a_device_has_no_later_step_to_compare_its_start_up_with(why):
    trace = Trace().marker("ProfilerStep#0", 0, 1000).kernel(100, 200).kernel(1005, 1100, launch=1000)
    assert why(trace)["devices"][0]["idle_ns"] == 805_000


def test_no_gain_is_told_where_launches_lack_their_ops(why):
    trace = Trace().kernel(10, 20).kernel(20_000, 20_010)
    for number, start in enumerate(range(100, 19_000, 1000), 100):
        trace.span("cuda_runtime", "cudaLaunchKernel", start, start + 5, correlation=number)
        trace.call("cudaDeviceSynchronize", start + 10, start + 900)
    findings = why(trace)["findings"]
    assert findings
    assert all(it["gain_percent"] is None and "lack their ops" in it["advice"] for it in findings)


def test_ranks_whose_waits_are_not_recorded_do_not_hide_a_gain(tmp_path):
    for rank, extra in enumerate(["spin", "log"]):
        loop(lambda n, extra=extra: [("fit", 2000), (extra, 6000)], trace=Trace(rank)).write(
            tmp_path / f"job/{rank}.json"
        )
    assert "a gain of 75%" in lanescope("predict", tmp_path / "job", "--faster", "log=inf").stdout
    assert "--mpi" in Run(tmp_path / "job").why()["notes"][0]


def test_a_call_that_comes_in_every_third_round_is_no_rare_event(why):
    explanation = why(loop(lambda n: [("ask", 2000), *[("total", 9000)] * (n % 3 == 2)], 60))
    assert not any(finding["slow_steps"] for finding in explanation["findings"])


def test_a_rank_that_has_no_work_at_all_is_an_imbalance(tmp_path):
    for rank, work in enumerate([10_000, 20]):
        trace = Trace(rank)
        for step, start in enumerate(range(0, 101_000, 10_100)):
            trace.marker(f"ProfilerStep#{step + 1}", start, start + 10_100)
            trace.function("solve", start, start + work).marker(
                "gloo:all_reduce", start + work, start + 10_100
            )
        trace.write(tmp_path / f"job/rank{rank}.json")
    assert first(Run(tmp_path / "job").why()) == ("imbalance", "solve", pytest.approx(49.4, abs=0.2))
