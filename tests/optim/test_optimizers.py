import json
from dataclasses import asdict

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import ortclip
from tests.optim.reference import Reference
from tests.support import SHARED, Stages, normal

# From far below epsilon to far above it: the variants only differ near it.
MAGNITUDES = np.logspace(-10, 0, 44, dtype=np.float32)


def gradient(step):
    return normal(44, seed=100 + step) * MAGNITUDES * np.float32(0.3 if step % 7 else 3)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Adam", {}),
        ("Adam", {"weight_decay": 0.1, "betas": (0.8, 0.9)}),
        ("Adam", {"amsgrad": True, "betas": (0.9, 0.5)}),
        ("AdamW", {}),
        ("AdamW", {"weight_decay": 0.3, "eps": 1e-4, "amsgrad": True}),
        ("SGD", {}),
        ("SGD", {"momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
        ("SGD", {"momentum": 0.9, "nesterov": True}),
    ],
)
def test_thirty_steps_equal_torch_optim(fused, name, options):
    w = torch.tensor(normal(44, scale=0.3), requires_grad=True)
    stages = Stages({"w": w.detach().numpy()}, fused, optimizer=getattr(ortclip, name)(**options))
    optimizer = getattr(torch.optim, name)([w], **options)
    for step in range(30):
        w.grad = torch.tensor(gradient(step))
        norm = torch.nn.utils.clip_grad_norm_([w], 1.0)
        optimizer.step()
        assert stages.step(w=gradient(step)).grad_norm == pytest.approx(norm.item(), rel=1e-6)
        assert_allclose(stages["w"], w.detach(), rtol=0, atol=1e-6)


VARIANTS = [
    *(
        ortclip.AdamW(lr=0.01, eps=1e-6, weight_decay=0.2, bias_correction=correction, decay_order=order)
        for correction in ("moments", "step_size", "none")
        for order in ("before", "after")
    ),
    ortclip.AdamW(lr=0.01, l2=1e-6),
    ortclip.AdamW(lr=0.01, bias_correction="step_size", step_bounds=(0.1, 0.05)),
    ortclip.AdamW(lr=0.01, bias_correction="step_size", step_bounds=(0.1, 0.05), amsgrad=True, betas=(0.9, 0.7)),
    ortclip.Lamb(lr=0.01),
    ortclip.Lamb(lr=0.01, bias_correction="none", l2=0.1),
    ortclip.Lamb(lr=0.01, grad_averaging=False),
    ortclip.Lamb(lr=0.01, ratio_bounds=(0, 0.3)),
    ortclip.Lamb(lr=0.01, ratio_bounds=(2, np.inf)),
    ortclip.Lamb(lr=0.01, weight_norm_bounds=(0.1, 1)),
    ortclip.Lamb(lr=0.01, weight_norm_bounds=(5, 10), ratio_bounds=(0, 2)),
    ortclip.Lamb(lr=0.01, trust_ratio=False),
]


@pytest.mark.parametrize("start", [0.3, 0.0], ids=["random", "zero"])
@pytest.mark.parametrize("optimizer", VARIANTS, ids=range(len(VARIANTS)))
def test_variant_equals_its_float64_statement(fused, optimizer, start):
    w = normal(44, scale=start)
    reference = Reference(w, **{name: value for name, value in asdict(optimizer).items() if value is not None})
    stages = Stages({"w": w}, fused, optimizer=optimizer, max_norm=None)
    for step in range(30):
        reference.step(gradient(step).astype(np.float64))
        stages.step(w=gradient(step))
        assert_allclose(stages["w"], reference.w, rtol=0, atol=1e-5 * np.abs(reference.w).max())


def test_trust_ratio_only_where_decay_applies_and_its_reports(fused):
    weights = {"matrix": normal(4, 11), "bias": normal(44, seed=1)}
    optimizer = ortclip.Lamb(lr=0.01, trust_ratio="decayed")
    stages = Stages(
        weights, fused, optimizer=optimizer, no_decay=True, max_norm=None, report=["trust_ratio", "grad_norm"]
    )
    matrix = Reference(weights["matrix"], 0.01, eps=1e-6, weight_decay=0.01, trust_ratio=True)
    bias = Reference(weights["bias"], 0.01, eps=1e-6)
    report = stages.step(matrix=gradient(0).reshape(4, 11), bias=gradient(1))
    ratio, _ = matrix.step(gradient(0).reshape(4, 11)), bias.step(gradient(1))
    assert_allclose(stages["matrix"], matrix.w, atol=1e-6)
    assert_allclose(stages["bias"], bias.w, atol=1e-6)
    norms = {"grad_norm/matrix": np.linalg.norm(gradient(0)), "grad_norm/bias": np.linalg.norm(gradient(1))}
    assert report.extras == pytest.approx({"trust_ratio/matrix": ratio, **norms}, rel=1e-5)


def test_groups_and_changes_between_steps_equal_pytorch(fused):
    weights = {name: normal(44, seed=seed, scale=0.3) for seed, name in enumerate(["body.w", "head.w", "head.b"])}
    groups = [ortclip.Group("head.*", lr=0.01, betas=(0.5, 0.9)), ortclip.Group("body.w", weight_decay=0.5)]
    stages = Stages(weights, fused, groups=groups)
    body, *head = tensors = [torch.tensor(w, requires_grad=True) for w in weights.values()]
    optimizer = torch.optim.AdamW(
        [{"params": head, "lr": 0.01, "betas": (0.5, 0.9)}, {"params": [body], "weight_decay": 0.5}]
    )
    max_norm = 1.0
    for step in range(10):
        if step == 5:
            stages.trainer.set(lr=0.02, weight_decay=0.3, max_norm=(max_norm := 0.01), **{"group0/lr": 0.003})
            optimizer.param_groups[0] |= {"lr": 0.003, "weight_decay": 0.3}
            optimizer.param_groups[1] |= {"lr": 0.02}
        gradients = {name: gradient(3 * step + index) for index, name in enumerate(weights)}
        for tensor, g in zip(tensors, gradients.values(), strict=True):
            tensor.grad = torch.tensor(g)
        torch.nn.utils.clip_grad_norm_(tensors, max_norm)
        optimizer.step()
        stages.step(**gradients)
    for name, tensor in zip(weights, tensors, strict=True):
        assert_allclose(stages[name], tensor.detach(), rtol=0, atol=1e-6)


@pytest.mark.parametrize("norm_type", [0.5, 1, 3, 200, np.inf])
def test_other_norms_and_clip_by_value_equal_pytorch(norm_type):
    tensors = [torch.zeros(44, dtype=torch.float64, requires_grad=True) for _ in range(2)]
    for index, tensor in enumerate(tensors):
        tensor.grad = torch.tensor(gradient(index), dtype=torch.float64)
    norm = torch.nn.utils.clip_grad_norm_(tensors, 0.2, norm_type)
    torch.nn.utils.clip_grad_value_(tensors, 0.03)
    options = {"optimizer": ortclip.SGD(lr=1), "max_norm": 0.2, "norm_type": norm_type, "clip_value": 0.03}
    stages = Stages({"a": np.zeros(44), "b": np.zeros(44)}, **options)
    assert stages.step(a=gradient(0), b=gradient(1)).grad_norm == pytest.approx(norm.item(), rel=1e-6)
    assert_allclose(-stages["a"], tensors[0].grad, rtol=1e-6)
    assert_allclose(-stages["b"], tensors[1].grad, rtol=1e-6)


VECTORS = SHARED / "data/optimizer_vectors.json"
PUBLISHED = json.loads(VECTORS.read_text()) if VECTORS.exists() else {}
needs_vectors = pytest.mark.skipif(not PUBLISHED, reason="ONNX Runtime's published optimizer vectors are not present")


def optimizer_of(case):
    given = case["hyperparameters"]
    after = given.get("weight_decay_mode") == 1
    corrected = given["bias_correction"] and case["step"] > 0
    options = {
        "lr": given["lr"],
        "betas": (given["beta1"], given["beta2"]),
        "eps": given["epsilon"],
        "weight_decay": given["weight_decay"],
        "bias_correction": ("step_size" if after else "moments") if corrected else "none",
    }
    if case["optimizer"] == "adam":
        return ortclip.AdamW(**options, decay_order="after" if after else "before")
    return ortclip.Lamb(**options, ratio_bounds=(given["ratio_min"] or 0, given["ratio_max"] or np.inf))


@needs_vectors
@pytest.mark.parametrize(
    "case", PUBLISHED.get("cases", []) + PUBLISHED.get("derived_cases", []), ids=lambda c: c["name"]
)
def test_published_optimizer_vectors(fused, case):
    w, g, m, v = (
        np.array(case[name], np.float16 if name in case["float16_inputs"] else np.float32).astype(np.float32)
        for name in "wgmv"
    )
    g /= case["loss_scale"]
    # A case states its norm, which need not be that of its g, so this is the max_norm with the same factor.
    factor = min(1, case["max_norm"] * case["loss_scale"] / case["grad_norm"]) if case["grad_norm"] else 1
    max_norm = None if factor == 1 else factor * np.linalg.norm(g.astype(np.float64))
    state = {"ortclip/m/w": m, "ortclip/v/w": v, "ortclip/updates": max(case["step"] - 1, 0)}
    options = {"optimizer": optimizer_of(case), "max_norm": max_norm, "clip_eps": 0, "loss_scale": case["loss_scale"]}
    stages = Stages({"w": w}, fused, state, **options)
    stages.step(loss=0 if case["do_update"] else np.inf, w=g)
    actual = {"w": stages["w"], "m": stages["ortclip/m/w"], "v": stages["ortclip/v/w"]}
    actual |= {"delta": stages["w"].astype(np.float64) - w, "step": case["step"] and stages["ortclip/updates"] + 1}
    for name, expected in case["expected"].items():
        if expected is not None:
            assert_allclose(actual[name], expected, rtol=case["rtol"], atol=case["atol"], err_msg=name)


@needs_vectors
@pytest.mark.parametrize("case", PUBLISHED.get("clip_cases", []), ids=lambda c: c["name"])
def test_published_clip_vectors(fused, case):
    gradients = {f"w{index}": g for index, g in enumerate(case["g"])}
    weights = {name: np.zeros(len(g)) for name, g in gradients.items()}
    stages = Stages(weights, fused, optimizer=ortclip.SGD(lr=1), max_norm=case["max_norm"])
    stages.step(**gradients)
    for name, expected in zip(gradients, case["expected_g"], strict=True):
        assert_allclose(-stages[name], expected, rtol=0, atol=case["atol"])
