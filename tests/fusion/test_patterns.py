"""Each pattern is found for both backends, and a backend that declines one says why."""

import pytest

import ortclip
from ortclip.backends.cpu.backend import Cpu
from ortclip.backends.gpu.backend import Cuda
from ortclip.fusion.patterns.matcher import match
from ortclip.graph.builder import Builder
from ortclip.graph.tensor import FLOAT
from tests.support import normal, parse

BACKENDS = pytest.mark.parametrize("backend", [Cpu(), Cuda()], ids=["cpu", "cuda"])
LINEAR_LOSS = {"cpu": "LinearCrossEntropy", "cuda": "LinearLoss"}


def language_model(width=16, scores_too=False):
    body = """h = Gather(table, ids)  q = MatMul(h, wq)  k = Transpose<perm=[0, 2, 1]>(h)  s = MatMul(q, k)
        p = Softmax(s)  mixed = MatMul(p, h)"""
    body += "  most = ReduceL2(p)  z = Mul(mixed, most)" if scores_too else "  z = Add(mixed, h)"
    weights = {"table": normal(2000, width), "wq": normal(width, width, seed=1), "w": normal(width, 2000, seed=2)}
    return parse(f"g (int64[n, t] ids) => (float[n, t, 2000] y) {{ {body}  y = MatMul(z, w) }}", **weights)


def decided(backend, model, **options):
    decisions = backend.decisions(ortclip.transform(model, **{"loss": "cross_entropy", **options}).model)
    return [x.kernel for x in decisions if not x.refusal], {x.kernel: x.refusal for x in decisions if x.refusal}


@BACKENDS
@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
@pytest.mark.parametrize(
    "loss", [{}, {"label_smoothing": 0.1}, {"label_smoothing": 0.1, "class_weights": [1, 2] * 1000}]
)
def test_neither_precision_nor_smoothing_loses_a_kernel(backend, precision, loss):
    kernels, refusals = decided(backend, language_model(), precision=precision, loss={"name": "cross_entropy", **loss})
    assert kernels.count("FlashAttention") >= 2 and kernels.count(LINEAR_LOSS[backend.name]) == 1
    assert not refusals


@BACKENDS
def test_scores_that_something_else_reads_are_refused_by_that_readers_name(backend):
    kernels, refusals = decided(backend, language_model(scores_too=True))
    assert "FlashAttention" not in kernels
    assert "most" in refusals["FlashAttention"] and "needs the scores in memory" in refusals["FlashAttention"]


def test_a_backend_may_decline_what_the_other_takes():
    assert decided(Cpu(), language_model(), loss="mse")[1] == {"LinearLoss": "the loss is no cross-entropy"}
    assert "LinearLoss" in decided(Cuda(), language_model(), loss="mse")[0]


@BACKENDS
def test_a_wide_layer_that_another_reads_is_no_loss(backend):
    graph = "g (float[n, 8] x) => (float[n, 3] y) { h = MatMul(x, a)  r = Relu(h)  y = MatMul(r, b) }"
    kernels, refusals = decided(backend, parse(graph, a=normal(8, 2048), b=normal(2048, 3)))
    assert LINEAR_LOSS[backend.name] not in kernels and "LinearLoss" not in refusals


@BACKENDS
@pytest.mark.parametrize("operator", ["Log(e)", "Abs(e)", "Min(e, h)", "Max(e, h)"])
def test_a_chain_is_one_kernel(backend, operator):
    body = f"h = MatMul(x, w)  e = Exp(h)  f = {operator}  g = Neg(f)  y = MatMul(g, w)"
    step = ortclip.transform(
        parse(f"g (float[n, 64] x) => (float[n, 64] y) {{ {body} }}", w=normal(64, 64)), loss="mse"
    )
    forward = [x.operators for x in backend.decisions(step.model) if x.place == "forward/g"]
    assert {operator[:3], "Neg"} <= set(forward[0])


def test_the_matcher_binds_each_name_once_and_turns_only_commutative_operands_round():
    op = Builder()
    a, b = (op.input(name, FLOAT, [3]) for name in "ab")
    exp = op.Exp(a)
    assert match(("Mul", "y", ("e = Exp", "x")), exp * b) == {"x": a, "y": b, "e": exp}
    assert match(("Sub", "y", ("Exp", "x")), exp - b) is None
    assert match(("Add", "x", ("Exp", "x")), exp + b) is None
    assert match(("Add", "x", ("Exp", "x")), exp + a) == {"x": a}
