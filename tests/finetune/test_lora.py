import numpy as np
import onnx
import pytest
import torch

import ortclip
from tests.support import cli, infer, mlp, mlp_batch, normal, parse, relative_error, same_bits

W, BIAS = normal(5, 4, seed=1), normal(4, seed=2)
# Each reads x[batch, 5] and gives y[batch, 4]: (nodes, w as stored, the factor on the matmul).
LAYOUTS = {
    "MatMul": ("y = MatMul(x, w)", W, 1),
    "Gemm": ("y = Gemm<alpha=0.5, beta=2.0>(x, w, bias)", W, 0.5),
    "Gemm transB": ("y = Gemm<transB=1>(x, w, bias)", W.T, 1),
    "Gemm transA": ("t = Transpose(x) y = Gemm<transA=1>(t, w, bias)", W, 1),
    "Transpose": ("i = Identity(w) t = Transpose<perm=[1,0]>(i) y = MatMul(x, t)", W.T, 1),
    "left": ("t = Transpose(x) u = MatMul(w, t) y = Transpose(u)", W.T, 1),
    "left Gemm": ("u = Gemm<transA=1, transB=1>(w, x) y = Transpose(u)", W, 1),
    "rank 3": (
        "a = Constant<value=int64[1]{0}>() t = Unsqueeze(x, a) u = MatMul(t, w) y = Squeeze(u, a)",
        W,
        1,
    ),
}


def linear(nodes, w, opset=20):
    return parse(f"g (float[batch,5] x) => (float[batch,4] y) {{ {nodes} }}", opset, w=w, bias=BIAS)


def wiring(model):
    return [(node.op_type, list(node.input), list(node.output)) for node in model.graph.node]


def trained(step, batch, steps=3):
    trainer = ortclip.Trainer(step, "cpu")
    for _ in range(steps):
        trainer.step(batch)
    return trainer


def exported(trainer, folder):
    trainer.export(folder / "tuned.onnx")
    model = onnx.load(folder / "tuned.onnx")
    onnx.checker.check_model(model, full_check=True)
    return model


@pytest.mark.parametrize("layout", LAYOUTS)
def test_follows_pytorch_and_merges_into_the_original_graph(layout, tmp_path):
    nodes, w, factor = LAYOUTS[layout]
    model, batch = linear(nodes, w), {"x": normal(7, 5), "labels": normal(7, 4, seed=3)}
    lora = ortclip.LoRA("w", rank=2, alpha=6)
    step = ortclip.transform(model, loss="mse", lora=lora, optimizer=ortclip.SGD(lr=0.05), max_norm=None)
    assert step.parameters == ["w.lora_A.weight", "w.lora_B.weight"]
    a, b = (torch.tensor(step.state[name], dtype=torch.float64, requires_grad=True) for name in step.parameters)
    x, labels = (torch.tensor(array).double() for array in batch.values())
    base, optimizer = torch.tensor(infer(model, x=batch["x"])["y"]), torch.optim.SGD([a, b], lr=0.05)
    for _ in range(3):
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(base + factor * 3 * x @ a.T @ b.T, labels).backward()
        optimizer.step()

    trainer = trained(step, batch)
    for actual, expected in zip(trainer.weights().values(), (a, b), strict=True):
        assert relative_error(actual, expected.detach()) < 1e-5
    tuned = exported(trainer, tmp_path)
    assert wiring(tuned) == wiring(model)
    assert {tensor.name for tensor in tuned.graph.initializer} == {"w", "bias"}
    expected = (base + factor * 3 * x @ a.T @ b.T).detach()
    assert relative_error(infer(tuned, x=batch["x"])["y"], expected) < 1e-5
    assert relative_error(trainer.predict({"x": batch["x"]})["y"], expected) < 1e-5


def test_nothing_in_the_step_has_the_size_of_an_adapted_weight_but_the_weight():
    step = ortclip.transform(mlp(features=30, hidden=40), lora={"targets": "w1", "rank": 2})
    assert max(array.size for array in step.state.values()) == 80
    assert step.frozen == dict.fromkeys(["w1", "b1", "w2", "b2"], "only the adapters train")
    shapes = [list(value.shape) for node in step.model.graph for value in node.outputs if value.shape is not None]
    assert [30, 40] not in shapes
    assert [40, 30] not in shapes


def test_there_is_no_backward_pass_below_the_first_adapter():
    model = parse(
        "g (float[batch,5] x) => (float[batch,4] y) { [low] h = MatMul(x, v) [act] t = Tanh(h) y = MatMul(t, w) }",
        v=normal(5, 5),
        w=W,
    )
    namespaces = {node.metadata_props["namespace"] for node in ortclip.transform(model, lora="w").model.graph}
    assert {"forward/low", "forward/act"} <= namespaces
    assert not {"backward/low", "backward/act"} & namespaces


def tied():
    return parse(
        """g (int64[batch] ids) => (float[batch,5] y) {
            e = Gather(table, ids)
            [inner] h = MatMul(e, w)
            v = Transpose(w)
            [back] g = MatMul(h, v)
            t = Transpose(table)
            [out] y = MatMul(g, t)
        }""",
        table=W,
        w=normal(4, 3, seed=5),
    )


@pytest.mark.parametrize(
    ("targets", "weights"),
    [("table", {"table.merged"}), ("w", set()), ("back", {"w.merged"}), ("*", {"table.merged"})],
)
def test_the_export_computes_what_trained_when_a_weight_is_shared(targets, weights, tmp_path):
    ids = np.arange(5)
    step = ortclip.transform(tied(), lora=targets, optimizer=ortclip.Adam(lr=0.05))
    trainer = trained(step, {"ids": ids, "labels": ids[::-1]})
    tuned = exported(trainer, tmp_path)
    assert {tensor.name for tensor in tuned.graph.initializer} == {"table", "w"} | weights
    assert any("merged copy" in note for note in step.notes) == bool(weights)
    y = infer(tuned, ids=ids)["y"]
    assert relative_error(y, infer(tied(), ids=ids)["y"]) > 0.05
    loss = torch.nn.functional.cross_entropy(torch.tensor(y), torch.tensor(ids[::-1].copy()))
    assert trainer.step({"ids": ids, "labels": ids[::-1]}).loss == pytest.approx(loss.item(), rel=1e-4)


def test_adapts_a_product_inside_a_branch(tmp_path):
    model = parse(
        """g (float[batch,5] x, bool c) => (float[batch,4] y) {
            y = If(c) <then_branch = a () => (float[batch,4] p) { p = MatMul(x, w) },
                       else_branch = b () => (float[batch,4] r) { q = MatMul(x, w) r = Tanh(q) }>
        }""",
        w=W,
    )
    batch = {"x": normal(7, 5), "c": np.array(True), "labels": normal(7, 4, seed=3)}
    trainer = trained(ortclip.transform(model, loss="mse", lora="w", optimizer=ortclip.Adam(lr=0.05)), batch)
    a, b = trainer.weights().values()
    y = infer(exported(trainer, tmp_path), x=batch["x"], c=np.array(False))["y"]
    assert np.abs(b).min() > 0
    assert relative_error(y, np.tanh(batch["x"] @ (W + (b @ a).T))) < 1e-5


def test_a_float16_model_of_an_old_opset_keeps_both(tmp_path):
    model = parse("g (float16[batch,5] x) => (float16[batch,4] y) { y = MatMul(x, w) }", 9, w=W.astype(np.float16))
    batch = {"x": normal(7, 5).astype(np.float16), "labels": normal(7, 4, seed=3)}
    step = ortclip.transform(model, loss="mse", lora="w", loss_scale=8, optimizer=ortclip.Adam(lr=0.05))
    trainer = trained(step, batch)
    tuned, (a, b) = exported(trainer, tmp_path), trainer.weights().values()
    merged = onnx.numpy_helper.to_array(tuned.graph.initializer[0])
    assert (merged.dtype, tuned.opset_import[0].version) == (np.float16, 9)
    assert relative_error(merged, W + (b @ a).T) < 1e-3 < relative_error(merged, W) / 10


def test_dropout_acts_in_training_only(tmp_path):
    step = ortclip.transform(mlp(), lora=ortclip.LoRA("w*", dropout=0.5), optimizer=ortclip.Adam(lr=0.1))
    trainer = trained(step, mlp_batch())
    trainer.set(lr=0)
    assert len({trainer.step(mlp_batch()).loss for _ in range(3)}) > 1
    assert wiring(exported(trainer, tmp_path)) == wiring(mlp())


def test_train_adds_to_the_adapters_and_freeze_takes_away():
    step = ortclip.transform(mlp(), lora="w1", train="b*", freeze="*.lora_A.*")
    assert step.parameters == ["b1", "b2", "w1.lora_B.weight"]


def test_an_adapter_depends_on_its_name_and_the_seed_alone():
    one, both, other = (ortclip.transform(mlp(), lora=x).state for x in ("w2", "w*", ortclip.LoRA("w2", seed=1)))
    assert np.array_equal(one["w2.lora_A.weight"], both["w2.lora_A.weight"])
    assert not np.array_equal(one["w2.lora_A.weight"], other["w2.lora_A.weight"])
    assert 0.8 < np.abs(one["w2.lora_A.weight"]).max() * 8**0.5 <= 1


def test_python_flags_and_toml_give_the_same_bytes(tmp_path):
    onnx.save(mlp(), tmp_path / "m.onnx")
    (tmp_path / "o.toml").write_text('head = 4\n[lora]\ntargets = ["w1"]\nrank = 3\n')
    ortclip.transform(tmp_path / "m.onnx", lora=ortclip.LoRA("w1", rank=2), head=ortclip.Head(4, on="a")).save(
        tmp_path / "python.onnx"
    )
    for name, flags in (("flags", "--lora w1 --head 4"), ("toml", "--config o.toml")):
        result = cli(*f"transform m.onnx -o {name}.onnx --lora-rank 2 --head-on a {flags}".split(), cwd=tmp_path)
        assert result.returncode == 0, result.stderr
        for suffix in ("onnx", "safetensors"):
            assert (tmp_path / f"{name}.{suffix}").read_bytes() == (tmp_path / f"python.{suffix}").read_bytes()


def test_a_saved_step_exports_the_same_merge(tmp_path):
    step = ortclip.transform(mlp(), lora="w*")
    step.save(tmp_path / "step.onnx")
    trainer = trained(step, mlp_batch())
    trainer.save(tmp_path / "run.safetensors")
    ortclip.Step.load(tmp_path / "step.onnx", tmp_path / "run.safetensors").export(tmp_path / "later.onnx")
    x = mlp_batch()["x"]
    assert same_bits(infer(tmp_path / "later.onnx", x=x), infer(exported(trainer, tmp_path), x=x))


@pytest.mark.parametrize(
    ("lora", "message"),
    [
        ("w3", "'w3' matches no weight or node of a MatMul or Gemm"),
        ("b1", "'b1' matches no weight"),
        ({"rank": 4}, "lora needs targets"),
        ({"targets": "w1", "rank": 0}, "lora rank must be at least 1"),
        ({"targets": "w1", "rank": 10**9}, "far above the size"),
        ({"targets": "w1", "ranks": 2}, "Did you mean 'rank'"),
        ({"targets": "w1", "dropout": 1}, "less than 1"),
        (True, "string or a list of strings"),
    ],
)
def test_refusals(lora, message):
    with pytest.raises(ortclip.Error, match=message):
        ortclip.transform(mlp(), lora=lora)
