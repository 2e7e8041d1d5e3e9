"""Writes the tables at the end of docs/operators.md from the registry of rules: python tools/operator_table.py"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

import onnx

from ortclip.autodiff.registry import GRADIENTS, LOWERINGS, REFUSALS, ZERO_GRADIENT

PAGE = Path(__file__).parents[1] / "docs" / "operators.md"
MARKER = "<!-- tools/operator_table.py writes the rest of this page. -->\n"
# The page is about this opset, so that a newer onnx package does not change it.
OPSET = 29


def _has_floats(schema: onnx.defs.OpSchema, formals: Sequence[onnx.defs.OpSchema.FormalParameter]) -> bool:
    allowed = {constraint.type_param_str: constraint.allowed_type_strs for constraint in schema.type_constraints}
    return any("tensor(float)" in allowed.get(formal.type_str, [formal.type_str]) for formal in formals)


def reason_without_rule(name: str) -> str:
    schema = onnx.defs.get_schema(name, OPSET)
    if schema.deprecated:
        return "it is withdrawn, and is converted to its successor when the model is read"
    if not _has_floats(schema, schema.outputs):
        return "it has no float result"
    if not _has_floats(schema, schema.inputs):
        return "it has no float input"
    if name in ZERO_GRADIENT:
        return "its result is piecewise constant in its input, so the gradient is zero"
    raise LookupError(f"{name} has neither a rule nor a reason")


def _table(heading: str, rows: dict[str, list[str]]) -> str:
    def cell(names: Iterable[str]) -> str:
        return ", ".join(f"`{name}`" for name in sorted(names))

    lines = (f"| {key[0].upper()}{key[1:]} | {cell(names)} |\n" for key, names in sorted(rows.items()))
    return f"| {heading} | Operators |\n| --- | --- |\n{''.join(lines)}"


def tables() -> str:
    standard = {s.name for s in onnx.defs.get_all_schemas_with_history() if not s.domain and s.since_version <= OPSET}
    supported: dict[str, list[str]] = defaultdict(list)
    refused: dict[str, list[str]] = defaultdict(list)
    needless: dict[str, list[str]] = defaultdict(list)
    for name in {*GRADIENTS, *LOWERINGS}:
        if name.startswith("ortclip.torch::"):  # only in ORTModule's own exports
            continue
        how = "a gradient rule" if name in GRADIENTS else "lowered to operators that have one"
        domain, _, op_type = name.rpartition("::")
        place = (
            "standard" if name in standard else f"`{domain}`" if domain else "the runtime's own, in the default domain"
        )
        supported[f"{place}: {how}"].append(op_type)
    for name in standard - {*GRADIENTS, *LOWERINGS}:
        (refused[REFUSALS[name]] if name in REFUSALS else needless[reason_without_rule(name)]).append(name)
    for name in REFUSALS.keys() - standard:
        refused[REFUSALS[name]].append(name)
    return (
        f"\n## Operators with a gradient\n\nThis covers the standard up to opset {OPSET}.\n\n{_table('How', supported)}"
        f"\n## Operators that are refused\n\nThey run, but no gradient passes them.\n\n{_table('Why', refused)}"
        f"\n## Operators that need no rule\n\n{_table('Why', needless)}"
    )


def page() -> str:
    return PAGE.read_text(encoding="utf-8").partition(MARKER)[0] + MARKER + tables()


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
