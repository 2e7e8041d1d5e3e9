"""Real browsers for slow tests: import `page` (Chromium) or `either` (Firefox too), and take it as a fixture."""

import contextlib
import itertools
import json
import os
import re
import shutil
import subprocess

import pytest

# Chromium would otherwise call home at every start.
_OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
_VIEWPORT = {"width": 1400, "height": 860}
_WEBDRIVER_KEYS = {"Tab": "\ue004", "Enter": "\ue007"}


def _executable(browser, package, *other_names):
    """The path in $CHROMIUM or $FIREFOX, one on PATH, or Debian's, which is installed if need be."""
    names = (os.environ.get(browser.upper(), ""), package, *other_names)
    if found := next(filter(None, map(shutil.which, names)), None):
        return found
    if not shutil.which("apt-get") or os.geteuid() != 0:
        pytest.fail(f"This test needs {browser}. Install it, or set {browser.upper()} to its path.")
    apt = ["apt-get", "-qq", "-o", "DPkg::Lock::Timeout=300"]
    for command in (["update"], ["install", "-y", "--no-install-recommends", package, "fonts-dejavu-core"]):
        subprocess.run(
            [*apt, *command], check=True, timeout=600, env=os.environ | {"DEBIAN_FRONTEND": "noninteractive"}
        )
    return shutil.which(package)


@pytest.fixture
def page():
    """A Playwright page. An uncaught script error fails the test."""
    from playwright.sync_api import sync_playwright

    executable, errors = _executable("Chromium", "chromium", "chromium-browser", "google-chrome"), []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable, args=_OFFLINE)
        tab = browser.new_page(viewport=_VIEWPORT)
        tab.on("pageerror", lambda error: errors.append(str(error)))
        yield tab
        browser.close()
    assert not errors


class FirefoxPage:
    """The few methods of Playwright's page that tests share, over WebDriver BiDi.

    Playwright itself sends commands that Firefox's extended support release lacks.
    """

    def __init__(self, socket):
        self._socket, self._numbers, self.errors = socket, itertools.count(), []
        self.keyboard = self.mouse = self
        self._send("session.new", capabilities={})
        self._send("session.subscribe", events=["log.entryAdded"])
        self._context = self._send("browsingContext.create", type="tab")["context"]
        self.set_viewport_size(_VIEWPORT)

    def _send(self, method, **params):
        self._socket.send(json.dumps({"id": (number := next(self._numbers)), "method": method, "params": params}))
        while (message := json.loads(self._socket.recv(timeout=60))).get("id") != number:
            if message["params"].get("type") == "javascript" and message["params"]["level"] == "error":
                self.errors.append(message["params"]["text"])
        assert message["type"] == "success", message
        return message["result"]

    def _perform(self, device, *actions):
        self._send(
            "input.performActions", context=self._context, actions=[{"type": device, "id": device, "actions": actions}]
        )

    def set_viewport_size(self, size):
        self._send("browsingContext.setViewport", context=self._context, viewport=size)

    def goto(self, url):
        self._send("browsingContext.navigate", context=self._context, url=url, wait="complete")

    def reload(self):
        self._send("browsingContext.reload", context=self._context, wait="complete")

    def go_back(self):
        self._send("browsingContext.traverseHistory", context=self._context, delta=-1)

    def evaluate(self, expression):
        source = f"(async () => JSON.stringify(await ({expression}) ?? null))()"
        reply = self._send("script.evaluate", expression=source, target={"context": self._context}, awaitPromise=True)
        assert reply["type"] == "success", reply
        return json.loads(reply["result"]["value"])

    def press(self, key):
        self._perform("key", *({"type": kind, "value": _WEBDRIVER_KEYS.get(key, key)} for kind in ("keyDown", "keyUp")))

    def move(self, x, y):
        self._perform("pointer", {"type": "pointerMove", "x": round(x), "y": round(y)})

    def down(self):
        self._perform("pointer", {"type": "pointerDown", "button": 0})

    def up(self):
        self._perform("pointer", {"type": "pointerUp", "button": 0})


@pytest.fixture
def firefox(tmp_path_factory):
    """A page in Firefox. An uncaught script error fails the test."""
    from websockets.sync.client import connect

    profile = tmp_path_factory.mktemp("firefox")
    (profile / "user.js").write_text('user_pref("network.dns.disabled", true);')  # so that it cannot call home
    command = [_executable("Firefox", "firefox-esr", "firefox"), "--headless", "--no-remote", "--profile", profile]
    with contextlib.ExitStack() as stack:
        process = stack.enter_context(
            subprocess.Popen([*command, "--remote-debugging-port=0"], stderr=subprocess.PIPE, text=True)
        )
        stack.callback(process.terminate)
        address = next(found[0] for line in process.stderr if (found := re.search(r"ws://\S+", line)))
        yield (tab := FirefoxPage(stack.enter_context(connect(f"{address}/session", proxy=None, max_size=None))))
    assert not tab.errors


@pytest.fixture(params=["page", "firefox"], ids=["chromium", "firefox"])
def either(request):
    """Import `page` and `firefox` with it."""
    return request.getfixturevalue(request.param)
