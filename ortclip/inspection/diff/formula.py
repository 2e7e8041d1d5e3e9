"""Writes nodes as formulas. Nothing here knows what a stage should compute: all is read from the nodes."""

import difflib
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import onnx_ir as ir

from ortclip.errors import Error, suggestion
from ortclip.format.signature import NEXT, PREFIX
from ortclip.graph.dataflow import ancestors
from ortclip.graph.tensor import DOUBLE, FLOAT
from ortclip.inspection.diff.changes import function_name
from ortclip.inspection.diff.vertices import attribute_value
from ortclip.inspection.parameter_rows import views_of
from ortclip.inspection.step_stages import STAGES, layer_of, stage_of
from ortclip.inspection.subject import Subject
from ortclip.inspection.tensors import Data, type_name
from ortclip.inspection.wording import counted, operator_of
from ortclip.iterables import grouped

# Each with its precedence.
_INFIX = {"Or": ("or", 1), "And": ("and", 2), "Add": ("+", 5), "Sub": ("-", 5), "Mul": ("*", 6), "Div": ("/", 6)}
_INFIX |= {"Less": ("<", 4), "LessOrEqual": ("<=", 4), "Greater": (">", 4), "GreaterOrEqual": (">=", 4)}
_INFIX |= {"Equal": ("==", 4), "MatMul": ("@", 6), "Pow": ("**", 8)}
_PREFIXES = {"Not": ("not ", 3), "Neg": ("-", 7)}
_ATOM = 9
_LONGEST_INLINE = 72
_MOST_ARGUMENTS = 20
_UPDATE_STAGES = ("optimizer", "schedule", "clip", "unscale", "accumulate")

_Printed = tuple[str, int]


def formulas(nodes: Sequence[ir.Node], *, brief: bool = False) -> list[str]:
    """One assignment for each value that has a name of its own, several readers, or a reader elsewhere.

    `brief` drops the folders from names, and numbers the values whose name says nothing.
    """
    inside = set(nodes)
    terms: dict[ir.Value, _Printed] = {}
    numbers, taken = itertools.count(1), set[str]()

    def term(value: ir.Value | None) -> _Printed:
        if value is not None and value not in terms:
            terms[value] = _leaf(value)
        return ("_", _ATOM) if value is None else terms[value]

    def name(value: ir.Value) -> str:
        text = (value.name or "_").removeprefix(PREFIX)
        if brief and not value.is_graph_output():
            text = _role(value) or (f"t{next(numbers)}" if _is_generated(value) else text.rpartition("/")[2])
            stem = re.sub(r"_\d+$", "", text)  # a second group's `lr_1` is the `lr` of its update
            taken.add(text := text if stem in taken else stem)
        terms[value] = text, _ATOM
        return text

    lines = []
    for node in [node for node in nodes if node.op_type != "Constant"] or nodes:
        value, operands = node.outputs[0], list(map(term, node.inputs))
        text, precedence = _leaf(value) if node.op_type == "Constant" else _expression(node, operands)
        readers = [use.node for use in value.uses()]
        private = len(node.outputs) == 1 and not value.is_graph_output() and bool(readers) and set(readers) <= inside
        is_copy = operands == [(text, _ATOM)] and "(" not in text
        short = is_copy or (len(readers) == 1 and len(text) <= _LONGEST_INLINE)
        if private and short and _is_generated(value) and not (brief and _role(value)):
            terms[value] = text, precedence
        elif (names := ", ".join(map(name, node.outputs))) != text:
            lines.append(f"{names} = {text}")
    return lines


def _is_generated(value: ir.Value) -> bool:
    node = value.producer()
    return node is not None and bool(re.fullmatch(rf"(.*/)?{re.escape(node.op_type)}([_.:]\d+)?", value.name or ""))


def _role(value: ir.Value) -> str | None:
    """`new_m` for the value that is selected into `m.next`."""
    for use in value.uses():
        written = use.node.outputs[0].name or ""
        if use.node.op_type == "Where" and use.idx == 1 and written.endswith(NEXT):
            return f"new_{written.removesuffix(NEXT).rpartition('/')[2]}"
    return None


def _leaf(value: ir.Value) -> _Printed:
    node = value.producer()
    constant = node is not None and node.op_type == "Constant" and not any(a.is_ref() for a in node.attributes.values())
    data = ir.convenience.get_const_tensor(value) if constant else None
    text = (value.name or "").removeprefix(PREFIX) if data is None else _literal(Data(data))
    return text, _PREFIXES["Neg"][1] if text.startswith("-") else _ATOM


def _literal(data: Data) -> str:
    return str(data.shown()).replace("'", "")


def _expression(node: ir.Node, terms: Sequence[_Printed]) -> _Printed:
    operator = operator_of(node)

    def wrapped(term: _Printed, least: int) -> str:
        return term[0] if term[1] >= least else f"({term[0]})"

    if operator in _INFIX and len(terms) == 2:
        sign, level = _INFIX[operator]
        left = wrapped(terms[0], level + (sign == "**" or level == 4))
        return f"{left} {sign} {wrapped(terms[1], level + 1)}", level
    if operator in _PREFIXES:
        sign, level = _PREFIXES[operator]
        return sign + wrapped(terms[0], level + 1), level
    if operator == "Identity":
        return terms[0]
    if operator == "Cast" and (source := node.inputs[0]) is not None:
        target = attribute_value(node.attributes["to"])
        wide = source.dtype in (FLOAT, DOUBLE) and target in map(type_name, (FLOAT, DOUBLE))
        return terms[0] if wide else (f"{target}({terms[0][0]})", _ATOM)
    arguments = [text for text, _ in terms]
    if len(arguments) > _MOST_ARGUMENTS:
        arguments = [*arguments[:2], f"... {len(arguments) - 3} more", arguments[-1]]
    for key, attribute in node.attributes.items():
        value = attribute_value(attribute)
        arguments.append(f"{key}={_literal(value) if isinstance(value, Data) else value}")
    title = node.op_type if node.domain else re.sub(r"(?<=[a-z])(?=[A-Z])", "_", node.op_type).lower()
    return f"{title}({', '.join(arguments)})", _ATOM


def definitions(model: ir.Model, nodes: Iterable[ir.Node]) -> Iterator[str]:
    """The bodies of the functions that `nodes` call, and of those that these call."""
    called = list(dict.fromkeys(node.op_identifier() for node in nodes))
    for key in called:
        if (function := model.functions.get(key)) is not None:
            called += [inner for inner in dict.fromkeys(n.op_identifier() for n in function) if inner not in called]
            yield ""
            yield f"{function_name(function)}({', '.join(value.name or '' for value in function.inputs)}):"
            yield from (f"  {line}" for line in formulas(list(function), brief=True))


def stage_named(text: str) -> str:
    name = text.replace("-", "_").replace(" ", "_").lower()
    return "cast" if name == "casts" else name


def stage_formulas(step: Subject, stage: str) -> list[str]:
    nodes = [node for node in step.model.graph.all_nodes() if stage_of(node) == stage]
    if not nodes:
        return ["This step has no nodes in this stage."]
    bodies = list(definitions(step.model, nodes))
    if stage != "optimizer" or not bodies:
        return [*formulas(nodes), *bodies]
    # Each parameter makes the same call, which --param spells out.
    calls = Counter(node.op_type for node in nodes if node.op_identifier() in step.model.functions)
    scalars = formulas([node for node in nodes if node.op_type not in calls])
    return [*bodies[1:], "", *scalars, "", *(f"{name} updates {counted(n, 'parameter')}." for name, n in calls.items())]


def parameter_formulas(step: Subject, names: Iterable[str]) -> Iterator[list[str]]:
    """The way of each parameter: its readers, its gradient, the scalars of its update, and the update."""
    signature, order = step.step, {node: index for index, node in enumerate(step.model.graph)}
    values = ir.convenience.create_value_mapping(step.model.graph, include_subgraphs=False)
    forward = grouped((node for node in order if stage_of(node) in ("cast", "forward")), layer_of)

    def way(name: str) -> list[str]:
        if name in signature.frozen:
            return [f"{name} is frozen: {signature.frozen[name]}."]
        if name not in signature.parameters or name + NEXT not in values:
            return []
        readers = (node for view in views_of(values[name]) for node in view.consumers())
        layers = {layer_of(node) for node in readers if stage_of(node) in ("cast", "forward")}
        gradient = [values[key] for key in [signature.cut.gradients.get(name)] if key in values]
        parts = {
            "forward": {node for layer in layers for node in forward[layer]},
            "gradient": ancestors(gradient, lambda n: stage_of(n) != "backward" or layer_of(n) not in {*layers, name}),
            "update": ancestors([values[name + NEXT]], lambda n: stage_of(n) not in _UPDATE_STAGES),
        }
        lines, nodes = [], sorted(order.keys() & set().union(*parts.values()), key=order.__getitem__)
        for title, chosen in parts.items():
            written = formulas([node for node in nodes if node in chosen], brief=title == "update")
            lines += [f"{title}:", *(f"  {line}" for line in written), ""]
        return [*lines[:-1], *definitions(step.model, nodes)]

    return map(way, names)


def merged(sides: Sequence[list[str]]) -> list[str]:
    """The formulas of one step, or those of two with each line marked as in a unified diff."""
    old, new = sides[0], sides[-1]
    marked = list(difflib.unified_diff(old, new, n=len(old) + len(new), lineterm=""))[3:] if old != new else []
    return [f"{line[0]} {line[1:]}".rstrip() for line in marked] or new


def part_lines(steps: Sequence[Subject], stage: str | None, parameter: str | None) -> list[str]:
    """What --stage and --param show."""
    if not steps:
        raise Error("--stage and --param open a part of a training step, but neither file is one.")
    present = {stage_of(node) for step in steps for node in step.model.graph.all_nodes()}
    if stage is not None and stage_named(stage) not in present | STAGES.keys():
        raise Error(f"{steps[-1].title}: has no stage {stage!r}. {suggestion(stage, sorted(present))}")
    known = [name for step in steps for name in (*step.step.parameters, *step.step.frozen)]
    if parameter is not None and parameter not in known:
        raise Error(f"{steps[-1].title}: has no parameter {parameter!r}. {suggestion(parameter, known)}")
    lines = [] if stage is None else merged([stage_formulas(step, stage_named(stage)) for step in steps])
    return lines if parameter is None else lines + merged([next(parameter_formulas(s, [parameter])) for s in steps])
