"""`export --format timemory`, through Hatchet."""

import json
import statistics

import pandas
import pytest
from hatchet import GraphFrame
from lanescope.testing import check_timemory
from support.harness import PYTHON, TESTS, Run, lanescope

pytestmark = pytest.mark.filterwarnings("ignore::pandas.errors.Pandas4Warning")


def export(trace, folder, *options):
    path = folder / "profile.json"
    return path, lanescope("export", trace, "--format", "timemory", "-o", path, *options).stderr


def chrome(folder, *events):
    """Each event is a name, a start and a length in seconds, and may have a tid and a pid."""
    keys = ["name", "ts", "dur", "tid", "pid"]
    rows = [
        dict(zip(keys, (name, start * 1e6, length * 1e6, *ids, 1, 1))) for name, start, length, *ids in events
    ]
    (folder / "trace.json").write_text(json.dumps([{"ph": "X", **row} for row in rows]))
    return folder / "trace.json"


NESTED = [("main", 0, 20), ("solve", 1, 2), ("solve", 4, 7), ('a "step"', 5, 1), ("save", 12, 3)]


def test_both_layouts_have_the_counts_and_statistics(tmp_path):
    path, _ = export(chrome(tmp_path, *NESTED), tmp_path)
    profiles = json.loads(path.read_text())["timemory"]
    assert list(profiles) == ["wall_clock", "trip_count"]
    (rank,) = profiles["wall_clock"]["ranks"]
    assert [
        (it["prefix"], it["depth"], it["entry"]["laps"], it["entry"]["accum"]) for it in rank["graph"]
    ] == [
        ("|0>>> main", 0, 1, 20 * 10**9),
        ("|0>>> |_solve", 1, 2, 9 * 10**9),
        ('|0>>>   |_a "step"', 2, 1, 10**9),
        ("|0>>> |_save", 1, 1, 3 * 10**9),
    ]
    assert rank["graph"][1]["stats"] == pytest.approx(
        {"sum": 9, "count": 2, "min": 2, "max": 7, "sqr": 53, "mean": 4.5, "stddev": statistics.stdev([2, 7])}
    )
    frame = GraphFrame.from_timemory(str(path))
    columns = ["sum.wall_clock (inc)", "sum.wall_clock", "max.wall_clock", "sum.trip_count (inc)"]
    assert frame.dataframe.set_index("name")[columns].T.to_dict("list") == {
        "main": [20, 8, 8, 1],
        "solve": [9, 8, 6, 2],
        'a "step"': [1, 1, 1, 1],
        "save": [3, 3, 3, 1],
    }
    (root,) = frame.graph.roots
    assert sorted(child.frame["name"] for child in root.children) == ["save", "solve"]


@pytest.mark.parametrize("other", [(2, 1), (2, 2)], ids=["thread", "process"])
def test_hatchet_reads_several_threads_and_processes(tmp_path, other):
    path, _ = export(chrome(tmp_path, *NESTED, ("main", 0, 5, *other)), tmp_path)
    # Hatchet fills the gaps in a column of text with 0, which the text type of pandas 3 refuses.
    with pandas.option_context("future.infer_string", False):
        rows = GraphFrame.from_timemory(str(path)).dataframe
    assert sorted(it for it in rows[rows["name"] == "main"]["sum.wall_clock (inc)"] if it) == [5, 20]


def test_a_window_keeps_what_touches_it(tmp_path):
    path, _ = export(chrome(tmp_path, *NESTED), tmp_path, "--from", "11.5s")
    assert check_timemory(path).details["calls"] == [("main", 1, 0), ("save", 1, 1)]


def test_every_span_and_op_of_a_run_is_counted(tmp_path):
    run = Run(TESTS / "data/runs/v1")
    ranks = json.loads(export(run.path, tmp_path)[0].read_text())["timemory"]["trip_count"]["ranks"]
    rows = run.value("SELECT (SELECT count(*) FROM spans) + (SELECT count(*) FROM device_ops)")
    assert sum(node["entry"]["laps"] for rank in ranks for node in rank["graph"]) == rows


def test_calls_that_lie_too_deep_become_one_node_and_are_counted(record, tmp_path):
    run = record(PYTHON, "-S", "-c", "def f(n): return n and f(n - 1)\nf(499)")
    path, warning = export(run.path, tmp_path)
    assert [it for it in check_timemory(path).details["calls"] if it.depth >= 255] == [
        ("f", 1, 255),
        ("(deeper calls)", 1, 256),
    ]
    assert " 245 of spans" in warning
