"""What reading may cost, and what a full disk, a signal or a file that changes does to a run."""

import os
import subprocess
import sys
import time

import numpy as np
import pytest

import ortclip
from tests.data.small import TEMPLATE, bigrams, json_lines, read, regressor, watched
from tests.support import normal

CHAT = [{"role": "user", "content": "good"}, {"role": "assistant", "content": "yes"}]
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limits and /proc")


def python(program, folder):
    command = [sys.executable, "-c", f"import resource, signal, ortclip, numpy as np\n{program}"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=120, check=False)


@linux_only
@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{% set r = range(100000) | list %}{% for x in r if r | sum < 0 %}{% endfor %}", "ran for more than"),
        ("{% set x = messages[0].content | center(900000000) %}", "too much memory"),
    ],
)
def test_a_templates_time_and_memory_are_capped(template, message, tmp_path, monkeypatch):
    monkeypatch.setattr("ortclip.data.templates._MOST_SECONDS", 0.5)
    with pytest.raises(ortclip.Error, match=message):
        read(bigrams(tmp_path, template + TEMPLATE), [{"messages": CHAT}])


def test_arrays_that_are_saved_again_during_a_run_are_refused(tmp_path):
    (arrays := tmp_path / "arrays").mkdir()
    np.save(arrays / "x.npy", normal(2000, 3)), np.save(arrays / "labels.npy", normal(2000, 1))
    trainer = ortclip.Trainer(ortclip.transform(regressor(tmp_path / "m.onnx"), loss="mse"))
    for other in (normal(2000, 3, seed=1), normal(9, 3)):
        with pytest.raises(ortclip.Error, match=r"x\.npy: has changed during the run"):
            ortclip.train(trainer, arrays, steps=5, on_record=lambda _, x=other: np.save(arrays / "x.npy", x))


@linux_only
@pytest.mark.slow
def test_a_full_disk_ends_a_run_and_is_named(tmp_path):
    regressor(tmp_path / "m.onnx")
    (tmp_path / "t.csv").write_text("a,b,c,label\n" + "1,2,3,0.5\n" * 1000)
    program = """
signal.alarm(60)
trainer = ortclip.Trainer(ortclip.transform("m.onnx", loss="mse"), threads=1)
resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000))
for data in ("t.csv", {"x": np.ones((4, 3)), "labels": np.ones((4, 1))}):
    try:
        ortclip.train(trainer, data, steps=100, tensorboard="board")
    except ortclip.Error as error:
        print(error)
"""
    done = python(program, tmp_path)
    table, board = done.stdout.splitlines()
    assert "Set TMPDIR" in table and board.startswith("board: cannot be written") and not done.stderr


@linux_only
@pytest.mark.slow
def test_a_kill_while_reading_leaves_no_copy_of_the_table(tmp_path):
    regressor(tmp_path / "m.onnx")
    (tmp_path / "t.csv").write_text("a,b,c,label\n" + "1,2,3,0.5\n" * 500_000)
    (temporary := tmp_path / "temporary").mkdir()
    command = [sys.executable, "-m", "ortclip", "train", "m.onnx", "--data", "t.csv"]
    with subprocess.Popen(command, cwd=tmp_path, env=os.environ | {"TMPDIR": str(temporary)}) as process:
        while f"{temporary}/#" not in subprocess.getoutput(f"ls -l /proc/{process.pid}/fd"):
            assert process.poll() is None
            time.sleep(0.05)
        process.kill()
    assert not [file for file in temporary.rglob("*") if file.is_file() and b"1,2,3" in file.read_bytes()]


@linux_only
@pytest.mark.slow
def test_long_texts_that_are_cut_short_need_little_memory(tmp_path):
    bigrams(tmp_path)
    json_lines(tmp_path / "t.jsonl", *[{"text": "so " * 20_000}] * 128)
    program = """
peak = lambda: int(next(x for x in open("/proc/self/status") if "VmHWM" in x).split()[1]) >> 10
ortclip.train("model.onnx", {"text": ["so"]}, text="text", steps=2, output="a.onnx")
before = peak()
ortclip.train("model.onnx", "t.jsonl", steps=2, max_length=16, output="b.onnx")
print(peak() - before)
"""
    assert int(python(program, tmp_path).stdout) < 150  # MiB, for 7 MiB of text


@pytest.mark.slow
def test_labels_do_not_cost_rows_times_classes(tmp_path):
    def seconds(classes):
        rows = "".join(f"1,2,3,product {row % classes}\n" for row in range(300_000))
        (tmp_path / "t.csv").write_text(f"a,b,c,label\n{rows}")
        start = time.process_time()
        watched(regressor(tmp_path / "m.onnx", outputs=3), tmp_path / "t.csv")
        return time.process_time() - start

    assert seconds(30_000) < 4 * seconds(10)
