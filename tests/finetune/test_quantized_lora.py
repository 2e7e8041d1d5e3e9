"""Adapters on weights that ONNX Runtime's own tools have quantized."""

import numpy as np
import onnx
import pytest
from onnxruntime import quantization
from onnxruntime.quantization.matmul_bnb4_quantizer import MatMulBnb4Quantizer
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

import ortclip
from ortclip.autodiff.rules import packed_weights
from tests.support import infer, normal, parse, relative_error

BATCH = {"x": normal(16, 32), "labels": np.arange(16)}
LORA = ortclip.LoRA(["up", "down"], rank=4, alpha=8, dropout=0.05)


def floats(opset=21):
    return parse(
        """m (float[batch,32] x) => (float[batch,16] y) {
            h = MatMul(x, "up.weight")  r = Tanh(h)  y = MatMul(r, "down.weight") }""",
        opset,
        **{"up.weight": normal(32, 32, seed=1) / 6, "down.weight": normal(32, 16, seed=2) / 6},
    )


def in_blocks(path, **options):
    quantizer = MatMulNBitsQuantizer(floats(), block_size=16, **options)
    quantizer.process()
    onnx.save(quantizer.model.model, path)


def as_bitsandbytes(path):
    quantizer = MatMulBnb4Quantizer(floats(), MatMulBnb4Quantizer.NF4, 16)
    quantizer.process()
    onnx.save(quantizer.model.model, path)


class Calibration(quantization.CalibrationDataReader):
    def __init__(self):
        self.batches = iter([{"x": 3 * BATCH["x"]}])

    def get_next(self):
        return next(self.batches, None)


FORMS = {
    "MatMulNBits": in_blocks,
    "QDQ weights": lambda path: in_blocks(path, quant_format=quantization.QuantFormat.QDQ),
    "MatMulBnb4": as_bitsandbytes,
    "QDQ in 16 bits": lambda path: quantization.quantize_static(
        floats(20),
        path,
        Calibration(),
        activation_type=quantization.QuantType.QInt16,
        extra_options={"UseQDQContribOps": True},
    ),
    "dynamic": lambda path: quantization.quantize_dynamic(floats(), path, per_channel=True, reduce_range=True),
    "QDQ": lambda path: quantization.quantize_static(floats(), path, Calibration(), reduce_range=True),
}


@pytest.fixture(params=FORMS)
def quantized(request, tmp_path):
    FORMS[request.param](tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


def test_the_gradient_is_near_that_of_the_float_model(quantized):
    moments = []
    for model in (quantized, floats()):
        trainer = ortclip.Trainer(ortclip.transform(model, lora=["up", "down"], max_norm=None))
        trainer.step(BATCH)
        moments.append(trainer.state()["ortclip/m/up.lora_B.weight"])
    assert relative_error(*moments) < 0.2


def test_the_export_keeps_the_base_and_computes_what_trained(quantized, tmp_path):
    trainer = ortclip.Trainer(ortclip.transform(quantized, lora=LORA, optimizer=ortclip.AdamW(lr=0.02)))
    before = trainer.evaluate(BATCH).loss
    ortclip.train(trainer, BATCH, steps=20, batch_size=16)
    assert trainer.evaluate(BATCH).loss < 0.6 * before
    trainer.export(tmp_path / "tuned.onnx")
    base, tuned = onnx.load(quantized), onnx.load(tmp_path / "tuned.onnx")
    arrays = [{t.name: onnx.numpy_helper.to_array(t).tobytes() for t in m.graph.initializer} for m in (base, tuned)]
    assert dict(arrays[1].items() - arrays[0].items()).keys() == set(trainer.weights())
    assert arrays[0].items() <= arrays[1].items()
    assert "Dropout" not in {node.op_type for node in tuned.graph.node}
    assert relative_error(infer(tuned, x=BATCH["x"])["y"], trainer.predict(BATCH)["y"]) < 0.02


def test_a_large_matrix_is_unpacked_in_pieces_with_the_same_result(monkeypatch, tmp_path):
    in_blocks(path := tmp_path / "model.onnx")
    whole = ortclip.gradients(path, loss="cross_entropy", wrt="x")
    monkeypatch.setattr(packed_weights, "_MOST_UNPACKED", 400)
    pieces = ortclip.gradients(path, loss="cross_entropy", wrt="x")
    assert len(pieces.graph.node) > len(whole.graph.node)
    assert relative_error(infer(pieces, **BATCH)["x_grad"], infer(whole, **BATCH)["x_grad"]) < 1e-6
