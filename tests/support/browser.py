"""Drives headless Chromium."""

import contextlib
import shutil

from playwright.sync_api import expect, sync_playwright

LAPTOP = {"width": 1366, "height": 768}
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]

# The machine may be busy with a build.
expect.set_options(timeout=30_000)


@contextlib.contextmanager
def chromium():
    path = shutil.which("chromium")
    assert path, "Chromium is missing: run scripts/setup"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=QUIET)


def settle(page):
    """Waits until the timelines show the picture of their window, and the URL holds it."""
    # A page that is still loading has no timeline, busy or not.
    expect(page.locator(".timeline").first).to_be_attached()
    expect(page.locator(".timeline[aria-busy=true]")).to_have_count(0)
    # The page writes its URL 150 ms after a change, which may itself wait for the next frame.
    page.evaluate("new Promise((done) => requestAnimationFrame(() => setTimeout(done, 160)))")
    expect(page.locator(".timeline[aria-busy=true]")).to_have_count(0)
