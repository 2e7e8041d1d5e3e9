import numpy as np
import onnx
import pytest
import torch

import ortclip
from tests.support import infer, mlp, mlp_batch, normal, parse, relative_error

TABLE = normal(9, 6)
IDS = np.array([[1, 2, 3, 0], [4, 5, 0, 0], [0, 6, 7, 8]])
MASK = (IDS > 0).astype(np.int64)


def encoder(opset=20):
    return parse(
        """g (int64[batch,length] ids, int64[batch,length] attention_mask) => (float[batch,length,6] hidden) {
            e = Gather(table, ids)
            hidden = Tanh(e)
        }""",
        opset,
        table=TABLE,
    )


def exported(step, folder):
    step.export(folder / "tuned.onnx")
    model = onnx.load(folder / "tuned.onnx")
    onnx.checker.check_model(model, full_check=True)
    return model


def test_replaces_the_old_classifier_and_follows_pytorch(tmp_path):
    step = ortclip.transform(mlp(), head=5, loss="cross_entropy", optimizer=ortclip.SGD(lr=0.1), max_norm=None)
    assert step.parameters == ["w1", "b1", "head.weight", "head.bias"]
    assert any("8 features of 'a' (a guess" in note for note in step.notes)
    w1, b1, w, b = weights = [torch.tensor(step.state[name], requires_grad=True) for name in step.parameters]
    batch, trainer = mlp_batch(classes=5), ortclip.Trainer(step, "cpu")
    logits = torch.tanh(torch.tensor(batch["x"]) @ w1 + b1) @ w.T + b
    torch.nn.functional.cross_entropy(logits, torch.tensor(batch["labels"])).backward()
    trainer.step(batch)
    for name, weight in zip(step.parameters, weights, strict=True):
        assert relative_error(trainer.weights()[name], (weight - 0.1 * weight.grad).detach()) < 1e-5
    tuned = exported(step, tmp_path)
    assert [tensor.name for tensor in tuned.graph.initializer] == step.parameters
    assert relative_error(infer(tuned, x=batch["x"])["logits"], logits.detach()) < 1e-5


@pytest.mark.parametrize("opset", [11, 13, 20])
@pytest.mark.parametrize(
    ("settings", "pool"),
    [
        ({}, lambda h: np.stack([row[kept > 0].mean(0) for row, kept in zip(h, MASK, strict=True)])),
        ({"mask": "none"}, lambda h: h.mean(1)),
        ({"pooling": "first"}, lambda h: h[:, 0]),
        ({"pooling": "last"}, lambda h: h[[0, 1, 2], [2, 1, 3]]),
        ({"pooling": "last", "mask": "none"}, lambda h: h[:, -1]),
        ({"pooling": "none"}, lambda h: h),
    ],
)
def test_pools_a_sequence(settings, pool, opset, tmp_path):
    step = ortclip.transform(encoder(opset), head={"classes": 3, **settings})
    expected = pool(np.tanh(TABLE[IDS])) @ step.state["head.weight"].T
    assert relative_error(infer(exported(step, tmp_path), ids=IDS, attention_mask=MASK)["logits"], expected) < 1e-5
    labels = expected.argmax(-1)
    loss = torch.nn.functional.cross_entropy(torch.tensor(expected).flatten(0, -2), torch.tensor(labels).flatten())
    report = ortclip.Trainer(step, "cpu").step({"ids": IDS, "attention_mask": MASK, "labels": labels})
    assert report.loss == pytest.approx(loss.item(), rel=1e-5)


@pytest.mark.parametrize(
    ("settings", "formula"),
    [({}, "nchw,kc->nk"), ({"axis": -1}, "nhwc,kc->nk"), ({"pooling": "none"}, "nchw,kc->nkhw")],
)
def test_reads_a_feature_map(settings, formula, tmp_path):
    model = parse(
        "g (float[n,2,4,6] x) => (float[n,3,4,6] y) { [conv] map = Conv(x, w) y = Relu(map) }", w=normal(3, 2, 1, 1)
    )
    step, x = ortclip.transform(model, head={"classes": 5, "on": "conv", **settings}), normal(2, 2, 4, 6)
    features, weight = np.einsum("nihw,oi->nohw", x, normal(3, 2)), step.state["head.weight"]
    positions = features[0].size // weight.shape[1] if formula.endswith("nk") else 1
    expected = np.einsum(formula, features, weight) / positions
    assert relative_error(infer(exported(step, tmp_path), x=x)["logits"], expected) < 1e-5


def test_drops_the_inputs_and_weights_that_only_the_old_head_needed(tmp_path):
    model = parse(
        """g (float[n,4] x, int64[n] labels, float[4,3] old) => (float loss, float[n,3] probabilities) {
            h = MatMul(x, w)
            product = MatMul(h, old)
            logits = Add(bias, product)
            probabilities = Softmax(logits)
            loss = SoftmaxCrossEntropyLoss(logits, labels)
        }""",
        w=normal(4, 4),
        old=normal(4, 3),
        bias=normal(3),
    )
    graph = exported(ortclip.transform(model, head=7), tmp_path).graph
    assert [[value.name for value in part] for part in (graph.input, graph.output, graph.initializer)] == [
        ["x"],
        ["logits"],
        ["w", "head.weight", "head.bias"],
    ]


def test_the_head_trains_beside_whatever_is_chosen():
    head = ["head.weight", "head.bias"]
    assert ortclip.transform(mlp(), head=2, train="head.*").parameters == head
    assert ortclip.transform(mlp(), head=2, train="b1").parameters == ["b1", *head]
    assert ortclip.transform(mlp(), head=2, lora="*").parameters == [*head, "w1.lora_A.weight", "w1.lora_B.weight"]


@pytest.mark.parametrize(
    ("head", "message"),
    [
        (0, "head classes must be at least 1"),
        ("ten", "head classes must be a whole number"),
        ({"classes": 2, "on": "hiden"}, "Did you mean 'hidden'"),
        ({"classes": 2, "on": "ids"}, "no tensor of floats"),
        ({"classes": 2, "axis": 1}, "is not fixed"),
        ({"classes": 2, "axis": 0}, "needs a batch axis"),
        ({"classes": 2, "features": 7}, "has 6 features, not 7"),
        ({"classes": 2, "pooling": "max"}, "head pooling must be one of"),
        ({"classes": 2, "mask": "mask"}, "no .batch, sequence. input 'mask'"),
        (10**12, "too many"),
    ],
)
def test_refusals(head, message):
    with pytest.raises(ortclip.Error, match=message):
        ortclip.transform(encoder(), head=head)
