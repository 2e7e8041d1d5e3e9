"""Blocks for single operators. Each takes the names of values, and returns the name of its result."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx

from ortclip.errors import Error
from ortclip.frontends.ort_training.operators import MICROSOFT
from ortclip.training.onnxblock.model_accessor import current_model

_NUMBERS = itertools.count(1)


class Block(ABC):
    """Subclasses write `build`, in which `self.base` is the model."""

    base: onnx.ModelProto

    def __init__(self, temp_file_name: str = "") -> None:  # noqa: B027
        pass

    @abstractmethod
    def build(self, *args: Any, **kwargs: Any) -> Any: ...

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.base = current_model()
        return self.build(*args, **kwargs)

    def infer_shapes_on_base(self) -> onnx.ModelProto:
        return onnx.shape_inference.infer_shapes(current_model())


def new_name(stem: str) -> str:
    """A new name, in the form by which a reader of the artifacts tells the loss from the model."""
    return f"onnx::{stem}::{next(_NUMBERS)}"


def append(operator: str, *inputs: str, stem: str = "", **attributes: Any) -> str:
    domain, _, kind = operator.rpartition("::")
    model, output = current_model(), new_name(stem or f"{kind.lower()}_output")
    model.graph.node.append(onnx.helper.make_node(kind, inputs, [output], new_name(kind), domain=domain, **attributes))
    if domain and all(entry.domain != domain for entry in model.opset_import):
        model.opset_import.append(onnx.helper.make_opsetid(domain, 1 if domain == MICROSOFT else 2))
    return output


def constant(value: Any, stem: str = "initializer") -> str:
    current_model().graph.initializer.append(tensor := onnx.numpy_helper.from_array(np.asarray(value), new_name(stem)))
    return tensor.name


def described(name: str) -> onnx.ValueInfoProto:
    """A copy of the value's name, type and shape."""
    for inferred in (False, True):
        graph = (onnx.shape_inference.infer_shapes(current_model()) if inferred else current_model()).graph
        for value in (*graph.input, *graph.output, *graph.value_info):
            if value.name == name:
                return onnx.ValueInfoProto(name=name, type=value.type)
    raise Error(f"The model has no value named {name!r}, or its type cannot be inferred.")


def exists(name: str) -> bool:
    graph = current_model().graph
    return any(x.name == name for x in (*graph.input, *graph.initializer)) or any(name in n.output for n in graph.node)


class _Operator(Block):
    """The ONNX operator of the class's name."""

    def __init__(self, **attributes: Any) -> None:
        super().__init__()
        self._attributes = attributes

    def build(self, *inputs: str) -> str:
        kind = next(base for base in type(self).__mro__ if _Operator in base.__bases__)
        return append(kind.__name__, *inputs, **self._attributes)


class Add(_Operator): ...


class Sub(_Operator): ...


class Mul(_Operator): ...


class Div(_Operator): ...


class Sigmoid(_Operator): ...


class Log(_Operator): ...


class Neg(_Operator): ...


class Abs(_Operator): ...


class SequenceConstruct(_Operator): ...


class ReduceMean(_Operator):
    def __init__(self, keepdims: bool = True) -> None:
        super().__init__(keepdims=int(keepdims))


class ReduceSum(_Operator):
    def __init__(self, keepdims: bool = True) -> None:
        super().__init__(keepdims=int(keepdims))


class Cast(_Operator):
    def __init__(self, to: int) -> None:
        super().__init__(to=to)


class Pow(Block):
    def __init__(self, exponent: float) -> None:
        super().__init__()
        self._exponent = exponent

    def build(self, x: str) -> str:
        return append("Pow", x, constant(np.array([self._exponent], np.float32), "pow_exponent"))


class Constant(Block):
    def __init__(self, value_float: float) -> None:
        super().__init__()
        self._value = value_float

    def build(self) -> str:
        return constant(np.array([self._value], np.float32))


class Clip(Block):
    def __init__(self, clip_min: float | None = None, clip_max: float | None = None) -> None:
        super().__init__()
        self._bounds = clip_min, clip_max

    def build(self, x: str) -> str:
        return append("Clip", x, *("" if bound is None else constant(np.float32(bound)) for bound in self._bounds))


class PassThrough(Block):
    def build(self, *inputs: str) -> tuple[str, ...]:
        return inputs


class InputLike(Block):
    """Adds an input with the type and the shape of another value."""

    def __init__(self, like: str) -> None:
        super().__init__()
        self._like = like

    def build(self, input_name: str | None = None) -> str:
        value = described(self._like)
        value.name = input_name or new_name("input")
        self.base.graph.input.append(value)
        return value.name


class LabelEncoder(Block):
    def __init__(
        self,
        default_float: float = 0.0,
        default_int64: int = -1,
        default_string: str = "_Unused",
        **tables: Sequence[Any] | None,
    ) -> None:
        """`tables` are one of keys_floats, keys_int64s and keys_strings, and one of the values named alike."""
        super().__init__()
        defaults = {"default_float": float(default_float), "default_int64": default_int64}
        self._attributes: dict[str, Any] = {**defaults, "default_string": default_string, **tables}

    def build(self, x: str) -> str:
        return append("ai.onnx.ml::LabelEncoder", x, **self._attributes)


class Linear(Block):
    """Its weights are drawn from NumPy's standard normal."""

    def __init__(
        self, in_features: int, out_features: int, bias: bool = True, alpha: float = 1.0, beta: float = 1.0
    ) -> None:
        super().__init__()
        self._shapes: dict[str, tuple[int, ...]] = {"linear.weight": (in_features, out_features)}
        self._shapes |= {"linear.bias": (out_features,)} if bias else {}
        self._factors = {"alpha": float(alpha), "beta": float(beta)}

    def build(self, x: str) -> str:
        weights = [constant(np.float32(np.random.randn(*shape)), stem) for stem, shape in self._shapes.items()]
        return append("Gemm", x, *weights, stem="linear.output", **self._factors)
