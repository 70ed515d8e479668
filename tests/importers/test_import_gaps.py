"""What another tool's trace lacks without saying so: the ops of launches, and the times of events."""

import pytest
from support import pftrace
from support.chrome_json import call, device_totals, kernel, loss_counts, span, write
from support.harness import Run

EPOCH_US = 1_700_000_000_000_000


@pytest.fixture
def trace(tmp_path):
    return lambda events, **header: write(tmp_path / "trace.json", events, **header)


def steps(launch, served, count=10, start=1000):
    """Each step launches 900 µs of work and waits for it. Only the steps in `served` have their kernel."""
    events = []
    for step in range(count):
        at = start + 1000 * step
        events += [call(launch, at, step + 1), call("cudaStreamSynchronize", at + 20, 100 + step, 950)]
        events += [kernel(at + 30, 900, step + 1)] * (step in served)
    return events


@pytest.mark.parametrize(
    ("launch", "served"),
    [
        ("cudaGraphLaunch", {0, 9}),
        ("cudaLaunchKernel", {0, 1, 2}),
        ("cuLaunchKernelEx", {7, 8, 9}),
        ("hipExtModuleLaunchKernel", set(range(9))),
        ("urEnqueueKernelLaunch", set()),
        ("musaLaunchKernel", {0, 9}),
        ("hipLaunchByPtr", {0, 9}),
    ],
)
def test_launches_without_an_op_are_a_loss(trace, launch, served):
    run = trace(steps(launch, served))
    missing = 10 - len(served)
    assert loss_counts(run) == [("device_ops_missing", missing)]
    assert f"{missing} of 10, such as {launch}" in run.losses()[0]


def test_launches_without_an_op_are_a_loss_in_a_perfetto_trace_too(tmp_path):
    packets = [pftrace.thread(1, 7, 7)]
    for id in (1, 2):
        packets += [pftrace.event(100 * id, pftrace.BEGIN, 1, "hipLaunchKernel", "api", correlation=id)]
        packets += [pftrace.event(100 * id + 10, pftrace.END, 1)]
    (tmp_path / "trace").write_bytes(b"".join(packets))
    assert loss_counts(Run(tmp_path / "trace")) == [("device_ops_missing", 2)]


def test_launches_are_counted_where_nothing_has_a_correlation(trace):
    events = steps("cudaLaunchKernel", {1, 5, 8})
    for event in events:
        del event["args"]["correlation"]
    assert loss_counts(trace(events)) == [("device_ops_missing", 7)]


@pytest.mark.parametrize(
    "more",
    [
        pytest.param(
            [call("cudaMemsetAsync", 1980, 50), call("cudaLaunchHostFunc", 2980, 51)], id="no kernel"
        ),
        pytest.param(
            [
                call("cudaStreamBeginCapture", 1975, 50, 1),
                call("cudaLaunchKernel", 1980, 51, 1),
                call("cudaLaunchKernel", 1982, 52, 1, tid=8),
                call("cudaStreamEndCapture", 1990, 53, 1),
            ],
            id="captured",
        ),
        pytest.param(
            [call("cudaLaunchKernel", 500, 50), call("cudaStreamEndCapture", 600, 51)], id="within a capture"
        ),
        pytest.param([call("cuLaunchKernel", 1002, 50, 5)], id="the driver's call within the runtime's"),
        pytest.param(
            [
                call("cudaLaunchKernel", 11_000, 50),
                kernel(11_020, 5000, 50),
                call("cudaLaunchKernel", 11_100, 51),
            ],
            id="still queued at the end",
        ),
    ],
)
def test_calls_that_rightly_have_no_op_are_no_loss(trace, more):
    assert trace(steps("cudaLaunchKernel", range(10)) + more).losses() == []


def test_a_trace_that_was_thinned_of_both_calls_and_ops_has_a_loss(trace):
    events = [*steps("cudaGraphLaunch", {0}, 1), call("cudaLaunchKernel", 900, 2)]
    assert loss_counts(trace(events)) == [("device_ops_missing", 1)]
    assert loss_counts(trace(events + [kernel(2000 + id, 1, id) for id in (3, 4)])) == [
        ("device_ops_missing", 1)
    ]


@pytest.mark.parametrize(
    ("start", "duration"),
    [
        (0, 0),
        (0, EPOCH_US + 2000),
        (1, 900),
        (-EPOCH_US, 0),
        (EPOCH_US - 10**9, 900),
        (EPOCH_US + 1030, 2**32),
    ],
)
def test_an_op_with_a_false_time_is_a_loss_and_stretches_nothing(trace, start, duration):
    run = trace([*steps("cudaLaunchKernel", {0, 2}, 3, EPOCH_US), kernel(start, duration, 2)])
    assert device_totals(run) == [(2, 2_900_000, 1_100_000)]
    assert run.rows("SELECT start_ns, end_ns - start_ns FROM processes") == [(EPOCH_US * 1000, 2_970_000)]
    assert loss_counts(run) == [("device_ops_missing", 1)]


@pytest.mark.parametrize("duration", [900, 5_001_930])
def test_an_op_at_zero_is_a_loss_where_the_clock_started_seconds_before_the_first_launch(trace, duration):
    run = trace([*steps("cudaLaunchKernel", {0, 2}, 3, 5_000_000), kernel(0, duration, 2)])
    assert device_totals(run) == [(2, 2_900_000, 1_100_000)]
    assert loss_counts(run) == [("device_ops_missing", 1)]


def test_calls_and_ops_at_zero_may_be_the_greater_part(trace):
    untimed = [it for id in range(50, 55) for it in (call("cudaLaunchKernel", 0, id, 0), kernel(0, 0, id))]
    run = trace(steps("cudaLaunchKernel", {0, 1}, 2, 4_000_000) + untimed, baseTimeNanoseconds=10**18)
    assert device_totals(run) == [(2, 1_900_000, 100_000)]
    assert run.column("SELECT start_ns FROM processes") == [10**18 + 4_000_000_000]
    assert loss_counts(run) == [("bad_times", 5), ("device_ops_missing", 5)]


def test_a_false_time_does_not_stretch_an_unfinished_span(trace):
    begin = dict(ph="B", name="open", pid=7, tid=7, ts=100)
    run = trace([begin, span("a", 110, 10), span("b", 130, 10), span("garbage", EPOCH_US, 1)])
    assert run.rows("SELECT name, end_ns FROM spans ORDER BY 1") == [
        ("a", 120_000),
        ("b", 140_000),
        ("open", 140_000),
    ]
    assert loss_counts(run) == [("bad_times", 1)]


@pytest.mark.parametrize(
    "events",
    [
        pytest.param([span("start", 0, 0), span("work", 5e6, 10)], id="a mark at zero"),
        pytest.param([call("cudaFree", 0, 1, 3e6), span("work", 3e6, 10)], id="a slow first call"),
        pytest.param(
            [kernel(10, 5, 1), kernel(20, 5, 2), kernel(86_400e6, 5, 3)], id="a server that idles for a day"
        ),
        pytest.param(
            [call("cudaLaunchKernel", 5, 1), kernel(20, 600e6, 1)], id="a kernel that nothing waits for"
        ),
        pytest.param([span("a", 5, 1, pid=1), span("b", 200 * 86_400e6, 1, pid=2)], id="two hosts' uptimes"),
    ],
)
def test_times_that_are_only_unusual_are_kept(trace, events):
    run = trace(events)
    kept = run.value("SELECT (SELECT count(*) FROM spans) + (SELECT count(*) FROM device_ops)")
    assert (kept, run.losses()) == (len(events), [])
