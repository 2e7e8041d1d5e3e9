"""Trains small example graphs on one provider, and holds every step to the portable step on the CPU."""

import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnx.parser

from ortclip.files import Array
from ortclip.fit.trainer import Trainer
from ortclip.format.signature import slot_key
from ortclip.optim.optimizers import SGD
from ortclip.transforms.pipeline import transform

# Relative. cuDNN may convolve by transforms, and the providers round 16-bit matmuls at different points.
TOLERANCES = {"fp32": 1e-3, "fp16": 1e-2, "bf16": 8e-2}
_COMPARED_STEPS, _TIMED_STEPS = 3, 10
# At the default of 65536 the first float16 steps would be skipped, and compare nothing.
_LOSS_SCALE = 128.0

_DENSE = "hidden = MatMul(x, w1)  active = Gelu(hidden)"
# By name: the graph, the shapes of its weights, and its optimizer.
EXAMPLES: dict[str, tuple[str, dict[str, tuple[int, ...]], str]] = {
    "mlp": (
        f"(float[16, 32] x) => (float[16, 10] logits) {{ {_DENSE}  logits = Gemm(active, w2, b2) }}",
        {"w1": (32, 64), "w2": (64, 10), "b2": (10,)},
        "adamw",
    ),
    "cnn": (
        """(float[16, 3, 12, 12] x) => (float[16, 10] logits) {
            first = Conv <pads = [1, 1, 1, 1]> (x, k1)
            pooled = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (first)
            active = Tanh(pooled)
            second = Conv <pads = [1, 1, 1, 1], strides = [2, 2]> (active, k2)
            flat = Flatten(second)
            logits = MatMul(flat, w)
        }""",
        {"k1": (8, 3, 3, 3), "k2": (8, 8, 3, 3), "w": (72, 10)},
        "adamw",
    ),
    "transformer": (
        """(int64[16, 8] x) => (float[16, 8, 10] logits) {
            words = Gather(embedding, x)
            normal = LayerNormalization(words, gain)
            queries = MatMul(normal, wq)
            keys = Transpose <perm = [0, 2, 1]> (normal)
            scores = MatMul(queries, keys)
            attention = Softmax(scores)
            mixed = MatMul(attention, normal)
            residual = Add(words, mixed)
            logits = MatMul(residual, w)
        }""",
        {"embedding": (10, 16), "gain": (16,), "wq": (16, 16), "w": (16, 10)},
        "lamb",
    ),
}
_DROPOUT = f"""(float[16, 32] x) => (float[16, 64] logits) <float rate = {{0.5}}, bool training = {{1}}> {{
    {_DENSE}  logits = Dropout(active, rate, training)
}}"""


@dataclass(frozen=True)
class ExampleResult:
    example: str
    precision: str
    # The largest relative difference from the CPU: in the loss, the norm, the first moments and the weights' change.
    difference: float
    passed: bool
    # The operators that run on the host. None if this runtime does not tell.
    on_host: dict[str, int] | None
    milliseconds: float
    cpu_milliseconds: float


def trials(provider: str, **options: Any) -> Iterator[ExampleResult]:
    """`options` are Trainer's."""
    for name, (graph, weights, optimizer) in EXAMPLES.items():
        model, batch = example(graph, weights)
        for precision, tolerance in TOLERANCES.items():
            step = transform(
                model, loss="cross_entropy", optimizer=optimizer, precision=precision, loss_scale=_LOSS_SCALE
            )
            tried, reference = Trainer(step, provider, **options), Trainer(step, "cpu", fused=False)
            difference = float(np.max([_difference(tried, reference, batch) for _ in range(_COMPARED_STEPS)]))
            times = (_milliseconds(trainer, batch) for trainer in (tried, reference))
            on_host = tried._bound.session.nodes_on_host()
            yield ExampleResult(name, precision, difference, difference <= tolerance, on_host, *times)


def dropout_is_fresh(provider: str, **options: Any) -> bool:
    """With the weights held still, only new masks can give the same batch new losses."""
    model, batch = example(_DROPOUT, {"w1": (32, 64)})
    trainer = Trainer(transform(model, loss="cross_entropy", optimizer=SGD(lr=0)), provider, **options)
    reports = [trainer.step(batch) for _ in range(5)]
    return len({(report.loss, report.grad_norm) for report in reports}) == len(reports)


def example(graph: str, weights: Mapping[str, tuple[int, ...]]) -> tuple[onnx.ModelProto, dict[str, Array]]:
    random = np.random.default_rng(0)
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 20]> example {graph}')
    for name, shape in weights.items():
        weight = random.standard_normal(shape, np.float32) / 4
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, name))
    x, logits = (value[0].type.tensor_type for value in (model.graph.input, model.graph.output))
    sizes, classes = ([dim.dim_value for dim in tensor.shape.dim] for tensor in (x, logits))
    is_text = x.elem_type == onnx.TensorProto.INT64
    given = random.integers(10, size=sizes) if is_text else random.standard_normal(sizes, np.float32)
    return model, {"x": given, "labels": random.integers(10, size=classes[:-1])}


def _difference(tried: Trainer, reference: Trainer, batch: Mapping[str, Array]) -> float:
    """The relative difference after one step from the same state. Two free runs drift apart by themselves."""
    before = reference.state()
    tried.live.restore(before)
    sides = []
    for trainer in (tried, reference):
        report, after = trainer.step(batch), trainer.state()
        moments = [after[slot_key("m", name)].ravel() for name in trainer.weights()]
        # Adam divides the direction of a tiny gradient by itself, so of the change only the size is comparable.
        change = np.linalg.norm(np.concatenate([(after[n] - before[n]).ravel() for n in trainer.weights()]))
        sides.append([np.asarray(x, np.float64) for x in (report.loss, report.grad_norm, change, np.hstack(moments))])
    return float(np.max([np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in zip(*sides, strict=True)]))


def _milliseconds(trainer: Trainer, batch: Mapping[str, Array]) -> float:
    start = time.perf_counter()
    reports = [trainer.step(batch) for _ in range(_TIMED_STEPS)]
    _ = reports[-1].loss  # waits for the device
    return (time.perf_counter() - start) * 1000 / _TIMED_STEPS
