import json

import numpy as np
import onnx
import pytest

import ortclip
from tests.support import infer, mlp, mlp_batch, normal, parse

CONFIG = """
precision = "fp16"
max_norm = "none"
freeze = ["b1"]
no_decay = true
loss = { name = "cross_entropy", label_smoothing = 0.1 }

[optimizer]
name = "lamb"
lr = 0.5
ratio_bounds = [0, inf]

[loss_scale]
init = 128
hysteresis = 2

[schedule]
decay = "cosine"
warmup = 2
total = 10

[[groups]]
params = ["w2", "b2"]
betas = [0.5, 0.9]
"""
FLAGS = """--precision fp16 --max-norm none --freeze b1 --no-decay --loss cross_entropy --label-smoothing 0.1
    --optimizer lamb --lr 0.01 --ratio-bounds 0,inf --scale-init 128 --hysteresis 2
    --schedule cosine --warmup 2 --total 10"""


def test_transform_train_export(run):
    code, out, _ = run("transform", "model.onnx", "--lr", "0.05", "--freeze", "b1")
    assert code == 0
    for said in ("is a guess", "Frozen (matches freeze): 'b1'", "dynamic from 65536", "clip at 1.0", "adamw"):
        assert said in out
    data = mlp_batch(200)
    np.savez("data.npz", **data)
    code, out, err = run("train", "model.train.onnx", "--data", "data.npz", "--epochs", "10", "-o", "tuned.onnx")
    assert code == 0
    assert all(word in err for word in ("cpu", "loss", "norm", "scale", "skip"))
    assert (infer("tuned.onnx", x=data["x"])["logits"].argmax(1) == data["labels"]).mean() > 0.9
    assert run("export", "model.train.onnx", "-o", "untrained.onnx")[0] == 0
    assert (infer("untrained.onnx", x=data["x"])["logits"] == infer(mlp(), x=data["x"])["logits"]).all()


def test_the_defaults_are_those_of_python(run, tmp_path):
    run("transform", "model.onnx")
    ortclip.transform("model.onnx").save("python.onnx")
    assert (tmp_path / "python.onnx").read_bytes() == (tmp_path / "model.train.onnx").read_bytes()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_flags_a_config_file_and_python_agree_and_flags_win(run, tmp_path, encoding):
    (tmp_path / "run.toml").write_text(CONFIG, encoding, newline="\r\n")
    from_file = run("transform", "model.onnx", "--config", "run.toml", "--lr", "0.01", "--json")
    from_flags = run("transform", "model.onnx", *FLAGS.split(), "--group", "w2 b2 betas=0.5,0.9", "--json")
    step = ortclip.transform(
        "model.onnx",
        precision="fp16",
        max_norm=None,
        freeze="b1",
        no_decay=True,
        loss=ortclip.Loss("cross_entropy", label_smoothing=0.1),
        optimizer=ortclip.Lamb(lr=0.01, ratio_bounds=(0, np.inf)),
        loss_scale=ortclip.DynamicLossScale(init=128, hysteresis=2),
        schedule=ortclip.Schedule("cosine", warmup=2, total=10),
        groups=[ortclip.Group(["w2", "b2"], betas=(0.5, 0.9))],
    )
    assert json.loads(from_file[1])["settings"] == json.loads(from_flags[1])["settings"] == step.signature.settings


def test_names_from_the_model_stay_text(run):
    model = parse("g (float[n, 6] x) => (float[n, 3] y) { y = MatMul(x, w) }", w=normal(6, 3))
    model.graph.initializer[0].name = model.graph.node[0].input[1] = "[red]\x1b[2Jw"
    onnx.save(model, "odd.onnx")
    out = run("transform", "odd.onnx")[1]
    assert "[red]\\x1b[2Jw" in out
    assert "\x1b" not in out


@pytest.mark.parametrize("command", [(), ("transform",), ("train",), ("check",)])
def test_the_help_shows_no_type_after_a_flag(run, command):
    code, out, _ = run(*command, "--help")
    assert code == 0 and "--help" in out and "<bool>" not in out
