"""Hands large constants to the runtime beside the model's bytes, which it would keep as one more copy of them."""

from collections.abc import Collection, Container
from typing import Any

import numpy as np
import onnx_ir as ir

from ortclip.graph.external import is_mapped
from ortclip.graph.io import is_plain_weight, to_proto
from ortclip.runtime.providers import onnxruntime


def lend_weights(model: ir.Model, options: Any, in_place: Container[ir.Value]) -> dict[str, Any]:
    """Adds them to the session's options, and returns them by name. The runtime copies those not `in_place`."""
    lent = {}
    for name, value in model.graph.initializers.items():
        # The runtime drops a weight that nothing reads, and then cannot find it to replace it.
        if (data := value.const_value) is not None and is_plain_weight(data) and value.uses():
            # Nothing checks a mapped file between steps, so the runtime must not read it in place.
            array = data.numpy().copy() if value in in_place and is_mapped(data) else data.numpy()
            lent[name] = onnxruntime().OrtValue.ortvalue_from_numpy(np.require(array, requirements=["C", "A"]))
            options.add_external_initializers([name], [lent[name]])
            if value in in_place:
                options.add_initializer(name, lent[name])
    return lent


def serialized_without(model: ir.Model, names: Collection[str]) -> bytes:
    """These initializers are declared as external, as the runtime wants for those that it is lent."""
    # They are put back afterwards. A clone of a large graph takes tens of megabytes, which the process then keeps.
    own = {(value := model.graph.initializers[name]): value.const_value for name in names}
    try:
        for value, data in own.items():
            assert data is not None
            shape = ir.Shape(data.shape.numpy())
            value.const_value = ir.ExternalTensor("lent", None, None, data.dtype, shape=shape, name=value.name or "")
        return bytes(to_proto(model).SerializeToString())
    finally:
        for value, data in own.items():
            value.const_value = data
