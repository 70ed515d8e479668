"""What `why` makes of asyncio's tasks: the requests of a server, and the time in which a loop is idle."""

import pytest
from support.harness import PYTHON, TESTS, line_of

SERVER = TESTS / "python/programs/server.py"
CRAWLER = """\
import asyncio, time
def parse():
    time.sleep(0.4)
async def throttle():
    await asyncio.sleep(0.8)
async def main():
    await throttle()
    await asyncio.gather(asyncio.to_thread(parse))
"""


def places(findings):
    return [(finding["where"], finding["line"]) for finding in findings]


@pytest.mark.parametrize("server", ["uvicorn", "uvloop", "middleware", "marked"])
def test_slow_requests_are_explained(record, server):
    why = record(PYTHON, SERVER, server).why()
    assert (why["steps"]["are_requests"], why["steps"]["count"]) == (True, 120)
    assert why["steps"]["max_ns"] >= 1.5e9
    by_function = {finding["where"]: finding for finding in reversed(why["findings"])}
    assert places(why["findings"])[0] == ("fetch_upstream", line_of(SERVER, "# awaits the upstream"))
    upstream, token, cache = (
        by_function[name] for name in ("fetch_upstream", "refresh_token", "rebuild_cache")
    )
    assert upstream["cause"] == token["cause"] == "sleeping"
    assert (token["line"], cache["line"]) == (line_of(SERVER, "# blocks the"), line_of(SERVER, "# holds the"))
    assert ["blocks the event loop" in it["advice"] for it in (upstream, token, cache)] == [
        False,
        True,
        False,
    ]


@pytest.mark.parametrize("start", ["asyncio.run(main())", "import uvloop; uvloop.run(main())"])
def test_an_idle_loop_is_charged_to_the_await_that_ends_it(record, tmp_path, start):
    (tmp_path / "crawler.py").write_text(CRAWLER + start)
    findings = record(PYTHON, tmp_path / "crawler.py").why()["findings"]
    assert places(finding for finding in findings if finding["cause"] == "sleeping") == [
        ("throttle", 5),
        ("parse", 3),
    ]
