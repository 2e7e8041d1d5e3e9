"""The page: its drawings, and in a real browser its drill-down, search and treatment of hostile names."""

import pytest

import ortclip
from ortclip.inspection.diff.page import page_data
from ortclip.inspection.diff.views import MOST_BOXES
from tests.browser import page  # noqa: F401
from tests.support import mlp, parse

HOSTILE = "</script><img src=x onerror=window.pwned=1><!--[red]\x1b[31m $data"


def long_chain(length, operator):
    lines = " ".join(f"v{i + 1} = {operator if i == 70 else 'Relu'}(v{i})" for i in range(length))
    return parse(f"net (float[4] v0) => (float[4] v{length}) {{ {lines} }}")


def test_every_node_is_in_one_small_drawing_and_the_page_opens_at_the_change():
    data = page_data(ortclip.diff(long_chain(200, "Relu"), long_chain(200, "Tanh")))
    for number, item in enumerate(data["items"]):
        inside = [box["item"] for box in data["views"][item["view"]]["boxes"] if not box["outside"]]
        assert number in inside and len(inside) <= MOST_BOXES
    boxes = sorted(data["views"][data["start"]]["boxes"], key=lambda box: box["at"][1])
    assert [(box["name"], box["status"]) for box in boxes] == [("v70", "same"), ("v71", "changed"), ("v72", "same")]


def opened(page, result, path):  # noqa: F811
    result.save_html(path)
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.context.set_offline(True)
    page.goto(path.as_uri())
    return requests


@pytest.mark.slow
def test_stages_drill_down_search_and_parameters(page, tmp_path):  # noqa: F811
    result = ortclip.diff(mlp(), ortclip.transform(mlp(), precision="fp16", freeze="b2"))
    requests = opened(page, result, tmp_path / "page.html")
    assert {"forward", "backward", "clip", "optimizer"} <= set(page.locator(".box .title").all_text_contents())
    page.locator(".box", has=page.get_by_text("clip", exact=True)).click()
    page.locator(".box.added", has_text="clip/coefficient").wait_for()
    assert "min(1.0, max_norm / (unscale/norm + 1e-06))" in page.inner_text("#details")
    page.go_back()
    page.locator(".box", has_text="optimizer").wait_for()
    page.fill("#search", "tanh")
    page.locator("#results button").first.click()
    assert "Tanh" in page.locator(".box.selected").text_content()
    page.fill("#search", "b2")
    page.click("[data-tab=parameters]")
    (row,) = page.locator("#parameters tr:has(td)").all_inner_texts()
    assert "b2" in row and "frozen" in row
    assert {url.partition("#")[0] for url in requests} == {(tmp_path / "page.html").as_uri()}


@pytest.mark.slow
def test_changes_are_coloured_and_hostile_names_stay_text(page, tmp_path):  # noqa: F811
    header = "net (float[4] x) => (float[4] y)"
    edited = parse(header + "{ a = Neg(x) b = Relu(a) y = Elu<alpha=2.0>(b) }")
    edited.graph.node[0].name = HOSTILE
    opened(page, ortclip.diff(parse(header + "{ b = Relu(x) c = Tanh(b) y = Elu(c) }"), edited), tmp_path / "page.html")
    colour = "rect => getComputedStyle(rect).stroke"
    assert (
        len(
            {
                page.locator(f".box.{kind} rect").first.evaluate(colour)
                for kind in ("added", "removed", "changed", "same")
            }
        )
        == 4
    )
    page.locator(".box.added").click()
    page.locator(".box.selected").wait_for()
    assert HOSTILE.replace("\x1b", "\\x1b") in page.inner_text("#details")
    page.click("[data-tab=changes]")
    assert "</script><img" in page.inner_text("#changes")
    assert page.locator("img").count() == 0 and page.evaluate("window.pwned") is None
