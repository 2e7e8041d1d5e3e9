"""One test for every rule: outputs and a random projection of the Jacobian must equal PyTorch's in float64."""

import re

import numpy as np
import onnx
import onnx.parser
import onnx_ir as ir
import onnxruntime as ort
import pytest
import torch

from ortclip.autodiff import Lower, backward
from ortclip.autodiff.registry import GRADIENTS, LOWERINGS
from ortclip.graph.builder import Builder, declared_dims
from ortclip.graph.edit import remove_dead_nodes
from ortclip.graph.io import load_model, to_proto
from ortclip.graph.opset import modernized
from ortclip.graph.tensor import qualified_name
from tests.autodiff.cases import CASES


def model_of(case, dynamic):
    """The case's model, and the values of its float inputs."""
    random = np.random.default_rng(0)
    arrays = {
        name: random.standard_normal(given, np.float32) if isinstance(given, tuple) else np.asarray(given)
        for name, given in case.inputs.items()
    }
    feeds = {name: a for name, a in arrays.items() if a.dtype.kind == "f" and name not in case.constants}
    outputs = ", ".join(sorted(set(re.findall(r"\by\d*\b", case.body))))
    header = f'<ir_version: 10, opset_import: ["": {case.opset}, "com.microsoft": 1]>'
    model = onnx.parser.parse_model(f"{header} case () => ({outputs}) {{ {case.body} }}")
    for name, array in arrays.items():
        if name in feeds:
            dims = [None] * array.ndim if dynamic and name not in case.fixed else array.shape
            model.graph.input.append(onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, dims))
        else:
            model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model, feeds


def differentiated(model):
    """A model with the extra inputs `dy/*`, whose outputs are the given model's and then its inputs' gradients."""
    source = modernized(load_model(model))
    op = Builder(opset=source.opset_imports[""])
    inputs = {value: op.input(value.name, value.dtype, declared_dims(value)) for value in source.graph.inputs}
    outputs = Lower(op, dict(inputs)).inline(source.graph)
    seeds = {y: op.input(f"dy/{index}", y.dtype, y.dims) for index, y in enumerate(outputs)}
    for index, tensor in enumerate([*outputs, *backward(op, seeds, list(inputs.values()))]):
        op.output(f"result/{index}", op.Identity(tensor))
    remove_dead_nodes(op.graph)
    op.graph.opset_imports["ortclip"] = 1
    return to_proto(ir.Model(op.graph, ir_version=10, functions=list(op.functions.values())))


@pytest.mark.parametrize("dynamic", [False, True], ids=["fixed", "dynamic"])
@pytest.mark.parametrize("case", CASES, ids=lambda case: " ".join(case.body.split()))
def test_rule_matches_pytorch(case, dynamic):
    model, feeds = model_of(case, dynamic)
    inputs = [torch.tensor(array, dtype=torch.float64, requires_grad=True) for array in feeds.values()]
    outputs = case.reference(*inputs)
    outputs = [outputs] if isinstance(outputs, torch.Tensor) else list(outputs)
    seeds = [torch.randn(y.shape, generator=torch.Generator().manual_seed(1)) for y in outputs]
    gradients = torch.autograd.grad(outputs, inputs, [seed.double() for seed in seeds], materialize_grads=True)

    proto = differentiated(model)
    onnx.checker.check_model(proto, full_check=True)
    options = ort.SessionOptions()
    options.intra_op_num_threads = 2
    session = ort.InferenceSession(proto.SerializeToString(), options)
    results = session.run(None, feeds | {f"dy/{index}": seed.numpy() for index, seed in enumerate(seeds)})

    for result, expected in zip(results, [*outputs, *gradients], strict=True):
        assert result.shape == expected.shape
        np.testing.assert_allclose(result, expected.detach(), rtol=1e-4, atol=2e-5)


def test_every_rule_has_a_case():
    models = (load_model(model_of(case, dynamic=False)[0]) for case in CASES)
    covered = {qualified_name(node) for model in models for node in model.graph.all_nodes()}
    assert (GRADIENTS.keys() | LOWERINGS.keys()) - covered == set()
