"""Whole steps in bfloat16 on the CPU's kernels, beside PyTorch."""

import copy

import pytest
import torch

from tests.backends.gpu.models import small
from tests.backends.gpu.test_follows_pytorch import SLOW_BUT_FOR_THE_MLP, batches_for, in_ortclip, in_pytorch, joined
from tests.support import relative_error


@pytest.mark.parametrize("name", SLOW_BUT_FOR_THE_MLP)
def test_ten_steps_are_as_near_to_float64_as_pytorchs_autocast(name):
    """All start each step from the same weights. Adam's first moment averages the gradients of the ten."""
    module, model = small(name, head=16)
    batches = list(batches_for(name, module))
    wide = [({k: x.double() if x.is_floating_point() else x for k, x in inputs.items()}, y) for inputs, y in batches]
    _, exact_moments, _, path = in_pytorch(copy.deepcopy(module).double(), wide)
    path = [{key: x.float() for key, x in weights.items()} for weights in path]
    runs = in_ortclip(model, batches, "bf16", path, "cpu"), in_pytorch(module, batches, torch.bfloat16, path)
    ours, theirs = (relative_error(joined(run[1]), joined(exact_moments)) for run in runs)
    assert 0.1 * theirs < ours < 1.1 * theirs
