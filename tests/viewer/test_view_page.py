"""The viewer and the HTML report, in headless Chromium. Every test also fails on an error in the console."""

import re
import urllib.parse

import pytest
from playwright.sync_api import expect
from support import kineto
from support.browser import LAPTOP, chromium, settle
from support.harness import TESTS, Run, lanescope, line_of

GPU_RUN = TESTS / "data/faults/item_in_loop"
SOURCES = TESTS / "gpu/programs/faults"
MARKUP = "</script><!--<img src=x onerror=window.ran=1>"
PIXEL = """(canvas, [x, y]) => {
  const copy = new OffscreenCanvas(1, 1).getContext("2d");
  copy.drawImage(canvas, -Math.round(x), -Math.round(y));
  return [...copy.getImageData(0, 0, 1, 1).data];
}"""


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    with browser.new_context(viewport=LAPTOP) as context:
        page, errors = context.new_page(), []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda message: errors.append(message.text))
        yield page
    assert errors == []


def press(page, name, within=None):
    (within or page).get_by_role("button", name=name, exact=True).first.click()


def in_url(page, name):
    settle(page)
    values = urllib.parse.parse_qs(urllib.parse.urlsplit(page.evaluate("location.href")).fragment)
    return [int(part) for value in values.get(name, []) for part in value.split("_")]


def point_of(page, lane, time_ns):
    """Within the canvas."""
    start, end = in_url(page, "window")
    canvas, name = page.locator("canvas").bounding_box(), page.locator(".lane", has_text=lane).bounding_box()
    return {"x": canvas["width"] * (time_ns - start) / (end - start), "y": name["y"] - canvas["y"] + 5}


def test_from_a_cause_to_its_gap_and_on_to_a_kernel_and_its_line(page, view):
    viewer, run = view(GPU_RUN, cwd=SOURCES), Run(GPU_RUN)
    page.goto(viewer.url)
    expect(page.locator("h2").first).to_contain_text("Device 0 was busy for 69% of 205 ms")
    press(page, "blocking sync")
    panel = page.get_by_label("Selection")
    expect(panel.locator("h2")).to_contain_text("blocking sync: ")
    expect(panel.locator("[aria-current]")).to_contain_text("total += loss.item()")
    expect(panel.locator("li").first).to_contain_text("cudaStreamSynchronize")
    gap_ns, zero_ns = in_url(page, "item")[2], viewer.ask("overview")["zero_ns"]
    assert not run.value(
        f"SELECT count(*) FROM device_ops WHERE {gap_ns + zero_ns + 1} BETWEEN start_ns AND end_ns"
    )
    point = point_of(page, "Device 0 idle", gap_ns)
    assert page.locator("canvas").evaluate(PIXEL, [point["x"] + 20, point["y"]]) == [0xD5, 0x5E, 0, 255]

    page.keyboard.press("s")
    kernels = f"SELECT start_ns - {zero_ns}, end_ns - {zero_ns} FROM device_ops WHERE name LIKE '%cutlass%'"
    start_ns, end_ns = min(run.rows(kernels), key=lambda it: abs(it[1] - gap_ns))
    page.locator("canvas").click(position=point_of(page, "stream 7", max(end_ns - 20_000, start_ns)))
    expect(panel.locator("h2")).to_contain_text("cutlass::Kernel2")
    expect(panel.get_by_label("Event")).to_contain_text("8 × 4 × 4")  # noqa: RUF001
    expect(panel.get_by_label("Launched from")).to_contain_text(
        re.compile("cuLaunchKernel.*Linear.forward.*evaluate")
    )
    line = line_of(SOURCES / "item_in_loop.py", "model(batch)")
    expect(panel.locator("[aria-current]")).to_have_text(re.compile(rf"{line} +loss = model\(batch\)"))

    window = in_url(page, "window")
    page.reload()
    expect(panel.locator("h2")).to_contain_text("cutlass::Kernel2")
    assert in_url(page, "window") == window and in_url(page, "item")[2] == start_ns
    page.go_back()
    expect(page.locator("h1")).to_contain_text("item_in_loop.py")


def imported(path):
    trace = kineto.Trace().function("train", 0, 4000)
    for step, start in enumerate(range(0, 4000, 1000)):
        trace.marker("enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__", start + 5, start + 600)
        trace.function("forward", start + 610, start + 700, "train.py(2)")
        trace.kernel(start + 650, start + 900 + 20 * step, name="attention")
    return trace.write(path)


def test_an_imported_trace_is_followed_searched_and_queried(page, view, tmp_path):
    (tmp_path / "train.py").write_text("import torch\ndef forward(): ...\n")
    page.goto(view(imported(tmp_path / "t.json").path, cwd=tmp_path).url)
    press(page, "data loading")
    panel = page.get_by_label("Selection")
    expect(panel).to_contain_text(re.compile("data loading: .*595 µs.*num_workers"))

    page.keyboard.press("0")
    page.keyboard.press("Escape")
    page.keyboard.press("/")
    page.keyboard.type("ATTEN")
    for key, length in [("Enter", 250), ("Enter", 270), ("Shift+Enter", 250), ("Shift+Enter", 310)]:
        page.keyboard.press(key)
        expect(panel.get_by_label("Event")).to_contain_text(f"duration{length} µs")
    expect(page.get_by_role("status")).to_have_text("went round")
    expect(panel.locator("[aria-current]")).to_contain_text("def forward")
    page.keyboard.type("x\n")
    expect(page.get_by_role("status")).to_have_text("no match")

    press(page, "SQL")
    page.get_by_label("SQL").fill("SELECT (end_ns - start_ns) / 1000 AS micros FROM device_ops")
    page.keyboard.press("Control+Enter")
    expect(page.locator("td")).to_have_text(["250", "270", "290", "310"])
    press(page, "micros")
    expect(page.locator("td")).to_have_text(["310", "290", "270", "250"])


def test_the_wheel_a_drag_and_the_keys_move_the_timeline(page, view, tmp_path):
    page.goto(view(imported(tmp_path / "t.json").path).url + "#tab=timeline&window=1000000_2000000")
    settle(page)
    page.mouse.move(800, 400)

    def change(*keys):
        before = in_url(page, "window")
        for act in keys:
            page.keyboard.press(act) if isinstance(act, str) else act()
        expect(page).not_to_have_url(re.compile(f"window={before[0]}_{before[1]}"))
        return [(new > old) - (new < old) for new, old in zip(in_url(page, "window"), before)]

    assert [change(key) for key in "wsda"] == [[1, -1], [-1, 1], [1, 1], [-1, -1]]
    assert change(lambda: page.mouse.wheel(0, -100)) == [1, -1]
    assert change(page.mouse.down, lambda: page.mouse.move(700, 400), page.mouse.up) == [1, 1]

    page.keyboard.press("?")
    expect(page.get_by_role("dialog")).to_be_visible()
    page.keyboard.press("Escape")
    expect(page.get_by_role("dialog")).to_be_hidden()
    page.keyboard.press("0")
    settle(page)
    canvas = page.locator("canvas").bounding_box()
    page.mouse.move(canvas["x"] + 1, canvas["y"] + 10)
    page.mouse.down()
    page.mouse.move(canvas["x"] + canvas["width"] / 2, canvas["y"] + 10)
    page.mouse.up()
    panel = page.get_by_label("Selection")
    expect(panel.locator("tr", has_text="attention")).to_contain_text(re.compile("kernel.*2520 µs"))
    expect(panel.locator("h2")).to_contain_text("Device 0 busy 26%")
    press(page, "forward", panel)
    expect(panel.locator("h2")).to_contain_text("forward")
    for key, name in [("ArrowUp", "train"), ("ArrowDown", "enumerate"), ("ArrowRight", "forward")]:
        page.keyboard.press(key)
        expect(panel.locator("h2")).to_contain_text(name)
    with page.expect_download() as download:
        press(page, "Download for Perfetto")
    assert Run(download.value.path()).value("SELECT count(*) FROM device_ops") == 4


def test_the_flame_graph_and_the_tables_lead_to_the_timeline(page, view):
    page.goto(view(GPU_RUN).url + "#tab=flame")
    press(page, "evaluate")
    expect(page.locator(".about")).to_contain_text("evaluate311 ms")
    expect(page.get_by_role("button", name="Linear.forward")).to_have_count(1)
    page.get_by_label("Hide libraries").check()
    expect(page.get_by_role("button", name="Linear.forward")).to_have_count(0)

    press(page, "Tables")
    page.get_by_role("button", name="API calls").click()
    press(page, "Count")
    expect(page.locator("td").first).to_have_text("cudaLaunchKernel")
    page.get_by_label("Filter").fill("memset")
    press(page, "cudaMemsetAsync")
    expect(page.get_by_label("Launched", exact=True)).to_contain_text("fill")
    light = page.locator("canvas").evaluate(PIXEL, [50, 5])
    press(page, "Theme")
    settle(page)
    assert sum(page.locator("canvas").evaluate(PIXEL, [50, 5])[:3]) < sum(light[:3]) / 2


def test_two_traces_lie_side_by_side(page, view, tmp_path):
    before, after = (
        kineto.Trace()
        .kernel(10, end, name="gemm")
        .kernel(500, end + 500, name=other)
        .write(tmp_path / f"{other}.json")
        for end, other in [(110, "relu"), (310, "gelu")]
    )
    page.goto(view(before.path, after.path).url)
    expect(page.locator("h1")).to_contain_text("slower")
    expect(page.locator("tr", has_text="gemm")).to_contain_text("100 µs300 µs▲ 200 µs (+200%)")
    expect(page.locator("tr", has_text="relu")).to_contain_text("removed")
    page.locator("canvas").first.hover()
    page.mouse.wheel(0, -300)
    expect(page).to_have_url(re.compile("#.*after="))
    start, end = in_url(page, "before")
    assert in_url(page, "after") == pytest.approx([start, end], abs=2) and end - start < 600_000
    press(page, "gemm")
    expect(page.locator(".sides h3")).to_contain_text(["100 µs gemm", "300 µs gemm"])
    press(page, "Overview")
    page.get_by_label("Trace").select_option("after")
    expect(page.get_by_role("button", name="gelu").first).to_be_visible()


def test_a_hang_leads_to_its_wait(page, view):
    page.goto(view(TESTS / "data/runs/v1-nccl").url)
    page.get_by_role("button", name="did not reach").click()
    expect(page.get_by_label("Selection").locator("h2")).to_contain_text("3.30 s from 8.98")


def test_a_report_of_many_ranks_keeps_the_lanes_that_it_speaks_of(page, tmp_path):
    for rank in range(80):
        trace = kineto.Trace(rank).function(f"work{rank}", 0, 900).kernel(10, 20).kernel(100 + 9 * rank, 890)
        trace.write(tmp_path / f"job/{rank}.json")
    lanescope("report", tmp_path / "job", "--html", tmp_path / "report.html")
    page.goto((tmp_path / "report.html").as_uri())
    expect(page.get_by_text("leaves out 40 lanes")).to_be_visible()
    press(page, "host busy")
    expect(page.get_by_label("Selection")).to_contain_text(re.compile("work79.*Rank 79"))


def test_the_report_needs_nothing_but_itself(page, tmp_path):
    lanescope("report", GPU_RUN, "--html", tmp_path / "report.html")
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto((tmp_path / "report.html").as_uri())
    expect(page.locator("h2").first).to_contain_text("busy for 69%")
    press(page, "start-up")
    expect(page.get_by_label("Selection").locator("h2")).to_contain_text("start-up: ")
    point = point_of(page, "Device 0 idle", in_url(page, "item")[2])
    assert page.locator("canvas").evaluate(PIXEL, [point["x"] + 20, point["y"]]) == [0x99, 0x99, 0x99, 255]
    press(page, "Flame graph")
    expect(page.get_by_role("button", name="evaluate")).to_be_visible()
    assert [url for url in requests if not url.startswith("data:")] == [(tmp_path / "report.html").as_uri()]


@pytest.mark.parametrize("is_report", [False, True])
def test_names_stay_text(page, view, tmp_path, is_report):
    (tmp_path / "m.py").write_text(MARKUP)
    trace = kineto.Trace().function(MARKUP, 0, 900, "m.py(1)").marker(MARKUP, 5, 800)
    trace.kernel(20, 300, name=MARKUP, note=MARKUP).kernel(600, 700, name=MARKUP)
    trace.events.append({"ph": "M", "name": "process_name", "pid": 7, "args": {"name": MARKUP}})
    trace.events.append({"ph": "M", "name": "thread_name", "pid": 7, "tid": 7, "args": {"name": MARKUP}})
    path = trace.write(tmp_path / "<img src=x>.json").path
    lanescope("report", path, "--html", tmp_path / "report.html")
    page.goto((tmp_path / "report.html").as_uri() if is_report else view(path, cwd=tmp_path).url)
    for name in [MARKUP, "Flame graph", "Tables"]:
        press(page, name)
        expect(page.locator(".panel, .flames, .view.padded table").first).to_contain_text(MARKUP)
        assert page.locator("img").count() == 0 and page.evaluate("window.ran") is None
