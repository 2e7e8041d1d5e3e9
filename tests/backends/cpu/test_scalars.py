import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ortclip
from tests.backends.cpu.comparison import compare, declared, opened, operators
from tests.support import Stages, normal, parse

REALS = [0, -0.0, 1, -2.5, 0.1, 1e-40, 3e38, np.inf, -np.inf, np.nan]
WHOLES = [0, -1, 7, 2**24 + 1, 2**53 + 1, 2**53 + 2**29 + 1]
TESTS = {
    "Equal": np.equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
}
SUMS = {"Add": np.add, "Sub": np.subtract}
ARITHMETIC = SUMS | {"Mul": np.multiply, "Div": np.divide, "Min": np.minimum, "Max": np.maximum}
UNARY = {"Neg": np.negative, "Abs": np.abs, "Sqrt": np.sqrt}
CASTS = {"Cast<to=1>": np.float32, "Cast<to=11>": np.float64, "Identity": lambda x: x}


@pytest.mark.parametrize(
    ("dtype", "values", "binary", "unary"),
    [
        ("float32", REALS, TESTS | ARITHMETIC, UNARY | CASTS),
        ("float64", [*REALS, 1e300], TESTS | ARITHMETIC | {"Pow": np.power}, UNARY | CASTS),
        ("int64", WHOLES, TESTS | SUMS, CASTS),
        ("bool", [False, True], {"And": np.logical_and, "Or": np.logical_or}, CASTS | {"Not": np.logical_not}),
    ],
)
@np.errstate(all="ignore")
def test_every_operation_has_numpys_bits(dtype, values, binary, unary):
    def results(a, b, c):
        found = [*(f(a, b) for f in binary.values()), *(f(a) for f in unary.values()), np.where(c, a, b)]
        return {f"y{index}": np.asarray(y) for index, y in enumerate(found)}

    cases = [
        {"a": np.array(a, dtype), "b": np.array(b, dtype), "c": np.array(c)}
        for a in values
        for b in values
        for c in (False, True)
    ]
    calls = [*(f"{name}(a, b)" for name in binary), *(f"{name}(a)" for name in unary), "Where(c, a, b)"]
    nodes = " ".join(f"y{index} = {call}" for index, call in enumerate(calls))
    model = parse(f"g ({declared(cases[0])}) => ({declared(results(**cases[0]))}) {{ {nodes} }}")
    session = opened(model, stage="clip")
    assert operators(session) == ["Scalars"]
    for case in cases:
        for call, actual, wanted in zip(calls, session.runtime.run(None, case), results(**case).values(), strict=True):
            if "Pow" in call:  # NumPy may have a pow of its own
                assert_allclose(actual, wanted, rtol=1e-15, strict=True)
            else:
                assert_array_equal(actual, wanted, f"{call} {case}", strict=True)


def test_groups_do_not_wait_for_themselves():
    model = parse(
        """g (float a, float[?] x) => (float y, float early) {
            b = Mul(a, a)  early = Neg(b)  scaled = Mul(x, b)  top = ReduceMax<keepdims=0>(scaled)
            c = Add(top, b)  d = Sin(c)  e = Min(d, a, b)  y = Sub(e, early) }"""
    )
    ran = compare(model, {"a": np.array(0.7, "f"), "x": normal(5)}, "Scalars", rtol=0, atol=0, stage="clip")
    assert ran.count("Scalars") == 2


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"accumulate": 2, "loss_scale": ortclip.DynamicLossScale(4, growth_interval=2, hysteresis=2)},
        {
            "optimizer": ortclip.SGD(lr=0.1, momentum=0.9),
            "schedule": ortclip.Schedule("cosine", warmup=2, total=20),
            "norm_type": 3,
        },
    ],
)
def test_a_steps_counters_and_reports_equal_the_portable_ones(options):
    fused, portable = (Stages({"w": normal(5), "v": normal(3)}, choice, **options) for choice in (True, False))
    assert "Scalars" in operators(fused.trainer._bound.session)
    for seed, poison in enumerate([0, 0, 0, 0, np.inf, 0, np.nan, np.inf, 0, 0, 0, 0]):
        gradients = {"w": normal(5, seed=seed) + np.float32(poison), "v": normal(3, seed=seed)}
        assert repr(fused.step(**gradients)) == repr(portable.step(**gradients))
        state = fused.trainer.state()
        for key, expected in portable.trainer.state().items():
            assert_allclose(state[key], expected, rtol=1e-6 if expected.ndim else 0, err_msg=key)
