"""Predictions, against a simulated device on which the faster program is really run."""

import json
import random

import pytest
from support.harness import PYTHON, TESTS, lanescope
from support.kineto import Trace

STEPS = 12


def simulate(body, speeds):
    """Runs a step's body STEPS times, and returns the trace and the time until all is done."""
    trace, now, free = Trace(), 0, {7: 0, 8: 0}
    for step in range(STEPS):
        start = now
        for kind, name, length, stream in body:
            length /= speeds.get(name, 1)
            if kind == "host":
                trace.function(name, now, now + length)
                now += length
            elif kind == "kernel":
                begin = max(now + 10, free[stream] + 1)
                trace.kernel(begin, begin + length, launch=now, name=name, stream=stream)
                now, free[stream] = now + 5, begin + length
            else:
                end = max(now, *free.values()) + 5
                trace.call("cudaDeviceSynchronize", now, end)
                now = end
        trace.marker(f"ProfilerStep#{step + 1}", start, now)
    return trace, max(now, *free.values())


def predict(run, *wishes):
    return json.loads(lanescope("predict", run.path, "--json", "--faster", *wishes).stdout)


@pytest.mark.parametrize("seed", range(25))
def test_a_prediction_is_what_the_faster_program_takes(tmp_path, seed):
    dice = random.Random(seed)
    kinds = ["host", "kernel", *dice.choices(["host", "kernel", "sync"], [4, 5, 1], k=8)]
    body = [
        (kind, f"{kind}{n}", dice.randint(300, 9000), dice.choice([7, 7, 8])) for n, kind in enumerate(kinds)
    ]
    names = [name for kind, name, *_ in body if kind != "sync"]
    speeds = {name: dice.choice([0.5, 2, 10]) for name in dice.sample(names, 3)}
    trace, before = simulate(body, {})
    _, after = simulate(body, speeds)
    found = predict(
        trace.write(tmp_path / "trace.json"), *(f"{name}={speed}" for name, speed in speeds.items())
    )
    assert found["gain_percent"] == pytest.approx(100 * (1 - after / before), abs=0.5)
    assert found["gain_low_percent"] < found["gain_percent"] < found["gain_high_percent"]
    assert found["predicted_ns"] == pytest.approx(after / STEPS * 1000, rel=0.01)


@pytest.fixture
def overlapped(tmp_path):
    """The host prepares for 6 ms while the device works for 10."""
    body = [("kernel", "big_gemm", 10_000, 7), ("host", "Data.prepare", 6_000, 7), ("sync", "", 0, 7)]
    return simulate(body, {})[0].write(tmp_path / "trace.json")


@pytest.mark.parametrize(
    ("wishes", "gain"),
    [
        (["prepare=inf"], 0),
        (["big_gemm=inf"], 40),
        (["GEMM=1.25"], 20),
        (["*gemm=2x", "Data.*=2"], 50),
        (["prepare=0.4"], -50),
    ],
)
def test_the_gain_ends_where_the_other_path_becomes_the_longer(overlapped, wishes, gain):
    assert predict(overlapped, *wishes)["gain_percent"] == pytest.approx(gain, abs=0.5)


def test_the_text_gives_both_times_and_what_matched(overlapped):
    text = lanescope("predict", overlapped.path, "--faster", "gemm=2").stdout
    assert "A step would take 6.01 ms instead of 10.0 ms, a gain of 40% (38 to 42%)." in text
    assert "gemm matches big_gemm" in text


@pytest.mark.parametrize(
    ("wish", "status", "message"),
    [
        ("nosuch=2", 1, "matches `nosuch`"),
        ("prepare", 2, "a name and a factor"),
        ("prepare=0", 2, "above 0"),
        ("prepare=nan", 2, "above 0"),
        ("prepare=1,5", 2, "such as 2 or 1.5"),
    ],
)
def test_a_wish_that_cannot_be_met_is_refused_with_the_reason(overlapped, wish, status, message):
    assert message in lanescope("predict", overlapped.path, "--faster", wish, status=status).stderr


def test_a_faster_producer_gains_only_until_the_consumer_is_the_slower(record):
    run = record(PYTHON, TESTS / "analysis/programs/pipeline.py")
    assert predict(run, "consume=inf")["gain_percent"] < 15
    assert 35 < predict(run, "produce=inf")["gain_percent"] < 65
    assert predict(run, "produce=2")["gain_percent"] > 30
