"""A loss works out what the output holds, and where its classes lie."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import ortclip
from ortclip import Loss
from tests.losses.test_losses import PROBABILITIES, check, classes
from tests.support import normal, parse

CONSTANTS = """<int64[1] last = {-1}, int64[1] second = {1}, int64[2] column = {-1, 1}, float one = {1},
    float half = {0.5}, float zero = {0}, float eps = {1e-9}>"""
SOFTMAX = "top = ReduceMax(x, last) d = Sub(x, top) e = Exp(d) s = ReduceSum(e, last) y = Div(e, s)"
BRANCH = "b () => (float[n, 4] {0}) {{ {0} = Sigmoid(x) }}"


def model_of(body, x="n, 4", y="n, 4", **weights):
    return parse(f"g (float[{x}] x) => (float[{y}] y) {CONSTANTS} {{ {body} }}", **weights)


@pytest.mark.parametrize(
    ("body", "spread"),
    [
        (SOFTMAX, 200),
        ("e = Exp(x) s = ReduceSum<keepdims = 0>(e, last) c = Reshape(s, column) r = Reciprocal(c) y = Mul(r, e)", 200),
        ("l = LogSoftmax(x) y = Exp(l)", 200),
        ("p = Softmax(x) y = Log(p)", 200),
        ("y = Sigmoid(x)", 200),
        ("p = Softmax(x) y = Clip(p, eps, one)", 2),
        ("p = Softmax(x) s = Add(p, p) y = Mul(s, half)", 2),
    ],
)
def test_cross_entropy_applies_no_second_softmax(body, spread):
    check(model_of(body), "cross_entropy", normal(3, 4, scale=spread), classes(3), F.cross_entropy)


@pytest.mark.parametrize(
    ("body", "probabilities", "spread"),
    [
        ("m = Neg(x) e = Exp(m) s = Add(e, one) y = Div(one, s)", torch.sigmoid, 8),
        ("p = Sigmoid(x) y = Sub(one, p)", lambda x: 1 - x.sigmoid(), 8),
        ("p = Sigmoid(x) y = Log(p)", torch.sigmoid, 8),
        ("y = Softmax(x)", lambda x: x.softmax(-1), 8),
        ("t = Tanh(x) s = Add(t, one) y = Mul(s, half)", lambda x: (2 * x).sigmoid(), 1),
        (
            "s = ReduceSum<keepdims = 0>(x) c = Less(s, zero) "
            f"y = If<then_branch = {BRANCH.format('a')}, else_branch = {BRANCH.format('b')}>(c)",
            torch.sigmoid,
            1,
        ),
    ],
)
def test_binary_cross_entropy_applies_no_second_sigmoid(body, probabilities, spread):
    def reference(x, labels):
        return F.binary_cross_entropy(probabilities(x), labels)

    check(model_of(body), "bce_with_logits", normal(3, 4, scale=spread), PROBABILITIES, reference)


def test_a_mean_of_probabilities_is_not_read_as_a_logit():
    def reference(x, labels):
        return F.binary_cross_entropy(x.sigmoid().mean(1, True), labels)

    model = model_of("p = Sigmoid(x) y = ReduceMean(p, last)", y="n, 1")
    for loss in ("bce_with_logits", None):
        check(model, loss, normal(3, 4) + np.float32([[20], [-20], [0]]), np.float32([[0], [1], [1]]), reference)


def test_probabilities_pooled_by_attention_stay_probabilities():
    def reference(x, labels):
        return F.binary_cross_entropy((x.softmax(1) * x.sigmoid()).sum(1, True), labels)

    model = model_of("p = Sigmoid(x) a = Softmax(x) m = Mul(a, p) y = ReduceSum(m, last)", y="n, 1")
    check(model, "bce_with_logits", normal(3, 4), np.float32([[0], [1], [1]]), reference)


@pytest.mark.parametrize("body", ["y = Identity(x)", "y = Sigmoid(x)", "p = Sigmoid(x) y = Log(p)"])
def test_binary_cross_entropy_in_float64(body):
    model, x = parse(f"g (double[n, 4] x) => (double[n, 4] y) {{ {body} }}"), np.arange(-6.0, 6).reshape(3, 4)
    check(model, "bce_with_logits", x, PROBABILITIES, F.binary_cross_entropy_with_logits)


def test_a_swish_is_no_probability_and_reads_overrides_the_graph():
    x, labels = normal(3, 4), classes(3)
    check(model_of("p = Sigmoid(x) y = Mul(x, p)"), None, x, labels, lambda x, y: F.cross_entropy(F.silu(x), y))
    as_logits, as_shares = (Loss("cross_entropy", reads=kind) for kind in ("logits", "probabilities"))
    check(model_of("y = Softmax(x)"), as_logits, x, labels, lambda x, y: F.cross_entropy(x.softmax(1), y))
    check(model_of("y = Abs(x)"), as_shares, x, labels, lambda x, y: F.cross_entropy(x.abs().log(), y))


@pytest.mark.parametrize(
    ("body", "shape", "axis"),
    [
        ("y = Softmax<axis = -1>(x)", (2, 4, 4, 4), 3),
        ("y = LogSoftmax<axis = 1>(x)", (2, 4, 4), 1),
        ("h = MatMul(x, w) y = Add(h, zero)", (2, 4, 4, 4), 3),
        ("y = Conv(x, k)", (2, 4, 4), 1),
        ("t = Transpose<perm = [0, 2, 1]>(x) h = Conv(t, k) y = Transpose<perm = [0, 2, 1]>(h)", (2, 4, 4), 2),
    ],
)
def test_the_class_axis_comes_from_the_graph(body, shape, axis):
    dims, eye = ", ".join(["n", *map(str, shape[1:])]), np.eye(4, dtype=np.float32)
    model, x, labels = model_of(body, dims, dims, w=eye, k=eye[..., None]), normal(*shape), classes(*shape[:-1])
    check(model, "cross_entropy", x, labels, lambda x, y: F.cross_entropy(x.movedim(axis, 1), y))


def test_output_names_an_inner_tensor():
    w, batch = normal(4, 4), {"x": normal(3, 4), "labels": normal(3, 4, seed=1)}
    trainer = ortclip.Trainer(ortclip.transform(model_of("h = MatMul(x, w) y = Tanh(h)", w=w), loss="mse", output="h"))
    expected = pytest.approx(np.mean((batch["x"] @ w - batch["labels"]) ** 2), rel=1e-5)
    assert list(trainer.predict(batch)) == ["y"]
    assert trainer.evaluate(batch).loss == expected
    assert trainer.step(batch).loss == expected


def test_a_step_that_records_no_reads_is_evaluated_as_it_trains(tmp_path):
    model = model_of(SOFTMAX.replace("(x", "(h").replace("top =", "h = MatMul(x, w) top ="), w=normal(4, 4))
    step, batch = ortclip.transform(model, loss=Loss("cross_entropy", reads="logits")), {"x": normal(3, 4)}
    as_in_0_1_0 = {"name": "cross_entropy", "output": None, "labels": "labels", "label_smoothing": 0.0, "delta": 1.0}
    step.signature.evaluation.losses = [as_in_0_1_0]
    step.model.metadata_props.update(step.signature.to_metadata())
    step.save(tmp_path / "step.onnx")
    trainer, batch["labels"] = ortclip.Trainer(tmp_path / "step.onnx"), classes(3)
    assert trainer.evaluate(batch).loss == pytest.approx(trainer.step(batch).loss, rel=1e-5)


@pytest.mark.parametrize("fused", [None, False])
@pytest.mark.parametrize("layer", ["Conv<pads = [1, 1, 1, 1]>(x, k)", "Add(x, b)"])
@pytest.mark.parametrize(("loss", "labels"), [("cross_entropy", classes(2, 4, 6)), ("mse", normal(2, 5, 4, 6))])
def test_labels_with_height_and_width_swapped_are_refused(loss, labels, layer, fused):
    model = model_of(f"y = {layer}", "n, 5, h, w", "n, 5, ?, ?", k=normal(5, 5, 3, 3), b=normal(5, 1, 1))
    trainer = ortclip.Trainer(ortclip.transform(model, loss=loss), fused=fused)
    assert trainer.step({"x": normal(2, 5, 4, 6), "labels": labels}).updated
    for run in (trainer.step, trainer.evaluate):
        with pytest.raises(ortclip.Error):
            run({"x": normal(2, 5, 6, 4), "labels": labels})


@pytest.mark.parametrize(
    ("mask", "guess"),
    [
        ("m = Trilu<upper = 0>(s)", "causal_lm"),
        ("m = Mul(s, triangle)", "causal_lm"),
        ("c = Unsqueeze(at, last) seen = LessOrEqual(at, c) m = Where(seen, s, zero)", "causal_lm"),
        ("m = Relu(s)", "cross_entropy"),
    ],
)
def test_a_decoder_is_guessed_to_predict_the_next_token(mask, guess):
    model = parse(
        f"""g (int64[n, 3] ids) => (float[n, 3, 7] y) {CONSTANTS} {{
            e = Gather(table, ids) t = Transpose<perm = [0, 2, 1]>(e) s = MatMul(e, t) {mask}
            h = MatMul(m, e) y = MatMul(h, w) }}""",
        table=normal(7, 4),
        w=normal(4, 7),
        triangle=np.tri(3, dtype=np.float32),
        at=np.arange(3),
    )
    assert any(f"{guess!r} is a guess" in note for note in ortclip.transform(model).notes)


@pytest.mark.parametrize(
    ("body", "x", "y"),
    [
        ("z = MatMul(f, w) " + SOFTMAX.replace("(x", "(z"), "n, 4", "n, 3"),
        ("z = Conv(f, k) p = Sigmoid(z) q = Squeeze(p, second) y = ReduceMean(q, last)", "n, 4, t", "n, 1"),
    ],
)
def test_a_new_head_goes_on_features_and_not_on_probabilities(body, x, y):
    step = ortclip.transform(model_of(f"f = Tanh(x) {body}", x, y, w=normal(4, 3), k=normal(1, 4, 1)), head=5)
    assert any("4 features of 'f'" in note for note in step.notes)
    assert ortclip.Trainer(step).predict({"x": normal(2, 4, 6) if "t" in x else normal(2, 4)})["logits"].shape == (2, 5)


def after_a_layer(body, x="n, 4"):
    return model_of(f"h = MatMul(x, w) {body}", x, x, w=normal(4, 4, seed=1))


@pytest.mark.parametrize(
    ("body", "loss", "labels", "reference"),
    [
        (
            "a = Softplus(h) y = LpNormalization<p = 1>(a)",
            "cross_entropy",
            classes(3),
            lambda h, labels: F.nll_loss(F.normalize(F.softplus(h), 1).log(), labels),
        ),
        (
            "e = Exp(h) s = Add(e, one) y = Div(e, s)",
            "bce_with_logits",
            PROBABILITIES,
            F.binary_cross_entropy_with_logits,
        ),
    ],
)
def test_the_first_batch_shows_probabilities_that_the_graph_does_not_prove(body, loss, labels, reference):
    model, batch = after_a_layer(body), {"x": normal(3, 4), "labels": labels}
    trainer = ortclip.Trainer(ortclip.transform(model, loss=loss), "cpu")
    for _ in range(2):
        with pytest.raises(ortclip.Error, match='reads to "probabilities"'):
            trainer.step(batch)
    assert trainer.state()["ortclip/updates"] == 0
    told = ortclip.Trainer(ortclip.transform(model, loss=Loss(loss, reads="probabilities")), "cpu")
    expected = reference(torch.tensor(batch["x"] @ normal(4, 4, seed=1)), torch.tensor(labels))
    assert told.step(batch).loss == pytest.approx(expected.item(), rel=1e-4)
    assert ortclip.Trainer(ortclip.transform(model, loss=Loss(loss, reads="logits")), "cpu").step(batch).updated


def test_the_first_batch_shows_the_axis_of_the_classes():
    model = after_a_layer("a = Softplus(h) y = LpNormalization<p = 1, axis = 1>(a)", "n, 4, 4")
    trainer = ortclip.Trainer(ortclip.transform(model, loss=Loss("cross_entropy", reads="probabilities")), "cpu")
    with pytest.raises(ortclip.Error, match=r"along axis 2, but .* along axis 1"):
        trainer.step({"x": normal(3, 4, 4), "labels": np.zeros((3, 4), np.int64)})


@pytest.mark.parametrize("body", ["y = Add(h, half)", "p = Softmax(h) a = Abs(w) g = MatMul(p, a) y = Mul(g, eps)"])
def test_small_logits_of_a_layer_are_not_taken_for_probabilities(body):
    step = ortclip.transform(after_a_layer(body), loss="bce_with_logits")
    assert ortclip.Trainer(step, "cpu").step({"x": normal(3, 4, scale=0.01), "labels": PROBABILITIES}).updated


def test_an_operand_of_unknown_rank_does_not_hide_the_channels():
    body = "a = Conv(x, w)  r = Reshape(x, shape)  y = Add(a, r)"
    model = parse(f"g (float[n, 5, 5] x, int64[k] shape) => (float[n, 5, 5] y) {{ {body} }}", w=normal(5, 5, 1))
    batch = {"x": normal(3, 5, 5), "shape": np.array([3, 5, 5]), "labels": np.arange(15).reshape(3, 5) % 5}
    x = torch.tensor(batch["x"])
    expected = F.cross_entropy(F.conv1d(x, torch.tensor(normal(5, 5, 1))) + x, torch.tensor(batch["labels"]))
    trainer = ortclip.Trainer(ortclip.transform(model, loss="cross_entropy"), "cpu")
    assert trainer.step(batch).loss == pytest.approx(expected.item(), rel=1e-5)
