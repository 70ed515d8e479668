"""The causes of idle time, on recordings from a GPU, on public traces, and on a case for each rule."""

import random
import re

import pytest
from support.faults import FAULTS, assert_explained
from support.harness import PUBLIC_TRACES, PYTHON, TESTS, Run, lanescope, line_of, needs_public_traces
from support.kineto import Trace

PROGRAMS = TESTS / "analysis/programs"
IDLE_HOST = PROGRAMS / "idle_host.py"


def causes(owner):
    return [(it["cause"], it["where"], it["idle_ns"] // 1000) for it in owner["causes"]]


@pytest.fixture
def explain(tmp_path):
    return lambda trace: causes(trace.write(tmp_path / "trace.json").why()["devices"][0])


def one_gap():
    """Idle from 1,000 to 11,000, within a function of the user's."""
    return Trace().function("train", 0, 20_000).kernel(100, 1000).kernel(11_000, 12_000)


@pytest.mark.parametrize("name", FAULTS)
def test_each_planted_fault_comes_first_in_its_recording_from_a_gpu(name):
    assert_explained(Run(TESTS / "data/faults" / name), name)


def test_the_text_gives_share_line_and_advice_and_keeps_start_up_apart():
    text = lanescope("why", TESTS / "data/faults/slow_loader").stdout
    assert re.search(
        r"in 39 steps\.\n.*\n +98% +3\.54 s +data loading +Signals.__getitem__ +slow_loader.py:12\n", text
    )
    assert re.search(r"98%  data loading  Signals.__getitem__, slow_loader.py:20 \(gain \d+ to 100%\)", text)
    assert "Load in more worker processes" in " ".join(text.split())
    assert "In start-up it was idle for 352 ms" in text


def test_a_well_fed_device_gets_no_table_of_idle_time():
    *_, first, second = lanescope("why", TESTS / "data/faults/well_fed").stdout.splitlines()
    assert "was well fed" in first
    assert second.startswith("In start-up")


@needs_public_traces
@pytest.mark.parametrize(
    ("workers", "loading_ns", "is_first"), [(0, 286_877_000, True), (4, 2_786_000, False)]
)
def test_resnet_waits_for_its_loader_only_without_workers(workers, loading_ns, is_first):
    (device,) = Run(PUBLIC_TRACES / f"resnet50-{workers}-workers.json.gz").why()["devices"]
    (loading,) = [it for it in device["causes"] if it["cause"] == "data loading"]
    assert (loading["where"], loading["line"], loading["idle_ns"]) == (
        "enumerate(DataLoader)",
        42,
        loading_ns,
    )
    assert (device["causes"][0] is loading) == is_first


@needs_public_traces
def test_every_public_trace_has_the_idle_time_of_its_report():
    paths = [*PUBLIC_TRACES.glob("*.gz"), PUBLIC_TRACES / "two-ranks", PUBLIC_TRACES / "rocprofv3-csv"]
    for run in map(Run, paths):
        reported = {
            (it["process"], it["ops"], it["span_ns"], it["busy_ns"]) for it in run.report()["devices"]
        }
        assert reported == {
            (
                it["process"],
                it["ops"],
                it["span_ns"],
                it["span_ns"] - sum(cause["idle_ns"] for cause in it["causes"]),
            )
            for it in run.why()["devices"]
        }


@pytest.mark.parametrize(
    ("category", "name", "cause", "where"),
    [
        ("python_function", "data.py(3): augment", "host busy", "augment"),
        ("user_annotation", "tokenize", "host busy", "tokenize"),
        ("user_annotation", "enumerate(DataLoader)#_Iter.__next__", "data loading", "enumerate(DataLoader)"),
        ("python_function", "torch/_dynamo/convert_frame.py(9): _compile", "compilation", "torch.compile"),
        (
            "python_function",
            "<built-in function collect>",
            "garbage collection",
            "<built-in function collect>",
        ),
        ("cuda_runtime", "hipMalloc", "allocation", "hipMalloc"),
        ("user_annotation", "gloo:barrier", "waiting for rank", "gloo:barrier"),
    ],
)
def test_a_gap_goes_to_what_the_host_was_in(explain, category, name, cause, where):
    assert explain(one_gap().span(category, name, 500, 10_990))[0][:2] == (cause, where)


def test_a_gap_is_split_between_what_took_turns_in_it(explain):
    trace = one_gap().marker("load batch", 500, 7000).call("cudaMalloc", 7000, 10_000)
    assert explain(trace) == [
        ("data loading", "load batch", 6000),
        ("allocation", "cudaMalloc", 3000),
        ("host busy", "train", 1000),
    ]


def test_what_a_compiler_allocates_and_collects_is_compilation(explain):
    trace = one_gap().marker("entire_frame_compile", 1000, 11_000).call("cudaMalloc", 2000, 3000)
    assert explain(trace.marker("Python GC", 4000, 5000)) == [("compilation", "entire_frame_compile", 10_000)]


def test_a_collection_on_any_thread_stops_the_launching_one(explain):
    assert explain(one_gap().marker("Python GC", 1000, 10_000, tid=8))[0] == (
        "garbage collection",
        "Python GC",
        9000,
    )


def test_a_thread_that_waits_for_another_passes_the_blame_on(explain):
    trace = (
        one_gap().function("wait", 1000, 10_990, "threading.py(320)").function("decode", 900, 10_980, tid=8)
    )
    assert explain(trace)[0][:2] == ("host busy", "decode")


def test_a_backward_thread_between_passes_leaves_the_blame_to_the_main_one(explain):
    trace = Trace().function("log", 0, 20_000).kernel(100, 1000, tid=8).kernel(11_000, 12_000, tid=8)
    assert explain(trace) == [("host busy", "log", 10_000)]


def synced():
    """The host is blocked for 5 ms, until the device has drained."""
    trace = Trace().function("train", 0, 50_000).kernel(100, 6000).span("cpu_op", "aten::item", 990, 6020)
    return trace.call("cudaStreamSynchronize", 1000, 6010)


def test_a_sync_is_blamed_for_the_small_kernels_that_it_kept_from_being_queued(explain):
    trace = synced()
    for start in range(6100, 26_100, 20):
        trace.kernel(start, start + 10)
    assert explain(trace) == [("launch bound", "gemm", 5080), ("blocking sync", "aten::item", 5010)]


def test_long_work_after_a_sync_is_named_for_itself(explain):
    trace = synced().function("log", 6030, 30_000).kernel(30_020, 31_000)
    assert [it[:2] for it in explain(trace)] == [("host busy", "log"), ("blocking sync", "aten::item")]


def test_gaps_between_queued_kernels_are_not_the_fault_of_the_sync_that_awaits_them(explain):
    trace = (
        Trace()
        .kernel(100, 1000, launch=0)
        .kernel(1002, 2000, launch=10)
        .call("cudaDeviceSynchronize", 20, 2010)
    )
    assert explain(trace) == [("launch bound", "gemm", 2)]


@pytest.mark.parametrize(
    ("kernel", "cause"),
    [
        ({"stream": 9}, "waiting for stream"),
        ({"name": "ncclKernel_AllReduce"}, "waiting for rank"),
        ({}, "unknown"),
    ],
)
def test_an_op_that_was_queued_in_time_is_not_the_hosts_fault(explain, kernel, cause):
    trace = (
        Trace()
        .marker("load batch", 50, 9000)
        .kernel(100, 1000, launch=0)
        .kernel(5000, 6000, launch=10, **kernel)
    )
    assert [it[::2] for it in explain(trace)] == [(cause, 4000)]


def test_nothing_is_guessed_where_the_host_is_not_recorded(explain):
    assert explain(Trace().kernel(0, 10, False).kernel(900, 950, False)) == [
        ("unknown", "(ops with no launch record)", 890)
    ]
    assert explain(Trace().kernel(10, 20).kernel(900, 950)) == [
        ("unknown", "(host code that was not recorded)", 880)
    ]


@pytest.mark.parametrize(
    ("step", "first_gap", "start_up"),
    [
        ("step {}", 50_000, 50_000),
        (None, 50_000, 50_000),
        ("step {}", 1000, 0),
        ("ProfilerStep#1{}", 50_000, 0),
    ],
)
def test_a_slow_first_step_is_start_up_unless_a_profiler_began_later(explain, step, first_gap, start_up):
    trace, now = Trace().function("train", 0, 10**6), 100
    for number in range(10):
        gap = 1000 if number else first_gap
        trace.kernel(now + 10, now + 100, name="forward").kernel(
            now + 100 + gap, now + 200 + gap, name="backward"
        )
        if step:
            trace.marker(step.format(number), now, now + 200 + gap)
        now += 200 + gap
    assert {cause: time for cause, _, time in explain(trace)}.get("start-up", 0) == start_up


@pytest.mark.parametrize("seed", range(40))
def test_causes_sum_to_the_idle_time_of_any_trace(tmp_path, seed):
    chance, trace, busy = random.Random(seed), Trace(), {}
    scale = chance.choice([1, 30, 1000])
    names = ["step 1", "load batch", "Python GC", "dynamo", "gloo:barrier", "aten::item", "other"]
    for _ in range(chance.randrange(1, 120)):
        start, tid = chance.randrange(1000), chance.choice([7, 8])
        times = start * scale, (start + chance.choice([0, 1, 5, 40])) * scale
        kind = chance.randrange(4)
        if kind == 0:
            trace.marker(chance.choice(names), *times, tid)
        elif kind == 1:
            trace.call(chance.choice(["cudaFree", "cudaStreamSynchronize", "cudaMemcpy"]), *times, tid)
        else:
            device, launch = chance.randrange(3), chance.choice([None, False, chance.randrange(1000) * scale])
            trace.kernel(*times, launch, chance.choice("ab"), device, chance.randrange(2), tid)
            busy.setdefault(str(device), []).append([time // scale for time in times])
    devices = trace.write(tmp_path / "trace.json").why()["devices"]
    assert [device["device"] for device in devices] == sorted(busy)
    for device in devices:
        ops = busy[device["device"]]
        span = range(min(start for start, _ in ops), max(end for _, end in ops))
        idle = sum(not any(start <= time < end for start, end in ops) for time in span)
        times = [cause["idle_ns"] for cause in device["causes"]]
        assert sum(times) == device["idle_ns"] == idle * scale * 1000
        assert times == sorted(times, reverse=True)
        assert 0 <= device["steady_idle_ns"] <= device["steady_span_ns"] <= device["span_ns"]


def test_with_no_device_the_wall_time_is_explained(record, python_of_each_hook):
    explanation = record(python_of_each_hook, IDLE_HOST).why()
    (host,) = explanation["hosts"]
    assert explanation["devices"] == []
    assert sum(cause["idle_ns"] for cause in host["causes"]) == host["span_ns"]
    by_name = {cause["cause"]: cause for cause in host["causes"]}
    for cause, code in [
        ("sleeping", "time.sleep(0.4)"),
        ("host busy", "def crunch"),
        ("garbage collection", "gc.collect()"),
        ("data loading", "in Loader()"),
        ("waiting", "Event().wait"),
    ]:
        assert (by_name[cause]["file"], by_name[cause]["line"]) == (str(IDLE_HOST), line_of(IDLE_HOST, code))
    assert by_name["paused"]["idle_ns"] >= 50_000_000


def test_the_summary_of_a_recording_names_the_top_causes(tmp_path):
    summary = lanescope("record", "-o", tmp_path / "run", PYTHON, IDLE_HOST).stderr
    assert re.search(rf"% +sleeping +nap, \S*idle_host.py:{line_of(IDLE_HOST, 'time.sleep(0.4)')}\b", summary)


def test_collections_are_spans_with_the_line_behind_them(record, python):
    program = (
        "import sys\nprint('gc' in sys.modules)\nimport gc\ngc.disable()\nfor _ in range(3): gc.collect(1)"
    )
    run = record(python, "-S", "-c", program)
    assert run.stdout == "False\n"
    assert run.counts("kind = 'native' AND args ->> 'called_from' = '<string>:5'") == {
        "garbage collection (generation 1)": 3
    }


def test_the_callback_for_collections_takes_any_arguments(record, python):
    calls = [(), (1, 2), ("start", 3), ("start", {}), ("stop", {})]
    program = f"import gc\nfor given in {calls}: gc.callbacks[0](*given)"
    assert record(python, "-c", program).losses() == []


def test_a_function_after_a_sync_is_named_even_in_a_short_step(explain):
    trace = synced().function("sample", 6030, 6900).kernel(6920, 7000)
    assert explain(trace)[0] == ("host busy", "sample", 870)


def test_a_marker_that_only_mentions_a_loader_is_no_data_loading(explain):
    assert explain(one_gap().marker("epoch(dataloader)", 50, 15_000))[0][0] == "host busy"


def test_a_few_steps_at_the_end_do_not_make_all_before_them_start_up(explain):
    trace = Trace().function("main", 0, 10**6)
    for start in range(100, 200_100, 5000):
        trace.kernel(start, start + 10)
    for start in range(200_000, 200_300, 100):
        trace.marker("Optimizer.step#SGD.step", start, start + 100).kernel(
            start + 10, start + 99, name="update"
        )
    assert explain(trace)[0][0] == "host busy"


def test_an_op_that_waits_in_its_queue_before_the_loop_is_no_start_up(tmp_path):
    trace = Trace().kernel(20, 25, name="prepare").kernel(50_000, 50_010, launch=40, name="resolve")
    for number in range(40):
        trace.kernel(50_100 + 200 * number, 50_299 + 200 * number, launch=50_050, name=f"layer {number % 2}")
    (device,) = trace.write(tmp_path / "trace.json").why()["devices"]
    assert causes(device)[0] == ("unknown", "resolve", 49_960)
    assert not device["well_fed"] and device["steady_span_ns"] > 57_000_000
