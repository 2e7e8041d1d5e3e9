"""Each kernel is held to its portable body."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx_ir as ir
import pytest
from numpy.testing import assert_allclose

import ortclip
from ortclip.backends.cpu import library
from tests.support import ROOT, Stages, mlp, mlp_batch, normal, same_bits

SHAPES = [(), (0,), (1,), (15,), (3, 0, 2), (17, 61), (32769,), (3, 33333)]
OPTIMIZERS = [ortclip.Adam(weight_decay=0.1), ortclip.AdamW(), ortclip.Lamb(), ortclip.Lamb(l2=0.1)]


def trained(optimizer, fused, threads):
    weights = {f"w{index}": normal(*shape, seed=index) for index, shape in enumerate(SHAPES)}
    stages = Stages(weights, fused, threads=threads, optimizer=optimizer, no_decay=True)
    operators = {node.op_type for node in stages.trainer._bound.session.model.graph if node.domain == "ortclip"}
    kernel = "Lamb" if isinstance(optimizer, ortclip.Lamb) else "Adam"
    assert operators == ({"SumOfSquares", "Scalars", kernel} if fused else set())
    for step, poison in enumerate([0, np.inf, 0, np.nan, 0]):
        gradients = {name: normal(*w.shape, seed=50 + step) for name, w in weights.items()}
        gradients["w7"][-1, -1] += poison
        assert stages.step(**gradients).skipped == (poison != 0)
    return stages.trainer.state()


@pytest.mark.parametrize("optimizer", OPTIMIZERS, ids=range(len(OPTIMIZERS)))
def test_kernels_equal_their_bodies_on_any_number_of_threads(optimizer):
    portable, fused = trained(optimizer, False, 2), trained(optimizer, True, 1)
    for key, expected in portable.items():
        assert_allclose(fused[key], expected, rtol=1e-6, atol=1e-9, err_msg=key)
    assert same_bits(fused, trained(optimizer, True, 2))
    assert same_bits(fused, trained(optimizer, True, 5))


@pytest.mark.slow
@pytest.mark.parametrize("lanes", [4, 16])
def test_every_kernel_under_address_sanitizer_at_other_vector_widths(tmp_path, lanes):
    for name in ("ortclip", "tests"):
        shutil.copytree(ROOT / name, tmp_path / name)
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    (built,) = (tmp_path / "ortclip/backends/cpu").glob("_cpu*.so")
    flags = [
        "-shared",
        "-fPIC",
        "-O1",
        "-g",
        "-fsanitize=address,undefined",
        "-fno-sanitize-recover=all",
        "-ffp-contract=off",
    ]
    subprocess.run(
        ["cc", *flags, f"-DPLAIN_LANES={lanes}", "-o", built, *built.parent.glob("src/*.c"), "-lm"], check=True
    )
    preloaded = [
        subprocess.check_output(["cc", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    environment = {"LD_PRELOAD": " ".join(preloaded), "ASAN_OPTIONS": "detect_leaks=0"}
    run = subprocess.run(
        [sys.executable, "-m", "pytest", "-qsx", "tests/kernels"],
        cwd=tmp_path,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        check=False,
    )
    assert run.returncode == 0, run.stdout[-2000:] + run.stderr[-4000:]


def test_an_edited_body_is_not_replaced():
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
    assert {"SumOfSquares", "Adam"} <= {node.op_type for node in running.graph}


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
