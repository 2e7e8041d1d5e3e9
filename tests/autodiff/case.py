"""A case is one node in ONNX text, the shapes of its inputs, and the same computation in PyTorch."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np


@dataclass
class Case:
    # The body of a graph. Its inputs are named as in `inputs`; every value named y, y1, y2... is an output.
    body: str
    # A shape stands for random floats. A float array is differentiated too; any other array is a constant.
    inputs: dict
    # Takes the float inputs in float64, in order, and returns the outputs.
    reference: Callable
    opset: int = 20
    # Inputs whose sizes stay fixed when the others' are made dynamic, as a weight's would.
    fixed: tuple = ()
    # Float inputs that are constants of the graph.
    constants: tuple = ()


def positive(*shape):
    return np.random.default_rng(1).uniform(0.5, 2, shape).astype(np.float32)


def ints(*values):
    return np.array(values, np.int64)
