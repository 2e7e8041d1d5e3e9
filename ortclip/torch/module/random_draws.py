"""Leaves the drawing of random numbers to PyTorch, without cutting the graph for it.

So torch.manual_seed, a resumed run and activation checkpointing all work as they do without ORTModule.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from ortclip.torch.module.sizes import Values, formula_of, memory_order
from ortclip.torch.operators.attention import attention_with_noise
from ortclip.torch.operators.expansion import OBSTACLE, is_random, named_arguments

aten = torch.ops.aten

# They read only the sizes and the type of their first argument.
_FILLING = {
    *(aten.bernoulli.p, aten.uniform.default, aten.normal_functional.default, aten.exponential.default),
    *(aten.rand_like.default, aten.randn_like.default, aten.randint_like.default, aten.randint_like.low_dtype),
    *(aten.cauchy.default, aten.log_normal.default, aten.geometric.default),
}


@dataclass(frozen=True)
class _Size:
    formula: Any


@dataclass(frozen=True)
class _Blank:
    """A tensor of which only the layout counts. A draw fills it in the order of its memory."""

    formulas: tuple[Any, ...]
    order: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def like(cls, x: torch.Tensor) -> "_Blank":
        return cls(tuple(map(formula_of, x.shape)), memory_order(x), x.dtype, x.device)


class Draw:
    """A node that needs only the sizes of the call, and so can run before the part of the graph that it stood in."""

    __name__ = "draw"

    def __init__(self, function: Callable[..., torch.Tensor], *args: Any, **kwargs: Any) -> None:
        self._function, self._arguments = function, (args, kwargs)

    def __call__(self, sizes: Values) -> torch.Tensor:
        def filled(x: Any) -> Any:
            if isinstance(x, _Blank):
                return torch.empty_permuted(list(map(sizes, x.formulas)), x.order, dtype=x.dtype, device=x.device)
            return sizes(x.formula) if isinstance(x, _Size) else x

        args, kwargs = fx.node.map_aggregate(self._arguments, filled)
        return self._function(*args, **kwargs)


def hoist_noise(graph: fx.Graph, sizes: fx.Node) -> None:
    """A draw that depends on data becomes an obstacle, and so runs in PyTorch where it stands."""
    for node in [node for node in graph.nodes if is_random(node)]:
        with graph.inserting_before(node):
            if has_free_unbacked_symbols(node.meta["val"]) or not _hoist(graph, node, sizes):
                node.meta[OBSTACLE] = "it draws random numbers that depend on data"


def _hoist(graph: fx.Graph, node: fx.Node, sizes: fx.Node) -> bool:
    def draw(like: torch.Tensor, function: Any, *args: Any, **kwargs: Any) -> fx.Node:
        drawn = graph.call_function(Draw(function, *args, **kwargs), (sizes,))
        drawn.meta["val"] = like
        return drawn

    if node.target is aten.scaled_dot_product_attention.default:
        given = named_arguments(node)
        query, key, result = given["query"].meta["val"], given["key"].meta["val"], node.meta["val"]
        with query.fake_mode:
            scores = query.new_empty((*result.shape[:-1], key.shape[-2]))
        node.args, node.kwargs = (), given | {"noise": draw(scores, _mask, _Blank.like(scores), given["dropout_p"])}
        node.target = attention_with_noise
        return True
    if node.target is aten.native_dropout.default:
        x, share = node.args[0], node.args[1]
        reads_mask = any(user.target is not operator.getitem or user.args[1] for user in node.users)
        if not isinstance(x, fx.Node) or reads_mask:
            return False
        mask = draw(x.meta["val"], _mask, _Blank.like(x.meta["val"]), share)
        new, replaced = graph.call_function(aten.mul.Tensor, (x, mask)), list(node.users)
        new.meta["val"] = node.meta["val"][0]
    else:
        blank: Sequence[Any] = node.args[:1] if node.target in _FILLING else ()
        others = [x for x in node.all_input_nodes if x not in blank]
        if not all(isinstance(x.meta.get("val"), torch.SymInt) for x in others):
            return False
        args, kwargs = fx.map_arg(
            (node.args, node.kwargs),
            lambda x: _Blank.like(x.meta["val"]) if x in blank else _Size(formula_of(x.meta["val"])),  # type: ignore[arg-type, return-value]
        )
        new, replaced = draw(node.meta["val"], node.target, *args, **kwargs), [node]
    for old in dict.fromkeys((*replaced, node)):
        old.replace_all_uses_with(new)
        graph.erase_node(old)
    return True


def _mask(blank: torch.Tensor, share: float) -> torch.Tensor:
    """As PyTorch's dropout draws it on the CPU."""
    return blank.zero_() if share == 1 else blank.bernoulli_(1 - share).div_(1 - share)
