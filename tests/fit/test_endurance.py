"""Kills, signals, a full disk and a long run."""

import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

import ortclip
from tests.support import cli, mlp, mlp_batch

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses fork, resource limits and /proc")

TRAIN = "train step.onnx --data data.npz --batch-size 16 --threads 1 --resume"
# Forks one run for each line of arguments, which spares fifty imports. It prints the run's id, then how it ended.
LAUNCHER = """
import os, sys
import onnxruntime, ortclip.cli, ortclip.cli.config, ortclip.cli.progress, ortclip.fit.loop
for line in sys.stdin:
    if not (child := os.fork()):
        os.dup2(2, 1)
        sys.argv[1:] = line.split()
        try:
            ortclip.cli.main()
        except SystemExit as stop:
            os._exit(stop.code or 0)
    print(child, flush=True)
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
"""


@pytest.fixture
def folder(tmp_path):
    ortclip.transform(mlp(hidden=256), accumulate=3).save(tmp_path / "step.onnx")
    np.savez(tmp_path / "data.npz", **mlp_batch(200))
    return tmp_path


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def position(checkpoint):
    """The step of a checkpoint, which must be whole."""
    from ortclip.transforms.step import read_state

    step = ortclip.Step.load(checkpoint.with_name("step.onnx"))
    return read_state(step, checkpoint)[1]["position"]["step"] if checkpoint.exists() else 0


def same_files(folder, *suffixes):
    return all((folder / f"broken.{s}").read_bytes() == (folder / f"unbroken.{s}").read_bytes() for s in suffixes)


@pytest.mark.slow
def test_fifty_kills_lose_nothing(folder, record_property):
    checkpoint, chance, reached, during_a_save = folder / "broken.checkpoint.safetensors", random.Random(0), 0, 0
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", LAUNCHER], cwd=folder, **pipes) as launcher:

        def start(name, options):
            line = f"{TRAIN} --validation 0.1 --keep-best -o {name}.onnx --log {name}.jsonl {options}"
            print(line, file=launcher.stdin, flush=True)
            return int(launcher.stdout.readline())

        def written():
            return checkpoint.exists() and checkpoint.stat().st_mtime_ns

        for kill in range(50):
            before, child = written(), start("broken", "--steps 1000000 --checkpoint-every 2")
            if kill % 5:  # the other kills come while it starts
                wait_until(lambda before=before: written() != before)
            time.sleep(chance.uniform(0, 0.1))
            os.kill(child, signal.SIGKILL)
            assert int(launcher.stdout.readline()) == -signal.SIGKILL
            during_a_save += any(folder.glob(".ortclip-*"))
            earlier, reached = reached, position(checkpoint)
            assert reached >= earlier
        for name in ("broken", "unbroken"):
            start(name, f"--steps {reached + 100}")
            assert int(launcher.stdout.readline()) == 0
    record_property("kills during a save", during_a_save)
    record_property("steps", reached)
    assert same_files(folder, "onnx", "checkpoint.safetensors", "jsonl")
    assert during_a_save and not any(folder.glob(".ortclip-*"))


@pytest.mark.parametrize("number", [pytest.param(signal.SIGINT, marks=pytest.mark.slow), signal.SIGTERM])
def test_a_signal_saves_and_stops(folder, number):
    log, arguments = folder / "log.jsonl", f"{TRAIN} --steps 100000000 --log log.jsonl -o out.onnx".split()
    with subprocess.Popen(
        [sys.executable, "-m", "ortclip", *arguments],
        cwd=folder,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job inherits it ignored
    ) as run:
        try:
            wait_until(lambda: log.exists() and log.stat().st_size)
            run.send_signal(number)
            assert b"Add --resume" in run.communicate(timeout=60)[1] and run.returncode == 128 + number
        finally:
            run.kill()
    last = json.loads(log.read_text().splitlines()[-1])
    assert position(folder / "out.checkpoint.safetensors") == last["step"] and not (folder / "out.onnx").exists()


def _can_mount():
    command = ["unshare", "--mount", "--map-root-user", "mount", "-t", "tmpfs", "none", "."]
    return shutil.which("unshare") and subprocess.run(command, capture_output=True, check=False).returncode == 0


@pytest.mark.slow
def test_a_full_disk_keeps_the_last_checkpoint(folder, record_property):
    """A real full file system where one may be mounted. Elsewhere a limit on file size fails the write halfway."""
    checkpoint = folder / "broken.checkpoint.safetensors"
    assert cli(*f"{TRAIN} --steps 21 -o broken.onnx".split(), cwd=folder).returncode == 0
    good, train = checkpoint.read_bytes(), f'"{sys.executable}" -m ortclip {TRAIN} --steps 50 -o broken.onnx'
    record_property("real file system", mounted := bool(_can_mount()))
    if mounted:
        (folder / "disk").mkdir()
        script = f"""mount -t tmpfs -o size={len(good) * 3 // 2} none disk && cp {checkpoint.name} disk
            {train} --checkpoint disk/{checkpoint.name}; code=$?; cp -r disk/. .; exit $code"""
        command = ["unshare", "--mount", "--map-root-user", "bash", "-c", script]
    else:
        command = ["bash", "-c", f"ulimit -f {len(good) // 2048}; exec {train}"]
    failed = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=120, check=False)
    assert failed.returncode == 2 and f"{checkpoint.name}: cannot be written" in failed.stderr, failed.stderr
    assert checkpoint.read_bytes() == good and not any(folder.glob(".ortclip-*"))
    for name in ("broken", "unbroken"):
        assert cli(*f"{TRAIN} --steps 50 -o {name}.onnx".split(), cwd=folder).returncode == 0
    assert same_files(folder, "onnx", "checkpoint.safetensors")


LONG_RUN = """
import ctypes, resource, sys, ortclip
def note(record):
    if record["step"] == 100:
        # Python doubles its table of interned names once, after enough have come and gone, as those of paths do.
        for number in range(100_000):
            sys.intern(str(number))
        ctypes.CDLL(None).malloc_trim(0)  # or a leak could hide in the old table
    if record["step"] % 10_000 == 0 and "loss" in record:
        print(int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize())
ortclip.train(
    ortclip.Trainer("step.onnx", "cpu", threads=1), "data.npz", steps=100_002, batch_size=16, on_record=note,
    validation=0.1, validate_every=100, keep_best=True, checkpoint="run.safetensors", checkpoint_every=1000, log="log",
)
"""


@pytest.mark.slow
def test_memory_does_not_grow(folder, record_property):
    output = subprocess.run([sys.executable, "-c", LONG_RUN], cwd=folder, capture_output=True, timeout=900, check=True)
    resident = [int(line) for line in output.stdout.split()]
    record_property("resident bytes", resident)
    assert len(resident) == 10 and max(resident) - resident[0] < 2**19  # 8 bytes a step would be more
