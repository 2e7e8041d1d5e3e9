"""Each mistake gets one message that names it, and changes nothing."""

import numpy as np
import pytest

import ortclip
from tests.support import mlp, mlp_batch, normal, parse, same_bits


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"max_norm": -1}, "max_norm"),
        ({"max_norm": float("nan")}, "max_norm"),
        ({"max_norm": True}, "max_norm"),
        ({"max_nrom": 1}, "'max_norm'"),
        ({"clip_eps": -1e-6}, "clip_eps"),
        ({"norm_type": 0}, "norm_type"),
        ({"accumulate": 0}, "accumulate"),
        ({"accumulate": 2.5}, "accumulate"),
        ({"precision": "fp8"}, "precision"),
        ({"loss_scale": 0}, "loss_scale"),
        ({"loss_scale": "big"}, "loss_scale"),
        ({"loss_scale": {"floor": 8, "ceiling": 4}}, "floor"),
        ({"loss_scale": {"backoff_factor": 2}}, "backoff_factor"),
        ({"optimizer": "adagrad"}, "optimizer"),
        ({"optimizer": ortclip.AdamW}, "optimizer"),
        ({"optimizer": {"betas": (0.9, 1)}}, "beta2"),
        ({"optimizer": {"lr": -1}}, "lr"),
        ({"optimizer": {"lr": "fast"}}, "lr"),
        ({"optimizer": {"momentum": 0.9}}, "momentum"),
        ({"optimizer": {"name": "lamb", "ratio_bounds": (2, 1)}}, "ratio_bounds"),
        ({"schedule": {"decay": "cosine", "warmup": 1.5}}, "warmup"),
        ({"schedule": {"decay": "linear", "warmup": 9, "total": 5}}, "total"),
        ({"groups": [{"params": "w*", "rate": 1}]}, "rate"),
        ({"loss": {"name": "mse", "label_smoothing": 0.1}}, "label_smoothing"),
        ({"loss": lambda y: y}, "onnxscript"),
        ({"freeze": 3}, "freeze"),
    ],
)
def test_senseless_options_are_refused_before_any_work(options, named):
    with pytest.raises(ortclip.Error, match=named):
        ortclip.transform("never opened.onnx", **options)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"freeze": ["w1", "encoder.*"]}, "'encoder.*' matches no"),
        ({"train": "W1"}, "'W1' matches no"),
        ({"freeze": "*"}, "Nothing would train"),
        ({"keep_fp32": "Conv"}, "'Conv' matches no"),
        ({"groups": [ortclip.Group("w*", lr=1), ortclip.Group("*1", lr=2)]}, "'w1' is in two groups"),
        ({"loss": "crossentropy"}, "Did you mean 'cross_entropy'"),
        ({"loss": "logits"}, "a loss is one float"),
        ({"output": "scores"}, "'scores'"),
        ({"class_axis": 2}, "class_axis"),
        ({"loss": ortclip.Loss("cross_entropy", class_weights=[1, 2])}, "3 classes"),
        ({"report": "trust_ratio"}, "trust_ratio"),
    ],
)
def test_options_that_do_not_fit_the_model_are_refused(options, named):
    with pytest.raises(ortclip.Error, match=named):
        ortclip.transform(mlp(), **options)


BATCH = mlp_batch()


@pytest.mark.parametrize(
    ("batch", "named"),
    [
        ({"x": BATCH["x"]}, "lacks 'labels'"),
        ({"x": BATCH["x"], "label": BATCH["labels"]}, "Did you mean 'labels'"),
        (BATCH | {"x": normal(16, 7)}, r"'x' has the shape \[16, 7\]"),
        (BATCH | {"x": BATCH["x"].astype(str)}, "'x' must be float32"),
        (BATCH | {"x": [[1], [2, 3]]}, "'x' is no array"),
        (BATCH | {"labels": BATCH["labels"] + 0.5}, "'labels'"),
        (BATCH | {"labels": BATCH["labels"][:1]}, "16 in 'x' but 1 in 'labels'"),
        (BATCH | {"labels": np.arange(16)}, "holds 3 in row 3"),
        (BATCH | {"labels": np.full(16, -1)}, "holds -1 in row 0"),
        ({name: array[:0] for name, array in BATCH.items()}, "no rows"),
        (list(BATCH.values()), "a dict of arrays"),
    ],
)
def test_a_bad_batch_changes_nothing(batch, named):
    trainer = ortclip.Trainer(ortclip.transform(mlp()), "cpu")
    before = trainer.state()
    with pytest.raises(ortclip.Error, match=named):
        trainer.step(batch)
    assert same_bits(before, trainer.state())


def test_a_run_that_fails_changes_nothing(fused, capfd):
    graph = "g (float[n, s] x) => (float[n, 3] y) { pairs = Reshape(x, shape)  y = MatMul(pairs, w) }"
    model = parse(graph, shape=[0, 2], w=normal(2, 3))
    trainer, twin = (ortclip.Trainer(ortclip.transform(model), "cpu", fused=fused) for _ in range(2))
    good = {"x": normal(2, 2), "labels": [0, 1]}
    for _ in range(3):
        with pytest.raises(ortclip.Error, match="state is unchanged"):
            trainer.step(good | {"x": normal(2, 3)})
        trainer.step(good), twin.step(good)
        assert same_bits(trainer.state(), twin.state())
    assert not capfd.readouterr().err


def test_a_named_provider_never_falls_back():
    with pytest.raises(ortclip.Error, match="'rocm' is not in this ONNX Runtime"):
        ortclip.Trainer(ortclip.transform(mlp()), "rocm")


def test_a_bad_hyperparameter_or_checkpoint_changes_nothing(tmp_path):
    trainer = ortclip.Trainer(ortclip.transform(mlp()), "cpu")
    ortclip.Trainer(ortclip.transform(mlp(hidden=9)), "cpu").save(tmp_path / "other.safetensors")
    before = trainer.state()
    with pytest.raises(ortclip.Error, match="max_norm"):
        trainer.set(lr=0.5, max_norm=-1)
    with pytest.raises(ortclip.Error, match="another"):
        trainer.load(tmp_path / "other.safetensors")
    assert same_bits(before, trainer.state())


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ("transform missing.onnx", "missing.onnx: no such file"),
        ("transform cut.onnx", "cut.onnx: is not a valid ONNX model"),
        ("transform empty.onnx", "empty.onnx: is not a valid ONNX model"),
        ("transform model.train.onnx", "already a training step"),
        ("transform model.onnx --max-norm big", "max_norm"),
        ("transform model.onnx --frobnicate", "frobnicate"),
        ("transform model.onnx --freeze nothing*", "matches no parameter"),
        ("transform model.onnx --loss-scale 128 --hysteresis 2", "hysteresis"),
        ("transform model.onnx --config model.onnx", "not valid TOML"),
        ("transform model.onnx --config typo.toml", "Did you mean 'weight_decay'"),
        ("transform model.onnx -o model.onnx", "would be overwritten"),
        ("transform model.onnx -o nowhere/step.onnx", "does not exist"),
        ("train model.train.onnx --data cut.onnx", "cut.onnx"),
        ("train model.train.onnx --data wrong.npz", "labels"),
        ("export model.onnx", "not a training step"),
        ("export model.train.onnx --checkpoint cut.onnx", "not a whole safetensors file"),
        ("export model.train.onnx -o model.train.onnx", "would be overwritten"),
    ],
)
def test_the_command_line_exits_with_2_and_touches_no_file(run, tmp_path, arguments, named):
    assert run("transform", "model.onnx")[0] == 0
    (tmp_path / "cut.onnx").write_bytes((tmp_path / "model.onnx").read_bytes()[:200])
    (tmp_path / "empty.onnx").touch()
    (tmp_path / "typo.toml").write_text("[optimizer]\nweight_decoy = 0.1")
    np.savez(tmp_path / "wrong.npz", x=BATCH["x"], labels=np.arange(16))
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    code, out, err = run(*arguments.split())
    assert (code, out) == (2, "")
    assert named in err
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_sparse_initializers_are_refused_as_such():
    model = mlp()
    model.graph.sparse_initializer.add().values.CopyFrom(model.graph.initializer.pop())
    with pytest.raises(ortclip.Error, match="sparse initializers"):
        ortclip.transform(model)


def test_a_batch_like_the_last_is_still_checked():
    trainer, batch = ortclip.Trainer(ortclip.transform(mlp()), "cpu"), mlp_batch()
    trainer.step(batch)
    before = trainer.state()
    for wrong, message in [
        (batch | {"labels": batch["labels"] + 3}, "Labels are 0 to 2"),
        (batch | {"labels": batch["labels"].view(np.float64)}, "must be int64"),
        (batch | {"x": batch["x"][:5]}, "is 5 in"),
        (batch | {"extra": [1]}, "no input"),
        ({"x": batch["x"], "extra": [1]}, "no input"),
    ]:
        with pytest.raises(ortclip.Error, match=message):
            trainer.step(wrong)
    assert same_bits(before, trainer.state())
    twin = ortclip.Trainer(ortclip.transform(mlp()), "cpu")
    twin.step(batch)
    for _ in range(2):
        assert trainer.step(batch | {"x": np.asfortranarray(batch["x"])}) == twin.step(batch)
