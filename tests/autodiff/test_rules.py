"""One test for every rule: outputs and a random projection of the Jacobian must equal PyTorch's in float64."""

import numpy as np
import onnx
import pytest
import torch
from onnx.helper import tensor_dtype_to_np_dtype
from onnx.reference import ReferenceEvaluator

from ortclip.autodiff.registry import GRADIENTS, LOWERINGS
from ortclip.graph.io import load_model
from ortclip.graph.tensor import qualified_name
from tests.autodiff.cases import CASES, experts, group_query
from tests.autodiff.harness import NEWEST_OPSET_OF_THE_RUNTIME, REFUSALS, differentiated, run, session_of

# The cases that may be skipped in float64, by operator.
# The runtime has no float64 kernel for some form of these,
NO_KERNEL = """
    Acos Acosh Asin Asinh Atan Atanh AveragePool BatchNormalization BiasAdd BiasSplitGelu CausalConvWithState Celu Clip
    Col2Im Conv ConvTranspose Cosh Det Elu Erf GRU Gelu GemmFastGelu GlobalAveragePool GlobalLpPool GlobalMaxPool
    GridSample HardSigmoid HardSwish InstanceNormalization LRN LSTM LeakyRelu LpPool Mean MeanVarianceNormalization Mish
    OneHot PRelu QuantizeLinear RNN Resize RotaryEmbedding Selu Sinh Softplus Softsign SwiGLU Tan ThresholdedRelu
    DequantizeLinear DynamicQuantizeLinear DynamicQuantizeMatMul GatherBlockQuantized MatMulNBits
    GatedAdd MatMulBnb4 MoE
"""
# and some cases of these have a part that stays float32.
PARTLY_FLOAT32 = "NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss SequenceEmpty SequenceMap"
MAY_LACK_FLOAT64 = {*NO_KERNEL.split(), *PARTLY_FLOAT32.split()}


def name_of(case):
    return " ".join(case.body.split())[:120]


def by_pytorch(case, feeds):
    inputs = [torch.tensor(array, dtype=torch.float64, requires_grad=True) for array in feeds.values()]
    outputs = case.reference(*inputs)
    outputs = [outputs] if isinstance(outputs, torch.Tensor) else list(outputs)
    seeds = [torch.randn(y.shape, generator=torch.Generator().manual_seed(i)) for i, y in enumerate(outputs)]
    gradients = torch.autograd.grad(outputs, inputs, [seed.double() for seed in seeds], materialize_grads=True)
    return [seed.numpy() for seed in seeds], [tensor.detach().numpy() for tensor in (*outputs, *gradients)]


def by_differences(case, feeds):
    """The runtime's own kernel, with each input element moved in turn."""
    session = session_of(case.model()[0])
    outputs = session.run(None, feeds)
    seeds = [np.random.default_rng(i).standard_normal(y.shape, np.float32) for i, y in enumerate(outputs)]

    def projected(name, index, change):
        moved = feeds[name].copy()
        moved[index] += change
        results = session.run(None, feeds | {name: moved})
        return sum(np.sum(np.float64(y) * seed) for y, seed in zip(results, seeds, strict=True))

    def slope(name, index):
        return (projected(name, index, case.step) - projected(name, index, -case.step)) / (2 * case.step)

    gradients = [np.reshape([slope(name, i) for i in np.ndindex(x.shape)], x.shape) for name, x in feeds.items()]
    return seeds, [*outputs, *gradients]


def check(case, dynamic, dtype, rtol, atol):
    model, feeds = case.model(dynamic, dtype)
    seeds, expected = by_pytorch(case, feeds) if case.reference else by_differences(case, feeds)
    proto = differentiated(model)
    onnx.checker.check_model(proto, full_check=True)
    types = {value.name: value.type.tensor_type.elem_type for value in proto.graph.input}
    feeds |= case.integers
    feeds |= {f"dy/{i}": seed.astype(tensor_dtype_to_np_dtype(types[f"dy/{i}"])) for i, seed in enumerate(seeds)}
    runs = case.opset <= NEWEST_OPSET_OF_THE_RUNTIME
    results = run(proto, feeds) if runs else ReferenceEvaluator(proto).run(None, feeds)
    for result, wanted in zip(results, expected, strict=True):
        assert result.shape == wanted.shape
        np.testing.assert_allclose(result, wanted, rtol=rtol, atol=atol)


@pytest.mark.parametrize("dynamic", [pytest.param(False, marks=pytest.mark.slow), True], ids=["fixed", "dynamic"])
@pytest.mark.parametrize("case", CASES, ids=name_of)
def test_rule(case, dynamic):
    # A small step turns the kernel's own rounding into an error of about 1e-6 / step.
    check(case, dynamic, np.float32, rtol=1e-4, atol=2e-5 / min(case.step, 1))


@pytest.mark.slow
@pytest.mark.parametrize("case", [case for case in CASES if case.reference], ids=name_of)
def test_rule_in_float64(case):
    model, feeds = case.model(dtype=np.float64)
    if MAY_LACK_FLOAT64.intersection(node.op_type for node in model.graph.node):
        try:
            run(model, feeds | case.integers)
        except REFUSALS:
            pytest.skip("the runtime cannot run the model itself in float64")
    check(case, True, np.float64, rtol=1e-6, atol=1e-6)  # attributes are float32


@pytest.mark.parametrize(
    "case", [case for case in group_query.CASES + experts.CASES if "q_norm" not in case.inputs], ids=name_of
)
def test_pytorch_formula_is_what_the_runtime_computes(case):
    """The CPU's kernel does not take the weights that normalise queries and keys."""
    model, feeds = case.model()
    for result, wanted in zip(run(model, feeds), by_pytorch(case, feeds)[1], strict=False):
        np.testing.assert_allclose(result, wanted, rtol=1e-4, atol=2e-5)


def test_every_rule_has_a_case():
    covered = {qualified_name(node) for case in CASES for node in load_model(case.model()[0]).graph.all_nodes()}
    covered.add("ortclip.torch::StopGradient")  # no runtime has it; tests/torch holds it to `detach`
    assert (GRADIENTS.keys() | LOWERINGS.keys()) - covered == set()
