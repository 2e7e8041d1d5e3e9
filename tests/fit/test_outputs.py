"""A file is replaced only if it was named as the output, or if the same run or step made it."""

import os
import shutil
import stat
from pathlib import Path

import numpy as np
import onnx
import pytest
from safetensors.numpy import load_file, save_file

import ortclip
from ortclip.graph import io
from tests.support import mlp, mlp_batch, same_bits

DATA = mlp_batch(40)
TRAIN = "train model.train.onnx --data data.npz --threads 1"


def files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.fixture
def ortclip_(run):
    """Runs a command, which must succeed, or else be refused with `refused` in its message and change no file."""
    np.savez("data.npz", **DATA)
    run("transform", "model.onnx")

    def command(line, refused=None):
        before = files()
        code, _, err = run(*line.split())
        assert code == (2 if refused else 0), err
        assert not refused or (refused in err and files() == before), err

    return command


@pytest.fixture(scope="module")
def trainer():
    return ortclip.Trainer(ortclip.transform(mlp()), "cpu", threads=1)


def test_a_default_name_replaces_only_the_same_runs_result(ortclip_):
    ortclip_(TRAIN)
    ortclip_("export model.train.onnx", refused="model.tuned.onnx: exists already")
    ortclip_(TRAIN, refused="model.tuned.onnx: exists already")
    ortclip_("export model.train.onnx --checkpoint model.tuned.checkpoint.safetensors")  # the same bytes
    ortclip_(f"{TRAIN} --resume --epochs 2")
    ortclip_(f"{TRAIN} -o model.tuned.onnx")
    ortclip_(f"{TRAIN} -o model.tuned.onnx --checkpoint other.safetensors --epochs 3")
    ortclip_(f"{TRAIN} --resume --epochs 2", refused="model.tuned.onnx: exists already")
    ortclip_(f"{TRAIN} -o model.tuned.onnx", refused="model.tuned.checkpoint.safetensors: exists already")


def test_a_default_name_replaces_only_a_step_of_the_same_model(ortclip_):
    ortclip_("transform model.onnx --lr 0.1")
    onnx.save(mlp(hidden=4), "other.onnx")
    ortclip_("transform other.onnx -o model.train.onnx")
    ortclip_("transform model.onnx", refused="model.train.onnx: exists already")
    shutil.copy("model.onnx", "other.train.onnx")
    ortclip_("transform other.onnx", refused="other.train.onnx: exists already")


def test_files_beside_the_output_are_not_named_by_it(ortclip_, trainer, monkeypatch):
    save_file({"pretrained": np.ones(3, np.float32)}, "hub.safetensors", {"format": "pt"})
    ortclip_("transform model.onnx -o hub.onnx", refused="hub.safetensors: exists already")
    trainer.save("trained.safetensors")
    ortclip_("transform model.onnx -o trained.onnx", refused="trained.safetensors: exists already")
    trainer.save("a.checkpoint.safetensors")
    ortclip_(f"{TRAIN} -o a.onnx", refused="a.checkpoint.safetensors: exists already")
    trainer.save("b.checkpoint.best.safetensors")
    ortclip_(f"{TRAIN} -o b.onnx --keep-best --validation 0.2", refused="b.checkpoint.best.safetensors: exists")

    monkeypatch.setattr(io, "_MOST_INLINE_BYTES", 0)
    Path("large.onnx.data").write_text("of another model")
    large = [ortclip.transform(mlp(hidden=size)) for size in (100, 200)]
    with pytest.raises(ortclip.Error, match=r"large\.onnx\.data: exists already"):
        large[0].export("large.onnx")
    for step in large:
        step.export("own.onnx")
    assert onnx.load("own.onnx").graph.initializer[0].dims == [6, 200]


def test_a_stored_step_spares_its_model(ortclip_):
    ortclip_("transform model.onnx -o step.onnx")
    os.mkdir("moved")
    for name in ("step.onnx", "step.safetensors"):
        shutil.move(name, "moved")
    os.symlink("model.onnx", "link.onnx")
    ortclip_("export moved/step.onnx -o link.onnx", refused="also an input")
    ortclip_("train moved/step.onnx --data data.npz -o model.onnx", refused="also an input")
    for write in (ortclip.Step.load("moved/step.onnx").save, ortclip.Trainer("moved/step.onnx").export):
        with pytest.raises(ortclip.Error, match="also an input"):
            write("model.onnx")
    shutil.copy("model.onnx", "copy.onnx")
    ortclip_("export moved/step.onnx -o copy.onnx")
    assert onnx.load("model.onnx") == mlp()


@pytest.mark.skipif(os.name != "posix", reason="uses links and modes")
def test_a_replaced_file_keeps_its_permissions_and_its_links(trainer, tmp_path):
    (tmp_path / "disk").mkdir()
    step = ortclip.transform(mlp())
    for name, write in (
        ("tuned.onnx", trainer.export),
        ("run.safetensors", trainer.save),
        ("step.safetensors", lambda path: step.save(path.with_suffix(".onnx"))),
    ):
        link, target = tmp_path / name, tmp_path / "disk" / name
        link.symlink_to(target)
        write(link)
        target.chmod(0o640)
        first = target.stat().st_ino
        write(link)
        assert link.is_symlink() and target.stat().st_ino != first and stat.S_IMODE(target.stat().st_mode) == 0o640
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ortclip.Error, match="a pipe"):
        trainer.export(tmp_path / "pipe")


def test_a_name_tells_what_the_file_holds(trainer, tmp_path):
    for name, write in (
        ("x.safetensors", trainer.export),
        ("x.NPZ", trainer.export),
        ("x.onnx", trainer.save),
        ("x.onnx", lambda path: ortclip.train(trainer, DATA, log=path)),
    ):
        with pytest.raises(ortclip.Error, match="is a name for"):
            write(tmp_path / name)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("option", ["checkpoint", "log"])
def test_two_runs_cannot_hold_one_file(trainer, option, tmp_path):
    def meanwhile(_):
        with pytest.raises(ortclip.Error, match="in use by another run"):
            ortclip.train(trainer, DATA, **{option: tmp_path / "link"})

    (tmp_path / "link").symlink_to(tmp_path / "run")
    ortclip.train(trainer, DATA, on_record=meanwhile, **{option: tmp_path / "run"})
    ortclip.train(trainer, DATA, **{option: tmp_path / "link"})
    assert sorted(os.listdir(tmp_path)) == ["link", "run"]


class Kill(BaseException):
    pass


def best_run(path, lr, kill_at=None, **options):
    def note(record):
        if record["step"] == kill_at:
            raise Kill

    trainer = ortclip.Trainer(ortclip.transform(mlp(), optimizer=ortclip.AdamW(lr=lr)), "cpu", threads=1)
    options = {"epochs": 8, "validation": 0.25, "keep_best": True, "checkpoint": path} | options
    return ortclip.train(trainer, DATA, on_record=note, **options)


def test_a_best_state_stays_until_the_next_run_has_a_checkpoint(tmp_path):
    first = best_run(tmp_path / "run.safetensors", 0.3)
    with pytest.raises(Kill):
        best_run(tmp_path / "run.safetensors", 1e-5, kill_at=3)
    assert best_run(tmp_path / "run.safetensors", 0.3, resume=True).validation == first.validation


def test_a_kill_between_a_checkpoint_and_its_best_state_loses_neither(tmp_path, monkeypatch):
    def kill(*_):
        raise Kill

    unbroken = best_run(tmp_path / "unbroken.safetensors", 0.3)
    with monkeypatch.context() as patch, pytest.raises(Kill):
        patch.setattr("ortclip.fit.outputs.move_into_place", kill)
        best_run(tmp_path / "run.safetensors", 0.3)
    assert best_run(tmp_path / "run.safetensors", 0.3, resume=True) == unbroken
    assert same_bits(*(load_file(tmp_path / f"{name}.best.safetensors") for name in ("run", "unbroken")))
