"""Small things that many tests need."""

import os
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import onnxruntime as ort

import ortclip
from ortclip.transforms.pipeline import update_step

ROOT = Path(__file__).parent.parent
SHARED = ROOT.parent / "shared"


def parse(graph, opset=20, **initializers):
    """A model from a graph in ONNX text, with the given arrays as initializers."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}]> {graph}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(a), n) for n, a in initializers.items())
    return model


def normal(*shape, seed=0, scale=1.0):
    return np.asarray(scale * np.random.default_rng(seed).standard_normal(shape), np.float32)


def mlp(features=6, hidden=8, classes=3):
    return parse(
        f"""mlp (float[batch, {features}] x) => (float[batch, {classes}] logits) {{
            h = Gemm(x, w1, b1)
            a = Tanh(h)
            logits = Gemm(a, w2, b2)
        }}""",
        w1=normal(features, hidden, seed=1, scale=0.5),
        b1=normal(hidden, seed=2, scale=0.1),
        w2=normal(hidden, classes, seed=3, scale=0.5),
        b2=normal(classes, seed=4, scale=0.1),
    )


def mlp_batch(rows=16, seed=0, features=6, classes=3):
    x = normal(rows, features, seed=seed)
    return {"x": x, "labels": x[:, :classes].argmax(1)}


def infer(model, **inputs):
    """Outputs by name of a model, or of a model's file, on the stock runtime."""
    session = ort.InferenceSession(model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model))
    return dict(zip((output.name for output in session.get_outputs()), session.run(None, inputs), strict=True))


def relative_error(actual, expected):
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    return np.linalg.norm(actual - expected) / max(np.linalg.norm(expected), 1e-300)


def same_bits(first, second):
    return first.keys() == second.keys() and all(first[key].tobytes() == second[key].tobytes() for key in first)


def provider_under_test():
    """tests/backends/gpu runs the tests of the update's arithmetic again, on the generated kernels."""
    return os.environ.get("ORTCLIP_TEST_PROVIDER", "cpu")


class Stages:
    """The update stages alone, fed with true gradients that it scales as a backward pass would."""

    def __init__(self, weights, fused=None, state=None, threads=2, **options):
        step = update_step({name: np.asarray(w, np.float32) for name, w in weights.items()}, **options)
        step.state.update({key: np.asarray(value, step.state[key].dtype) for key, value in (state or {}).items()})
        self.trainer = ortclip.Trainer(step, provider_under_test(), threads=threads, fused=fused)

    def __getitem__(self, key):
        return self.trainer.state()[key]

    def step(self, loss=0.0, **gradients):
        scale = self.trainer.state().get("ortclip/loss_scale", np.float32(1))
        batch = {f"{name}.grad": np.asarray(g, np.float32) * scale for name, g in gradients.items()}
        return self.trainer.step(batch | {"batch_loss": np.float32(loss)})


def export_torch(module, example, dynamic_axes=None, output="logits", **options):
    """A TorchScript export that keeps every parameter under its own name. `example` is a dict of tensors."""
    import io

    import torch

    buffer = io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            module,
            tuple(example.values()),
            buffer,
            input_names=list(example),
            output_names=[output],
            dynamic_axes=dynamic_axes or {name: {0: "batch"} for name in example},
            dynamo=False,
            do_constant_folding=False,
            keep_initializers_as_inputs=True,
            training=torch.onnx.TrainingMode.PRESERVE,
            **options,
        )
    return onnx.load_model_from_string(buffer.getvalue())


def cli(*arguments, cwd=None):
    command = [sys.executable, "-m", "ortclip", *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=300, check=False)
