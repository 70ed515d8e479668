"""Tasks that take turns on a thread: coroutines, generators and greenlets."""

import json
import subprocess

import pytest
from support.harness import PYTHON, ROOT, TESTS, VERSIONS, environment, interpreter, lanescope

PROGRAMS = TESTS / "python/programs"
TASKS = PROGRAMS / "tasks.py"
REQUESTS = "SELECT end_ns - start_ns, args ->> 'id' FROM spans WHERE kind = 'marker' AND name = 'request'"
GEVENT_SERVER = """
from gevent import monkey; monkey.patch_all()
import gevent, gevent.pywsgi, lanescope, time, urllib.request
def application(environ, start_response):
    with lanescope.region("request"):
        time.sleep(0.05)
        lanescope.parameter("id", int(environ["PATH_INFO"][1:]))
    start_response("200 OK", [])
    return [b""]
server = gevent.pywsgi.WSGIServer(("127.0.0.1", 0), application, log=None)
server.start()
fetch = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
gevent.joinall([gevent.spawn(fetch, f"http://127.0.0.1:{server.server_port}/{n}") for n in range(50)])
"""


def check_requests(run, count):
    """Each request counts in full, and has its own parameter."""
    lengths_ns, ids = zip(*run.rows(REQUESTS), strict=True)
    (row,) = [marker for marker in run.report()["markers"] if marker["name"] == "request"]
    assert (row["count"], row["total_ns"], sorted(ids)) == (count, sum(lengths_ns), list(range(count)))
    assert run.losses() == []
    return dict(zip(ids, lengths_ns, strict=True))


@pytest.mark.parametrize("case", ["decorated", "managed", "cancelled", "pushed", "generated", "threaded"])
def test_concurrent_regions_are_no_recursion(record, case):
    lengths_ns = check_requests(record(PYTHON, TASKS, case), 4)
    assert case == "generated" or lengths_ns[0] >= 2e8


@pytest.mark.parametrize("options", [[], ["--python=off"]])
def test_self_time_leaves_out_only_the_regions_of_the_same_task(record, python_of_each_hook, options):
    run = record(*options, python_of_each_hook, TASKS, "handle")
    check_requests(run, 4)
    inner_ns = run.value("SELECT sum(end_ns - start_ns - self_ns) FROM spans WHERE name = 'request'")
    queries = "SELECT sum(end_ns - start_ns), sum(self_ns) FROM spans WHERE name = 'query'"
    assert run.rows(queries) == [(inner_ns, inner_ns)]
    assert "request;request" not in lanescope("export", run.path, "--format=folded", "-o-").stdout


def test_an_eager_task_is_no_part_of_the_one_that_makes_it(record):
    run = record(interpreter("3.13"), TASKS, "fan_out")
    lengths_ns = check_requests(run, 7)
    assert run.value("SELECT self_ns FROM spans WHERE args ->> 'id' = 0") == lengths_ns[0]


def test_true_recursion_counts_once(record, python):
    run = record(python, TASKS, "recurse")
    outermost = "SELECT rtrim(name, ' 0123456789'), count(*), sum(NOT reentered) FROM spans"
    assert run.rows(outermost + " WHERE kind = 'marker' GROUP BY 1") == [
        ("awaits", 8, 2),
        ("block", 4, 1),
        ("level", 150, 50),
        ("yields", 8, 2),
    ]
    depths = run.column("SELECT args FROM spans WHERE name = 'block' AND kind = 'marker' ORDER BY start_ns")
    assert [json.loads(args) for args in depths] == [{"depth": depth} for depth in [3, 2, 1, 0]]


def test_a_region_that_a_generator_ends_before_it_yields_is_nested_as_any_other(record):
    run = record(PYTHON, TASKS, "epoch")
    markers = "FROM spans WHERE kind = 'marker'"
    epoch_ns = run.value(f"SELECT end_ns - start_ns {markers} AND name = 'epoch'")
    assert run.rows(f"SELECT sum(self_ns), sum(detached) {markers}") == [(epoch_ns, 0)]


@pytest.mark.parametrize("case", ["train", "train_plainly"])
def test_a_region_around_a_yield_encloses_the_loops_body(record, case):
    run = record(PYTHON, TASKS, case)
    markers = "FROM spans WHERE kind = 'marker'"
    steps_ns = run.value(f"SELECT sum(end_ns - start_ns) {markers} AND name = 'step'")
    assert run.rows(f"SELECT count(*), sum(self_ns), sum(detached) {markers}") == [(6, steps_ns, 0)]
    assert "step;forward" in lanescope("export", run.path, "--format=folded", "-o-").stdout


@pytest.mark.parametrize("version", VERSIONS)
def test_each_greenlet_has_its_own_stack(record, version):
    command = [interpreter(version), PROGRAMS / "greenlets.py"]
    path = {"PYTHONPATH": f"{ROOT}/python:{ROOT}/.tools/greenlet/{version}"}
    run = record(*command, env=path)
    assert run.stdout == subprocess.check_output(command, env=environment(**path), text=True)
    check_requests(run, 40)
    own = f"FROM spans WHERE file = '{command[1]}' AND kind = 'python'"
    self_ns = dict(run.rows(f"SELECT name, sum(self_ns) {own} GROUP BY name"))
    assert self_ns["busy"] >= 12 * 2e7 and self_ns["killed"] >= 2e7
    # No thread is in two greenlets at once, whatever the machine's load.
    overlaps = "SELECT count(*) FROM spans a, spans b WHERE a.name = 'idle' AND b.name = 'busy'"
    assert run.value(overlaps + " AND a.start_ns < b.end_ns AND b.start_ns < a.end_ns") == 0
    depths = f"SELECT DISTINCT name, depth {own} AND name IN ('busy', 'idle', 'main') ORDER BY 1"
    assert run.rows(depths) == [("busy", 0), ("idle", 0), ("main", 1)]
    counts = {function["name"]: function["count"] for function in run.report()["functions"]}
    assert (counts["busy"], counts["pause"], counts["main"]) == (4, 105, 1)
    changes = json.loads(lanescope("diff", run.path, run.path, "--json").stdout)["functions"]
    assert [change["after_count"] for change in changes if change["name"] == "busy"] == [4]
    assert run.rows(f"SELECT max(depth) < 6, sum(unfinished) {own}") == [(1, 0)]


def test_a_gevent_server(record):
    run = record(PYTHON, "-c", GEVENT_SERVER)
    assert min(check_requests(run, 50).values()) >= 4e7
    assert run.value("SELECT count(DISTINCT depth) FROM spans WHERE name = 'application'") == 1


def test_native_regions_that_end_out_of_turn_are_no_recursion(record, build):
    run = record(build(PROGRAMS / "event_loop.c"))
    assert run.rows("SELECT reentered, self_ns = end_ns - start_ns FROM spans") == [(0, 1)] * 4


def test_a_greenlets_samples_have_only_its_own_frames(record):
    run = record("--sample", "--python=off", PYTHON, PROGRAMS / "greenlets.py")
    stacks = run.column("SELECT DISTINCT stack FROM samples WHERE stack LIKE '%busy%'")
    assert {stack.split(";")[0] for stack in stacks} == {"busy"}
    check_requests(run, 40)
