"""A real browser for slow tests: `from tests.browser import page`, then take `page` as a fixture."""

import os
import shutil
import subprocess

import pytest

# Chromium would otherwise call home at every start.
_OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


def chromium():
    """The path of Chromium: $CHROMIUM, one on PATH, or Debian's, which is installed if need be."""
    names = (os.environ.get("CHROMIUM", ""), "chromium", "chromium-browser", "google-chrome")
    if found := next(filter(None, map(shutil.which, names)), None):
        return found
    if not shutil.which("apt-get") or os.geteuid() != 0:
        pytest.fail("This test needs Chromium. Install it, or set CHROMIUM to its path.")
    apt = ["apt-get", "-qq", "-o", "DPkg::Lock::Timeout=300"]
    for command in (["update"], ["install", "-y", "--no-install-recommends", "chromium", "fonts-dejavu-core"]):
        subprocess.run(
            [*apt, *command], check=True, timeout=600, env=os.environ | {"DEBIAN_FRONTEND": "noninteractive"}
        )
    return shutil.which("chromium")


@pytest.fixture
def page():
    """A Playwright page. An uncaught script error fails the test."""
    from playwright.sync_api import sync_playwright

    executable, errors = chromium(), []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable, args=_OFFLINE)
        tab = browser.new_page(viewport={"width": 1400, "height": 860})
        tab.on("pageerror", lambda error: errors.append(str(error)))
        yield tab
        browser.close()
    assert not errors
