"""Making a step and opening it take time in proportion to the graph."""

import gc
import time

import pytest

import ortclip
from ortclip.frontends import parameters
from tests.support import normal, parse


def residual_chain(nodes):
    layers = range(nodes // 4)
    body = " ".join(
        f"m{i} = MatMul(x{i}, w{i}) a{i} = Add(m{i}, b{i}) r{i} = Relu(a{i}) x{i + 1} = Add(x{i}, r{i})" for i in layers
    )
    weights = {
        f"{kind}{i}": normal(*shape, seed=i, scale=0.01) for i in layers for kind, shape in (("w", (8, 8)), ("b", (8,)))
    }
    return parse(f"g (float[n, 8] x0) => (float[n, 8] x{len(layers)}) {{ {body} }}", **weights)


def seconds(nodes):
    """Of the processor, which other work on the machine disturbs less than the clock."""
    model = residual_chain(nodes)
    gc.collect()
    start = time.process_time()
    step = ortclip.transform(model, loss="mse")
    middle = time.process_time()
    ortclip.Trainer(step, "cpu", threads=1)
    return middle - start, time.process_time() - middle


@pytest.mark.slow
def test_nothing_is_quadratic(record_property):
    """In proportion, the ratios are about 10. With the runtime's search for common subexpressions, the second is 25."""
    small, large = (
        tuple(map(min, zip(*(seconds(nodes) for _ in range(runs)), strict=True)))
        for nodes, runs in ((960, 3), (9600, 1))
    )
    record_property("seconds", (small, large))
    assert large[0] < 17 * small[0] and large[1] < 17 * small[1]


def test_a_transform_judges_each_initializer_once(monkeypatch):
    judged, judge = [], parameters.why_constant
    monkeypatch.setattr(
        parameters, "why_constant", lambda value, *rest: judged.append(value.name) or judge(value, *rest)
    )
    model = residual_chain(8)
    model.producer_name = "pytorch"
    ortclip.transform(model, loss="mse")
    assert sorted(judged) == ["b0", "b1", "w0", "w1"]
