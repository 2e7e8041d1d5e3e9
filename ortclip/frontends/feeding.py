"""What a host must know of an input of a step, beyond its type and shape. The input's own metadata records it."""

from typing import Any, Literal

import msgspec
import onnx_ir as ir

from ortclip.errors import Error, first_line

_KEY = "ortclip.feeding"


class Feeding(msgspec.Struct, frozen=True, omit_defaults=True):
    # False for an input that the whole batch shares, such as a sampling rate.
    has_rows: bool = True
    # Where its rows lie, if neither first nor named like a batch.
    row_axis: int | None = None
    # What stands for it in a batch that lacks it, made from the inputs `tokens` and `mask`.
    default: Literal["ones", "positions", "tokens"] | None = None
    tokens: str | None = None
    mask: str | None = None
    # A value that only more of the same may follow in a row.
    padding: int | None = None
    # A class that no label may be.
    blank: int | None = None
    # If set, each row holds at least this many examples, along a second axis that the model itself lacks.
    members: int | None = None


def feeding_of(value: ir.Value) -> Feeding:
    try:
        return msgspec.json.decode(value.metadata_props.get(_KEY, "{}"), type=Feeding)
    except msgspec.DecodeError as error:
        raise Error(f"The step's input {value.name!r} is damaged ({first_line(error)}).") from error


def note_feeding(value: ir.Value, **facts: Any) -> None:
    value.metadata_props[_KEY] = msgspec.json.encode(msgspec.structs.replace(feeding_of(value), **facts)).decode()
