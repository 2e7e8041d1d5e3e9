"""Attention under masks whose tiles are hidden, unmasked and mixed, against PyTorch in float64."""

import numpy as np
import pytest
import torch

import ortclip
from ortclip.backends.gpu import trials
from ortclip.backends.gpu.fuse import planned
from tests.backends.gpu.test_kernels import assert_same, gradients_of, tensors
from tests.support import normal, parse

pytestmark = pytest.mark.usefixtures("cuda")

LENGTH = 139
QUERY, KEY = np.indices((LENGTH, LENGTH))
VISIBLE = {
    "causal": KEY <= QUERY,
    "window": abs(KEY - QUERY) < 70,
    "documents": (KEY < 67) == (QUERY < 67),
    "holes": KEY % 45 != 44,
    "padded on the left": (KEY <= QUERY) & (KEY >= 37),
    "padded on the right": KEY[:1] < 100,
    "everything": KEY >= 0,
}
# How a mask meets the matmul: its type, the nodes, and PyTorch's form.
SPELLINGS = {
    "added": ("float", "scores = Add(mask, product)", lambda s, m: s + m),
    "kept": ("bool", "scores = Where(mask, product, hidden)", lambda s, m: s.where(m, -3e38)),
    "filled": ("bool", "gone = Not(mask)  scores = Where(gone, hidden, product)", lambda s, m: s.where(m, -3e38)),
    "capped": ("float", "capped = Tanh(product)  scores = Add(capped, mask)", lambda s, m: s.tanh() + m),
    "subtracted": ("float", "penalty = Neg(mask)  scores = Sub(product, penalty)", lambda s, m: s + m),
    "scaled afterwards": (
        "bool",
        "two = Constant<value_float=2.0>()  kept = Where(mask, product, hidden)  scores = Div(kept, two)",
        lambda s, m: s.where(m, -3e38) / 2,
    ),
    "before and after a reshape": (  # BLOOM's position bias and mask
        "float",
        """axis = Constant<value_ints=[1]>()  flat = Add(product, mask)  heads = Unsqueeze(flat, axis)
        shift = Constant<value_float=0.0>()  again = Add(heads, shift)  scores = Squeeze(again, axis)""",
        lambda s, m: s + m,
    ),
    "beside zeros": (  # T5's cross-attention
        "float",
        "sizes = Shape(mask)  zeros = ConstantOfShape(sizes)  biased = Add(product, zeros)  scores = Add(biased, mask)",
        lambda s, m: s + m,
    ),
}


def attention(spelling, rows, length="length"):
    kind, nodes, _ = SPELLINGS[spelling]
    graph = f"""g (float[batch, {length}, 5] x, {kind}[batch, {1 if rows == 1 else length}, {length}] mask)
        => (float[batch, {length}, 5] y) <float hidden = {{-3e38}}> {{
        q = MatMul(x, wq)  k = MatMul(x, wk)  v = MatMul(x, wv)
        turned = Transpose<perm=[0, 2, 1]>(k)  product = MatMul(q, turned)  {nodes}
        p = Softmax(scores)  y = MatMul(p, v)
    }}"""
    arrays = {name: normal(5, 5, seed=seed, scale=0.5) for seed, name in enumerate(("wq", "wk", "wv"))}
    return parse(graph, **arrays), arrays


@pytest.mark.parametrize(
    ("pattern", "spelling", "length"),
    [
        ("documents", "added", "length"),
        *(pytest.param(name, "kept", "length", marks=pytest.mark.slow) for name in VISIBLE),
        *(pytest.param("padded on the left", name, LENGTH, marks=pytest.mark.slow) for name in SPELLINGS),
    ],
)
def test_a_mask(pattern, spelling, length):
    visible = np.stack([VISIBLE[pattern], np.ones_like(VISIBLE[pattern])])
    kind, _, masked = SPELLINGS[spelling]
    mask = visible if kind == "bool" else np.where(visible, 0, -3e38).astype(np.float32)
    (model, arrays), x, labels = attention(spelling, visible.shape[1], length), *normal(2, 2, LENGTH, 5)
    w = tensors(arrays)
    q, k, v = (torch.tensor(x).double() @ w[name] for name in arrays)
    y = masked(q @ k.mT, torch.tensor(mask)).softmax(-1) @ v
    actual = gradients_of(model, {"x": x, "mask": mask, "labels": labels}, loss="mse", freeze="hidden")
    assert_same(actual, torch.nn.functional.mse_loss(y, torch.tensor(labels).double()), w)


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_each_spelling_of_a_mask_is_understood(spelling):
    step = ortclip.transform(attention(spelling, LENGTH)[0], loss="mse", train="w*")
    loops = [loop for region in planned(step.model, carries_state=True)[1] for loop in region.loops]
    tiled = [loop for loop in loops if any(x.op == "matmul" for x in loop.expressions())]
    assert len(tiled) >= 3 and all(loop.spans and loop.unmasked for loop in tiled)


@pytest.mark.slow
def test_the_trials_of_wide_heads_stay_far_from_float16_s_limit(monkeypatch, tmp_path):
    """Near it, a right kernel and its body overflow in different places."""
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    graph = """g (float[1, 130, 4] x) => (float[1, 130, 256] y) {
        q = MatMul(x, wq)  k = MatMul(x, wk)  v = MatMul(x, wv)
        turned = Transpose<perm=[0, 2, 1]>(k)  scores = MatMul(q, turned)  p = Softmax(scores)  y = MatMul(p, v)
    }"""
    model, agree, largest = (
        parse(graph, **dict(zip(("wq", "wk", "wv"), normal(3, 4, 256), strict=True))),
        trials._agree,
        [],
    )

    def watched(actual, expected, tolerance):
        largest.append(np.abs(expected).max() if expected.dtype == np.float16 else 0)
        return agree(actual, expected, tolerance)

    monkeypatch.setattr(trials, "_agree", watched)
    assert ortclip.Trainer(ortclip.transform(model, loss="mse", precision="fp16"), "cuda", fused=True).fused
    assert 0 < np.max(largest) < 1000
