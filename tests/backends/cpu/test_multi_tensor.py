"""Each kernel is held to its portable body."""

import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import ortclip
from ortclip.backends.cpu import library
from ortclip.backends.cpu.library import cpu_library
from ortclip.backends.cpu.multi_tensor import sweeps
from ortclip.runtime.in_place import updatable_in_place
from tests.backends.cpu.comparison import operators, seeded
from tests.support import ROOT, Stages, mlp, mlp_batch, normal, relative_error, same_bits

SHAPES = [(), (0,), (1,), (15,), (3, 0, 2), (17, 61), (32769,), (3, 33333)]


def own(*stages):
    @dataclass(frozen=True)
    class Own(ortclip.Optimizer):
        def stages(self):
            return [*stages, lambda op, p, direction: p.weight - p.scalar("lr") * direction]

    return Own(lr=0.1)


def lion(op, p, g):
    m, beta = p.slot("m"), op.Exp(-p.scalar("lr"))
    p.store("m", 0.99 * m + 0.01 * g)
    return op.Sign(beta * m + (1 - beta) * g)


def lars(op, p, g):
    return g * p.report("rate", op.ReduceL2(p.weight, keepdims=0) / (op.ReduceL1(g, keepdims=0) + 1))


def by_root_mean_square(op, p, g):
    """After the sum it needs the slot's old value, so the new one has to wait."""
    old = p.slot("last")
    p.store("last", g)
    return (g + old) / op.Max(op.Sqrt(op.ReduceMean(op.Pow(g, 2.0))), 0.1)


def rotate_slots(op, p, g):
    first, second = p.slot("first"), p.slot("second")
    p.store("first", second)
    p.store("second", first + g)
    p.store("previous", p.weight)
    p.store("filled", p.scalar("lr"))
    return second - p.slot("previous")


def adam_with_two_gradients(op, p, g):
    """But for the penalty that only m gets, this is what a loop of adam.c does."""
    lr = p.scalar("lr")
    v = p.store("v", lr * p.slot("v") + lr * g * g)
    m = p.store("m", lr * p.slot("m") + lr * (g + lr * p.weight))
    return m * lr / (op.Sqrt(v) * lr + lr)


# The options, and the loops of adam.c that the sweeps run as.
UPDATES = {
    "adam": ({"optimizer": ortclip.Adam(weight_decay=0.1)}, [1]),
    "adamw": ({"optimizer": ortclip.AdamW()}, [1]),
    "lamb": ({"optimizer": ortclip.Lamb(), "report": ["trust_ratio"]}, [2, 3]),
    "lamb-l2": ({"optimizer": ortclip.Lamb(l2=0.1, ratio_bounds=(0.5, 2), weight_norm_bounds=(1, np.inf))}, [2, 3]),
    "lamb-amsgrad": ({"optimizer": ortclip.Lamb(amsgrad=True, decay_order="after", step_bounds=(0.1, 1e-3))}, []),
    "sgd": ({"optimizer": ortclip.SGD(0.1, 0.9, weight_decay=0.1, nesterov=True), "accumulate": 2}, []),
    "clip_value": ({"clip_value": 1e-3}, []),
    "ort-training": ({"optimizer": ortclip.AdamW(bias_correction="step_size", decay_order="after")}, []),
    "lion-lars": ({"optimizer": own(lion, lars), "report": ["rate"]}, []),
    "three-sweeps": ({"optimizer": own(by_root_mean_square, lars)}, []),
    "rotation": ({"optimizer": own(rotate_slots)}, []),
    "almost-adam": ({"optimizer": own(adam_with_two_gradients)}, []),
}


def trained(options, fused, threads, shapes=SHAPES):
    """The state and the reports after some steps, and the operators that ran."""
    weights = {f"w{index}": normal(*shape, seed=index) for index, shape in enumerate(shapes)}
    stages = Stages(weights, fused, threads=threads, **options)
    session, reports = stages.trainer._bound.session, {}
    if operators(session).count("MultiTensor") == 2:
        tensors = {key for key, array in stages.trainer.state().items() if array.ndim and "gradient_sum" not in key}
        assert tensors <= updatable_in_place(session.model.graph)
    for step, poison in enumerate([0, 0, 0, np.inf, 0, np.nan, 0, 0]):
        gradients = {name: normal(*w.shape, seed=50 + step) for name, w in weights.items()}
        gradients[f"w{len(shapes) - 1}"].flat[-1] += poison
        result = stages.step(**gradients)
        assert result.skipped == (poison != 0)
        reports |= {f"{step}/{key}": np.asarray(value) for key, value in result.extras.items()}
    return stages.trainer.state() | reports, operators(session)


def assert_same_numbers(fused, portable, tolerance):
    assert fused.keys() == portable.keys()
    for key, expected in portable.items():
        assert_allclose(fused[key], expected, rtol=tolerance, atol=tolerance * 1e-3, err_msg=key)


@pytest.mark.parametrize("name", UPDATES)
def test_the_kernel_equals_the_body_on_any_number_of_threads(name, monkeypatch):
    (options, wanted), loops = UPDATES[name], []

    def recorded(*sweep, loop_for=sweeps.adam.loop_for):
        loops.append((table := loop_for(*sweep))[0])
        return table

    monkeypatch.setattr(sweeps.adam, "loop_for", recorded)
    (portable, _), (fused, ran) = trained(options, False, 2), trained(options, True, 1)
    assert ran.count("MultiTensor") == 2  # the norm and the update
    assert sorted(set(loops) - {0}) == wanted
    if name in ("lion-lars", "three-sweeps"):  # the runtime's float32 sums drift
        for key, expected in portable.items():
            assert relative_error(fused[key], expected) < 1e-4, key
    else:
        assert_same_numbers(fused, portable, 1e-6)
    assert same_bits(fused, trained(options, True, 5)[0])


UNARY = ["Neg", "Abs", "Sign", "Floor", "Ceil", "Relu"]
BINARY = ["Add", "Sub", "Mul", "Min", "Max"]
TESTS = ["Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Equal"]
PICKS = st.integers(0, 30)


@settings(seeded, max_examples=25)
@given(
    st.lists(st.tuples(st.sampled_from([*UNARY, *BINARY, *TESTS, *["sum"] * 5]), PICKS, PICKS), min_size=4, max_size=9),
    st.tuples(PICKS, PICKS),
)
def test_any_body_is_safe_in_place(instructions, stored):
    def stage(op, p, g):
        values = [g, p.weight, p.slot("a"), p.slot("b")]
        for name, first, second in instructions:
            x, y = values[-1 - first % len(values)], values[second % len(values)]
            if name == "sum":
                wide = op.ReduceSum(op.Cast(op.Abs(x), to=11), keepdims=0)
                values.append(y / op.Cast(wide + 1, to=1))
            elif name in TESTS:
                values.append(op.Where(getattr(op, name)(x, y), x * 0.5, y))
            else:
                values.append(op.Clip(getattr(op, name)(*[x, y][: 1 + (name in BINARY)]), -3.0, 3.0))
        for slot, index in zip("ab", stored, strict=True):
            p.store(slot, values[index % len(values)])
        return values[-1]

    (portable, _), (fused, ran) = (
        trained({"optimizer": own(stage)}, choice, 1, [(3,), (601,)]) for choice in (False, True)
    )
    assert ran.count("MultiTensor") == 2
    assert_same_numbers(fused, portable, 1e-6)


def test_smooth_functions_and_truth_values():
    def stage(op, p, g):
        size = op.Abs(p.weight) + 1
        smooth = op.Log(size) + op.Pow(size, 0.3) + op.Reciprocal(size) + op.Tanh(g) + op.Exp(g) + op.Sigmoid(g)
        return smooth * op.Cast((g > 0) & ~(p.weight > 1), to=1)

    (portable, _), (fused, ran) = (trained({"optimizer": own(stage)}, choice, 1, [(99,)]) for choice in (False, True))
    assert ran.count("MultiTensor") == 2
    assert_allclose(fused["w0"], portable["w0"], atol=1e-5)


def test_a_body_with_an_operator_that_the_kernel_lacks_runs_as_it_is():
    options = {"optimizer": own(lambda op, p, g: g / op.ReduceMax(op.Abs(g), keepdims=0))}
    (portable, _), (fused, ran) = (trained(options, choice, 1, [(99,)]) for choice in (False, True))
    assert "ReduceMax" in ran
    assert_same_numbers(fused, portable, 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["-DVECTOR_LANES=4", "-DVECTOR_LANES=16 -DEMULATED_PAIRS"])
def test_every_kernel_under_address_sanitizer_at_other_vector_widths(tmp_path, variant):
    for name in ("ortclip", "tests"):
        shutil.copytree(ROOT / name, tmp_path / name)
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    built = tmp_path / Path(cpu_library()._name).relative_to(ROOT)
    flags = [
        "-shared",
        "-fPIC",
        "-O1",
        "-g",
        "-fsanitize=address,undefined",
        "-fno-sanitize-recover=all",
        "-ffp-contract=off",
    ]
    subprocess.run(["cc", *flags, *variant.split(), "-o", built, *built.parent.glob("src/*.c"), "-lm"], check=True)
    preloaded = [
        subprocess.check_output(["cc", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    environment = {"LD_PRELOAD": " ".join(preloaded), "ASAN_OPTIONS": "detect_leaks=0"}
    run = subprocess.run(
        [sys.executable, "-m", "pytest", "-qsx", "tests/backends/cpu", "--ignore-glob=*test_library.py"],
        cwd=tmp_path,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        check=False,
    )
    assert run.returncode == 0, run.stdout[-2000:] + run.stderr[-4000:]


def test_an_edited_body_runs_as_edited():
    step = ortclip.transform(mlp(), optimizer=ortclip.AdamW(weight_decay=0))
    (descent,) = (node for f in step.model.functions.values() for node in f if node.op_type == "Sub")
    descent.op_type = "Add"
    trainer = ortclip.Trainer(step, "cpu", fused=True)
    assert trainer.step(mlp_batch()).loss < trainer.step(mlp_batch()).loss


def test_a_saved_step_is_fused_and_has_only_standard_operators(tmp_path):
    ortclip.transform(mlp()).save(tmp_path / "step.onnx")
    model = ir.load(tmp_path / "step.onnx")
    assert all(not node.domain or node.op_identifier() in model.functions for node in model.graph)
    running = ortclip.Trainer(tmp_path / "step.onnx", "cpu")._bound.session.model
    assert [node.op_type for node in running.graph].count("MultiTensor") == 2


@pytest.mark.slow
def test_our_declarations_match_the_runtimes_header(tmp_path):
    if not shutil.which("micromamba"):
        pytest.skip("the header comes from conda-forge, and micromamba is not installed")
    install = [
        "micromamba",
        "create",
        "-qy",
        "-p",
        tmp_path / "env",
        "-c",
        "conda-forge",
        "--no-deps",
        "onnxruntime-cpp",
    ]
    subprocess.run(install, check=True)
    header = next(tmp_path.rglob("onnxruntime_c_api.h"))
    (tmp_path / "check.c").write_text(
        f"""#include "{header}"
        #include "{Path(library.__file__).parent / "src/runtime_api.h"}"
        #define CHECK(position, result, name, parameters) \\
            _Static_assert(offsetof(OrtApi, name) == position * sizeof(void *), #name);
        API_ENTRIES(CHECK)
        #if ORT_API_VERSION >= 24
        LATER_ENTRIES(CHECK)
        #endif
        #define SAME(field) _Static_assert(offsetof(OrtCustomOp, field) == offsetof(CustomOp, field), #field);
        SAME(GetName) SAME(KernelDestroy) SAME(GetVariadicOutputHomogeneity) SAME(KernelComputeV2) SAME(GetEndVersion)
        """
    )
    compiled = subprocess.run(
        ["cc", "-fsyntax-only", tmp_path / "check.c"], capture_output=True, text=True, check=False
    )
    assert compiled.returncode == 0, compiled.stderr
