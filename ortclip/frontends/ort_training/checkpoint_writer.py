"""Writes a checkpoint that onnxruntime-training 1.19.2 loads. The reader beside it shows what each slot holds."""

from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from typing import Any, BinaryIO

import flatbuffers
import numpy as np
import onnx_ir as ir

from ortclip.files import Array, staged
from ortclip.frontends.ort_training.checkpoint import IDENTIFIER, Checkpoint, Progress

_VERSION = 2
# A flatbuffer ends at 2 GiB. Above this, the tensors go to a second file, as that runtime's do.
MOST_BYTES = 1800 * 2**20
_PROPERTIES = ((int, "Int64"), (float, "Float32"), (str, "UOffsetTRelative"))


def write_checkpoint(checkpoint: Checkpoint, *, nominal: bool = False) -> None:
    arrays = {n: np.zeros((), x.dtype) if nominal else x for n, x in checkpoint.parameters.items()}
    moments = checkpoint.progress.moments.values() if checkpoint.progress else ()
    is_large = sum(x.nbytes for named in (arrays, *moments) for x in named.values()) > MOST_BYTES
    with staged(checkpoint.path) as stand_in:
        with stand_in.with_name(f"{stand_in.name}.data").open("wb") if is_large else nullcontext() as external:
            writer = FlatWriter(external)
            frozen = {name: x for name, x in arrays.items() if name in checkpoint.frozen}
            trainable = {name: x for name, x in arrays.items() if name not in frozen}
            flags = ("Bool", nominal), ("Bool", is_large)
            module = writer.table(writer.tensors(trainable), writer.tensors(frozen), *flags)
            groups = writer.vector([writer.group(checkpoint.progress)] if checkpoint.progress else [])
            root = writer.table(("Int32", _VERSION), module, groups, writer.properties(checkpoint.properties))
        writer.builder.Finish(root, IDENTIFIER)
        stand_in.write_bytes(writer.builder.Output())


class FlatWriter:
    """Writes FlatBuffers tables. Its methods return offsets."""

    def __init__(self, external: BinaryIO | None = None) -> None:
        self.builder, self._external = flatbuffers.Builder(), external

    def table(self, *fields: int | tuple[str, Any] | None) -> int:
        """By slot: an offset, a number with its type, or nothing."""
        self.builder.StartObject(len(fields))
        for slot, field in enumerate(fields):
            if field is not None:
                kind, value = field if isinstance(field, tuple) else ("UOffsetTRelative", field)
                getattr(self.builder, f"Prepend{kind}Slot")(slot, value, None)
        return int(self.builder.EndObject())

    def vector(self, tables: Iterable[int]) -> int:
        offsets = list(tables)
        self.builder.StartVector(4, len(offsets), 4)
        for offset in reversed(offsets):
            self.builder.PrependUOffsetTRelative(offset)
        return int(self.builder.EndVector())

    def text(self, text: str) -> int:
        return int(self.builder.CreateString(text))

    def tensors(self, arrays: Mapping[str, Array]) -> int:
        return self.vector(self._tensor(name, arrays[name]) for name in sorted(arrays))

    def group(self, progress: Progress) -> int:
        moments = progress.moments
        states = self.vector(self.table(self.text(name), self.tensors(moments[name])) for name in sorted(moments))
        return self.table(self.text("group0"), ("Int64", progress.updates), ("Float32", progress.lr), states)

    def properties(self, properties: Mapping[str, int | float | str]) -> int:
        def entries(kind: type, stored: str) -> int:
            found = sorted((name, x) for name, x in properties.items() if isinstance(x, kind))
            return self.vector(
                self.table(self.text(n), (stored, self.text(x) if isinstance(x, str) else x)) for n, x in found
            )

        return self.table(*(entries(*kind) for kind in _PROPERTIES))

    def _tensor(self, name: str, array: Array) -> int:
        data, offset = None, None
        if self._external is None:
            data = self.builder.CreateByteVector(array.tobytes())
        else:
            offset = ("Int64", self._external.tell())
            self._external.write(array.tobytes())
        dims = self.builder.CreateNumpyVector(np.array(array.shape, "<i8"))
        kind = ("Int32", int(ir.DataType.from_numpy(array.dtype)))
        return self.table(self.text(name), self.text(""), dims, kind, data, None, offset)
