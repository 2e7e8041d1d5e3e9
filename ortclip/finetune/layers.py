"""The linear layers that a matmul stands for, under the names that they had before the model was exported."""

import re
from dataclasses import dataclass
from itertools import accumulate, pairwise

import onnx_ir as ir

from ortclip.finetune.matmul import WeightMatMul
from ortclip.frontends.repair import evidence
from ortclip.frontends.repair.scopes import module_of
from ortclip.graph.replay import label
from ortclip.graph.traits import constant_of

# What quantizers add to a weight's name.
_QUANTIZED = re.compile(r"(_quantized|(_DQ)?_Q\d|_Bnb4|\.qweight)$")
# onnxruntime-genai's builder names a weight after its node, and packs three of transformers' layers into one.
_BUILT, _PACKED = ".MatMul", "qkv_proj"


@dataclass(frozen=True)
class LinearLayer:
    name: str
    # Its path in the PyTorch module, if that is known.
    module: str | None
    # What else a glob may call it.
    aliases: frozenset[str]
    # Its share of the matmul's outputs, if several layers are packed into that.
    columns: tuple[int, int] | None = None


def layers_of(matmul: WeightMatMul) -> list[LinearLayer]:
    stored = matmul.weight.name or ""
    weight = _QUANTIZED.sub("", stored) if matmul.is_quantized else stored
    scope = module_of(matmul.node) or None
    name = scope if matmul.is_quantized and evidence.is_generated(weight) and scope else weight.removesuffix(".weight")
    aliases = {stored, weight, name, label(matmul.node)}
    if is_built := name.endswith(_BUILT):
        aliases.add(name := name.removesuffix(_BUILT))
        name = name.replace(".attn.", ".self_attn.")
    aliases |= {name, f"{name}.weight"} if is_built or name == scope else set()
    if is_built and name.endswith(_PACKED) and (widths := _packed_widths(matmul)):
        parts = [f"{name.removesuffix(_PACKED)}{letter}_proj" for letter in "qkv"]
        spans = zip(parts, pairwise(accumulate(widths, initial=0)), strict=True)
        return [LinearLayer(part, part, frozenset({*aliases, part, f"{part}.weight"}), span) for part, span in spans]
    # A tied output layer may go by the name of the embedding.
    is_borrowed = evidence.is_generated(name) or (evidence.is_looked_up(matmul.weight) and "head" not in name)
    return [LinearLayer(name, scope if is_borrowed else name, frozenset(aliases))]


def _packed_widths(matmul: WeightMatMul) -> list[int] | None:
    """The widths of the queries, the keys and the values, by the node that takes them apart."""
    readers: list[ir.Node] = list(matmul.node.successors())
    readers += [following for node in readers if node.op_type == "Add" for following in node.successors()]
    for node in readers:
        if node.op_type == "GroupQueryAttention":
            heads = [node.attributes.get_int(name, 1) for name in ("num_heads", "kv_num_heads", "kv_num_heads")]
            return [count * matmul.sizes[1] // sum(heads) for count in heads]
        widths = constant_of(node.inputs[-1]) if node.op_type == "Split" else None
        if widths is not None and widths.shape == (3,):
            return [int(width) for width in widths]
    return None
