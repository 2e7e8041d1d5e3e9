"""The page in Chromium and Firefox, worked with a real pointer and keyboard."""

import json
import time

import pytest
import safetensors.numpy

import ortclip
from tests.browser import either, firefox, page  # noqa: F401
from tests.inspection.random_graphs import layered_model
from tests.support import normal, parse

pytestmark = pytest.mark.slow

HOSTILE = "</script><img src=x onerror=window.pwned=1><!--[red]\x1b[31m $data"
# Follows each link, and lists those after which no box, or not the link's own, is in sight.
DEAD_LINKS = """(async () => {
  const inSight = (box) => {
    const [a, b] = [box.getBoundingClientRect(), document.getElementById("canvas").getBoundingClientRect()];
    return a.width > 0 && a.left >= b.left && a.right <= b.right && a.top >= b.top && a.bottom <= b.bottom;
  };
  const [queue, dead] = [new Set(["#view=0", "#tab=changes", "#tab=parameters", "#tab=stages"]), []];
  for (const address of queue) {
    location.hash = address;
    await new Promise((resolve) => addEventListener("hashchange", resolve, { once: true }));
    document.querySelectorAll(".more").forEach((button) => button.click());
    for (const link of document.querySelectorAll("main a")) queue.add(link.getAttribute("href"));
    const boxes = document.querySelectorAll(`${address.includes("item=") ? ".selected" : ".box"}:not(.outside)`);
    if (!address.includes("tab=") && ![...boxes].some(inSight)) dead.push(address);
  }
  return [queue.size, dead];
})()"""


class Reader:
    """Finds elements by a selector and a part of their text."""

    def __init__(self, tab, path):
        self.tab, self.path = tab, path

    def open(self, result, **place):
        result.save_html(self.path, **place)
        self.tab.goto(self.path.as_uri())

    def ask(self, selector, expression, text=""):
        found = f"[...document.querySelectorAll({json.dumps(selector)})]"
        return self.tab.evaluate(
            f"{found}.filter(x => x.textContent.includes({json.dumps(text)})).map((x, _, found) => {expression})"
        )

    def texts(self, selector):
        return self.ask(selector, "x.checkVisibility() && x.textContent")

    def sees(self, selector, text=""):
        deadline = time.monotonic() + 10
        while not any(self.ask(selector, "x.checkVisibility()", text)):
            assert time.monotonic() < deadline, (selector, text, self.texts(selector))
            time.sleep(0.02)

    def frame(self, selector, text=""):
        return self.ask(selector, "x.getBoundingClientRect().toJSON()", text)[0]

    def click(self, selector, text=""):
        self.sees(selector, text)
        self.ask(selector, "found[0].scrollIntoView({block: 'nearest', inline: 'nearest'})", text)
        frame = self.ask(selector, "x.getClientRects()[0].toJSON()", text)[0]
        self.tab.mouse.move(frame["x"] + frame["width"] / 2, frame["y"] + frame["height"] / 2)
        self.tab.mouse.down()
        self.tab.mouse.up()

    def search(self, text):
        self.click("#search")
        for key in text:
            self.tab.keyboard.press(key)


@pytest.fixture
def reader(either, tmp_path):  # noqa: F811
    return Reader(either, tmp_path / "page.html")


@pytest.fixture(scope="module")
def step_diff():
    return ortclip.diff(layered_model(), ortclip.transform(layered_model(), precision="fp16", freeze="layer.0.up.bias"))


def test_the_keyboard_walks_and_opens_boxes(reader, step_diff):
    reader.open(step_diff)
    reader.click("#fit")
    for _ in range(3):
        reader.tab.keyboard.press("Tab")
        if reader.texts(":focus .title") == ["cast"]:
            break
    reader.tab.keyboard.press("Tab")
    assert reader.texts(":focus .title") == ["forward"]
    swallowed = (
        "!x.dispatchEvent(new KeyboardEvent('keydown', {key: 'f', ctrlKey: true, bubbles: true, cancelable: true}))"
    )
    assert reader.ask(":focus", swallowed) == [False]
    reader.tab.keyboard.press("Enter")
    reader.sees(":focus .title", "layer.0")
    reader.tab.keyboard.press("Tab")
    reader.tab.keyboard.press("Enter")
    reader.sees("#trail", "layer.1")
    reader.tab.keyboard.press("Enter")
    reader.sees(".selected:focus")


def test_back_and_reload_keep_the_drawing_the_search_and_the_tab(reader, step_diff):
    reader.open(step_diff)
    reader.click(".box", "max_norm=1")
    reader.sees("#details", "min(1.0, max_norm / (unscale/norm + 1e-06))")
    reader.search("0.up.bias")
    reader.click("#tabs a", "parameters")
    reader.sees("tbody", "frozen")
    reader.tab.reload()
    reader.sees("tbody", "frozen")
    assert reader.texts("td:first-child") == ["layer.0.up.bias"] and reader.ask("#search", "x.value") == ["0.up.bias"]
    reader.tab.go_back()
    reader.sees("#results", "found")
    reader.sees("#trail", "clip")
    reader.tab.go_back()
    reader.sees("#results:empty")
    assert reader.ask("#search", "x.value") == [""]
    reader.tab.go_back()
    reader.sees(".box", "optimizer")


def test_search_finds_changes_opens_long_lists_and_shows_details_in_sight(reader, step_diff):
    reader.open(step_diff)
    reader.search("float32 -> float16")
    assert reader.texts("#results h3") == [f"{len(step_diff.forward)} found"]
    reader.tab.goto(f"{reader.path.as_uri()}#q=layer")
    reader.click("#results .more")
    assert reader.texts("#results h3") == [f"{len(reader.texts('#results a'))} found"]
    reader.click("#results a", "optimizer/layer.5.down.bias/AdamW")
    reader.sees(".selected", "AdamW")
    reader.sees("#details p", "layer.5.down.bias")
    assert reader.frame("#details h2")["bottom"] < 860 and reader.ask("#search", "x.value") == ["layer"]


def test_a_parameter_has_its_formulas_and_leads_to_its_gradient(reader, step_diff):
    reader.open(step_diff, param="layer.2.up.weight")
    reader.sees("#details", "new_m = beta1 * m")
    reader.click("#details a", "backward/")
    reader.sees("#trail", "backward")
    reader.sees(".selected")


def test_tables_sort_by_number_and_back_undoes_it(reader, tmp_path):
    scales = {"a": 3, "b": 21, "c": 1.00001, "zero": 1, "same": 1}
    first = {name: normal(3, 4) for name in (*scales, "gone")} | {"zero": 0 * normal(3, 4)}
    safetensors.numpy.save_file(first, tmp_path / "a.safetensors")
    safetensors.numpy.save_file({name: x * normal(3, 4) for name, x in scales.items()}, tmp_path / "b.safetensors")
    reader.open(ortclip.diff(tmp_path / "a.safetensors", tmp_path / "b.safetensors"))
    reader.click("#tabs a", "parameters")
    reader.sees("th", "Shape")
    assert reader.texts("td:first-child") == ["zero", "b", "a", "c", "gone", "same"]
    reader.click("th button", "Relative")
    reader.sees("[aria-sort=ascending]", "Relative")
    assert reader.texts("td:first-child") == ["c", "a", "b", "zero", "gone", "same"]
    reader.tab.keyboard.press("Enter")
    reader.sees("[aria-sort=descending]", "Relative")
    assert reader.texts("td:first-child") == ["zero", "b", "a", "c", "gone", "same"]
    reader.tab.go_back()
    reader.tab.reload()
    reader.sees("[aria-sort=ascending]", "Relative")


def test_every_link_leads_to_a_box_in_sight(reader):
    small = layered_model(2)
    adapted = ortclip.transform(small, lora=ortclip.LoRA("layer.1.up.weight", rank=2), max_norm=0.5)
    reader.open(ortclip.diff(ortclip.transform(small, precision="fp16"), adapted))
    followed, dead = reader.tab.evaluate(DEAD_LINKS)
    assert followed > 400 and dead == []


def test_dragging_pans_zooming_keeps_the_place_and_fit_shows_all(reader, step_diff):
    def middle():
        drawing, canvas = (
            reader.frame("#drawing"),
            reader.ask("#canvas", "[x.offsetLeft + x.clientWidth / 2, x.offsetTop + x.clientHeight / 2]")[0],
        )
        return [(canvas[0] - drawing["x"]) / drawing["width"], (canvas[1] - drawing["y"]) / drawing["height"]]

    reader.open(step_diff)
    for _ in range(3):
        reader.click("#larger")
    before = reader.frame("#drawing")
    reader.tab.mouse.move(500, 500)
    reader.tab.mouse.down()
    for distance in (20, 60, 100):
        reader.tab.mouse.move(500 - distance, 500 - distance)
    reader.tab.mouse.up()
    assert reader.frame("#drawing")["y"] == pytest.approx(before["y"] - 100, abs=2)
    assert reader.tab.evaluate("[location.hash, `${getSelection()}`]") == ["", ""]
    place = middle()
    reader.click("#larger")
    assert middle() == pytest.approx(place, abs=0.005)
    reader.click("#fit")
    assert reader.ask("#canvas", "[x.scrollWidth - x.clientWidth, x.scrollHeight - x.clientHeight]") == [[0, 0]]


def test_a_phone_keeps_room_for_the_drawing(reader, step_diff):
    reader.tab.set_viewport_size({"width": 390, "height": 800})
    reader.open(step_diff, param="layer.2.up.weight")
    assert reader.frame("#trail")["height"] < 40 and reader.frame("#canvas")["height"] > 280
    assert reader.tab.evaluate("document.documentElement.scrollWidth") <= 390


def test_changes_are_coloured_notes_are_shown_and_hostile_names_stay_text(reader):
    edited = parse("net (float[4] z) => (float[4] y) { a = Neg(z) b = Relu(a) y = Elu<alpha=2.0>(b) }")
    edited.graph.node[0].name = HOSTILE
    reader.open(ortclip.diff(parse("net (float[4] x) => (float[4] y) { b = Relu(x) c = Tanh(b) y = Elu(c) }"), edited))
    kinds = ("added", "removed", "changed", "same")
    assert len({reader.ask(f".box.{kind} rect", "getComputedStyle(x).stroke")[0] for kind in kinds}) == 4
    reader.sees("header", "The input 'x' is named 'z' in the second.")
    reader.click(".box.added")
    reader.sees("#details p", HOSTILE.replace("\x1b", "\\x1b"))
    reader.click("#tabs a", "changes")
    reader.sees("tbody", "</script><img")
    assert reader.tab.evaluate("[document.images.length, 'pwned' in window]") == [0, False]


def test_the_page_asks_for_nothing_but_itself(page, tmp_path, step_diff):  # noqa: F811
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    Reader(page, tmp_path / "page.html").open(step_diff)
    assert requests == [(tmp_path / "page.html").as_uri()]
