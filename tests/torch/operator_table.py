"""Runs PyTorch's own table of operators, OpInfo, through ORTModule.

    python -m tests.torch.operator_table [--samples N] [--dynamic] [NAME ...]

All samples of an operator share one export. They are its parameters, so that other values need no other export.
"""

import argparse
import collections
import copy
import warnings
from dataclasses import dataclass, field
from unittest import mock

import torch
from torch import nn
from torch.testing._internal import common_methods_invocations as table
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from ortclip.torch import DebugOptions, LogLevel, ORTModule
from tests.torch.twins import node_names

OPERATORS = {
    entry.full_name: entry
    for entry in table.op_db
    if entry.supports_autograd and torch.float32 in entry.supported_dtypes("cpu")
}


def sprinkled(value):
    return lambda x: x.flatten().index_fill(0, torch.arange(x.numel())[1::3], value).reshape(x.shape)


# Most samples lie between -9 and 9.
VALUES = {
    "given": lambda x: x,
    "ties": lambda x: (x / 4).round(),
    "bounds": lambda x: (x * 2).round() / 2,
    "zeros": torch.zeros_like,
    "tiny": lambda x: x * 1e-8,
    "large": lambda x: x * 15,
    "huge": lambda x: x * 1e4,
    "nan": sprinkled(torch.nan),
    "-inf": sprinkled(-torch.inf),
}

# Values on which there is nothing to agree.
UNDEFINED = {
    # PyTorch leaves the order of ties open.
    **dict.fromkeys(("topk", "sort", "msort"), ("ties", "bounds", "zeros", "-inf")),
    # The result is all rounding.
    "nn.functional.tanhshrink": ("tiny",),
    **dict.fromkeys(("var_mean", "std_mean"), ("ties",)),
    # Whether an infinite weight meets the zeros between strides is each kernel's affair.
    **{f"nn.functional.conv_transpose{rank}d": ("-inf",) for rank in (1, 2, 3)},
    # PyTorch's own backward pass crashes.
    **dict.fromkeys(("grid_sampler_2d", "nn.functional.grid_sample"), ("nan", "-inf")),
    # LAPACK prints errors.
    **dict.fromkeys(("linalg.lstsq", "linalg.lstsq.grad_oriented"), ("nan", "-inf")),
}


class Samples(nn.Module):
    def __init__(self, function, samples):
        super().__init__()
        leaves, structure = tree_flatten([((sample.input, *sample.args), sample.kwargs) for sample in samples])
        places = [index for index, x in enumerate(leaves) if isinstance(x, torch.Tensor)]
        self.tensors = nn.ParameterList(
            nn.Parameter(leaves[i].detach().clone(), leaves[i].requires_grad) for i in places
        )
        self.function, self.places, self.structure = function, places, structure
        self.leaves = [None if isinstance(x, torch.Tensor) else x for x in leaves]

    def forward(self, *tensors):
        given = dict(zip(self.places, tensors or self.tensors, strict=True))
        calls = tree_unflatten([given.get(index, x) for index, x in enumerate(self.leaves)], self.structure)
        return [
            [y for y in tree_leaves(self.function(*args, **kwargs)) if torch.is_tensor(y)] for args, kwargs in calls
        ]


@dataclass
class Verdict:
    # What stayed in PyTorch.
    notes: list = field(default_factory=list)
    in_runtime: bool = False
    differences: list = field(default_factory=list)
    # The kinds of values that PyTorch was left to compute.
    unseen: list = field(default_factory=list)


def judge(name, most, dynamic=False, values=VALUES):
    entry = OPERATORS[name]
    torch.manual_seed(0)
    samples = list(entry.sample_inputs("cpu", torch.float32, requires_grad=True, set_seed=False))
    if len(samples) > most:
        samples = [samples[round(i * (len(samples) - 1) / (most - 1))] for i in range(most)]
    verdict = judge_samples(name, samples, dynamic, [kind for kind in values if kind not in UNDEFINED.get(name, ())])
    # Values that one sample leaves to PyTorch take all the others with them.
    if again := [kind for kind in verdict.unseen if kind not in ("nan", "-inf") and not verdict.notes]:
        for index, sample in enumerate(samples):
            alone = judge_samples(name, [sample], dynamic, again)
            verdict.differences += [f"sample {index} alone: {difference}" for difference in alone.differences]
    return verdict


def judge_samples(name, samples, dynamic, kinds):
    plain, verdict = Samples(OPERATORS[name].op, samples), Verdict()
    start = [x.detach().clone() for x in plain.tensors]
    # The comparison is off, or it would hide a wrong translation by leaving it to PyTorch.
    wrapped = ORTModule(copy.copy(plain), DebugOptions(LogLevel.ERROR, compare=False))
    for kind in kinds:
        for x, original in zip(plain.tensors, start, strict=True):
            x.data = (
                VALUES[kind](original).clone()
                if x.requires_grad and original.layout == torch.strided
                else original.clone()
            )
        tensors = list(plain.tensors)
        try:
            expected, drew = outcome(plain, tensors, dynamic)
        except (RuntimeError, ValueError, IndexError, AssertionError):
            continue
        actual, _ = outcome(wrapped, tensors, dynamic)
        try:
            wide = [
                x.detach().double().requires_grad_(x.requires_grad) if x.is_floating_point() else x for x in tensors
            ]
            exact = expected if drew else outcome(plain, wide, True)[0]
        except RuntimeError:
            exact = expected
        in_runtime = "ORTFunctionBackward" in actual.pop("nodes")
        verdict.in_runtime |= in_runtime
        if expected.pop("nodes") and not in_runtime:
            verdict.unseen.append(kind)
        is_spoilt = kind == "nan" or any(y.isnan().any() for what, y in expected.items() if what.startswith("result"))
        for what, theirs in expected.items():
            is_gradient = what.startswith("gradient")
            if is_spoilt and is_gradient:
                continue
            if problem := difference(actual.get(what), theirs, exact.get(what), is_gradient):
                verdict.differences.append(f"{kind}: {what}: {problem}")
    verdict.notes = list(wrapped._engine.notes.told)
    return verdict


def outcome(module, tensors, as_arguments):
    """The results and the gradients by name, and whether it drew random numbers."""
    torch.default_generator.manual_seed(1)
    state = torch.get_rng_state()
    with warnings.catch_warnings(action="ignore"), mock.patch.object(table, "wrapper_set_seed", unseeded):
        results = module(*tensors) if as_arguments else module()
    drew = not torch.equal(state, torch.get_rng_state())
    found = {f"result {i}.{j}": y for i, ys in enumerate(results) for j, y in enumerate(ys)}
    varying = [y for y in found.values() if y.requires_grad]
    found = {what: y.detach().to_dense() for what, y in found.items()} | {"nodes": node_names(varying)}
    sources = {index: x for index, x in enumerate(tensors) if x.requires_grad}
    if varying:
        torch.default_generator.manual_seed(2)
        loss = sum((real(y.to_dense()) * torch.randn(real(y).shape)).sum() for y in varying)
        gradients = torch.autograd.grad(loss, list(sources.values()), allow_unused=True)
        found |= {
            f"gradient {i}": dx if dx is None else dx.to_dense() for i, dx in zip(sources, gradients, strict=True)
        }
    return found, drew


def unseeded(function, *args, **kwargs):
    return function(*args, **kwargs)


def real(x):
    return torch.view_as_real(x.resolve_conj()) if x.is_complex() else x


def difference(ours, theirs, exact, is_gradient):
    """PyTorch's own rounding error, which float64 shows, is allowed for."""
    if ours is None or theirs is None:
        return None if ours is theirs or (theirs is not None and not theirs.numel()) else "one of the two has none"
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        return f"{ours.dtype}{list(ours.shape)}, not {theirs.dtype}{list(theirs.shape)}"
    exact = theirs if exact is None or exact.shape != theirs.shape else exact
    ours, theirs, exact = (real(x).double() for x in (ours, theirs, exact))
    finite = theirs.isfinite() & exact.isfinite()
    if not theirs.numel() or (is_gradient and not finite.all()):
        return None  # where PyTorch has no finite gradient, there is none to agree with
    if theirs.isnan().any():  # which elements it spreads to is each kernel's affair
        return None if not ours.isfinite().all() else "a NaN is lost"
    size, rounding = (x.where(finite, 0).abs().max() for x in (theirs, theirs - exact))
    tolerance = 1e-4 * theirs.abs() + 1e-5 * size + 8 * rounding + (1e-6 if is_gradient else 1e-30)
    same = torch.where(theirs.isfinite(), (ours - theirs).abs() <= tolerance, ours == theirs)
    same |= (ours.isnan() & theirs.isinf()) | ((ours - exact).abs() <= 1e-4 * exact.abs())
    return None if same.all() else f"{ours[~same][0]:.6g}, not {theirs[~same][0]:.6g}"


def place(verdict):
    return "ONNX Runtime" if not verdict.notes else "both" if verdict.in_runtime else "PyTorch"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(OPERATORS))
    parser.add_argument("--samples", type=int, default=6, help="the most for each operator")
    parser.add_argument("--dynamic", action="store_true", help="pass the samples as arguments, whose sizes are free")
    options, counts = parser.parse_args(), collections.Counter()
    for name in options.names:
        try:
            verdict = judge(name, options.samples, options.dynamic)
        except Exception as error:
            verdict = Verdict(differences=[f"raises {error!r:.300}"])
        counts.update([place(verdict), *["different"] * bool(verdict.differences)])
        print(f"{name} [{place(verdict)}]", *verdict.notes, *verdict.differences, sep="\n    ", flush=True)
    print(dict(counts))


if __name__ == "__main__":
    main()
