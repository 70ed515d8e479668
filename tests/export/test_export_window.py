"""A window of a trace that has many blocks in the store."""

import pytest
from support.harness import PYTHON, Run, lanescope

# One thread ends, and a name is cut, far from the window.
PROGRAM = """
import lanescope, threading
def leaf(): pass
def phase():
    for _ in range(30_000): leaf()
early = threading.Thread(target=leaf, name="early")
early.start(); early.join()
lanescope.mark("x" * 100_000)
for _ in range(6): phase()
"""


@pytest.mark.parametrize(("form", "name"), [("perfetto", "w.pftrace"), ("chrome", "w.json"), ("otf2", "w")])
def test_a_window_has_the_spans_that_touch_it_and_all_threads_and_losses(record, tmp_path, form, name):
    run = record(PYTHON, "-c", PROGRAM)
    zero_ns = run.value("SELECT min(start_ns) FROM processes")
    starts = run.column("SELECT start_ns FROM spans WHERE name = 'leaf' ORDER BY 1")
    first_ns, last_ns = starts[75_000], starts[75_100]
    window = ["--from", f"{first_ns - zero_ns}ns", "--to", f"{last_ns - zero_ns}ns"]
    lanescope("export", run.path, "--format", form, "-o", tmp_path / name, *window)
    exported = Run(tmp_path / name)

    spans = "SELECT name, end_ns - start_ns FROM spans WHERE {} ORDER BY start_ns"
    expected = run.rows(spans.format(f"start_ns <= {last_ns} AND end_ns >= {first_ns}"))
    assert exported.rows(spans.format("1")) == expected and len(expected) >= 103
    for query in ["SELECT name FROM threads ORDER BY 1", "SELECT code, count FROM losses ORDER BY 1, 2"]:
        assert exported.rows(query) == run.rows(query) != []
