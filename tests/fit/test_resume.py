"""What a run takes from a checkpoint, and that it trains with what it prints."""

import json
import shutil
import threading
from pathlib import Path

import numpy as np
import onnxscript
import pytest
from onnxscript import opset18 as op
from safetensors.numpy import load_file

import ortclip
from ortclip.format.signature import entries_of
from tests.support import ROOT, infer, mlp, mlp_batch, normal, parse, relative_error, same_bits

DATA = mlp_batch(64)
SCHEDULE = '[schedule]\ndecay = "linear"\ntotal = 2\n'


@pytest.fixture
def train(run):
    """Returns what the command said, and its checkpoint."""
    np.savez("data.npz", **DATA)

    def command(name, options="", model="model.onnx", code=0):
        result = run(*f"train {model} --data data.npz --threads 1 -o {name}.onnx {options}".split())
        assert result[0] == code, result[2]
        return result[2], None if code else load_file(f"{name}.checkpoint.safetensors")

    return command


def fresh(**options):
    return ortclip.Trainer(ortclip.transform(mlp(), **options), "cpu", threads=1)


@pytest.mark.parametrize("how", ["--resume --epochs 2", "--state a.checkpoint.safetensors"])
def test_an_option_that_is_given_wins(train, how):
    Path("run.toml").write_text("[optimizer]\nlr = 0.25\n")
    train("a", "--max-norm 2 --lr 0.5")
    said, state = train("a" if "resume" in how else "b", f"{how} --max-norm 0.125 --config run.toml")
    assert (state["ortclip/max_norm"], state["ortclip/lr"], state["ortclip/updates"]) == (0.125, 0.25, 4)
    assert "clip at 0.125" in said and "lr 0.25," in said
    said, state = train("a" if "resume" in how else "b", f"{how.replace('2', '3')} --max-norm none")
    assert "no clip" in said and "ortclip/max_norm" not in state


def test_a_resume_keeps_the_options_that_are_not_given(train):
    Path("run.toml").write_text(
        'norm_type = inf\nlora = {targets = "w1", rank = 2, alpha = 6}\nloss = {name = "cross_entropy", '
        'label_smoothing = 0.1}\ngroups = [{params = ["*lora_A*"], lr = 0.02}]\nschedule = {warmup = 3}\n'
    )
    options = "--config run.toml --optimizer lamb --lr 0.05 --max-norm 0.5 --accumulate 2 --precision bf16"
    train("a", f"{options} --epochs 2")
    said, resumed = train("a", "--resume --epochs 4")
    assert same_bits(resumed, train("b", f"{options} --epochs 4")[1])
    assert all(part in said for part in ("bf16", "accumulate 2", "clip at 0.5", "lamb (lr 0.05", "group0/lr 0.02"))


def test_a_stored_step_keeps_a_rate_that_was_given_once(train, run):
    run("transform", "model.onnx")
    train("a", "--lr 0.5", "model.train.onnx")
    run("transform", "model.onnx", "--max-norm", "0.25")
    said, state = train("a", "--resume --epochs 2", "model.train.onnx")
    assert (state["ortclip/lr"], state["ortclip/max_norm"]) == (0.5, 0.25) and "at 0.25, adamw (lr 0.5," in said


def test_in_python_a_changed_setting_wins_and_a_steered_one_stays(tmp_path):
    first, second, options = fresh(), fresh(max_norm=0.25), {"checkpoint": tmp_path / "run.safetensors"}
    ortclip.train(first, DATA, on_record=lambda _: first.set(lr=0.5), **options)
    ortclip.train(second, DATA, epochs=2, resume=True, **options)
    assert (second.state()["ortclip/lr"], second.state()["ortclip/max_norm"]) == (0.5, 0.25)


def test_an_open_window_survives_another_loss_scale(tmp_path):
    def stop(record):
        if record["step"] == 2:
            raise MemoryError

    options = {"checkpoint": tmp_path / "run.safetensors", "checkpoint_every": 1, "resume": True}
    unbroken, resumed = (fresh(accumulate=2, optimizer="sgd", loss_scale=4.0) for _ in range(2))
    ortclip.train(unbroken, DATA)
    with pytest.raises(MemoryError):
        ortclip.train(fresh(accumulate=2, optimizer="sgd"), DATA, on_record=stop, **options)
    with pytest.raises(ortclip.Error, match="inside an accumulation window"):
        ortclip.train(fresh(optimizer="sgd"), DATA, **options)
    ortclip.train(resumed, DATA, **options)
    assert same_bits(resumed.state(), unbroken.state())


def test_a_new_run_has_its_own_schedule_and_an_empty_window(train):
    Path("run.toml").write_text(SCHEDULE)
    first = train("a", "--config run.toml")[1]
    said, second = train("b", "--config run.toml --state a.checkpoint.safetensors")
    expected = fresh(schedule=ortclip.Schedule("linear", total=2))
    expected.set_weights({name: first[name] for name in expected.weights()})
    ortclip.train(expected, DATA)
    assert same_bits(second, expected.state()) and "with new moments" in said

    halfway = fresh(accumulate=4)
    halfway.step(DATA)
    halfway.save("halfway.safetensors")
    train("c", "--batch-size 10 --accumulate 4 --state halfway.safetensors --log run.jsonl")
    updated = [json.loads(line)["updated"] for line in Path("run.jsonl").read_text().splitlines()]
    assert updated == [False, False, False, True, False, False, True]


def test_a_run_that_could_change_nothing_is_refused(train):
    Path("run.toml").write_text(SCHEDULE)
    train("a", "--config run.toml")
    assert "The schedule ended at update 2" in train("a", "--config run.toml --resume --epochs 2", code=2)[0]
    Path("run.toml").write_text(SCHEDULE.replace("2", "4"))
    assert train("a", "--config run.toml --resume --epochs 2")[1]["ortclip/updates"] == 4
    assert "learning rate is 0" in train("b", "--lr 0", code=2)[0]
    Path("run.toml").write_text("[schedule]\nwarmup = 5\n")
    assert "first of the warm-up" in train("b", "--config run.toml --accumulate 8", code=2)[0]
    np.savez("data.npz", x=DATA["x"], labels=np.full(64, -100))
    assert "was skipped" in train("c", code=2)[0]
    assert not Path("b.onnx").exists() and not Path("c.onnx").exists()


def test_tensors_of_another_meaning_are_refused(tmp_path):
    path = tmp_path / "run.safetensors"
    fresh(lora=ortclip.LoRA("w1", rank=2)).save(path)
    fresh(lora=ortclip.LoRA("w1", rank=2, alpha=2, seed=1)).load(path)
    with pytest.raises(ortclip.Error, match="lora alpha 2, and this step has 32"):
        fresh(lora=ortclip.LoRA("w1", rank=2, alpha=32)).load(path)
    fresh(optimizer="lamb").save(path)
    with pytest.raises(ortclip.Error, match="grad_averaging"):
        fresh(optimizer=ortclip.Lamb(grad_averaging=False)).load(path)


@pytest.mark.parametrize("as_stream", [False, True])
def test_a_best_loss_is_measured_again_on_other_data(as_stream, tmp_path):
    """The more it trains, the better it does on the first data and the worse on the second."""
    contrary = DATA | {"labels": (DATA["labels"] + 1) % 3}
    options = {"checkpoint": tmp_path / "run.safetensors", "resume": True, "keep_best": True}
    given = (lambda batch: [batch]) if as_stream else (lambda batch: batch)
    first, second = (fresh(optimizer=ortclip.AdamW(lr=0.05)) for _ in range(2))
    ortclip.train(first, DATA, validation=given(DATA), epochs=3, **options)
    run = ortclip.train(second, DATA, validation=given(contrary), epochs=4, **options)
    assert same_bits(first.weights(), second.weights())
    assert run.validation.loss == pytest.approx(first.evaluate(contrary).loss)
    # On data where every loss is higher than the old best, a later state must still be able to win.
    hard = {"x": DATA["x"] / 10, "labels": DATA["labels"]}
    options |= {"checkpoint": tmp_path / "other.safetensors"}
    ortclip.train(fresh(optimizer=ortclip.AdamW(lr=0.05)), DATA, validation=given(DATA), epochs=3, **options)
    records, third = [], fresh(optimizer=ortclip.AdamW(lr=0.05))
    run = ortclip.train(third, DATA, validation=given(hard), epochs=12, on_record=records.append, **options)
    losses = [record["validation_loss"] for record in records if "validation_loss" in record]
    assert first.evaluate(DATA).loss < run.validation.loss == min(losses) < first.evaluate(hard).loss


def test_runs_of_the_first_release_go_on(run):
    """The finished one was given --lr 0.05 and ended inside a window. The other was interrupted inside one."""
    shutil.copytree(ROOT / "graphs/format-1/runs", ".", dirs_exist_ok=True)
    common = "train model.train.onnx --data data.npz --batch-size 8 --validation 0.2 --keep-best --threads 1 --resume"
    code, _, said = run(*f"{common} --epochs 4".split())
    state, x = load_file("model.tuned.checkpoint.safetensors"), mlp_batch()["x"]
    assert code == 0 and "lr 0.05" in said and "from step 15" in said and state["ortclip/updates"] == 5
    best = ortclip.Trainer(ortclip.Step.load("model.train.onnx", "model.tuned.checkpoint.best.safetensors"))
    assert relative_error(infer("model.tuned.onnx", x=x)["logits"], best.predict({"x": x})["logits"]) < 1e-6

    assert run(*f"{common} --epochs 4 --checkpoint interrupted.safetensors -o resumed.onnx".split())[0] == 0
    assert run(*f"{common} --epochs 4 -o unbroken.onnx".split())[0] == 0
    resumed, unbroken = load_file("interrupted.safetensors"), load_file("unbroken.checkpoint.safetensors")
    assert max(relative_error(resumed[key], unbroken[key]) for key in unbroken) < 1e-5
    assert "also an input" in run("export", "model.train.onnx", "-o", "model.onnx")[2]


def test_another_thread_sees_the_state_between_two_steps(tmp_path):
    step = ortclip.transform(mlp(features=300, hidden=300))
    trainer, twin = (ortclip.Trainer(step, "cpu", threads=1) for _ in range(2))
    done, batch, seen = threading.Event(), mlp_batch(2, features=300), []

    def keep_stepping():
        while not done.is_set():
            trainer.step(batch)

    thread = threading.Thread(target=keep_stepping)
    thread.start()
    try:
        for count in range(5):
            trainer.save(tmp_path / "run.safetensors", properties={"count": count})
            assert twin.load(tmp_path / "run.safetensors") == {"count": count}
            seen += [twin.state(), trainer.state()]
    finally:
        done.set()
        thread.join()
    twin, steps = ortclip.Trainer(step, "cpu", threads=1), 0
    for state in seen:
        while steps < state["ortclip/updates"]:
            steps += twin.step(batch).updated
        assert same_bits(state, twin.state())


@pytest.mark.parametrize("given", [{}, {"lr": 0.1}, {"loss": "huber"}, {"optimizer": {"eps": 1e-3}}])
def test_a_run_that_python_resumes_keeps_its_options(given, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = parse("g (float[n, 2] x) => (float[n, 1] y) { y = MatMul(x, w) }", w=normal(2, 1))
    optimizer = {"name": "adamw", "lr": 0.1, "weight_decay": 0.9, "eps": 1e-3}
    chosen = {"loss": ortclip.Loss("huber", delta=0.2), "max_norm": None, "optimizer": optimizer}

    def losses(**options):
        records, data = [], {"x": normal(8, 2), "labels": normal(8, 1, seed=1)}
        ortclip.train(model, data, output="tuned.onnx", on_record=records.append, **options)
        return [record["loss"] for record in records]

    whole = losses(steps=6, **chosen)
    losses(steps=3, checkpoint="run.safetensors", **chosen)
    assert losses(steps=6, checkpoint="run.safetensors", resume=True, **given) == whole[3:]


def resumed(model, data, first, second):
    """The checkpoint after two steps with the first options, and two more with the second."""
    common = {"output": "tuned.onnx", "checkpoint": "run.safetensors", "batch_size": 4, "threads": 1}
    ortclip.train(model, data, steps=2, **common, **first)
    ortclip.train(model, data, steps=4, resume=True, **common, **second)
    return Path("run.safetensors")


@pytest.mark.parametrize("old_head", ["v", '"head.weight"'])
def test_a_new_rate_also_replaces_the_recipes_rate_for_the_head(old_head, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    body = f"a = MatMul(x, {old_head}) h = Tanh(a) y = MatMul(h, w)"
    weights = {old_head.strip('"'): normal(4, 40_000), "w": normal(40_000, 5)}
    model = parse(f"g (float[n, 4] x) => (float[n, 5] y) {{ {body} }}", **weights)
    rows = [",".join(map(str, [*row, index % 2])) for index, row in enumerate(normal(16, 4))]
    Path("rows.csv").write_text("\n".join(["a,b,c,d,label", *rows]))
    state = load_file(resumed(model, "rows.csv", {"head": 2}, {"head": 2, "lr": 0.5}))
    assert {rate.item() for name, rate in state.items() if name.endswith("/lr")} == {0.5}


def test_a_table_changes_only_the_keys_that_it_names(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first = {"loss_scale": {"init": 8, "growth_interval": 7}, "schedule": {"decay": "cosine", "warmup": 5, "total": 90}}
    path = resumed(mlp(), DATA, first, {"loss_scale": {"hysteresis": 2}, "schedule": {"decay": "linear"}})
    settings = entries_of(path)["settings"]
    assert {"init": 8, "growth_interval": 7, "hysteresis": 2}.items() <= settings["loss_scale"].items()
    assert {"decay": "linear", "warmup": 5, "total": 90}.items() <= settings["schedule"].items()


@onnxscript.script()
def huber(y: onnxscript.FLOAT[...], labels: onnxscript.FLOAT["n", 1]):  # noqa: F821
    return op.ReduceSum(op.Abs(y - labels), keepdims=0)


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ({"loss": huber}, {}, "your own loss, 'huber'. Give it again"),
        ({"optimizer": type("AdamW", (ortclip.SGD,), {})(lr=0.1)}, {}, "your own optimizer, 'adamw'. Give it again"),
        ({"loss": ["huber", "mse"]}, {"loss": {"delta": 0.1}}, "there are 2, so settings without a name"),
    ],
)
def test_what_a_checkpoint_cannot_bring_back_is_refused(first, second, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = parse("g (float[n, 2] x) => (float[n, 1] y) { y = MatMul(x, w) }", w=normal(2, 1))
    with pytest.raises(ortclip.Error, match=message):
        resumed(model, {"x": normal(8, 2), "labels": normal(8, 1, seed=1)}, first, second)


@pytest.mark.parametrize("rows", [4, 100], ids=["small", "large"])
def test_frozen_weights_are_compared_whole(rows, tmp_path):
    graph, table = "g (int64[n] i) => (float[n, 3] y) { e = Gather(t, i)  y = MatMul(e, w) }", normal(rows, 8)
    first, second = (
        ortclip.Trainer(ortclip.transform(parse(graph, t=t, w=normal(8, 3)), freeze=["t"]), threads=1)
        for t in (table, np.concatenate([table[:-1], -table[-1:]]))
    )
    first.save(tmp_path / "run.safetensors")
    first.load(tmp_path / "run.safetensors")
    with pytest.raises(ortclip.Error, match="frozen weights differ"):
        second.load(tmp_path / "run.safetensors")


def test_a_resume_without_the_first_runs_weights_is_refused(tmp_path, monkeypatch):
    """The frozen tensor is small enough to be embedded in the step's copy of the model."""
    monkeypatch.chdir(tmp_path)
    graph = "g (float[n, 6] x) => (float[n, 3] y) { h = MatMul(x, small)  y = MatMul(h, w) }"
    model, other = parse(graph, small=normal(6, 4), w=normal(4, 3)), normal(6, 4, seed=1)
    np.savez("other.npz", small=other)
    with pytest.raises(ortclip.Error, match=r"frozen weights differ.*--weights"):
        resumed(model, DATA, {"weights": "other.npz", "freeze": "small"}, {})
    resumed(model, DATA, {"weights": "other.npz", "freeze": "small"}, {"weights": "other.npz"})
    assert same_bits({"small": ortclip.transform("tuned.onnx").state["small"]}, {"small": other})
