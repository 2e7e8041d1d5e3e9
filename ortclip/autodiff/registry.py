"""What ortclip knows of each operator: a gradient rule, a lowering to simpler operators, or that it has no gradient."""

import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, TypeVar

import onnx_ir as ir

from ortclip.errors import Error
from ortclip.graph.inference import find_schema
from ortclip.graph.tensor import Unsupported

_F = TypeVar("_F", bound=Callable[..., Any])


@dataclass(frozen=True)
class Rule:
    formula: Callable[..., Any]
    # Float inputs that set the operator up, such as Resize's scales. No gradient flows to them.
    settings: Collection[int] = ()
    # The formula takes tuples for dy and y, with None in dy for outputs that the loss does not use.
    several_outputs: bool = False
    # The formula returns gradients in the broadcast shape, for the walk to sum back.
    broadcasts: bool = False

    @cached_property
    def _parameters(self) -> list[inspect.Parameter]:
        return list(inspect.signature(self.formula).parameters.values())

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        try:
            return self.formula(*arguments, **keywords)
        except TypeError:
            try:
                inspect.signature(self.formula).bind(*arguments, **keywords)
            except TypeError as mismatch:
                raise Unsupported(f"its inputs do not fit its rule ({mismatch})") from mismatch
            raise

    def keywords(self, operator: str, opset: int, attributes: Mapping[str, Any], /, **extras: Any) -> dict[str, Any]:
        """The attributes that the formula names, with the standard's defaults filled in.

        An attribute that it does not name might change the result, so that is refused unless it takes `**`.
        """
        defaults = {name: x and x.value for name, x in default_attributes(operator, opset).items()}
        known = {**defaults, **attributes, **extras}
        named = {p.name: p for p in self._parameters if p.kind == p.KEYWORD_ONLY}
        if any(p.kind == p.VAR_KEYWORD for p in self._parameters):
            return {**defaults, **attributes, **{name: value for name, value in extras.items() if name in named}}
        for name, value in attributes.items():
            if name not in named and value != defaults.get(name):
                raise Unsupported(f"its attribute {name}={value!r} is not supported")
        return {name: known.get(name) for name, p in named.items() if name in known or p.default is p.empty}


@cache
def default_attributes(operator: str, opset: int) -> Mapping[str, ir.Attr | None]:
    """The standard's default for each attribute of the operator, or None where it has none."""
    schema = find_schema(operator, opset)
    protos = {name: formal.default_value for name, formal in schema.attributes.items()} if schema else {}
    return {name: ir.serde.deserialize_attribute(proto) if proto.type else None for name, proto in protos.items()}


GRADIENTS: dict[str, Rule] = {}
LOWERINGS: dict[str, Rule] = {}

# Their float results are piecewise constant in their float inputs, so the true gradient is zero.
ZERO_GRADIENT = frozenset(
    {
        *("Ceil", "Floor", "Round", "Sign", "Hardmax", "EyeLike", "Bernoulli"),
        *("RandomNormalLike", "RandomUniformLike", "Shape", "Size", "SequenceLength", "MelWeightMatrix"),
    }
)

_INTEGERS = "it computes on quantized integers; quantize the model in the QDQ format, or dynamically"
_OF_INTEGERS = (
    *("QGemm", "QLinearAdd", "QLinearAveragePool", "QLinearConcat", "QLinearConv", "QLinearGlobalAveragePool"),
    *("QLinearLeakyRelu", "QLinearMul", "QLinearSigmoid", "QLinearSoftmax", "QLinearWhere"),
)
_UNFUSED = "it is fused for inference; export the model from PyTorch, with torch.onnx.export or Optimum"
_ONLY_FOR_INFERENCE = (
    *("DecoderMaskedMultiHeadAttention", "GatedDeltaNet", "GatedRMSNorm", "LinearAttention", "LinearAttentionGate"),
    *("MRotaryEmbedding", "SparseAttention"),
)
_SEARCH = "it searches for whole sequences; train the decoder that it was converted from"
# Why operators that a gradient could pass have no rule.
REFUSALS = {
    "SequenceMap": "the length of its sequence is not fixed; export it as a Loop",
    "LinearAttention": "its recurrence is hidden in the operator; export it as a Scan or a Loop",
    "Optional": "its value does not go straight to OptionalGetElement",
    "OptionalGetElement": "its value does not come straight from Optional",
    "BitCast": "it reads the bits of a number, which have no derivative",
    **dict.fromkeys(("QLinearConv", "QLinearMatMul"), _INTEGERS),
    **dict.fromkeys((f"com.microsoft::{name}" for name in _OF_INTEGERS), _INTEGERS),
    **dict.fromkeys((f"com.microsoft::{name}" for name in _ONLY_FOR_INFERENCE), _UNFUSED),
    **dict.fromkeys(
        (f"com.microsoft::{name}" for name in ("BeamSearch", "GreedySearch", "Sampling", "WhisperBeamSearch")), _SEARCH
    ),
    "com.microsoft::DynamicQuantizeLSTM": "its weights are quantized; quantize only MatMul, with op_types_to_quantize",
    "com.microsoft::QMoE": "its experts are quantized; build the model with -p fp32",
    "com.microsoft::PagedAttention": "it reads a paged cache; build the model without use_paged_attention",
}


def gradient(
    *operators: str, settings: Collection[int] = (), several_outputs: bool = False, broadcasts: bool = False
) -> Callable[[_F], _F]:
    """Registers `formula(op, dy, y, *inputs, **attributes)`, which returns the gradient of each input in order.

    Outside the standard domain, name the operator `domain::Type`. The rule replaces ortclip's own, if there is one.

    `settings` numbers the float inputs that get no gradient. With `several_outputs`, dy and y are tuples, and dy holds
    None for unused outputs. With `broadcasts`, gradients may have the output's shape, and are summed to the inputs'.
    """
    if not operators or not all(isinstance(name, str) and name for name in operators):
        raise Error('ortclip.gradient takes the names of operators, as in @ortclip.gradient("my.domain::Cube").')

    def register(formula: _F) -> _F:
        if not str(formula.__module__).startswith(f"{__package__}."):
            for name in operators:
                LOWERINGS.pop(name, None)  # or the node would be gone before the user's rule could see it
        GRADIENTS.update(dict.fromkeys(operators, Rule(formula, settings, several_outputs, broadcasts)))
        return formula

    return register


def lowering(*operators: str) -> Callable[[_F], _F]:
    """Registers `formula(op, *inputs, **attributes)`, which rebuilds the node's outputs from simpler operators.

    It returns None to keep the node as it is. It may ask for the keywords `operator` and `outputs`, their number.
    It may use operators that are lowered themselves, its own excepted.
    """

    def register(formula: _F) -> _F:
        LOWERINGS.update(dict.fromkeys(operators, Rule(formula)))
        return formula

    return register
