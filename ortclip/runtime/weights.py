"""Hands large constants to the runtime beside the model's bytes, which it would keep as one more copy of them."""

from collections.abc import Collection, Container
from typing import Any

import numpy as np
import onnx_ir as ir

from ortclip.graph.io import is_plain_weight
from ortclip.runtime.providers import onnxruntime


def lend_weights(model: ir.Model, options: Any, in_place: Container[ir.Value]) -> dict[str, Any]:
    """Adds them to the session's options, and returns them by name. The runtime copies those not `in_place`."""
    lent = {}
    for name, value in model.graph.initializers.items():
        if (data := value.const_value) is not None and is_plain_weight(data):
            lent[name] = onnxruntime().OrtValue.ortvalue_from_numpy(np.require(data.numpy(), requirements=["C", "A"]))
            options.add_external_initializers([name], [lent[name]])
            if value in in_place:
                options.add_initializer(name, lent[name])
    return lent


def without_data(model: ir.Model, names: Collection[str]) -> ir.Model:
    """These initializers are declared as external, as the runtime wants for those that it is lent."""
    skeleton = model.clone() if names else model
    for name in names:
        value = skeleton.graph.initializers[name]
        data = value.const_value
        assert data is not None
        value.const_value = ir.ExternalTensor(
            "lent", None, None, data.dtype, shape=ir.Shape(data.shape.numpy()), name=name
        )
    return skeleton
