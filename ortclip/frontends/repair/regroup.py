"""Gives each parameter one initializer, once it is known which parameter each node means to read."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ortclip.files import Array
from ortclip.frontends.parameters import VERDICT
from ortclip.frontends.repair import evidence, report
from ortclip.frontends.repair.report import Notes
from ortclip.graph.dataflow import is_interface
from ortclip.graph.editor import Editor, Use, redirect
from ortclip.iterables import grouped

# The folded operators that can be undone.
_INVERSES: dict[str, Callable[[Array], Array]] = {"Transpose": np.transpose, "Exp": np.log}


@dataclass(frozen=True)
class Provenance:
    """What one input of one node was before the export."""

    name: str
    # The operator that the exporter applied to it, and folded.
    folded: str | None = None
    # Why it does not train; None for a parameter; "" if that is not known.
    verdict: str | None = ""


@dataclass
class _Piece:
    """The uses of one initializer that agree on what it is."""

    value: ir.Value
    claim: Provenance
    uses: list[Use]

    def original(self) -> ir.TensorProtocol:
        data, shape = self.value.const_value, evidence.dims(self.value)
        assert data is not None
        if self.claim.folded is None:
            return data
        return _derived(data, shape[::-1] if self.claim.folded == "Transpose" else shape, _INVERSES[self.claim.folded])


def _derived(data: ir.TensorProtocol, shape: Sequence[int], function: Callable[[Array], Array]) -> ir.TensorProtocol:
    """A tensor that is computed when it is read, so that a large model is never in memory twice."""

    def compute() -> ir.TensorProtocol:
        result = np.array(function(data.numpy()), data.dtype.numpy(), order="C")
        if isinstance(data, ir.ExternalTensor):
            with contextlib.suppress(BufferError):  # someone else still reads the mapped file
                data.release()
        return ir.Tensor(result, data.dtype)

    return ir.LazyTensor(compute, data.dtype, ir.Shape(shape))


def regroup(editor: Editor, notes: Notes, claims: Mapping[Use, Provenance], separated: str = report.SEPARATED) -> None:
    """Splits initializers whose uses claim different names, and joins those whose uses claim the same.

    A use without a claim keeps its initializer. `separated` is the note for the splits.
    """
    by_value = {value: _pieces(value, claims) for value in evidence.float_initializers(editor.model).values()}
    merged = {value for value, pieces in by_value.items() if len({piece.claim.name for piece in pieces}) > 1}
    by_name = grouped((piece for pieces in by_value.values() for piece in pieces), lambda piece: piece.claim.name)
    for name, pieces in by_name.items():
        # The piece that is the parameter already comes first, and the others are tied to it.
        pieces.sort(key=lambda piece: (piece.claim.folded is not None, piece.value.name != name))
        kept: list[ir.Value] = []
        for piece in pieces:
            if any(_tie(editor, notes, piece, parameter) for parameter in kept):
                continue
            kept.append(_own_initializer(editor, piece))
            if piece.claim.verdict or (kept[-1] is piece.value and len(kept) == 1):
                continue
            kind = report.UNTIED if len(kept) > 1 else separated if piece.value in merged else report.RENAMED
            notes.add(kind, name if len(kept) > 1 else kept[-1].name)
    for value in {piece.value: None for pieces in by_name.values() for piece in pieces}:
        editor.drop_initializer(value)


def _pieces(value: ir.Value, claims: Mapping[Use, Provenance]) -> list[_Piece]:
    own = Provenance(value.name or "")
    by_claim = grouped(list[Use](value.uses()), lambda use: claims.get(use, own))
    return [_Piece(value, claim, uses) for claim, uses in by_claim.items()]


def _own_initializer(editor: Editor, piece: _Piece) -> ir.Value:
    value, claim = piece.value, piece.claim
    is_whole = len(piece.uses) == len(value.uses())
    if (claim.name == value.name and claim.folded is None) or (is_interface(value) and is_whole):
        parameter = value
    else:
        parameter = editor.initializer(claim.name, piece.original())
        if is_whole and claim.folded is None:
            parameter.metadata_props.update(value.metadata_props)
            parameter.meta.update(value.meta)
        redirect(piece.uses, _refolded(editor, parameter, claim))
    if claim.verdict != "":
        parameter.meta[VERDICT] = claim.verdict
    return parameter


def _refolded(editor: Editor, parameter: ir.Value, claim: Provenance) -> ir.Value:
    if claim.folded == "Transpose":
        return editor.view("Transpose", parameter, perm=[1, 0])
    return parameter if claim.folded is None else editor.view(claim.folded, parameter)


def _tie(editor: Editor, notes: Notes, piece: _Piece, parameter: ir.Value) -> bool:
    """Makes the piece's uses read `parameter`, if its elements show how."""
    if parameter is piece.value and piece.claim.folded is None:
        return True
    if piece.value.dtype != parameter.dtype:
        return False
    wanted, held = piece.original().numpy(), evidence.elements(parameter)
    if np.array_equal(wanted, held):
        source = parameter
    elif held.ndim == 2 and np.array_equal(wanted, held.T):
        source = editor.view("Transpose", parameter, perm=[1, 0])
    elif evidence.is_uniform(parameter):
        return False  # equal halves of one tensor would pass for the same half
    elif np.array_equal(wanted.ravel(), held.ravel()):
        shape = editor.initializer(f"{parameter.name}/shape", np.array(wanted.shape, np.int64))
        source = editor.view("Reshape", parameter, shape)
    elif (rows := _rows_in(held, wanted)) is not None:
        source = editor.view("Gather", parameter, editor.initializer(f"{parameter.name}/rows", rows))
    else:
        return False
    redirect(piece.uses, _refolded(editor, source, piece.claim))
    if not piece.claim.verdict:
        notes.add(report.TIED, parameter.name)
    return True


def _rows_in(table: Array, wanted: Array) -> Array | None:
    """The indices with which Gather takes `wanted` from `table`."""
    if table.ndim != 2 or wanted.shape[-1:] != table.shape[-1:]:
        return None
    positions = {row.tobytes(): index for index, row in enumerate(table)}
    found = [positions.get(row.tobytes()) for row in wanted.reshape(-1, table.shape[1])]
    return None if None in found else np.array(found, np.int64).reshape(wanted.shape[:-1])
