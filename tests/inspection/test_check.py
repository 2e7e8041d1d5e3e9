import json

import numpy as np
import onnx
import pytest

import ortclip
from ortclip.autodiff.registry import GRADIENTS, Rule
from ortclip.inspection.check.obstacles import check
from tests.support import cli, mlp, mlp_batch, normal, parse


@pytest.fixture
def data(tmp_path):
    np.savez(tmp_path / "data.npz", **mlp_batch(40))
    return tmp_path / "data.npz"


def verdicts(findings):
    return {comparison.parameter: comparison.verdict for comparison in findings.gradients}


def obstructed(output="float[n,3] y"):
    model = parse(
        f"""g (float[n,6] x) => ({output}) <float[n,6] b, float[n,6] c, float[n,6] d> {{
            a = MatMul(x, early)
            [first] b = acme.Warp(a)
            [second] c = acme.Warp(b)
            q, s, z = DynamicQuantizeLinear(c)
            [integers] p = QLinearMatMul(q, s, z, levels, s, z, s, z)
            d = Cast<to=1>(p)
            y = MatMul(d, late)
        }}""",
        early=normal(6, 6),
        late=normal(6, 3),
        spare=normal(2, 2),
        levels=np.ones((6, 6), np.uint8),
    )
    model.opset_import.append(onnx.helper.make_opsetid("acme", 1))
    return model


def with_own_gradient(factor):
    return parse(
        f"""g (float[n,6] x) => (float loss, float[6] w_grad) {{
            p = Mul(x, w)
            square = Mul(p, p)
            loss = ReduceSum<keepdims=0>(square)
            rows = Constant<value=int64[1]{{0}}>()
            factor = Constant<value=float{{{factor}}}>()
            q = Mul(p, x)
            sum = ReduceSum<keepdims=0>(q, rows)
            w_grad = Mul(sum, factor)
        }}""",
        w=normal(6),
    )


def test_says_what_would_train_and_what_not():
    findings = check(mlp(), freeze="b*")
    assert findings.passed
    assert findings.parameters == {"w1": 48, "w2": 24}
    assert findings.frozen == {"b1": "matches freeze", "b2": "matches freeze"}


def test_lists_every_obstacle_and_what_lies_behind_them():
    findings = check(obstructed())
    assert [(o.operator, list(o.nodes), o.reason.split(";")[0]) for o in findings.obstacles] == [
        ("acme::Warp", ["first", "second"], "it has no gradient rule"),
        ("QLinearMatMul", ["integers"], "it computes on quantized integers"),
        ("acme::Warp", ["first", "second"], "ONNX Runtime has no such operator"),
    ]
    assert (findings.blocked, list(findings.parameters), list(findings.frozen)) == (["early"], ["late"], ["spare"])


def test_a_loss_that_does_not_fit_hides_no_other_obstacle():
    first, *others = check(obstructed(), loss="y").obstacles
    assert "a loss is one float" in first.reason
    assert [obstacle.operator for obstacle in others] == ["acme::Warp", "QLinearMatMul", "acme::Warp"]


def test_an_operator_that_the_runtime_lacks_is_an_obstacle_even_where_all_is_frozen():
    findings = check(obstructed(), freeze="early")
    assert "acme::Warp" in [obstacle.operator for obstacle in findings.obstacles]
    assert not findings.blocked


def test_a_model_without_weights_cannot_train():
    findings = check(parse("g (float[n,3] x) => (float[n,3] y) { y = Relu(x) }"))
    assert ["Nothing would train" in obstacle.reason for obstacle in findings.obstacles] == [True]


@pytest.mark.parametrize(
    "options",
    [{}, {"precision": "fp16"}, {"loss_scale": 128, "accumulate": 4}, {"lora": ortclip.LoRA("w*", dropout=0.5)}],
)
def test_right_gradients_agree(options, data):
    findings = check(mlp(), data, **options)
    assert verdicts(findings) == dict.fromkeys(findings.parameters, "agrees")


@pytest.mark.parametrize(
    "wrong",
    [
        lambda op, dy, y, x: dy * (1 - y * y) * 1.05,
        lambda op, dy, y, x: dy * 0.0,
        lambda op, dy, y, x: dy * (1 - y * y) * np.float32([1, 1, 1, 1, 0, 0, 0, 0]),
    ],
    ids=["5% too large", "zero", "half left out"],
)
def test_a_wrong_rule_is_found_and_located(wrong, data, monkeypatch):
    monkeypatch.setitem(GRADIENTS, "Tanh", Rule(wrong))
    findings = check(mlp(), data)
    assert verdicts(findings) == {"w1": "differs", "b1": "differs", "w2": "agrees", "b2": "agrees"}
    assert not findings.passed


@pytest.mark.parametrize("seed", range(8))
def test_kinks_ties_and_gradients_of_zero_raise_no_false_alarm(seed, tmp_path):
    model = parse(
        """g (float[n,1,8,8] x) => (float[n,3] y) {
            c = Conv<pads=[1,1,1,1]>(x, kernel, bias)
            r = Relu(c)
            p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(r)
            f = Flatten(p)
            z = MatMul(f, w)
            y = Add(z, shift)
        }""",
        kernel=normal(4, 1, 3, 3, seed=seed),
        bias=np.zeros(4, np.float32),
        w=normal(64, 3, seed=seed + 1, scale=0.1),
        shift=np.ones(1, np.float32),
    )
    np.savez(tmp_path / "data.npz", x=normal(8, 1, 8, 8, seed=seed).clip(1, None) - 1, labels=np.arange(8) % 3)
    found = verdicts(check(model, tmp_path / "data.npz", train=["kernel", "bias", "w", "shift"]))
    assert found == {"kernel": "agrees", "bias": "agrees", "w": "agrees", "shift": "unresolved"}


def test_a_gradient_that_is_not_finite_is_an_obstacle(data):
    model = parse(
        "g (float[n,6] x) => (float[n,3] y) { h = MatMul(x, w) z = Sub(h, h) c = Cos(z) y = Acos(c) }", w=normal(6, 3)
    )
    assert ["'w' are not finite" in obstacle.reason for obstacle in check(model, data).obstacles] == [True]


def test_exit_codes_and_output(data, tmp_path):
    models = {"good": mlp(), "obstructed": obstructed(), "wrong": with_own_gradient(1.0)}
    for name, model in models.items():
        onnx.save(model, tmp_path / f"{name}.onnx")
    (tmp_path / "options.toml").write_text('freeze = ["b1"]')
    before = set(tmp_path.iterdir())

    good = cli("check", "good.onnx", "--data", data, "--config", "options.toml", "--head", 3, "--json", cwd=tmp_path)
    result = json.loads(good.stdout)
    assert (good.returncode, result["passed"], list(result["frozen"])) == (0, True, ["b1"])
    assert [entry["verdict"] for entry in result["gradients"]] == ["agrees"] * 3
    blocked = cli("check", "obstructed.onnx", cwd=tmp_path)
    assert (blocked.returncode, blocked.stdout.count("Obstacle:")) == (1, 3)
    wrong = cli("check", "wrong.onnx", "--data", data, cwd=tmp_path)
    assert wrong.returncode == 1
    assert "'w' differs from finite differences by 50.0%" in wrong.stdout
    assert set(tmp_path.iterdir()) == before


def test_a_graph_with_its_own_right_gradient_agrees(data):
    assert verdicts(check(with_own_gradient(2.0), data)) == {"w": "agrees"}


@pytest.mark.parametrize(
    ("options", "message"),
    [({"freeze": "w9"}, "matches no parameter"), ({"loss": "crossentropy"}, "Did you mean"), ({"data": "x"}, "x")],
)
def test_a_wrong_option_is_an_error_and_no_finding(options, message):
    with pytest.raises(ortclip.Error, match=message):
        check(mlp(), **options)


def test_a_head_that_the_loss_does_not_read_is_no_obstacle(run):
    graph = """g (float[n, 8] x) => (float[n, 3] logits, float[n, 256] boxes) {
        h = MatMul(x, body)  logits = MatMul(h, classes)  boxes = MatMul(h, corners) }"""
    onnx.save(parse(graph, body=normal(8, 256), classes=normal(256, 3), corners=normal(256, 256)), "two.onnx")
    assert run("check", "two.onnx")[0] == 0
