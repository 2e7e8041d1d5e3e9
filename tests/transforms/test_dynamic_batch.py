"""A model that is fixed at one row takes any batch. The reference is the model itself, run on each row."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from numpy.testing import assert_allclose
from torch import nn

import ortclip
from ortclip.graph.extract import part
from ortclip.graph.io import to_proto
from tests.support import export_torch, infer, normal, parse

ROWS = 3


def model_of(body, output="1,4", x="1,2,4", constants="", **weights):
    return parse(
        f"m (float[{x}] x) => (float[{output}] y) <{constants}> {{ {body} }}", **weights or {"w": normal(4, 4)}
    )


def has_loop(model):
    return any(node.op_type == "Loop" for node in model.graph.node)


def check_against_each_row(model, x, *, looped, axis=0):
    """The loss is a mean over elements, so that of the batch is the mean of the rows'."""
    outputs = [infer(model, x=row[None])["y"] for row in x]
    joined = np.stack if axis is None else lambda rows: np.concatenate(rows, axis)
    labels = [normal(*y.shape, seed=seed) for seed, y in enumerate(outputs)]
    found = infer(free := ortclip.gradients(model, loss="mse"), x=x, labels=joined(labels))
    assert has_loop(free) == looped
    assert found["loss"] == pytest.approx(np.mean((np.stack(outputs) - labels) ** 2), rel=1e-5)
    step = ortclip.transform(model, loss="mse", shapes={"x": [1, *x.shape[1:]]})
    names = step.signature.cut.gradients
    scale = step.state.get("ortclip/loss_scale", 1)
    one = to_proto(part(step.model, outputs=list(names.values())))
    state = {x.name: step.state[x.name] for x in one.graph.input if x.name in step.state}
    rows = [infer(one, x=row[None], labels=y, **state) for row, y in zip(x, labels, strict=True)]
    for key, name in names.items():
        assert_allclose(found[f"{key}_grad"], np.mean([row[name] for row in rows], 0) / scale, rtol=1e-4, atol=1e-5)


FREED = {
    "a fixed reshape": model_of("f = Reshape(x, s)  y = Gemm(f, w)", constants="int64[2] s = {1, 8}", w=normal(8, 4)),
    "squeezed away": model_of(
        "f = Squeeze(x, a)  h = MatMul(f, w)  p = Softmax<axis=0>(h)  g = Mul(p, h)  y = ReduceMax(g, a)",
        constants="int64[1] a = {0}",
    ),
    "a class token": model_of(
        "j = Concat<axis=1>(w, x)  k = Transpose<perm=[0,2,1]>(j)  s = MatMul(j, k)  m = MatMul(s, j)"
        "y = Gather<axis=1>(m, i)",
        constants="int64 i = {0}",
        w=normal(1, 1, 4),
    ),
    "rows as columns": model_of(
        "f = Gather(x, i)  h = Gemm<transB=1>(w, f)  t = Tanh(h)  m = ReduceMean(t, a)  y = Transpose(m)",
        constants="int64 i = {0}, int64[1] a = {1}",
    ),
    "a free length": model_of(
        "f = Reshape(x, s)  h = MatMul(f, w)  n = Shape<end=1>(h)  c = Cast<to=1>(n)t = ReduceSum(h, a)  y = Div(t, c)",
        x="1,t,4",
        constants="int64[2] s = {-1, 4}, int64[1] a = {0}",
    ),
}
LOOPED = {
    "a statistic of everything": model_of(
        "h = MatMul(x, w)  m = ReduceMean<keepdims=0>(h)  c = Sub(h, m)  t = Tanh(c)  y = MatMul(t, w)", "1,2,4"
    ),
    "a branch": model_of(
        """m = ReduceSum<keepdims=0>(x)  c = Greater(m, z)  y = If(c) <
            then_branch = a () => (float[1,2,4] p) { p = MatMul(x, w) },
            else_branch = b () => (float[1,2,4] q) { h = MatMul(x, w)  q = Tanh(h) }>""",
        "1,2,4",
        constants="float z = {0}",
    ),
    "sizes from values": model_of(
        """h = MatMul(x, w)  f = Reshape(h, s)  c = Greater(f, z)  kept = Compress<axis=0>(f, c)
            m = ReduceMean(kept)  y = Mul(h, m)""",
        "1,2,4",
        constants="float z = {0}, int64[1] s = {8}",
    ),
}


@pytest.mark.parametrize("name", [*FREED, *LOOPED])
def test_the_gradient_is_the_mean_of_the_rows(name):
    check_against_each_row((FREED | LOOPED)[name], normal(ROWS, 2, 4, seed=5), looped=name in LOOPED)


def test_an_output_without_an_axis_for_the_row_gets_one():
    model = model_of("h = MatMul(x, w)  y = Squeeze(h)", "2,4")
    check_against_each_row(model, normal(ROWS, 2, 4), looped=False, axis=None)


def test_a_scalar_prediction_is_not_taken_for_a_loss():
    model = parse("m (float[1,2,4] x) => (float y) { h = MatMul(x, w)  y = ReduceMax<keepdims=0>(h) }", w=normal(4, 4))
    check_against_each_row(model, normal(ROWS, 2, 4), looped=True, axis=None)


class Recogniser(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.memory = nn.Conv2d(1, 4, 3, padding=1), nn.LSTM(8, 3, bidirectional=True)
        self.mixer = nn.TransformerEncoderLayer(6, 2, 8, dropout=0)

    def forward(self, x):
        x = F.interpolate(F.max_pool2d(self.stem(x), 2), size=(2, 5), mode="bilinear")
        return self.mixer(self.memory(x.view(1, 8, 5).permute(2, 0, 1))[0])


def test_an_export_with_time_first():
    torch.manual_seed(0)
    model = export_torch(Recogniser(), {"x": torch.zeros(1, 1, 4, 6)}, {"x": {}}, output="y")
    check_against_each_row(model, normal(ROWS, 1, 4, 6), looped=False, axis=1)


def test_batch_statistics_are_those_of_the_batch():
    torch.manual_seed(0)
    module = nn.Sequential(nn.Conv1d(2, 3, 1), nn.BatchNorm1d(3), nn.Flatten(), nn.Linear(12, 3))
    batch = {"x": normal(ROWS, 2, 4), "labels": np.arange(3)}
    trainer = ortclip.Trainer(ortclip.transform(export_torch(module, {"x": torch.zeros(1, 2, 4)}, {"x": {}})))
    before = module[1].running_mean.clone()
    report, loss = trainer.step(batch), F.cross_entropy(module(torch.tensor(batch["x"])), torch.arange(3))
    norm = torch.cat([g.flatten() for g in torch.autograd.grad(loss, list(module.parameters()))]).norm()
    assert (report.loss, report.grad_norm) == pytest.approx((loss.item(), norm.item()), rel=1e-5)
    assert not torch.equal(before, module[1].running_mean)
    assert_allclose(trainer.state()["1.running_mean"], module[1].running_mean, atol=1e-6)


def test_the_models_own_loss_is_a_mean_over_all_the_labels():
    text = """m (float[{0},4,2] x, int64[{0},2] labels) => (float loss) {{
        h = MatMul(w, x)  loss = SoftmaxCrossEntropyLoss<ignore_index=-100>(h, labels) }}"""
    batch = {"x": normal(ROWS, 4, 2), "labels": np.array([[0, 1], [2, -100], [-100, -100]])}
    fixed, free = (ortclip.Trainer(ortclip.transform(parse(text.format(n), w=normal(4, 4)))) for n in (1, "n"))
    assert fixed.evaluate(batch).loss == pytest.approx(free.evaluate(batch).loss)
    a, b = fixed.step(batch), free.step(batch)
    assert (a.loss, a.grad_norm) == pytest.approx((b.loss, b.grad_norm))


def test_each_row_draws_its_own_random_numbers():
    model = model_of("r = RandomUniformLike(w)  y = Add(x, r)", x="1,4", w=np.zeros((1, 4), np.float32))
    zeros = np.zeros((ROWS, 4), np.float32)
    assert len(np.unique(infer(ortclip.gradients(model, loss="mse", wrt="x"), x=zeros, labels=zeros)["x_grad"])) == 12


def test_states_shared_inputs_and_outputs_of_any_size(tmp_path):
    model = parse(
        """m (float[1,2,4] x, float[1,1,3] h, float[3] scales) => (float[1,3] y, float[1,1,3] next, int64[2,?] where)
            <int64[1] a = {0}> {
            t = Transpose<perm=[1,0,2]>(x)  all, next = RNN<hidden_size=3>(t, w, r, , , h)
            last = Squeeze(next, a)  y = Mul(last, scales)  positive = Relu(y)  where = NonZero(positive) }""",
        w=normal(1, 3, 4),
        r=normal(1, 3, 3, seed=1),
    )
    x, h, scales = normal(ROWS, 2, 4), normal(1, ROWS, 3), normal(3)
    rows = [infer(model, x=x[[i]], h=h[:, [i]], scales=scales) for i in range(ROWS)]
    assert len({row["where"].shape for row in rows}) > 1
    trainer = ortclip.Trainer(ortclip.transform(model, loss="mse", optimizer=ortclip.AdamW(lr=0)))
    report = trainer.step({"x": x, "h": h, "scales": scales, "labels": np.zeros((ROWS, 3), np.float32)})
    assert report.loss == pytest.approx(np.mean([row["y"] ** 2 for row in rows]), rel=1e-5)
    trainer.export(tmp_path / "tuned.onnx")
    assert_allclose(infer(tmp_path / "tuned.onnx", x=x[:1], h=h[:, :1], scales=scales)["y"], rows[0]["y"])


def test_a_step_that_stays_at_one_row_evaluates_with_its_own_shapes():
    model, batch = model_of("h = MatMul(x, w)  y = Squeeze(h)", "2,4"), {"x": normal(1, 2, 4), "labels": normal(2, 4)}
    trainer = ortclip.Trainer(ortclip.transform(model, loss="mse", shapes={"batch": 1}))
    assert trainer.predict(batch)["y"].shape == (2, 4)
    assert trainer.evaluate(batch).loss == pytest.approx(trainer.step(batch).loss)


def test_the_freed_axis_can_be_fixed_at_another_size():
    step = ortclip.transform(FREED["a fixed reshape"], shapes={"batch": 5})
    assert [list(x.shape) for x in step.model.graph.inputs if x.name in step.signature.batch] == [[5, 2, 4], [5]]


def test_batch_statistics_between_nodes_that_take_one_row_keep_it_at_one():
    model = model_of(
        """m = ReduceMean<keepdims=0>(x)  c = Sub(x, m)  h, m1, v1 = BatchNormalization<training_mode=1>(c, g, b, mu, v)
            n = ReduceMax<keepdims=0>(h)  y = Sub(h, n)""",
        "1,2,4",
        **{name: 2 + normal(2, seed=seed) for seed, name in enumerate(("g", "b", "mu", "v"))},
    )
    assert any("every batch must have one row" in note for note in ortclip.transform(model, loss="mse").notes)


@pytest.mark.parametrize("options", [{"precision": "fp16", "loss_scale": 8}, {"recompute": 2}, {"lora": "w"}], ids=str)
def test_rows_in_turn_combine_with_other_options(options):
    batch, model = {"x": normal(4, 2, 4), "labels": normal(4, 2, 4, seed=1)}, LOOPED["a statistic of everything"]
    whole = ortclip.Trainer(ortclip.transform(model, loss="mse", **options)).step(batch)
    one = ortclip.Trainer(ortclip.transform(model, loss="mse", accumulate=4, shapes={"batch": 1}, **options))
    reports = [one.step({name: x[[row]] for name, x in batch.items()}) for row in range(4)]
    assert whole.grad_norm == pytest.approx(reports[-1].grad_norm, rel=2e-3 if "precision" in options else 1e-5)


def test_train_cuts_states_along_their_rows_and_passes_shared_inputs_whole():
    model = parse(
        """m (float[n,4] x, float[2,n,4] state, float[4] scales, int64 rate) => (float[n,4] y) <int64 last = {1}> {
            h = Gather(state, last)  r = Cast<to=1>(rate)  s = Mul(scales, r)  a = Add(x, h)  b = MatMul(a, w)
            y = Mul(b, s) }""",
        w=normal(4, 4),
    )
    data = {"x": normal(4, 4), "state": normal(2, 4, 4, seed=1), "scales": normal(4), "rate": np.array(2)}
    trainer = ortclip.Trainer(ortclip.transform(model, loss="mse", optimizer=ortclip.AdamW(lr=1e-9)))
    result = ortclip.train(trainer, data | {"labels": infer(model, **data)["y"] + 1}, epochs=1, batch_size=2)
    assert result.loss == pytest.approx(1, rel=1e-4)
