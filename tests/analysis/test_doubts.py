"""Losses have a code and a severity, and those that matter stand beside the answer, as a crash does."""

import json
import re
import shutil

import pytest
from playwright.sync_api import expect
from support.browser import chromium
from support.harness import PYTHON, ROOT, TESTS, Run, lanescope
from support.viewer import Viewer

WHOLE = TESTS / "data/faults/slow_loader"
CUT = "bytes are missing from the end of the lane file"


@pytest.fixture(scope="module")
def page():
    with chromium() as browser:
        yield browser.new_page()


@pytest.fixture(scope="module")
def damaged(tmp_path_factory):
    path = shutil.copytree(WHOLE, tmp_path_factory.mktemp("damaged") / "run")
    (lane,) = path.glob("*.lane")
    lane.write_bytes(lane.read_bytes()[:-2000])
    return Run(path)


@pytest.fixture
def crashed(record):
    return record(PYTHON, "-c", "import ctypes; ctypes.string_at(0)", status=139)


def test_the_manual_lists_every_code_with_its_severity():
    source = (ROOT / "crates/format/src/loss.rs").read_text()
    codes = {code: severity.lower() for code, severity in re.findall(r'= "(\w+)", (\w+)', source)}
    listed = dict(
        re.findall(r"^\| `(\w+)` \| (info|warning|error) ", (ROOT / "docs/losses.md").read_text(), re.M)
    )
    assert listed == codes and len(codes) > 20


def test_a_loss_has_the_same_code_and_severity_in_sql_and_json(damaged):
    assert damaged.rows(f"SELECT code, severity, count FROM losses WHERE reason = '{CUT}'") == [
        ("damaged", "error", 2000)
    ]
    for document in [damaged.report(), damaged.why(), damaged.last()]:
        (loss,) = [loss for loss in document["losses"] if loss["reason"] == CUT]
        assert (loss["code"], loss["severity"], loss["count"]) == ("damaged", "error", 2000)


def test_the_losses_of_version_1_get_their_codes():
    assert set(Run(TESTS / "data/runs/v1-nccl").rows("SELECT code, severity FROM losses")) >= {
        ("window", "info")
    }
    for folder in (TESTS / "data/runs").iterdir():
        assert "other" not in Run(folder).column("SELECT code FROM losses"), folder.name


def test_a_doubt_stands_beside_each_answer(damaged, page, tmp_path):
    doubt = f"In doubt: {CUT} (\N{MULTIPLICATION SIGN}2,000)"
    assert re.search(rf"^Device 0 .*\n{re.escape(doubt)}\n", lanescope("why", damaged.path).stdout, re.M)
    assert doubt in lanescope("report", damaged.path).stdout.splitlines()[2:4]
    assert doubt in lanescope("diff", WHOLE, damaged.path).stdout.splitlines()[2]
    for answer in [damaged.report(), damaged.why()["devices"][0]]:
        assert answer["doubts"][0]["code"] == "damaged"
    lanescope("report", damaged.path, "--html", tmp_path / "report.html")
    page.goto((tmp_path / "report.html").as_uri())
    expect(page.locator(".card", has_text="Device 0").locator(".alert").first).to_contain_text(
        f"In doubt {CUT}"
    )


def test_a_whole_run_has_no_doubts_and_no_failures():
    run = Run(WHOLE)
    assert (run.report()["doubts"], run.report()["failures"], run.why()["devices"][0]["doubts"]) == (
        [],
        [],
        [],
    )
    assert "doubt" not in lanescope("why", WHOLE).stdout + lanescope("report", WHOLE).stdout


def test_a_crash_is_named_in_the_text_the_json_and_the_html_report(crashed, page, tmp_path):
    said = "The program failed with status 139, so the run may be cut short."
    assert said in lanescope("report", crashed.path).stdout.splitlines()[2]
    assert lanescope("why", crashed.path).stdout.startswith(said)
    assert [failure["exit"] for failure in crashed.report()["failures"]] == [139]
    lanescope("report", crashed.path, "--html", tmp_path / "report.html")
    page.goto((tmp_path / "report.html").as_uri())
    expect(page.locator(".alert").first).to_have_text(f"Crash {said}")


def test_a_helper_fails_only_by_a_crash(record):
    assert record("sh", "-c", "/bin/false; sleep 9 & kill $!; wait; true").report()["failures"] == []
    run = record("sh", "-c", f"{PYTHON} -c 'import os; os.abort()'; true")
    assert [failure["exit"] for failure in run.report()["failures"]] == [134]


@pytest.mark.parametrize("ending", ["raise MemoryError", "os.kill(os.getpid(), 9)"])
def test_a_script_that_goes_on_after_its_command_has_failed_is_not_faster(record, ending):
    def job(last_statement):
        code = f"import os, time; time.sleep(0.2); {last_statement}"
        return record("sh", "-c", f"{PYTHON} -c '{code}'; /bin/false; true").path

    whole, failed = job("time.sleep(0.1)"), job(ending)
    assert "not comparable" in lanescope("diff", whole, failed, "--fail-over=3", status=1).stdout
    assert json.loads(lanescope("diff", failed, failed, "--json").stdout)["after"]["failures"] == []


def test_a_crashed_run_is_not_faster(record, crashed, page, tmp_path):
    whole = record(PYTHON, "-c", "import time; time.sleep(0.3)")
    for sides, when in [((whole.path, crashed.path), "after"), ((crashed.path, whole.path), "before")]:
        text = lanescope("diff", *sides).stdout
        assert f"A run {when} the change failed with status 139" in text
        assert "not comparable" in text and not re.search("faster|slower", text)
        assert json.loads(lanescope("diff", *sides, "--json").stdout)["comparable"] is False
    viewer = Viewer(whole.path, crashed.path, "--no-open", cache=tmp_path)
    try:
        page.goto(viewer.url + "#tab=diff")
        expect(page.locator(".diff h1")).to_contain_text("not comparable")
        expect(page.locator(".diff .alert")).to_contain_text("failed with status 139")
    finally:
        viewer.stop()
