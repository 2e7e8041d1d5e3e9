"""Fresh models from both of PyTorch's exporters train as PyTorch trains them."""

import copy
import functools

import numpy as np
import onnx
import pytest
import torch

import ortclip
from tests.models.architectures import ARCHITECTURES
from tests.models.exporters import EXPORTERS, export
from tests.models.following import exported, follow, follow_freely, interface, stripped
from tests.support import infer

WITH_BATCH_NORM = ("resnet", "mobilenet")
FOLDING_EXPORTERS = ("dynamo", "torchscript")
QUICK = {("bert", "torchscript"), ("lstm", "torchscript"), ("mobilenet", "torchscript-training")}


@functools.cache
def _exported_once(name, exporter):
    torch.manual_seed(0)
    module = ARCHITECTURES[name].build().train(name in WITH_BATCH_NORM and exporter != "torchscript")
    return module, export(module, ARCHITECTURES[name].inputs(4), exporter)


def fresh(name, exporter):
    module, model = _exported_once(name, exporter)
    torch.manual_seed(1)
    return copy.deepcopy(module), model


def cases(keep):
    return [
        pytest.param(name, exporter, marks=() if (name, exporter) in QUICK else pytest.mark.slow)
        for name in ARCHITECTURES
        for exporter in EXPORTERS
        if keep(name, exporter)
    ]


def loses_batch_norm(name, exporter):
    return name in WITH_BATCH_NORM and exporter in FOLDING_EXPORTERS


@pytest.mark.parametrize(("name", "exporter"), cases(lambda *case: not loses_batch_norm(*case)))
def test_follows_pytorch(name, exporter, tmp_path):
    module, model = fresh(name, exporter)
    inputs = ARCHITECTURES[name].inputs
    example = inputs(4)
    feed = {key: x.numpy() for key, x in example.items()}
    ortclip.transform(model, loss="cross_entropy").export(tmp_path / "repaired.onnx")
    expected = module.eval()(*example.values()).detach()
    np.testing.assert_allclose(infer(tmp_path / "repaired.onnx", **feed)["logits"], expected, atol=1e-4)

    step, trainer = follow(module.train(), model, inputs)

    assert not [note for note in step.notes if note.startswith("Warning")]
    assert interface(exported(trainer, tmp_path)) == interface(model)
    state = trainer.state()
    for key, statistic in module.named_buffers():
        if "running" in key:
            np.testing.assert_allclose(state[key], statistic, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize(("name", "exporter"), cases(lambda *case: True))
def test_an_untrained_export_is_the_original(name, exporter, tmp_path):
    _, model = fresh(name, exporter)
    step = ortclip.transform(model, loss="cross_entropy")
    step.save(tmp_path / "step.onnx")
    ortclip.Step.load(tmp_path / "step.onnx").export(tmp_path / "export.onnx")
    export = onnx.load(tmp_path / "export.onnx")
    # The one true change: an export normalises by the running statistics.
    assert [c for c in ortclip.diff(model, export).changes if c.operator != "BatchNormalization"] == []
    assert [c for c in ortclip.diff(model, step).changes if c.operator != "BatchNormalization"] == []
    assert [(n.name, n.op_type, n.input) for n in export.graph.node] == [
        (n.name, n.op_type, n.input) for n in model.graph.node
    ]
    assert {x.name for x in export.graph.initializer} == {x.name for x in model.graph.initializer}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["bert", "t5", "vit"])
def test_follows_pytorch_with_every_size_fixed(name):
    """Far more folds then."""
    torch.manual_seed(0)
    module, inputs = ARCHITECTURES[name].build().eval(), ARCHITECTURES[name].inputs
    follow_freely(module, export(module, inputs(4), "dynamo", dynamic_shapes=None), inputs)


@pytest.mark.parametrize(("name", "exporter"), cases(loses_batch_norm))
def test_a_folded_batch_norm_is_announced_and_still_trains(name, exporter):
    _, model = fresh(name, exporter)
    step = ortclip.transform(model, loss="cross_entropy")
    assert any("BatchNorm was folded" in note and "optimize=False" in note for note in step.notes)
    trainer = ortclip.Trainer(step, "cpu")
    batch = {"image": ARCHITECTURES[name].inputs(4)["image"].numpy(), "labels": np.array([0, 1, 1, 1])}
    losses = [trainer.step(batch).loss for _ in range(10)]
    assert losses[-1] < losses[0]


@pytest.mark.parametrize(
    ("name", "exporter"),
    # Without the records, nothing says that a convolution had a bias, or a BatchNorm was in training mode.
    cases(lambda name, exporter: exporter == "dynamo" and name not in (*WITH_BATCH_NORM, "vit", "whisper")),
)
def test_follows_pytorch_without_the_exporters_metadata(name, exporter):
    module, model = fresh(name, exporter)
    follow_freely(module.train(), stripped(model), ARCHITECTURES[name].inputs)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["vit", "whisper"])
def test_a_bias_that_may_have_been_deleted_is_announced(name):
    notes = ortclip.transform(stripped(fresh(name, "dynamo")[1]), loss="cross_entropy").notes
    assert any("metadata was stripped" in note and "optimize=False" in note for note in notes)


def test_without_repair_the_export_trains_another_model():
    module, model = fresh("bert", "torchscript")
    with pytest.raises(AssertionError, match="loss and norm"):
        follow_freely(module, model, ARCHITECTURES["bert"].inputs, repair=False)


@pytest.mark.parametrize(("name", "exporter"), cases(lambda name, _: name in ("bert", "gpt2", "llama", "t5")))
def test_only_a_decoder_is_guessed_to_predict_the_next_token(name, exporter):
    guess = "causal_lm" if name in ("gpt2", "llama") else "cross_entropy"
    assert any(f"{guess!r} is a guess" in note for note in ortclip.transform(fresh(name, exporter)[1]).notes)
