"""Takes each fix out of a copy of the source, and checks that its test in test_traps.py then fails."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from ortclip.backends.cpu.library import cpu_library
from tests.support import ROOT

pytestmark = pytest.mark.slow

BOTH = ("portable", "fused")
UPDATE, STAGES, NORM = "optim/update.py", "optim/stages.py", "optim/grad_norm.py"
ADAM, SUMS, MANY = (f"backends/cpu/src/{name}.c" for name in ("adam", "sums", "multi_tensor"))
HALF = "op.Cast(op.Cast({}, to=10), to=1)"
NEXT_V = 'p.scalar("beta2") * p.slot("v") + second * gradient * gradient'
DESCENT = 'p.weight - p.scalar("lr") * direction'
SQUARE, SUM = "wide * wide", "op.ReduceSum(wide * wide, keepdims=0)"

# test, paths, file, the fix, the fault
MUTATIONS = [
    ("unscale_comes_before", BOTH, UPDATE, "scaled_norm / divisor", "scaled_norm * 1"),
    ("adam_computes_in_float32", BOTH, STAGES, NEXT_V, HALF.format(NEXT_V)),
    (
        "adam_computes_in_float32",
        ["fused"],
        ADAM,
        "k->beta2 * v + k->v_gain * g * g",
        "(_Float16)(k->beta2 * v + k->v_gain * g * g)",
    ),
    ("covers_every_tensor", BOTH, UPDATE, "list(squares.values())", "list(squares.values())[-1:]"),
    ("has_its_epsilon", BOTH, UPDATE, "clip_eps: float = option(1e-6,", "clip_eps: float = option(0.0,"),
    ("max_norm_is_an_option", BOTH, UPDATE, '"max_norm", settings.max_norm', '"max_norm", 1.0'),
    (
        "norm_of_the_master",
        ["portable"],
        STAGES,
        "sum_of_squares(op, p.weight)",
        f"sum_of_squares(op, {HALF.format('p.weight')})",
    ),
    (
        "norm_of_the_master",
        ["fused"],
        ADAM,
        "sums[0] += sum_of_squares(t.w + start, size);",
        "for (size_t i = 0; i < size; i++) sums[0] += pow((_Float16)t.w[start + i], 2);",
    ),
    ("does_not_overflow", BOTH, NORM, SQUARE, "op.Cast(x * x, to=DOUBLE)"),
    ("does_not_overflow", ["fused"], SUMS, "(double)x * x", "x * x"),
    ("40_million", ["portable"], NORM, SUM, "op.Cast(op.ReduceSum(x * x, keepdims=0), to=DOUBLE)"),
    ("40_million", ["fused"], SUMS, "double lanes[LANES]", "float lanes[LANES]"),
    (
        "a_skip_selects",
        ["portable"],
        "optim/parameter.py",
        "op.Where(apply, value, parameter.weight)",
        "parameter.weight + op.Cast(apply, to=FLOAT) * (value - parameter.weight)",
    ),
    ("a_skip_selects", ["fused"], MANY, "flag.whole ? 2 : 1", "2"),
    ("nan_is_caught", BOTH, NORM, "op.Where(l2_norm < math.inf, norm, l2_norm)", "norm"),
    ("beta_near_one", BOTH, "optim/state.py", "np.float64(value) if exact else ", ""),
    ("add_up_in_the_master", BOTH, STAGES, DESCENT, HALF.format(DESCENT)),
    (
        "add_up_in_the_master",
        ["fused"],
        ADAM,
        "w - k.lr * direction(&k, w, m, v)",
        "(_Float16)(w - k.lr * direction(&k, w, m, v))",
    ),
    ("tied_weight", BOTH, "autodiff/reverse_mode.py", "parts[tensor].append(part)", "parts[tensor] = [part]"),
    (
        "scale_has_a_floor",
        BOTH,
        "optim/loss_scaling.py",
        "policy.backoff_factor, policy.floor)",
        "policy.backoff_factor, 0)",
    ),
    (
        "after_unscaling",
        BOTH,
        "optim/skip.py",
        "_all_finite(op, measured.reported, batch)",
        "_all_finite(op, op.Cast(measured.exact * divisor, to=1), batch)",
    ),
]


@pytest.mark.parametrize(
    ("test", "paths", "file", "fix", "fault"), MUTATIONS, ids=[f"{m[0]}-{m[1][0]}" for m in MUTATIONS]
)
def test_the_test_fails_without_the_fix(tmp_path, test, paths, file, fix, fault):
    for name in ("ortclip", "tests"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("node_modules"))
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    source = tmp_path / "ortclip" / file
    assert fix in source.read_text()
    source.write_text(source.read_text().replace(fix, fault))
    if source.suffix != ".py":
        library = tmp_path / Path(cpu_library()._name).relative_to(ROOT)
        subprocess.run(["cc", "-shared", "-fPIC", "-o", library, *source.parent.glob("*.c"), "-lm"], check=True)

    command = [sys.executable, "-m", "pytest", "-q", "--tb=line", "-rf", "tests/optim/test_traps.py", "-k", test]
    run = subprocess.run(
        command, cwd=tmp_path, capture_output=True, text=True, check=False, env=os.environ | {"COLUMNS": "300"}
    )

    failures = [line for line in run.stdout.splitlines() if line.startswith("FAILED")]
    for path in paths:  # for a wrong number, not for a broken mutant
        assert any(f"[{path}" in line and "assert" in line.lower() for line in failures), run.stdout
