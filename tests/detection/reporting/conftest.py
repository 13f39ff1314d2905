"""A real browser, to open reports in."""

import shutil

import pytest
from playwright.sync_api import sync_playwright

from tests.builders import QUIET_CHROMIUM

REPORT = "report.html"


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=QUIET_CHROMIUM)


@pytest.fixture
def show(browser):
    """Opens a run's report. The test fails on any error in it, or any request beyond it."""
    page, faults = browser.new_context(offline=True).new_page(), []
    page.set_default_timeout(20_000)
    page.on("console", lambda message: faults.append(message.text))
    page.on("pageerror", faults.append)
    page.on("request", lambda r: r.url.endswith(f"/{REPORT}") or faults.append(r.url))

    def show(run, width=1280, height=800):
        page.set_viewport_size({"width": width, "height": height})
        page.goto((run / REPORT).as_uri())
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        return page

    yield show
    page.context.close()
    assert faults == []
