"""Puts a model's last layer into the units of its labels.

Adam moves a weight by about the learning rate in each update, so it would never get from 1 to a price of 300,000.
"""

from itertools import islice

import numpy as np
import onnx_ir as ir

from ortclip.data.epochs import Batching, Prepared
from ortclip.data.examples import Examples
from ortclip.files import Array
from ortclip.finetune.matmul import as_matmul
from ortclip.fit.recipe import Pace, is_untouched, takes_adams_steps
from ortclip.fit.run_options import RunOptions
from ortclip.frontends.parameters import choose_trainable
from ortclip.frontends.source import Source
from ortclip.graph.modes import switch_to_inference
from ortclip.graph.traits import RESHAPES, behind
from ortclip.runtime.batch import Input, checked_batch, describe_inputs
from ortclip.runtime.providers import candidates
from ortclip.runtime.ranks import Ranks
from ortclip.runtime.session import Session
from ortclip.transforms.settings import Settings

_BATCHES = 8
# A model that leaves less of the labels' variance unexplained knows their units already.
_MOST_UNEXPLAINED = 0.9


def calibrate(source: Source, settings: Settings, examples: Examples, plan: RunOptions) -> Pace | None:
    """Rescales the layer in `source`. At the pace that this returns, it learns as it would on standardised labels."""
    loss, trainable = settings.loss[0], choose_trainable(source, settings.train, settings.freeze)[0]
    output = next((x for x in source.model.graph.outputs if loss.output in (None, x.name)), None)
    layer = _last_layer(output)
    names = [value.name or "" for value in layer]
    fits = bool(layer) and set(names) <= set(trainable) and is_untouched(names, settings)
    if not (fits and takes_adams_steps(settings)) or settings.precision == "fp16" or output is None:
        return None
    predicted, labels = _sample(source.model, output.name or "", loss.labels, examples, plan)
    if predicted.shape != labels.shape or not np.isfinite(predicted).all():
        return None  # the step will say what is wrong
    if not 0 < _MOST_UNEXPLAINED * labels.var() < np.mean((predicted - labels) ** 2):
        return None
    pace = float(f"{labels.std() / max(predicted.std(), 1):.0e}")
    gain = min(labels.std() / (predicted.std() or 1), max(pace, 1))
    for value, shift in zip(layer, (0, labels.mean() - gain * predicted.mean()), strict=True):
        assert value.const_value is not None
        old = value.const_value.numpy()
        value.const_value = ir.tensor((gain * old + shift).astype(old.dtype), name=value.name)
    source.notes.append(
        f"Recipe: the model predicts the labels no better than their mean, so {names[0]!r} and {names[1]!r} start in "
        f"their units (mean {labels.mean():.3g}, spread {labels.std():.2g}), and learn at {pace:g} times their rate."
    )
    return Pace(names, pace)


def _last_layer(output: ir.Value | None) -> tuple[ir.Value, ...]:
    """Its weight and its bias, if the model ends in a linear layer that has both to itself."""
    if output is None or (node := behind(output, RESHAPES).producer()) is None:
        return ()
    pairs: list[tuple[ir.Node | None, ir.Value | None]]
    if node.op_type == "Gemm" and len(node.inputs) == 3 and node.attributes.get_float("beta", 1) == 1:
        pairs = [(node, node.inputs[2])]
    else:
        sides = (node.inputs, node.inputs[::-1]) if node.op_type == "Add" else ()
        pairs = [(x.producer(), bias) for x, bias in sides if x is not None]
    for maker, bias in pairs:
        product = maker and as_matmul(maker)
        if not product or product.is_quantized or bias is None or not bias.is_initializer():
            continue
        if (maker is node or len(product.node.inputs) == 2) and len(product.weight.uses()) == len(bias.uses()) == 1:
            return product.weight, bias
    return ()


def _sample(model: ir.Model, output: str, labels: str, examples: Examples, plan: RunOptions) -> tuple[Array, Array]:
    """What the model predicts for some rows, and their labels."""
    switch_to_inference(model := model.clone())
    inputs = describe_inputs((value for value in model.graph.inputs if not value.is_initializer()), {})
    wanted = {**inputs, labels: Input(labels, np.dtype(np.float32), None, holds_labels=False, classes=None)}
    rows = Prepared(examples, Batching(wanted, plan.arrays, Ranks(), None, plan.seed, shuffle=True))
    session = Session(model, candidates("cpu", 0, None)[0], threads=None, fused=False)
    batches = [checked_batch(batch, wanted) for batch in islice(filter(None, rows.epoch(1)), _BATCHES)]
    predicted = np.concatenate([session.run(batch, [output])[0].ravel() for batch in batches], dtype=np.float64)
    return predicted, np.concatenate([batch[labels].ravel() for batch in batches], dtype=np.float64)
