"""The viewer's answers, checked against SQL, and its guards."""

import json
import os
import random
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path

import pytest
from support import kineto
from support.harness import PYTHON, TESTS, Job, Run, lanescope, perfetto, wait_until

GPU_RUN = TESTS / "data/faults/item_in_loop"
ENDLESS = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT {} FROM n"
ALL_TIME = {"from": -(2**40), "to": 2**40}
ROUTES = [
    "session",
    "overview",
    "picture",
    "pick",
    "find",
    "source",
    "flames",
    "statistics",
    "perfetto",
    "sql",
]


def lane_of(overview, kind):
    return next(number for number, lane in enumerate(overview["lanes"]) if lane["kind"] == kind)


def totals(viewer, key, field="count", **window):
    statistics, sums = viewer.ask("statistics", **(window or ALL_TIME)), {}
    assert statistics["row_count"] == len(statistics["rows"])
    for label, total in statistics["rows"]:
        name = statistics["labels"][str(label)][key]
        sums[name] = sums.get(name, 0) + total[field]
    return sums


@pytest.mark.parametrize(
    "path", [*(TESTS / "data/runs").iterdir(), GPU_RUN, TESTS / "data/gloo"], ids=lambda path: path.name
)
def test_every_span_and_op_is_on_the_timeline(view, path):
    viewer, run = view(path), Run(path)
    drawn = totals(viewer, "kind")
    counts = (
        "SELECT kind, count(*) FROM (SELECT kind, process, end_ns FROM {}) e JOIN processes p USING (process)"
    )
    kept = " WHERE e.end_ns >= coalesce(kept_from_ns, e.end_ns) GROUP BY 1"
    expected = {
        kind: count for it in ["spans", "device_ops"] for kind, count in run.rows(counts.format(it) + kept)
    }
    assert {kind: count for kind, count in drawn.items() if kind not in ["cause", "sample"]} == expected
    assert viewer.ask("overview")["undrawn"] == 0


def test_the_gaps_sum_to_the_causes_and_the_calls_to_the_report(view):
    viewer, run = view(GPU_RUN), Run(GPU_RUN)
    gaps = totals(viewer, "cause", "total_ns")
    assert gaps.pop(None) and gaps == {it["cause"]: it["idle_ns"] for it in run.why()["devices"][0]["causes"]}
    flames = viewer.ask("flames")
    forward = [node for node in flames["calls"] if flames["labels"][str(node[1])]["name"] == "Linear.forward"]
    expected = run.rows("SELECT sum(end_ns - start_ns), count(*) FROM spans WHERE name = 'Linear.forward'")
    assert [tuple(node[2:]) for node in forward] == expected
    assert flames["labels"][str(flames["calls"][forward[0][0]][1])]["name"] == "Module._call_impl"


def test_a_range_counts_only_what_lies_within_it(view, tmp_path):
    trace = kineto.Trace().function("outer", 0, 100).function("outer", 10, 60).function("inner", 20, 50)
    viewer = view(trace.write(tmp_path / "t.json").path)
    window = {"from": 30_000, "to": 80_000}
    statistics = viewer.ask("statistics", **window)
    rows = {
        (it := statistics["labels"][str(label)])["kind"] + " " + it["name"]: row
        for label, row in statistics["rows"]
    }
    assert rows["python inner"]["total_ns"] == 20_000
    assert rows["python outer"] == {"count": 2, "total_ns": 50_000, "self_ns": 30_000, "max_ns": 50_000}


def test_ops_and_markers_that_overlap_get_rows_of_their_own(view, tmp_path):
    chance, trace = random.Random(1), kineto.Trace()
    for number in range(300):
        start = chance.randrange(10, 2000)
        trace.kernel(start, start + chance.randrange(5, 90), launch=False, name=f"k{number}")
        trace.marker(f"m{number}", start, start + chance.randrange(5, 90))
    viewer = view(trace.write(tmp_path / "t.json").path)
    lanes = [
        (number, it) for number, it in enumerate(viewer.ask("overview")["lanes"]) if it["kind"] != "idle"
    ]
    rows = ",".join(f"{number}:0-{lane['levels']}" for number, lane in lanes)
    picture = viewer.ask("picture", **{"from": 0, "to": 2_200_000}, pixels=4000, rows=rows)
    assert sum(len(row["slices"]) for row in picture["rows"]) == 600
    for row in picture["rows"]:
        assert all(a[0] + a[1] <= b[0] for a, b in zip(row["slices"], row["slices"][1:]))


def test_a_picture_is_no_larger_for_many_more_events(view, record):
    run = record(PYTHON, TESTS / "record/programs/tiny_calls.py", 1)
    viewer = view(run.path)
    overview = viewer.ask("overview")
    rows = f"{lane_of(overview, 'thread')}:0-1000"
    picture = viewer.ask("picture", **{"from": 0, "to": overview["end_ns"]}, pixels=100, rows=rows)
    assert overview["summary"]["spans"] > 100_000 and len(picture["rows"]) > 10
    assert max(len(row["slices"]) + len(row["crowds"]) for row in picture["rows"]) <= 150


def test_a_search_visits_each_match_once_in_either_direction(view):
    viewer, run = view(GPU_RUN), Run(GPU_RUN)
    zero_ns = viewer.ask("overview")["zero_ns"]
    starts = run.column(f"SELECT start_ns - {zero_ns} FROM spans WHERE name = 'cuLibraryLoadData' ORDER BY 1")
    for goal, edge, expected in [("after", -1, starts), ("before", 2**40, starts[::-1])]:
        at, found = {"at": edge}, []
        while answer := viewer.ask("find", goal=goal, text="LIBRARYload", **at):
            item = answer["item"]
            at = {"at": item["start_ns"], "at_lane": item["lane"], "at_level": item["level"]}
            found.append(item["start_ns"])
        assert found == expected and len(found) > 5
    longest = viewer.ask("find", goal="longest", kinds="kernel")["item"]
    assert longest["end_ns"] - longest["start_ns"] == run.value(
        "SELECT max(end_ns - start_ns) FROM device_ops WHERE kind = 'kernel'"
    )


def test_a_call_leads_to_the_op_that_it_launched(view):
    viewer = view(GPU_RUN)
    kernel = viewer.ask("find", goal="longest", text="cutlass")
    call = kernel["stack"][-1]
    assert viewer.ask("pick", at=call["start_ns"], at_lane=call["lane"], at_level=call["level"])["ops"] == [
        kernel["item"]
    ]


def test_samples_and_counters_have_lanes(view, record):
    script = """import lanescope
for n in (3, -1, 8, float("nan")): lanescope.counter("depth", n); sum(range(3_000_000))"""
    viewer = view(record("--sample", PYTHON, "-c", script).path)
    overview = viewer.ask("overview")
    (number,) = [number for number, lane in enumerate(overview["lanes"]) if lane["name"] == "depth"]
    picture = viewer.ask(
        "picture", **{"from": 0, "to": overview["end_ns"]}, pixels=1000, rows=f"{number}:0-1"
    )
    assert [it[2] for it in picture["rows"][0]["readings"] if it[2] == it[3]] == [3, -1]
    assert overview["lanes"][number]["readings"] == [-1, 8] and overview["undrawn"] == 1
    assert len(viewer.ask("flames")["samples"]) > 3 and lane_of(overview, "samples")


def test_the_download_is_the_window_for_perfetto(view, tmp_path):
    trace = kineto.Trace().function("early", 0, 10).function("seen", 20, 30).function("late", 40, 50)
    viewer = view(trace.write(tmp_path / "t.json").path)
    (tmp_path / "window").write_bytes(
        viewer.request(viewer.target("perfetto", **{"from": 15_000, "to": 35_000}))[1]
    )
    assert perfetto(tmp_path / "window", "SELECT name FROM slice") == [[("seen",)]]


def cached_indexes(tmp_path):
    return list((tmp_path / "cache").rglob("viewer"))


def test_the_index_is_built_once_and_again_when_the_trace_changes(view, tmp_path):
    def write(name):
        # A small trace is not worth a place in the cache.
        trace = kineto.Trace()
        for start in range(0, 20_000, 10):
            trace.function(name, start, start + 5)
        trace.write(tmp_path / "t.json")

    def first_name_and_index(*options):
        viewer = view(tmp_path / "t.json", *options)
        name = viewer.ask("overview")["summary"]["functions"][0]["name"]
        viewer.stop()
        (index,) = cached_indexes(tmp_path)
        # A link keeps the number of a replaced index from being used again.
        os.link(index, tmp_path / f"link{len(list(tmp_path.iterdir()))}")
        return name, index.stat().st_ino

    write("old")
    first = first_name_and_index()
    assert first[0] == "old" and first_name_and_index() == first != first_name_and_index("--reindex")
    write("new")
    assert first_name_and_index()[0] == "new"
    os.truncate(*cached_indexes(tmp_path), 100)
    assert first_name_and_index()[0] == "new"


def test_the_cache_knows_the_files_of_an_archive_and_a_changed_trace_is_not_mixed_in(view, tmp_path):
    lanescope("export", TESTS / "data/runs/v1-mpi", "--format=otf2", "-o", tmp_path / "otf2")
    anchor = tmp_path / "otf2/traces.otf2"
    whole = view(anchor).ask("overview")["summary"]["spans"]
    cached = view(anchor)
    cached.ask("session")
    max(anchor.parent.glob("traces/*.evt"), key=os.path.getsize).unlink()
    assert view(anchor).ask("overview")["summary"]["spans"] == Run(anchor).report()["spans"] < whole
    assert cached.ask("sql", b"SELECT count(*) FROM spans")["rows"] == [[whole]]


def test_a_device_is_busy_in_a_range_only_while_its_ops_run(view, tmp_path):
    viewer = view(
        kineto.Trace().function("f", 0, 900).kernel(100, 200).kernel(300, 450).write(tmp_path / "t.json").path
    )
    for start, end, busy in [(0, 900, 250), (150, 350, 100), (500, 900, 0)]:
        (device,) = viewer.ask("statistics", **{"from": 1000 * start, "to": 1000 * end})["devices"]
        assert device["busy_ns"] == 1000 * busy


def test_each_row_of_a_diff_is_found_on_both_sides(view, tmp_path):
    paths = []
    for vendor, kernel in [("cuda", "void gemm<float>(float*)"), ("hip", "void gemm<half>(half*)")]:
        trace = kineto.Trace().kernel(10, 50, name=kernel).call(f"{vendor}DeviceSynchronize", 20, 60)
        trace.span("cpu_op", "ProfilerStep#7", 0, 90).marker("Optimizer.step#SGD.step", 70, 80)
        trace.span("gpu_memcpy", "Memcpy HtoD (Pageable -> Device)", 55, 58, device=0, stream=7)
        paths.append(trace.write(tmp_path / f"{vendor}.json").path)
    viewer = view(*paths)
    difference = viewer.ask("session")["difference"]
    names = [row["name"] for it in ["kernels", "api_calls", "markers", "copies"] for row in difference[it]]
    assert len(names) == 6
    assert [
        (it, side)
        for it in names
        for side in [0, 1]
        if not viewer.ask("find", goal="longest", alike=it, side=side)
    ] == []


def test_a_live_run_opens_and_is_not_cached(view, tmp_path):
    with Job(tmp_path / "run", PYTHON, "-c", "print(flush=True); input()") as job:
        job.read_line()
        wait_until(lambda: job.run.value("SELECT count(*) FROM spans"))
        assert view(job.run.path).ask("overview")["summary"]["spans"] > 0
        assert cached_indexes(tmp_path) == []


def test_data_needs_the_token_and_a_loopback_name(view):
    viewer = view(GPU_RUN)
    for target in ["/", *(f"/api/{route}" for route in ROUTES)]:
        for query in ["", "?token=", f"?token={viewer.token[:-1]}", f"?token={'0' * 32}", "?ticket="]:
            assert viewer.request(target + query)[0] == viewer.request(target + query, b"SELECT 1")[0] == 403
    for host, status in [
        ("localhost:9", 200),
        ("[::1]", 200),
        ("example.test", 403),
        ("localhost.example.test", 403),
        ("localhost:x", 403),
        ("", 403),
    ]:
        assert viewer.request(viewer.target("session"), headers={"Host": host})[0] == status
    sockets = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()]
    assert [it[1] for it in sockets if it[3] == "0A" and it[1].endswith(f":{viewer.port:04X}")] == [
        f"0100007F:{viewer.port:04X}"
    ]
    assert f"ssh -N -L {viewer.port}:127.0.0.1:{viewer.port} " in viewer.stop()


def test_the_browser_gets_a_url_that_works_once(view, tmp_path):
    (browser := tmp_path / "browser").write_text(
        f'#!/bin/sh\necho "$1" > {tmp_path}/draft; mv {tmp_path}/draft {tmp_path}/url\n'
    )
    browser.chmod(0o755)
    viewer = view(GPU_RUN, env={"BROWSER": str(browser)})
    wait_until((tmp_path / "url").exists)
    target = (tmp_path / "url").read_text().strip().removeprefix(f"http://127.0.0.1:{viewer.port}")
    assert viewer.token not in target and [viewer.request(target)[0] for _ in range(2)] == [303, 403]


def test_sql_only_reads_and_has_limits(view, tmp_path):
    viewer = view(GPU_RUN, "--sql-timeout=2s", cwd=tmp_path)
    for sql, said in [
        ("ATTACH 'made.db' AS other", "can only be read"),
        ("VACUUM INTO 'made.db'", "cannot run"),
        ("DELETE FROM spans", "can only be read"),
        ("CREATE TEMP TABLE t (x)", "can only be read"),
        ("PRAGMA hard_heap_limit = 1", "can only be read"),
        ("SELECT load_extension('libm.so.6')", "cannot run"),
        ("SELECT 1; SELECT 2", "cannot run"),
        ("SELECT zeroblob(900000000)", "too big"),
        (ENDLESS.format("max(i)"), "time limit"),
    ]:
        status, answer = viewer.request(viewer.target("sql"), sql.encode())
        assert status == 400 and said in answer.decode(), sql
    assert [it.name for it in tmp_path.iterdir()] == ["cache"]
    answer = viewer.ask("sql", ENDLESS.format("i").encode())
    assert answer["is_cut"] and answer["rows"][-1] == [2000]
    assert viewer.ask("sql", b"SELECT 9007199254740993, NULL")["rows"] == [
        [{"digits": "9007199254740993"}, None]
    ]


def test_a_query_stops_for_the_next_and_holds_up_nothing_else(view):
    viewer = view(GPU_RUN, "--sql-timeout=1h")
    with ThreadPoolExecutor() as pool:
        endless = pool.submit(viewer.request, viewer.target("sql"), ENDLESS.format("max(i)").encode())
        assert viewer.ask("statistics", **ALL_TIME)["rows"]
        wait_until(lambda: viewer.request(viewer.target("sql"), b"SELECT 1") and endless.done())
    assert b"another took its place" in endless.result()[1]


def test_a_query_stops_when_its_client_leaves(view):
    viewer = view(GPU_RUN, "--sql-timeout=1h")
    body = ENDLESS.format("max(i)")
    head = f"POST {viewer.target('sql')} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
    with socket.create_connection(("127.0.0.1", viewer.port), timeout=60) as connection:
        connection.sendall((head + body).encode())
        # To the server this looks like a close, but the answer can still be read.
        connection.shutdown(socket.SHUT_WR)
        assert connection.makefile("rb").readline().startswith(b"HTTP/1.1 400")


def test_one_connection_serves_many_requests(view):
    viewer = view(GPU_RUN)
    with closing(HTTPConnection("127.0.0.1", viewer.port, timeout=60)) as connection:
        client_ports = set()
        for route in ["session", "overview", "flames"]:
            connection.request("GET", viewer.target(route))
            response = connection.getresponse()
            assert json.load(response) and response.getheader("Cache-Control") == "no-store"
            client_ports.add(connection.sock.getsockname()[1])
    assert len(client_ports) == 1


def test_only_source_under_the_allowed_folders_is_served(view, tmp_path):
    work, outside = tmp_path / "work", tmp_path / "workshop"
    for file in [
        work / "own.py",
        work / "pkg/moved.py",
        work / "twin.py",
        outside / "secret.py",
        outside / "twin.py",
    ]:
        file.parent.mkdir(exist_ok=True)
        file.write_text(f"# {file.relative_to(tmp_path)}\n")
    (work / "link.py").symlink_to(outside / "secret.py")
    os.mkfifo(work / "pipe.py")
    places = {
        "own": work / "own.py",
        "moved": "/another/machine/pkg/moved.py",
        "secret": outside / "secret.py",
        "twin": outside / "twin.py",
        "dots": work / "../workshop/secret.py",
        "relative": "../workshop/secret.py",
        "link": work / "link.py",
        "pipe": work / "pipe.py",
    }
    trace = kineto.Trace()
    for number, (name, file) in enumerate(places.items()):
        trace.function(name, 10 * number, 10 * number + 5, place=f"{file}(1)")
    path = trace.write(tmp_path / "t.json").path

    def served(viewer):
        labels = {
            name: viewer.ask("find", goal="longest", name=name, kinds="python")["item"]["label"]
            for name in places
        }
        return {
            name: it["lines"][0]
            for name, label in labels.items()
            if (it := viewer.ask("source", label=label))
        }

    assert served(view(path, cwd=work)) == {"own": "# work/own.py", "moved": "# work/pkg/moved.py"}
    assert served(view(path, cwd="/")) == {}
    assert set(served(view(path, "--source", outside, cwd=work))) == {
        "secret",
        "twin",
        "dots",
        "relative",
        "link",
    }


def test_a_bad_request_gets_a_4xx_and_the_server_goes_on(view):
    viewer, chance = view(GPU_RUN), random.Random(1)
    head = f"{viewer.target('sql')} HTTP/1.1\r\nHost: localhost\r\n".encode()
    for raw in [
        b"\x16\x03\x01 not http\r\n\r\n",
        b"GET / HTTP/1.1\r\n\r\n",
        b"GET " + head + b"Host: localhost\r\n\r\n",
        b"GET /" + b"a" * 300_000,
        b"GET " + head + b"X: y\r\n" * 500 + b"\r\n",
        b"DELETE " + head + b"\r\n",
        b"POST " + head + b"Content-Length: 99999999999999999999999\r\n\r\n",
        b"POST " + head + b"Content-Length: 2000000\r\n\r\n",
        b"POST " + head + b"Content-Length: 9\r\n\r\ncut",
        b"POST " + head + b"Content-Length: 2\r\n\r\n\xff\x00",
        b"POST " + head + b"Transfer-Encoding: chunked\r\n\r\n0\r\n\r\n",
    ]:
        with socket.create_connection(("127.0.0.1", viewer.port)) as connection:
            connection.sendall(raw)
            connection.shutdown(socket.SHUT_WR)
            assert connection.makefile("rb").readline().startswith(b"HTTP/1.1 4"), raw[:100]

    good = {"from": 0, "to": 10**10, "pixels": 9, "rows": "2:0-3", "label": 1, "goal": "after", "at": 5}
    good |= {"at_lane": 1, "at_level": 0, "reach": 9, "side": 0, "process": 0, "lane": 1, "line": 9}
    odd = [
        "",
        "x",
        "é",
        "1.5",
        -1,
        0,
        2**32 - 1,
        2**54,
        -(2**54),
        2**63 - 1,
        -(2**63),
        "9:0-1",
        "0:9-2",
        "0:0-99999",
    ]
    # One that says nothing must not hold up the others.
    with socket.create_connection(("127.0.0.1", viewer.port)):
        statuses = set()
        for _ in range(400):
            parameters = good | {name: chance.choice(odd) for name in chance.sample(sorted(good), 2)}
            statuses.add(
                viewer.request(viewer.target(chance.choice([*ROUTES[2:8], "../x"]), **parameters))[0]
            )
    assert statuses == {200, 400, 404} and "panicked" not in viewer.stop()


def test_what_cannot_work_says_why(view, tmp_path):
    assert lanescope("view", __file__, status=1).stdout == ""
    assert "cannot read nowhere" in lanescope("view", "nowhere", status=1).stderr
    assert (
        "give another with --port"
        in lanescope("view", GPU_RUN, "--port", view(GPU_RUN).port, status=1).stderr
    )
    trace = kineto.Trace().function("f", 0, 1).write(tmp_path / "t.json").path
    assert "is the trace itself" in lanescope("report", trace, "--html", trace, status=1).stderr
    assert json.loads(trace.read_text())


def test_one_core_and_two_build_the_same_index(tmp_path):
    def contents(cores):
        page = tmp_path / "page.html"
        lanescope("report", GPU_RUN, "--html", page, preexec_fn=lambda: os.sched_setaffinity(0, cores))
        data = json.loads(page.read_text().split('id="snapshot">')[1].split("</script>")[0])
        labels = data["picture"]["labels"]
        slices = [
            (row["lane"], row["level"], start, length, labels[str(label)])
            for row in data["picture"]["rows"]
            for start, length, label in row["slices"]
        ]
        return data["overview"], slices

    cores = sorted(os.sched_getaffinity(0))
    (overview, slices), on_one = contents(cores), contents(cores[:1])
    assert (overview, slices) == on_one and len(slices) > 100
