"""Repairs by the dynamo exporter's records: each node still names the PyTorch tensors that it read."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from ortclip.frontends.parameters import VERDICT
from ortclip.frontends.repair import evidence, folds, report
from ortclip.frontends.repair.metadata import BIASED, FxCall, Inventory, argument_of, folded_from, read_call, stem
from ortclip.frontends.repair.regroup import Provenance, regroup
from ortclip.frontends.repair.report import Notes
from ortclip.graph.editor import Editor, Use
from ortclip.graph.modes import normalizes_by_batch, switch_to_batch_statistics
from ortclip.graph.tensor import FLOAT_TYPES
from ortclip.graph.traits import RECURRENT, SHAPE_READERS
from ortclip.iterables import grouped

_RECURRENT_INPUTS = {1: "weight_ih", 2: "weight_hh", 3: "bias_[ih]h"}
_TRANSPOSITION = re.compile(r"%?(t|numpy_[tT]|permute|transpose)(_\d+)?")
# The optimizer deletes these where the other operand is 0 or 1.
_ARITHMETIC = {"add", "sub", "mul", "div"}
_FILLED = re.compile(r"%(new_)?(zeros|ones|full|scalar_tensor)(_like)?(_\d+)?")
_BIAS_NAME = re.compile(r"bias|beta|shift|offset")


class RecordedRepairs:
    def __init__(self, editor: Editor, notes: Notes) -> None:
        self.editor, self.notes, self.inventory = editor, notes, Inventory(editor.graph)
        self.calls = {node: call for node in editor.graph.all_nodes() if (call := read_call(node)) is not None}
        self._values = list(evidence.float_initializers(editor.model).values())
        self._held = {name for value in self._values for name in self.inventory.sources(value)}
        self._named = {self._tensor(argument) for call in self.calls.values() for argument in call.tensors}
        # By module, the tensors that nodes read only through something that was folded.
        unnamed = (name for name in self.inventory.position if name not in self._named)
        self._unnamed = grouped(unnamed, lambda name: name.rpartition(".")[0])
        self._first_names = self._find_first_names()
        self._batch_norms = {call.module for call in self.calls.values() if "batch_norm" in call.operator}
        self._guesses: dict[str, str] = {}
        self._turns: Counter[tuple[str, ...]] = Counter()
        self._layers: defaultdict[str, list[ir.Node]] = defaultdict(list)

    def repair(self) -> None:
        claims: dict[Use, Provenance] = {}
        for node, call in self.calls.items():
            for index, value in enumerate(node.inputs):
                if value is not None and self._covers(value) and node.op_type not in SHAPE_READERS:
                    claims[node, index] = self._claim(node, index, value, call)
        claims.update(self._claims_without_records())
        masked = {c.name for (n, i), c in claims.items() if (x := n.inputs[i]) and folds.is_masked(x, self.inventory)}
        self._report_losses(claims, masked)
        self._report_mutations()
        regroup(self.editor, self.notes, claims)
        for name in sorted(masked & self.editor.graph.initializers.keys()):
            folds.restore_mask(self.editor, self.notes, self.editor.graph.initializers[name])
        for node, call in self.calls.items():
            self._restore_bias(node, call)
            self._restore_batch_norm(node, call)

    def _claims_without_records(self) -> Iterator[tuple[Use, Provenance]]:
        """The optimizer writes Split anew, as for the packed weights of attention. Its readers still have records."""
        for node in self.editor.graph:
            value = node.inputs[0] if node.op_type == "Split" and node not in self.calls else None
            reader = next((other for other in node.successors() if other in self.calls), None)
            if value is not None and reader is not None and self._covers(value):
                name = self._behind(f"%{node.outputs[0].name}", reader, value, self.calls[reader])
                yield (node, 0), self._own(value) if name is None else self._named_claim(name, name)

    def _covers(self, value: ir.Value) -> bool:
        """Whether the records know this initializer. They know no weight that was put in after the export."""
        if evidence.initializer_behind(value) is not value or value.graph is not self.editor.graph:
            return False
        is_recorded = self.inventory.sources(value) or folded_from(value)
        return bool(is_recorded) or evidence.is_generated(value.name) or evidence.is_uniform(value)

    def _claim(self, node: ir.Node, index: int, value: ir.Value, call: FxCall) -> Provenance:
        if node.op_type in RECURRENT and (names := self._recurrent(node, index, call)):
            return self._named_claim(_joined(names), names[0])
        argument = argument_of(node, index, call) or self._likely_argument(node, value, call)
        if argument is None:
            return self._own(value)
        if not argument.startswith("%") or _FILLED.fullmatch(argument):
            return self._constant(value)
        is_matrix = len(evidence.dims(value)) == 2
        transposed = is_matrix and call.operator == "linear" and (node.op_type, index) == ("MatMul", 1)
        if (name := self._tensor(argument)) is None:
            name = self._behind(argument, node, value, call)
            transposed ^= is_matrix and _TRANSPOSITION.fullmatch(argument) is not None
        if name is None and self._stands_in(value, argument):
            self.notes.add(report.COMPUTED, value.name)
            return Provenance(f"{value.name}/{argument[1:]}", verdict=None)
        if name is None or [name] == self.inventory.sources(value):
            own = self._own(value)
            if own.folded or len(folded_from(value)) != 1 or own.verdict:  # nothing but a transposition was folded
                return own
            return Provenance(own.name, "Transpose" if transposed else None, own.verdict)
        return self._named_claim(name, name, "Transpose" if transposed else None)

    def _stands_in(self, value: ir.Value, argument: str) -> bool:
        """Whether a parameter is read in place of a function of it that happened to have the same elements."""
        is_computed = bool(folds.arithmetic_in([argument])) and not argument.startswith("%detach")
        return is_computed and value.name in self.inventory.parameters and evidence.is_uniform(value)

    def _tensor(self, argument: str) -> str | None:
        return self.inventory.by_argument.get(argument)

    def _named_claim(self, name: str, source: str, folded: str | None = None) -> Provenance:
        verdict = None if source in self.inventory.parameters else "a buffer"
        return Provenance(self._first_names.get(name, name), folded, verdict)

    def _own(self, value: ir.Value) -> Provenance:
        """The claim of a use that the initializer was made for."""
        sources = self.inventory.sources(value)
        if not sources or (sources[0] not in self.inventory.parameters and sources != [value.name]):
            known = self.inventory.why_constant(value) or ("a constant" if evidence.is_uniform(value) else "")
            return Provenance(value.name or "", verdict=known)
        is_exponential = re.fullmatch(r"exp(_\d+)?", value.name or "") and folded_from(value) == sources
        can_undo = is_exponential and bool(np.isfinite(data := evidence.elements(value)).all() and (data > 0).all())
        return self._named_claim(_joined(sources), sources[0], "Exp" if can_undo else None)

    def _constant(self, value: ir.Value) -> Provenance:
        is_merged = bool(self.inventory.sources(value))
        return Provenance(f"{value.name}/constant" if is_merged else value.name or "", verdict="a constant")

    def _likely_argument(self, node: ir.Node, value: ir.Value, call: FxCall) -> str | None:
        """The argument of an operator that the table lacks, by a guess. None if the initializer is what it says."""
        sources, named = self.inventory.sources(value), [x for x in call.tensors if self._tensor(x)]
        if len(value.uses()) == 1 or f"%{value.name}" in call.tensors or not sources or node.op_type in BIASED:
            return None
        if any(self._tensor(argument) in sources for argument in named):
            return None
        if not evidence.dims(value) or node.op_type in RECURRENT:
            return named[0] if len(named) == len(call.tensors) == 1 else "None"
        return named[0] if len(named) == 1 else f"%{call.name}/operand"

    def _behind(self, argument: str, node: ir.Node, value: ir.Value, call: FxCall) -> str | None:
        """The tensor whose folded view was merged into `value`: the next one that the node's module has to spare."""
        sources = self.inventory.sources(value)
        is_parameter = not self.inventory.parameters.isdisjoint(sources)
        if len(value.uses()) == 1 or not (is_parameter or (evidence.dims(value) and evidence.is_uniform(value))):
            return None
        spare = [name for name in self._unnamed[call.module] if name in sources or name not in self._held]
        adds = node.op_type in ("Add", "Sub") or (node.op_type == "Gemm" and len(evidence.dims(value)) == 1)
        spare = [name for name in spare if bool(_BIAS_NAME.search(name.rpartition(".")[2])) == adds] or spare
        if spare and argument not in self._guesses:
            self._guesses[argument] = spare[self._turns[tuple(spare)] % len(spare)]  # a module may run twice
            self._turns[tuple(spare)] += 1
        return None if argument == f"%{value.name}" else self._guesses.get(argument)

    def _recurrent(self, node: ir.Node, index: int, call: FxCall) -> list[str]:
        """One call of a recurrent module becomes a node for each layer, which joins its directions and biases."""
        if node not in (layers := self._layers[call.name]):
            layers.append(node)
        wanted = re.compile(rf"(.*\.)?{_RECURRENT_INPUTS.get(index)}_l{layers.index(node)}(_reverse)?")
        return [name for argument in call.tensors if (name := self._tensor(argument)) and wanted.fullmatch(name)]

    def _find_first_names(self) -> dict[str, str]:
        """The exporter calls a tied parameter by its last name, and `named_parameters` by its first."""
        position, first = self.inventory.position, dict[str, str]()
        for call in self.calls.values():
            for name in filter(None, map(self._tensor, call.tensors)):
                other = f"{call.module}.{name.rpartition('.')[2]}"
                if other in self.inventory.parameters and other not in self._named and other not in self._held:
                    self._named.add(other)
                    first[name] = min(other, first.get(name, name), key=position.__getitem__)
        return first

    def _report_losses(self, claims: dict[Use, Provenance], masked: set[str]) -> None:
        for (node, index), claim in claims.items():
            value = node.inputs[index]
            if value is None or claim.verdict is not None or claim.folded == "Exp" or claim.name in masked:
                continue
            is_folded = value.name not in self.inventory.position and bool(self.inventory.sources(value))
            is_norm = node in self.calls and "batch_norm" in self.calls[node].operator
            if not is_folded or evidence.is_sinusoid_table(value) or is_norm:
                continue
            if folds.folded_operators(value, self.inventory):
                self.notes.add(report.COMPUTED, claim.name)
            elif not claim.folded and claim.name != value.name:
                self.notes.add(report.REARRANGED, claim.name)
        found = self._held | self._named | {claim.name for claim in claims.values()}
        lacking = (name for name in self.inventory.position if name in self.inventory.parameters and name not in found)
        missing = [name for name in lacking if name.rpartition(".")[0] not in self._batch_norms]
        was_read = bool(missing) and self._has_lost_operands()
        # The weight of a layer that never runs is another name of a tied one, or of no use.
        running = {f"{call.module}.weight" for call in self.calls.values()}
        idle = {name for name in missing if name.endswith(".weight") and name not in running}
        for name in missing:
            self.notes.add(report.OPTIMIZED_AWAY if was_read and name not in idle else report.MISSING, name)

    def _has_lost_operands(self) -> bool:
        """Whether arithmetic has gone without a trace, or one Split serves layers that started as copies."""
        known = {call.name for call in self.calls.values()} | {name for x in self._values for name in folded_from(x)}
        known |= {value.name or "" for value in self._values}
        for node, call in self.calls.items():
            # Arithmetic on sizes goes too, but those come in lists.
            lost = (x for x in call.arguments if x.startswith("%") and x[1:] not in known)
            if node.outputs[0].dtype in FLOAT_TYPES and any(stem(x) in _ARITHMETIC for x in lost):
                return True
        splits = (node for node in self.editor.graph if node.op_type == "Split" and node not in self.calls)
        return any(
            len({self.calls[x].module for x in split.successors() if x in self.calls}) > 1
            for split in splits
            if evidence.initializer_behind(split.inputs[0]) is not None
        )

    def _report_mutations(self) -> None:
        """Only BatchNorm's statistics are state of the step."""
        changing = [name for name in self.inventory.mutated if name.rpartition(".")[0] not in self._batch_norms]
        for call in self.calls.values():
            if call.operator == "instance_norm" and call.argument(5) == "True":
                changing += filter(None, (self._tensor(call.argument(position)) for position in (3, 4)))
        for name in changing:
            self.notes.add(report.CHANGING_BUFFER, name)

    def _restore_bias(self, node: ir.Node, call: FxCall) -> None:
        if node.op_type not in BIASED or any(value is not None for value in node.inputs[2:]):
            return
        name = self._tensor(argument_of(node, 2, call) or "")
        if name in self.inventory.parameters:
            add_bias(self.editor, self.notes, node, self._first_names.get(name, name), shared=True)

    def _restore_batch_norm(self, node: ir.Node, call: FxCall) -> None:
        if "batch_norm" not in call.operator:
            return
        if node.op_type in BIASED:
            weight = evidence.initializer_behind(node.inputs[1])
            self.notes.add(report.FOLDED_NORM, weight.name if weight else node.name)
        was_training = node.op_type == "BatchNormalization" and call.argument(5) == "True"
        if was_training and not normalizes_by_batch(node):
            switched = switch_to_batch_statistics(node, self.editor.unused_name)
            self.notes.add(report.BATCH_MODE if switched else report.INFERENCE_MODE, call.module or node.name)


def add_bias(editor: Editor, notes: Notes, node: ir.Node, name: str, *, shared: bool) -> None:
    """Gives Gemm, Conv or ConvTranspose a bias of zeros. If `shared`, an initializer of that name is that bias."""
    weight = node.inputs[1]
    if weight is None or weight.dtype is None or weight.shape is None or len(weight.shape) < 2:
        weight = evidence.initializer_behind(weight)
        if weight is None or weight.dtype is None or len(evidence.dims(weight)) != 2 or node.op_type != "Gemm":
            return
        sizes = list(evidence.dims(weight))[::-1]  # a transposition that was just restored
    else:
        sizes = [size if isinstance(size, int) else 0 for size in weight.shape]
    size = {
        "Gemm": sizes[0 if node.attributes.get_int("transB") else 1],
        "Conv": sizes[0],
        "ConvTranspose": sizes[1] * (node.attributes.get_int("group") or 1),
    }[node.op_type]
    bias = editor.graph.initializers.get(name) if shared else None
    if not size or (bias is not None and evidence.elements(bias).any()):
        return
    if bias is None or evidence.dims(bias) != (size,):
        bias = editor.initializer(name, np.zeros(size, weight.dtype.numpy()))
        bias.meta[VERDICT] = None
    node.resize_inputs(3)
    node.replace_input_with(2, bias)
    notes.add(report.BIASES, bias.name)


def _joined(names: list[str]) -> str:
    """One name for a tensor that holds several, such as `lstm.bias_ih_l0+bias_hh_l0`."""
    module = names[0].rpartition(".")[0] + "."
    return "+".join([names[0], *(name.removeprefix(module) for name in names[1:])])
