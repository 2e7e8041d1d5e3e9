"""What a GPU backend's kernels may count on, tried in the interpreter's mode with standard operators in their place."""

import gc
import weakref

import ml_dtypes
import numpy as np
import onnx_ir as ir
import pytest

import ortclip
from ortclip.backends.backend import Fused, inline
from ortclip.backends.cpu.library import cpu_library
from ortclip.backends.gpu import backend
from ortclip.backends.registry import BACKENDS
from ortclip.backends.rewrites.randomness import COUNTER
from ortclip.graph.editor import Editor
from ortclip.graph.io import load_model
from ortclip.runtime.in_place import updatable_in_place
from tests.support import mlp, mlp_batch, parse, same_bits


@pytest.fixture(autouse=True)
def interpreter(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")


class Held:
    pass


def mirroring(master, dtype):
    def fuse(model, provider, device_id, request):
        inline(model := model.clone())
        edit, new = Editor(model), next(v for v in model.graph.outputs if v.name == f"{master}.next")
        edit.output("copy.next", edit.Cast(new, to=int(dtype)), edit.input("copy", dtype, new.shape))
        counter = edit.input(COUNTER, ir.DataType.INT64, [])
        edit.output(f"{COUNTER}.next", edit.Add(counter, 1), counter)
        return Fused(model, state={COUNTER: np.zeros((), np.int64)}, mirrors={"copy": master}, held=Held())

    return fuse


@pytest.mark.parametrize("capture", [False, True])
@pytest.mark.parametrize("dtype", [ir.DataType.FLOAT16, ir.DataType.BFLOAT16])
def test_added_state_follows_its_master_and_stays_out_of_checkpoints(monkeypatch, tmp_path, dtype, capture):
    step = ortclip.transform(mlp(), shapes={"batch": 16})
    master = step.parameters[0]
    monkeypatch.setattr(backend, "fuse", mirroring(master, dtype))
    trainer, usual = ortclip.Trainer(step, "cuda", capture=capture), ortclip.Trainer(step, "cpu", fused=False)
    start = trainer._bound.read(COUNTER).item()

    def follows():
        return trainer._bound.read("copy").tobytes() == trainer.weights()[master].astype(dtype.numpy()).tobytes()

    assert trainer.provider == "cuda" and follows() and same_bits(trainer.state(), step.state)
    trainer.save(tmp_path / "start.safetensors")
    for _ in range(3):
        assert trainer.step(mlp_batch()) == usual.step(mlp_batch()) and follows()
    assert same_bits(trainer.state(), usual.state()) and trainer._bound.read(COUNTER) == start + 3 > 3
    trainer.set_weights({master: step.state[master] / 3})
    assert follows()
    trainer.load(tmp_path / "start.safetensors")
    assert follows() and same_bits(trainer.state(), step.state)

    held = weakref.ref(trainer._bound.session.added.held)
    gc.collect()
    assert held() is not None


def test_the_hook_is_told_what_was_asked_and_can_run_models(monkeypatch):
    seen, x = [], np.array([3, 257, 300], ml_dtypes.bfloat16)
    square = load_model(parse("g (bfloat16[3] x) => (bfloat16[3] y) { y = Mul(x, x) }"))
    widen = load_model(parse("g (bfloat16[3] x) => (float[3] y) { y = Cast <to = 1> (x) }"))

    def fuse(model, provider, device_id, request):
        seen.append((device_id, request.carries_state, request.fused))
        assert request.run(square, [{"x": x}], None)[0][0].tobytes() == (x * x).tobytes()
        assert request.run(widen, [{"x": x}], cpu_library()._name)[0][0].tolist() == [3, 256, 300]
        return

    monkeypatch.setattr(backend, "fuse", fuse)
    step = ortclip.transform(mlp())
    for fused in (False, None, True):
        ortclip.Trainer(step, "cuda", fused=fused)
    assert seen == [(0, True, None), (0, True, True)]
    assert ortclip.Trainer(step).provider == "cpu"


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_the_interpreter_rounds_the_other_nodes(precision):
    step = ortclip.transform(mlp(), precision=precision, loss_scale=128)
    actual, expected = (ortclip.Trainer(step, name, fused=False).step(mlp_batch()) for name in ("cuda", "cpu"))
    assert actual == expected
    assert actual.loss != ortclip.Trainer(ortclip.transform(mlp()), "cpu").step(mlp_batch()).loss


def launching(body, overwrites=True):
    text = f"g (int64[1] n, half[4] w) => (half[4] next, half[4] y) {{ {body} }}".replace("half", "float16")
    model = ir.from_proto(parse(text))
    model.graph.outputs[0].name = "w.next"
    if overwrites:
        model.graph.outputs[0].metadata_props["ortclip.overwrites"] = "w"
    return model


@pytest.mark.parametrize("name", ["cuda", "rocm", "cpu"])
def test_rewrites_leave_a_launch_alone(name):
    model = launching("next, y = ortclip.Launch(n, w)")
    BACKENDS[name].by_name().adapt(model)
    assert [node.op_type for node in model.graph] == ["Launch"]


@pytest.mark.parametrize(
    ("body", "overwrites", "in_place"),
    [
        ("y = Neg(w)  next = ortclip.Launch(n, w, y)", True, True),
        ("y = Neg(w)  next = ortclip.Launch(n, w, y)", False, False),
        ("y = Neg(w)  next = ortclip.Launch(n, y)", False, True),
        ("y = Neg(w)  next = ortclip.Launch(n, w)", True, False),
        ("y = Neg(w)  s = Shape(y)  next = ortclip.Launch(s, w)", True, False),
        ("v = Identity(w)  a = Abs(v)  y = Neg(v)  next = ortclip.Launch(n, w, a)", True, False),
        ("v = Identity(w)  next, y = ortclip.Launch(n, w, v)", True, False),
        ("y = Identity(w)  a = Abs(y)  next = ortclip.Launch(n, a)", True, False),
        ("s = Shape(w)  next = ortclip.Launch(n, w)  y = Reshape(next, s)", True, True),
    ],
)
def test_a_launch_writes_in_place_only_after_every_other_read(body, overwrites, in_place):
    assert updatable_in_place(launching(body, overwrites).graph) == ({"w"} if in_place else set())
