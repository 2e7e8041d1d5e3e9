"""What the page holds: all that --json and the terminal tell, with true colours, counts and arrows."""

import copy
import itertools
import json
import random
import re
from collections import Counter

import numpy as np
import pytest
import safetensors.numpy

import ortclip
from ortclip.inspection.diff.diff_text import diff_text
from ortclip.inspection.diff.formula import part_lines
from ortclip.inspection.diff.page import page_data
from ortclip.inspection.diff.views import MOST_BOXES
from ortclip.iterables import reachable
from tests.inspection.random_graphs import EDITS, disguised, layered_model, random_model
from tests.support import mlp, mlp_batch, normal, parse

SIGNS = {"added": "+", "removed": "-", "changed": "~", "rewired": ">"}
OPTIONS = [
    {"precision": "fp16"},
    {"max_norm": 0.5},
    {"optimizer": ortclip.AdamW(lr=0.5)},
    {"optimizer": ortclip.SGD(lr=0.1, momentum=0.9)},
    {"accumulate": 2},
    {"ema": 0.9},
    {"freeze": "layer.0.*"},
    {"lora": ortclip.LoRA("layer.1.*.weight", rank=2)},
]


def random_step(model, chance):
    return ortclip.transform(model, **dict(item for option in chance.sample(OPTIONS, 3) for item in option.items()))


def models(chance, _):
    model = random_model(chance, chance.choice([45, 120]))
    edited = copy.deepcopy(model)
    for edit in chance.sample(EDITS, 3):
        edit(edited.graph, chance)
    return ortclip.diff(model, disguised(edited, chance))


def model_and_step(chance, _):
    sides = [layered_model(seed=chance.randrange(2)), random_step(layered_model(), chance)]
    return ortclip.diff(*chance.sample(sides, 2), data={"x": normal(4, 4), "labels": np.zeros(4, np.int64)})


def steps(chance, folder):
    for seed, name in enumerate("ab"):
        random_step(layered_model(seed=seed), chance).save(folder / f"{name}.onnx")
    if chance.random() < 0.4:
        next(folder.glob("a*.safetensors")).unlink()
    return ortclip.diff(folder / "a.onnx", folder / "b.onnx")


def checkpoints(chance, folder):
    names = [f"{prefix}layer.{index}.weight" for prefix in ("", "ortclip/m/") for index in range(30)]
    for side in "ab":
        state = {name: normal(3, 4, seed=chance.randrange(3)) for name in chance.sample(names, 54)}
        safetensors.numpy.save_file(state, folder / f"{side}.safetensors")
    return ortclip.diff(folder / "a.safetensors", folder / "b.safetensors")


@pytest.fixture(
    scope="module",
    params=itertools.product([models, model_and_step, steps, checkpoints], range(6)),
    ids=lambda p: f"{p[0].__name__}-{p[1]}",
)
def pair(request, tmp_path_factory):
    """A result, and the data in the file of its page."""
    (make, seed), folder = request.param, tmp_path_factory.mktemp("pair")
    (result := make(random.Random(seed), folder)).save_html(folder / "page.html")
    text = (folder / "page.html").read_text(encoding="utf-8")
    return result, json.loads(re.search(r'"application/json">(.*?)</script>', text)[1], parse_constant=pytest.fail)


def counts(summary):
    found = Counter()
    for number, noun, action in re.findall(r"([\d,]+) (\w+?)s?(?: tensors?)? (added|removed|changed|rewired)", summary):
        found[noun, action] += int(number.replace(",", ""))
    return found


def box_of(data, item):
    (box,) = (box for box in data["views"][data["items"][item]["view"]]["boxes"] if item in box["items"])
    return box


def stage_boxes(data):
    return {box["title"]: box for box in data["views"][0]["boxes"]}


def test_every_change_of_the_json_has_a_row_and_a_box_and_is_counted(pair):
    result, data = pair
    report, rows = result.to_json(), list(data["tables"]["changes"])
    opposite = {"removed": "added"} if result.a.signature else {}
    changes = report["changes"] + [c | {"action": opposite.get(c["action"], c["action"])} for c in report["forward"]]
    assert changes
    for change in changes:
        title = re.escape(" ".join(filter(None, (SIGNS[change["action"]], change["operator"], change["name"]))))
        relative = None if change["relative"] is None else f"{change['relative']:.3g}"
        row = next(row for row in rows if re.match(f"{title}(:| |$)", row["Change"]) and row["Relative"] == relative)
        rows.remove(row)
        assert (row["status"], row["Stage"]) == (change["action"], change["stage"])
        if result.kind != "checkpoints":
            box = box_of(data, row["place"]["item"])
            assert box["status"] != "same" and not box["outside"]
    assert rows == []
    expected = Counter((change["subject"], change["action"]) for change in changes)
    if result.kind == "model_and_step":
        around = sum(stage["nodes"] for stage in report["stages"] if stage["name"] != "forward")
        expected["node", "removed" if result.a.signature else "added"] += around
    assert counts(data["verdict"]) == expected
    if "view" in (data["views"][0]["boxes"][0] if data["views"] else ()):
        assert (
            sum((counts(data["views"][b["view"]]["summary"]) for b in data["views"][0]["boxes"]), Counter()) == expected
        )


def test_every_note_and_stage_of_the_json_is_on_the_page(pair):
    result, data = pair
    report, notes = result.to_json(), "\n".join(data["notes"])
    for renamed in report["renamed"]:
        assert f"The {renamed['subject']} {renamed['a']!r} is named {renamed['b']!r}" in notes
    assert notes.count("has no state file") == sum(not step.state for step in result.steps())
    if report["data"]:
        assert f"{report['data']['tensors']} paired tensors" in notes
        assert report["data"]["first"] is None or repr(report["data"]["first"]["node"]) in notes
    rows = [(row["Stage"], row["Nodes"], row["Settings"]) for row in data["tables"]["stages"] if row["Nodes"]]
    assert rows == [(stage["name"], stage["nodes"], stage["summary"]) for stage in report["stages"]]


def test_the_page_has_the_terminals_lines_in_their_order(pair):
    result, data = pair
    lines = [line.strip() for line in diff_text(result, everything=True).splitlines()]
    listed = sorted(data["tables"]["changes"], key=lambda row: row["Kind"] != "Forward graph")
    assert [line for line in lines if re.match(r"[-+~>] ", line)] == [row["Change"] for row in listed]
    assert "\n".join([*data["notes"], data["verdict"]]) in "\n".join(lines)
    layers = [[str(cell) for cell in row.values()] for row in data["tables"]["layers"]]
    assert len(layers) < 2 or [line.split() for line in lines if line.split() in layers] == layers


def test_every_arrow_between_groups_is_a_path_and_no_group_is_cut_off(pair):
    _, data = pair
    items, views = data["items"], data["views"]

    def members(view):
        boxes = [box for box in views[view]["boxes"] if not box.get("outside")]
        return [item for box in boxes for item in (box["items"] if "items" in box else members(box["view"]))]

    for view in (view for view in views if "view" in view["boxes"][0]):
        groups = [set(members(box["view"])) for box in view["boxes"]]
        arrows = [tuple(edge["ends"]) for edge in view["edges"]]
        for index, group in enumerate(groups):
            sources = {source for item in group for source in items[item]["reads"]}
            upstream = set(reachable(sources, lambda item: items[item]["reads"]))
            assert all(groups[source] & upstream for source, reader in arrows if reader == index)
            direct = {
                n for n, other in enumerate(groups) if other & sources and view["boxes"][n]["title"] != "constant"
            }
            assert direct <= set(reachable([index], lambda box, arrows=arrows: [s for s, r in arrows if r == box]))


def test_the_edges_between_nodes_are_those_of_the_graphs(pair):
    result, data = pair
    if result.kind == "checkpoints":
        return
    graph = (result.steps()[0] if result.kind == "model_and_step" else result.b).model.graph
    real = {(x.producer().name, node.name) for node in graph for x in node.inputs if x is not None and x.producer()}
    drawn = {(data["items"][source]["name"], item["name"]) for item in data["items"] for source in item["reads"]}
    assert {edge for edge in real if all(edge)} <= drawn
    if result.kind == "model_and_step":
        nodes = {item["name"] for item in data["items"] if item["title"] not in ("input", "weight", "output")}
        ends = [(data["items"][source], item) for item in data["items"] for source in item["reads"]]
        assert {(x["name"], y["name"]) for x, y in ends if x["name"] in nodes and y["title"] != "output"} == real


def test_every_item_has_one_box_in_a_small_drawing(pair):
    _, data = pair
    assert not any(box_of(data, item)["outside"] for item in range(len(data["items"])))
    assert all(sum(not box.get("outside") for box in view["boxes"]) <= MOST_BOXES for view in data["views"])


def test_parameters_list_each_changed_tensor_with_the_largest_change_first(pair):
    result, data = pair
    rows = data["tables"]["parameters"]
    for subject in ("weight", "state"):
        changes = sorted((c for c in result.changes if c.subject == subject), key=lambda c: -(c.relative or 0))
        expected = [(change.name, change.action) for change in changes]
        assert [found for row in rows if (found := (row["Name"], row.get("Change"))) in expected] == expected
    if result.kind == "checkpoints":
        assert sorted(row["Name"] for row in rows) == sorted(result.a.state | result.b.state)
        assert {row["Shape"] for row in rows} == {"[3, 4]"}
        moved = [row["Name"] for row in rows if row.get("Relative") and not row["Name"].startswith("ortclip/")]
        assert [f"{row['Layer']}.weight" for row in data["tables"]["layers"]] == moved


def test_two_models_open_at_their_change():
    def chain(operator):
        lines = " ".join(f"v{i + 1} = {operator if i == 70 else 'Relu'}(v{i})" for i in range(200))
        return parse(f"net (float[4] v0) => (float[4] v200) {{ {lines} }}")

    data = page_data(ortclip.diff(chain("Relu"), chain("Tanh")))
    boxes = sorted(data["views"][data["start"]["view"]]["boxes"], key=lambda box: box["at"][1])
    assert [(box["name"], box["status"]) for box in boxes] == [("v70", "same"), ("v71", "changed"), ("v72", "same")]


def test_without_a_state_file_the_page_does_not_call_the_weights_equal(tmp_path):
    for seed, name in enumerate("ab"):
        ortclip.transform(layered_model(seed=seed)).save(tmp_path / f"{name}.onnx")
    next(tmp_path.glob("a*.safetensors")).unlink()
    data = page_data(ortclip.diff(tmp_path / "a.onnx", tmp_path / "b.onnx"))
    assert data["notes"] == [f"{tmp_path / 'a.onnx'} has no state file, so no parameter's value was compared."]
    assert data["verdict"] == "No differences in structure."


@pytest.mark.parametrize("action", ["added", "removed"])
def test_adapters_and_stages_take_the_colour_of_the_direction(action):
    sides = [layered_model(), ortclip.transform(layered_model(), lora=ortclip.LoRA("layer.1.up.weight", rank=2))]
    data = page_data(ortclip.diff(*(sides if action == "added" else reversed(sides))))
    adapters = [x for x in data["items"] if re.fullmatch(r"/layer.1/up/.*lora/.*|layer.1.up.lora_..weight", x["name"])]
    assert len(adapters) >= 7 and {item["status"] for item in adapters} == {action}
    linked = [data["items"][row["place"]["item"]] for row in data["tables"]["changes"] if row["Kind"] == "Weights"]
    assert len(linked) == 2 and all(item["reads"] == [] and item["gradient"] for item in linked)
    assert {box["status"] for name, box in stage_boxes(data).items() if name != "forward"} == {action}
    assert f"nodes {action} around the model" in data["verdict"]


@pytest.mark.parametrize(
    ("options", "stage", "note"),
    [
        ({"max_norm": 0.5}, "clip", "~ max_norm: 1.0 -> 0.5"),
        ({"optimizer": ortclip.AdamW(lr=0.5)}, "optimizer", "~ optimizer.lr: 0.001 -> 0.5"),
    ],
)
def test_a_changed_setting_marks_its_stage(options, stage, note):
    boxes = stage_boxes(page_data(ortclip.diff(ortclip.transform(mlp()), ortclip.transform(mlp(), **options))))
    assert {name: box["note"] for name, box in boxes.items() if box["status"] != "same"} == {stage: note}


def test_running_statistics_are_the_models_own():
    body = "h, m, v = BatchNormalization<training_mode=1>(x, scale, bias, mean, var) y = Relu(h)"
    weights = {name: np.abs(normal(4, seed=seed)) for seed, name in enumerate(("scale", "bias", "mean", "var"))}
    model = parse(f"net (float[N, 4] x) => (float[N, 4] y) {{ {body} }}", **weights)
    items = page_data(ortclip.diff(model, ortclip.transform(model, loss="mse")))["items"]
    assert {item["name"] for item in items if item["title"] == "input" and item["status"] == "same"} == {"x", *weights}


def test_layers_follow_one_another_through_their_casts():
    data = page_data(ortclip.diff(layered_model(), ortclip.transform(layered_model(), precision="fp16")))
    for stage, step in (("forward", 1), ("backward", -1)):
        view = data["views"][stage_boxes(data)[stage]["view"]]
        arrows = {tuple(view["boxes"][end]["title"] for end in edge["ends"]) for edge in view["edges"]}
        assert set(itertools.pairwise([f"layer.{index}" for index in range(6)][::step])) <= arrows
        assert not arrows & set(itertools.pairwise([f"layer.{index}" for index in range(6)][::-step]))


def test_like_parameters_are_drawn_once():
    def titles(layers):
        data = page_data(ortclip.diff(layered_model(layers), ortclip.transform(layered_model(layers))))
        return [box["title"] for box in data["views"][stage_boxes(data)["optimizer"]["view"]]["boxes"]]

    few, many = titles(2), titles(12)
    assert len(few) == len(many) and "ortclip::AdamW \N{MULTIPLICATION SIGN}48" in many


def test_the_page_opens_at_a_stage_or_a_parameter_with_the_terminals_formulas():
    result = ortclip.diff(ortclip.transform(mlp()), ortclip.transform(mlp(), clip_eps=0.25), data=mlp_batch())
    data = page_data(result, stage="clip")
    formulas = data["views"][data["start"]["view"]]["formulas"]
    assert formulas == part_lines(result.steps(), "clip", None) and [line[0] for line in formulas] == ["-", "+"]
    data = page_data(result, parameter="w1")
    item = data["items"][data["start"]["item"]]
    assert (item["name"], item["formulas"]) == ("w1", part_lines(result.steps(), None, "w1"))
    gradient = result.b.step.cut.gradients["w1"]
    assert any(fact.startswith(f"{gradient}:") for fact in data["items"][item["gradient"][0]]["facts"])


def test_a_line_lists_all_of_its_items():
    readers = " ".join(f"r{i} = Relu(h)" for i in range(12)) + f" y = Sum({', '.join(f'r{i}' for i in range(12))})"
    a, b = (
        parse(f"net (float[4] x) => (float[4] y) {{ {start} {readers} }}")
        for start in ("h = Abs(x)", "g = Abs(x) h = Neg(g)")
    )
    result = ortclip.diff(a, b)
    assert "and 4 more" in str(result)
    assert page_data(result)["tables"]["changes"][0]["Change"].endswith("r10, r11")
