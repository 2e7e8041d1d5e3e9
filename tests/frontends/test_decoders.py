"""Decoders that were exported for generating train on tokens alone, and go on generating."""

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F

import ortclip
from tests.frontends.decoders import IDS, WEIGHTS, built, in_pytorch, merged, prompt
from tests.support import infer, normal, parse

MASK = (np.arange(5) < np.array([5, 3, 4, 2, 5, 5, 3, 5])[:, None]).astype(np.int64)


@pytest.mark.parametrize("batch", [{}, {"attention_mask": MASK}], ids=["tokens", "padded"])
def test_loss_and_gradient_are_pytorchs(batch):
    step = ortclip.transform(built())
    assert step.signature.batch == ["input_ids", "attention_mask", "labels"]
    trainer, weights = ortclip.Trainer(step), [torch.tensor(w).double().requires_grad_() for w in WEIGHTS.values()]
    labels = torch.tensor(np.where(batch.get("attention_mask", 1), IDS, -100))
    loss = F.cross_entropy(in_pytorch(torch.tensor(IDS), *weights)[:, :-1].mT, labels[:, 1:])
    norm = torch.cat([g.flatten() for g in torch.autograd.grad(loss, weights)]).norm()
    assert trainer.evaluate({"input_ids": IDS, **batch}).loss == pytest.approx(loss.item(), rel=1e-5)
    report = trainer.step({"input_ids": IDS, **batch})
    assert (report.loss, report.grad_norm) == pytest.approx((loss.item(), norm.item()), rel=1e-5)


def test_the_export_generates_from_its_cache_what_was_trained(tmp_path):
    trainer = ortclip.Trainer(ortclip.transform(built(), lora="*", optimizer=ortclip.AdamW(lr=0.05)))
    losses = [trainer.step({"input_ids": IDS}).loss for _ in range(5)]
    assert losses[-1] < 0.8 * losses[0]
    trainer.export(tuned := tmp_path / "tuned.onnx")
    assert [node.op_type for node in onnx.load(tuned).graph.node] == [node.op_type for node in built().graph.node]
    first = infer(tuned, **prompt(IDS[:, :4]))
    cache = {f"past_key_values.0.{part}": first[f"present.0.{part}"] for part in ("key", "value")}
    following = infer(tuned, input_ids=IDS[:, 4:], attention_mask=np.ones_like(IDS), **cache)
    logits = np.concatenate([first["logits"], following["logits"]], 1)
    np.testing.assert_allclose(logits, trainer.predict({"input_ids": IDS})["logits"], atol=1e-4)


def test_padding_on_the_left_is_refused_where_the_model_would_misread_it():
    with pytest.raises(ortclip.Error, match=r"'attention_mask' holds 0 in row 1.*Pad on the right"):
        ortclip.Trainer(ortclip.transform(built())).step({"input_ids": IDS, "attention_mask": MASK[:, ::-1]})


@pytest.mark.parametrize("switch", [True, False], ids=["merged", "with a cache"])
def test_positions_are_derived_unless_given(switch, tmp_path):
    ortclip.transform(merged(switch), loss="causal_lm").save(tmp_path / "step.onnx")
    trainer = ortclip.Trainer(tmp_path / "step.onnx")
    trainer.step({"input_ids": IDS})
    trainer.export(tmp_path / "tuned.onnx")
    rest = {"past_key_values.0.key": normal(8, 0, 4)} | ({"use_cache_branch": np.array([True])} if switch else {})
    for given in ({}, {"position_ids": IDS % 8}):
        positions = {"position_ids": np.tile(np.arange(5), (8, 1))} | given
        expected = infer(tmp_path / "tuned.onnx", input_ids=IDS, **positions, **rest)["y"]
        np.testing.assert_allclose(trainer.predict({"input_ids": IDS, **given})["y"], expected, atol=1e-5)


def test_a_decoder_that_needs_the_encoders_keys_is_refused():
    model = parse(
        """m (int64[n,t] input_ids, float[n,s,4] "past_key_values.0.encoder.key") => (float[n,t,s] y) {
            h = Gather(table, input_ids)  k = Transpose<perm=[0,2,1]>("past_key_values.0.encoder.key")
            y = MatMul(h, k) }""",
        table=normal(9, 4),
    )
    with pytest.raises(ortclip.Error, match="Train the merged decoder"):
        ortclip.transform(model)


def test_a_forecasters_past_is_no_cache():
    model = parse("m (int64[n,t] input_ids, float[n,t,4] past_values) => (float[n,t,4] y) {"
                  "h = Gather(table, input_ids)  y = Add(h, past_values) }", table=normal(9, 4))  # fmt: skip
    assert "past_values" in ortclip.transform(model, loss="mse").signature.batch


def test_check_names_the_node_and_a_remedy_for_what_cannot_train(run, tmp_path):
    model = parse(
        """m (float[n,4] x, float[n,2] router) => (float[n,4] y) {
            h = MatMul(x, w)  [experts] y = com.microsoft.QMoE<k=1>(h, router, levels, scales, , levels, scales) }""",
        w=normal(4, 4),
        levels=np.zeros((2, 4, 2), np.uint8),
        scales=np.ones((2, 4), np.float32),
    )
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    onnx.save(model, tmp_path / "model.onnx")
    code, printed, *_ = run("check", "model.onnx")
    assert code == 1
    assert "'experts'" in printed
    assert "build the model with -p fp32" in printed
