"""ONNX's own node tests: the lowered forward pass gives their outputs, and its gradient agrees with differences."""

import contextlib
import functools
import re
import warnings

import numpy as np
import onnx
import pytest

import ortclip
from ortclip.autodiff.registry import GRADIENTS, LOWERINGS
from tests.autodiff.harness import NEWEST_OPSET_OF_THE_RUNTIME, REFUSALS, differentiated, lowered, session_of

pytestmark = pytest.mark.slow
FLOATS = (np.float32, np.float64)
# One is random, and one a step function: any two different numbers normalise to -1 and 1. The third's only float result
# is a scale, which the straight-through estimator holds constant.
NO_DERIVATIVE = ("test_training_dropout", "test_mvn_zero_variance", "test_dynamicquantizelinear")
# The runtime may refuse only these: their operator or its form is too new, or it lacks the kernel.
NOT_ON_THE_RUNTIME = re.compile(
    r"test_(expm1|geglu|groupedmatmul|log1p|logcumsumexp|swiglu|gemm_linear|gemm_high_rank|mvn_epsilon"
    r"|causal_conv_with_state_dilated|(gathernd|scatternd)_.*int32_indices|(gru|lstm|simple_rnn)_batchwise"
    r"|attention_4d_diff_heads_mask4d_padded_kv|maxunpool_export_4d|pow_types_float32_uint)"
)
# Only these may have a result that is infinite or NaN, at and around the case's point.
NOT_FINITE = re.compile(r"test_(cast|castlike|mod_float_edge_cases|logsoftmax_tied_maxima|reduce_.*_empty_set)")
# ONNX has no single-node case of these with tensors of floats, going in and coming out, that is none of the above.
WITHOUT_CASES = """
    Cast CastLike ConcatFromSequence DequantizeLinear Expm1 GeGLU GroupedMatMul If Log1p LogCumSumExp MaxRoiPool
    QuantizeLinear SequenceAt SequenceConstruct SequenceErase SequenceInsert SequenceLength SplitToSequence SwiGLU Trilu
    ConvInteger DynamicQuantizeLinear MatMulInteger
"""


@functools.cache
def cases_by_operator():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = collect_testcases()
    found = {}
    for case in cases:
        if len(case.model.graph.node) == 1 and "_expanded" not in case.name:
            found.setdefault(case.model.graph.node[0].op_type, []).append(case)
    return found


def prepared(case):
    """The model with all but its differentiable inputs as constants, their values, and the expected outputs."""
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    node = model.graph.node[0]
    model.ir_version = min(model.ir_version, 10)
    inputs, expected = (
        [onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x for x in arrays]
        for arrays in case.data_sets[0]
    )
    if not all(isinstance(x, np.ndarray | np.generic) for x in (*inputs, *expected)):
        return None
    if any(x.dtype not in FLOATS and x.dtype.kind not in "iub" for x in (*inputs, *expected)):
        return None  # differences need more digits than 16 bits hold
    settings = GRADIENTS[node.op_type].settings if node.op_type in GRADIENTS else ()
    fixed = {name for index, name in enumerate(node.input) if index in settings}
    fixed |= set(node.input[1:]) if node.op_type == "Dropout" else set()
    feeds = {}
    for value, array in zip(list(model.graph.input), map(np.asarray, inputs), strict=True):
        if array.dtype in FLOATS and value.name not in fixed:
            feeds[value.name] = array
        else:
            model.graph.input.remove(value)
            model.graph.initializer.append(onnx.numpy_helper.from_array(array, value.name))
    return (model, feeds, expected) if feeds and any(y.dtype in FLOATS for y in expected) else None


def on_the_runtime(model, feeds):
    """A session and its outputs. If the runtime lacks a kernel for the model's opset, the model gets an older one."""
    for version in (NEWEST_OPSET_OF_THE_RUNTIME, 21):
        model.opset_import[0].version = min(model.opset_import[0].version, version)
        with contextlib.suppress(*REFUSALS):
            session = session_of(model)
            return session, session.run(None, feeds)
    return None


def difference_errors(forward, point, name, gradient, seeds):
    """For several step sizes, how far the gradient is from a central difference along a random direction."""
    x, errors = point[name], []
    direction = np.random.default_rng(1).standard_normal(x.shape)
    for step in 10.0 ** -np.arange(1, 7):
        ahead, behind = (np.asarray(x + sign * step * direction, x.dtype) for sign in (1, -1))
        high, low = (forward.run(None, point | {name: moved}) for moved in (ahead, behind))
        if (ahead != behind).any() and all(high[i].shape == low[i].shape == s.shape for i, s in seeds.items()):
            with np.errstate(invalid="ignore"):
                measured = sum(np.sum((np.float64(high[i]) - low[i]) * seed) for i, seed in seeds.items())
                terms = gradient * np.nan_to_num(np.float64(ahead) - behind)
            errors.append(abs(measured - terms.sum()) / (np.linalg.norm(terms) + 1e-4 * step))
    return errors


def check(case):
    """Returns whether the case could be checked."""
    if case.name.startswith(NO_DERIVATIVE) or (ready := prepared(case)) is None:
        return False
    model, feeds, expected = ready
    if (running := on_the_runtime(model, feeds)) is None:
        assert NOT_ON_THE_RUNTIME.match(case.name), "the runtime refuses it"
        return False
    if case.name == "test_scan_sum":
        with pytest.raises(ortclip.Error, match="first form of Scan"):
            differentiated(model)
        return False
    forward, original = running
    both, random = session_of(differentiated(model)), np.random.default_rng(0)

    def evaluate(point, like):
        seeds = {
            i: np.asarray(random.standard_normal(y.shape), y.dtype) for i, y in enumerate(like) if y.dtype in FLOATS
        }
        results = both.run(None, point | {f"dy/{i}": seed for i, seed in seeds.items()})
        return results[: len(like)], results[len(like) :], seeds

    compared = 2 if "batchnorm" in case.name else None  # the running variance is PyTorch's on purpose
    for got, *wanted in list(zip(evaluate(feeds, expected)[0], expected, original, strict=True))[:compared]:
        assert any(got.shape == y.shape and np.allclose(got, y, 1e-3, 1e-5, equal_nan=True) for y in wanted), "forward"
    if compared or original[0].shape != expected[0].shape:
        forward = session_of(lowered(model))

    # Many cases sit on a kink or a tie, where differences mean nothing, so the point moves off them.
    # The recurrent ones saturate, which leaves a gradient too small for float32 differences to see.
    shrink = 0.2 if model.graph.node[0].op_type in ("RNN", "GRU", "LSTM") else 1
    moved = {name: np.asarray(shrink * x + random.uniform(0.01, 0.05, x.shape), x.dtype) for name, x in feeds.items()}
    for point in (moved, feeds):
        outputs = forward.run(None, point)
        if all(np.isfinite(y).all() for y in outputs):
            break
    else:
        assert NOT_FINITE.match(case.name), "its results are not finite"
        return False
    _, gradients, seeds = evaluate(point, outputs)
    for name, gradient in zip(point, gradients, strict=True):
        assert gradient.shape == point[name].shape
        if gradient.size:
            errors = difference_errors(forward, point, name, gradient, seeds)
            assert np.nanmin(errors) < 0.01, f"{name}: relative errors {np.round(errors, 3)}"
    return True


@pytest.mark.parametrize("operator", sorted(name for name in {*GRADIENTS, *LOWERINGS} if onnx.defs.has(name)))
def test_gradient_agrees_with_finite_differences(operator, record_property):
    checked, failures = 0, []
    for case in cases_by_operator().get(operator, []):
        try:
            checked += check(case)
        except Exception as error:
            failures.append(f"{case.name}: {error!r:.400}")
    record_property("cases", checked)
    assert not failures, "\n".join(failures)
    if not checked:
        assert operator in WITHOUT_CASES.split()
        pytest.skip("ONNX has no case in float32 or float64 that the runtime can run")
