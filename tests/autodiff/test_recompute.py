import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
import torch

import ortclip
from tests.support import export_torch, normal, parse, relative_error
from tests.transforms.test_follows_pytorch import cnn, gpt2


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("architecture", [cnn, gpt2])
def test_recomputing_changes_no_gradient(architecture, precision):
    torch.manual_seed(0)
    module, make_batch = architecture()
    inputs, labels = make_batch(3, 5)
    model, states = export_torch(module.train(), inputs), []
    for blocks in (None, 3):
        step = ortclip.transform(model, recompute=blocks, precision=precision, loss_scale=128)
        onnx.checker.check_model(ir.to_proto(step.model), full_check=True)
        trainer = ortclip.Trainer(step, "cpu")
        assert trainer.step({name: x.numpy() for name, x in (inputs | {"labels": labels}).items()}).updated
        states.append(np.concatenate([a.ravel() for key, a in trainer.state().items() if key.startswith("ortclip/m/")]))
    assert any("recompute" in node.name for node in step.model.graph)
    assert relative_error(*states) < 1e-6


def chain(layer, length=4):
    nodes = " ".join(layer.format(i=i, next=i + 1) for i in range(length))
    weights = {f"w{i}": normal(8, 8, seed=i, scale=0.4) for i in range(length)}
    return parse(
        f"g (float[n, 8] h0) => (float[n, 8] h{length}) {{ {nodes} }}", p=np.float32(0.5), on=np.array(True), **weights
    )


def test_the_runtime_does_not_merge_the_copies_away(tmp_path):
    counts = []
    for blocks in (None, 2):
        step = ortclip.transform(chain("z{i} = MatMul(h{i}, w{i}) h{next} = Sin(z{i})"), recompute=blocks)
        options = onnxruntime.SessionOptions()
        options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "optimized.onnx"), 3
        onnxruntime.InferenceSession(ir.to_proto(step.model).SerializeToString(), options)
        counts.append(sum(node.op_type == "MatMul" for node in onnx.load(tmp_path / "optimized.onnx").graph.node))
    assert counts == [4, 5]


def test_a_dropout_mask_is_drawn_once():
    step = ortclip.transform(chain("z{i} = MatMul(h{i}, w{i}) h{next} = Dropout(z{i}, p, on)"), recompute=2)
    assert sum(node.op_type == "Dropout" for node in step.model.graph) == 4
