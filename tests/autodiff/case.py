"""A case is one node in ONNX text, the shapes of its inputs, and the same computation in PyTorch."""

import re
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx

from tests.autodiff.harness import parsed


@dataclass
class Case:
    # The body of a graph. Its inputs are named as in `inputs`; every value named y, y1, y2... is an output.
    body: str
    # A shape stands for random floats. A float array is differentiated too; any other array is a constant.
    inputs: dict
    # Takes the float inputs in float64, in order, and returns the outputs.
    # Where PyTorch has no such operator it is None, and differences of the runtime's kernel take its place.
    reference: Callable | None = None
    opset: int = 20
    # Inputs whose sizes stay fixed when the others' are made dynamic, as a weight's would.
    fixed: tuple = ()
    # Float inputs that are constants of the graph.
    constants: tuple = ()
    # The step of those differences. Any will do for a linear operator.
    step: float = 1.0
    # Integer inputs that the graph only learns when it runs.
    computed: tuple = ()

    def model(self, dynamic=False, dtype=np.float32):
        """The model, and the values of its float inputs."""
        random, feeds = np.random.default_rng(0), {}
        outputs = ", ".join(sorted(set(re.findall(r"\by\d*\b", self.body))))
        model = parsed(f"case () => ({outputs}) {{ {self.body} }}", self.opset)
        for name, given in self.inputs.items():
            array = random.standard_normal(given, np.float32) if isinstance(given, tuple) else np.asarray(given)
            if array.dtype.kind == "f" and name not in self.constants:
                feeds[name] = array = array.astype(dtype)
                dims = [None] * array.ndim if dynamic and name not in self.fixed else array.shape
            elif name in self.computed:
                dims = array.shape
            else:
                model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
                continue
            kind = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
            model.graph.input.append(onnx.helper.make_tensor_value_info(name, kind, dims))
        return model, feeds

    @property
    def integers(self):
        return {name: np.asarray(self.inputs[name]) for name in self.computed}


def positive(*shape):
    return np.random.default_rng(1).uniform(0.5, 2, shape).astype(np.float32)


def ints(*values):
    return np.array(values, np.int64)
