"""The real GPU providers, loaded against stand-ins for the vendors' libraries. They place nodes, and run none."""

import functools
import json
import shutil
import subprocess
import sys

import onnx
import pytest

import ortclip
from ortclip.backends.rewrites import operators
from tests.backends import wheels
from tests.backends.models import NAMES, example, sizes
from tests.support import ROOT, parse

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="the stand-ins are for Linux")]

EVERY_STAGE = {"optimizer": "lamb", "clip_value": 1.0, "norm_type": 3, "accumulate": 2, "schedule": {"warmup": 2}}
REGISTRY = """
import json, onnxruntime.capi._pybind_state as state
kernels = [k for k in state.get_all_opkernel_def() if k.provider.startswith(("CUDA", "ROCM")) and not k.domain]
print(json.dumps([(k.op_name, k.version_range, k.type_constraints) for k in kernels]))
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    return functools.cache(lambda provider: wheels.install(provider, tmp_path_factory.mktemp(provider)))


def on_stand_ins(folder, *arguments, **environment):
    return wheels.python(folder, "tools/cuda_dry_run.py", *arguments, **environment)


@pytest.mark.parametrize(("provider", "fixed"), [("cuda", False), ("cuda", True), ("rocm", False)])
def test_only_shape_arithmetic_is_left_to_the_host(site, provider, fixed, tmp_path):
    """With fixed sizes not even that is, and the provider accepts graph capture."""
    for name in NAMES:
        model, _, options = example(name, dropout=True)
        for precision in ("fp32", "fp16", "bf16"):
            options = options | {"precision": precision, "target": provider, "shapes": sizes(name) if fixed else None}
            step = ortclip.transform(model, **options, **(EVERY_STAGE if name == "mlp" else {}))
            step.save(tmp_path / f"{name}-{precision}.onnx")
    output = on_stand_ins(site(provider), "tools/placement.py", *["--capture"] * fixed, *tmp_path.glob("*.onnx"))
    results = [json.loads(line) for line in output.splitlines()]
    assert len(results) == 3 * len(NAMES)
    for result in results:
        assert result.get("data_on_host") == result.get("copies_to_host") == [], result
        assert not (fixed and result["shape_arithmetic_on_host"]), result


def test_the_check_notices_a_step_that_is_not_adapted(site, tmp_path):
    model, _, options = example("gpt2")
    ortclip.transform(model, **options).save(tmp_path / "labels.onnx")  # CUDA pads no integers
    graph = "g (float[4] x) => (float[4] y) { a = Sin(x) b = Atan(a) y = Sin(b) }"
    onnx.save(parse(graph), tmp_path / "atan.onnx")
    output = on_stand_ins(site("cuda"), "tools/placement.py", tmp_path / "labels.onnx", tmp_path / "atan.onnx")
    labels, atan = map(json.loads, output.splitlines())
    assert any(node.startswith("Pad ") for node in labels["data_on_host"])
    assert atan["data_on_host"] and atan["copies_to_host"][0]["type"] == "FLOAT"
    assert "error" in json.loads(on_stand_ins(site("cuda"), "tools/placement.py", "--capture", tmp_path / "atan.onnx"))


@pytest.mark.parametrize(("provider", "table", "opset"), [("cuda", operators.CUDA, 20), ("rocm", operators.ROCM, 18)])
def test_the_tables_promise_only_what_the_provider_registers(site, provider, table, opset):
    registered = {}
    for name, (first, last), constraints in json.loads(on_stand_ins(site(provider), "-c", REGISTRY)):
        if onnx.defs.has(name, opset):
            schema = onnx.defs.get_schema(name, opset)
            if first == schema.since_version or first < schema.since_version <= last < 2**31 - 1:
                data = schema.inputs[name == "Where"].type_str if schema.inputs else ""
                registered.setdefault(name, set()).update(constraints.get(data) or constraints.get("T", ()))
    assert registered.keys() == table.keys()
    for name, types in table.items():
        if len(types) < len(operators.TYPES):
            assert {f"tensor({dtype.name.lower()})" for dtype in types} <= registered[name], name


@pytest.mark.parametrize("provider", ["cuda", "rocm", "migraphx"])
def test_trainer_on_the_real_provider(site, provider):
    flags = "-q", "--tb=short", "--noconftest"  # which would load Triton as an interpreter
    output = on_stand_ins(site(provider), "-m", "pytest", *flags, "tests/backends/on_dry_run.py")
    assert " passed" in output.splitlines()[-1]


def test_installing_leaves_the_gpu_wheel_alone(tmp_path):
    """Asked as if nothing were installed, pip would bring no runtime, so it can overwrite none."""
    for name in ("pyproject.toml", "setup.py", "README.md"):
        shutil.copy(ROOT / name, tmp_path)
    shutil.copytree(ROOT / "ortclip", tmp_path / "ortclip")
    command = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "-q",
        "--dry-run",
        "--ignore-installed",
        "--report",
        "-",
        tmp_path,
    ]
    report = json.loads(subprocess.run(command, capture_output=True, text=True, check=True).stdout)
    names = {item["metadata"]["name"].lower() for item in report["install"]}
    assert "ortclip" in names and not any(name.startswith("onnxruntime") for name in names)
