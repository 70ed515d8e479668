"""`export --format cube`, through pycubexr."""

import re
from collections import Counter

import otf2
import pytest
from pycubexr import CubexParser
from pycubexr.utils.exceptions import MissingMetricError
from support.harness import PYTHON, TESTS, Run, lanescope
from support.otf2_archives import write_job

PROGRAMS = TESTS / "export/programs"


class Profile:
    """Each metric's values by call path, with one for each location."""

    def __init__(self, trace, folder):
        path = folder / "profile.cubex"
        self.stderr = lanescope("export", trace, "--format", "cube", "-o", path).stderr
        with CubexParser(path) as cubex:
            self.locations = cubex.get_locations()
            self.regions = {node.region.name: node.region for node in cubex.all_cnodes()}
            self.metrics = {metric.name: self._values(cubex, metric) for metric in cubex.all_metrics()}
            time = cubex.get_metric_values(cubex.get_metric_by_name("time"))
            own = [time.cnode_values(node, convert_to_exclusive=True) for node in cubex.all_cnodes()]
        assert min(min(values) for values in own) > -1e-9

    @staticmethod
    def _values(cubex, metric):
        def path(node):
            return (*path(node.parent), node.region.name) if node.parent else ()

        try:
            values = cubex.get_metric_values(metric)
        except MissingMetricError:
            return []
        rows = [(path(node), values.cnode_values(node)) for node in cubex.all_cnodes()]
        return [(path, list(row.astype(float))) for path, row in rows]

    def by_name(self, metric):
        sums = Counter()
        for path, values in self.metrics[metric]:
            sums[path[-1] if path else None] += sum(values)
        return sums

    def at(self, metric, *ending):
        (values,) = [values for path, values in self.metrics[metric] if path[-len(ending) :] == ending]
        return values


def test_visits_and_times_are_those_of_the_spans(record, tmp_path):
    run = record(PYTHON, PROGRAMS / "crossing.py")
    profile = Profile(run.path, tmp_path)
    assert profile.by_name("visits") == {None: 1, **run.counts()}
    durations = run.column("SELECT end_ns - start_ns FROM spans WHERE name = 'work'")
    assert profile.by_name("time")["work"] == pytest.approx(sum(durations) / 1e9)
    assert profile.at("visits", "main", "first", "second", "work") == [1]
    assert profile.at("visits", "main", "begin", "split") + profile.at("visits", "main", "split") == [1, 0]
    assert (profile.regions["work"].mod, profile.regions["work"].begin) == (str(PROGRAMS / "crossing.py"), 21)
    assert set(re.findall(r"\d+ of (\w+)", profile.stderr)) <= {"line_samples", "waits"}


def test_each_thread_has_its_own_values(record, tmp_path):
    code = """if True:
        import threading
        def work(): pass
        def loop(count):
            for _ in range(count): work()
        for count in range(1, 41):
            thread = threading.Thread(target=loop, args=[count])
            thread.start()
            thread.join()
    """
    run = record(PYTHON, "-c", code)
    profile = Profile(run.path, tmp_path)
    assert [it.name for it in profile.locations] == ["Master thread"] + [
        f"Pthread thread {n}" for n in range(1, 41)
    ]
    visits = profile.at("visits", "loop", "work")
    assert (visits[0], sorted(visits)) == (0, list(range(41)))
    extremes = (
        "SELECT min(end_ns - start_ns) / 1e9, max(end_ns - start_ns) / 1e9 FROM spans WHERE name = 'work'"
    )
    found = zip(profile.at("min_time", "work")[1:], profile.at("max_time", "work")[1:])
    assert sorted(found) == sorted(run.rows(f"{extremes} GROUP BY tid"))


def test_calls_beyond_the_depth_limit_collapse_and_are_counted(record, tmp_path):
    run = record(PYTHON, "-c", "def down(n): n and down(n - 1)\ndown(149)")
    profile = Profile(run.path, tmp_path)
    visits = profile.by_name("visits")
    assert (visits["down"], visits["COLLAPSE"]) == (99, 1)
    assert " 51 of spans (too deep" in profile.stderr


def test_streams_are_locations(replay, tmp_path):
    run = replay()
    profile = Profile(run.path, tmp_path)
    on_device = [index for index, location in enumerate(profile.locations) if location.type == "gpu"]
    visits = Counter()
    for path, values in profile.metrics["visits"][1:]:
        visits[path[-1]] += sum(values[index] for index in on_device)
    assert +visits == dict(run.rows("SELECT name, count(*) FROM device_ops GROUP BY 1"))


def test_bytes_parameters_and_pauses(tmp_path):
    profile = Profile(write_job(tmp_path / "job"), tmp_path)
    assert [it.name for it in profile.locations] == ["Master thread", "Master thread", "Device 0, stream 7"]
    assert profile.at("bytes_sent", "MPI_Start") == [100, 8, 0]
    assert profile.at("bytes_received", "MPI_Wait") == [8, 100, 0]
    assert profile.at("io_bytes_read", "__main__:main") == [4, 0, 0]
    assert profile.at("time", "__main__:main", "size=-3", "mode=fast") == [9e-6, 0, 0]
    assert profile.at("time", "MEASUREMENT OFF") == [0, 5e-6, 0]
    assert "no place for 4 rows: 2 of communicators, 2 of counters" in profile.stderr


def test_a_parameter_in_a_loop_gives_siblings_for_the_values_with_the_most_time(tmp_path):
    with otf2.writer.open(str(tmp_path / "loop"), timer_resolution=10**9) as archive:
        define = archive.definitions
        events = archive.event_writer("main", group=define.location_group("p", system_tree_parent=None))
        main, work = define.region("main"), define.region("work")
        step = define.parameter("step", parameter_type=otf2.ParameterType.INT64)
        events.enter(0, main)
        for number in range(1100):
            events.parameter_int(3 * number + 1, step, number)
            events.enter(3 * number + 2, work)
            events.leave(3 * number + 3, work)
        events.leave(4000, main)
    profile = Profile(tmp_path / "loop", tmp_path)
    assert sum(profile.at("visits", "main", "step=500", "work")) == 1
    # The last value holds until main ends.
    assert sum(profile.at("visits", "main", "step=1099", "work")) == 1
    assert sum(profile.at("visits", "main", "work")) == 76
    assert "no place for 76 rows" in profile.stderr


def test_odd_names_leave_the_xml_whole(record, tmp_path):
    code = r"import lanescope; lanescope.mark('<a & \'b\' \"c\">\0\n\uffff é')"
    profile = Profile(record(PYTHON, "-c", code).path, tmp_path)
    assert profile.by_name("visits")["<a & 'b' \"c\">\\u{0}\\n\\u{ffff} é"] == 1


def test_a_job_of_another_tool(tmp_path):
    run = Run(TESTS / "data/gloo")
    names = run.column("SELECT name FROM spans UNION ALL SELECT name FROM device_ops")
    assert Profile(run.path, tmp_path).by_name("visits") == Counter([None] * 3 + names)
