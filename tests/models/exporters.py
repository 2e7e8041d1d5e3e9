"""PyTorch's two exporters, with their defaults and with the settings that lose least."""

import contextlib
import io
import warnings

import onnx
import torch

EXPORTERS = {
    "dynamo": {"dynamo": True},
    "dynamo-unoptimized": {"dynamo": True, "optimize": False},
    "torchscript": {"dynamo": False},
    "torchscript-training": {
        "dynamo": False,
        "training": torch.onnx.TrainingMode.TRAINING,
        "do_constant_folding": False,
    },
}


def export(module, example, exporter, **options):
    """The module as the exporter writes it, with a dynamic batch size. `example` is a dict of tensors."""
    options = {"input_names": list(example), "output_names": ["logits"], **EXPORTERS[exporter], **options}
    arguments = tuple(example.values())
    with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()):
        warnings.simplefilter("ignore")
        if options["dynamo"]:
            options.setdefault("dynamic_shapes", tuple({0: "batch"} for _ in example))
            return torch.onnx.export(module, arguments, verbose=False, **options).model_proto
        options.setdefault("dynamic_axes", {name: {0: "batch"} for name in example})
        torch.onnx.export(module, arguments, buffer := io.BytesIO(), **options)
    return onnx.load_model_from_string(buffer.getvalue())
