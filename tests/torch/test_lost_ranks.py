"""`ortclip train` on two machines, which are two network namespaces and two folders. One rank is killed."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import ortclip
from tests.support import mlp, mlp_batch

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="finds the ranks in /proc")]

STEPS, EVERY = 120, 5
OPTIONS = f"--data data.npz --steps {STEPS} --batch-size 12 --checkpoint-every {EVERY} --resume --json"


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.0005)


@pytest.fixture(scope="module")
def machines():
    """For each, the words that run a command there. A virtual cable joins them."""
    if not all(map(shutil.which, ("unshare", "nsenter", "ip"))) or subprocess.call(["unshare", "-rn", "true"]):
        pytest.skip("needs network namespaces and iproute2")
    with contextlib.ExitStack() as stack:
        entries, holders, making = [], [], ["unshare", "-rn"]
        for _ in range(2):
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            holders.append(stack.enter_context(subprocess.Popen([*making, "sh", "-c", "echo; cat"], **pipes)))
            holders[-1].stdout.readline()
            entries.append(["nsenter", "-t", str(holders[-1].pid), "-U", "-n", "--preserve-credentials"])
            making = [*entries[0], "unshare", "-n"]
        cable = f"ip link add cable type veth peer name cable netns {holders[1].pid}"
        subprocess.run([*entries[0], *cable.split()], check=True)
        for number, entry in enumerate(entries, 1):
            for command in (
                f"ip address add 10.0.0.{number}/24 dev cable",
                "ip link set cable up",
                "ip link set lo up",
            ):
                subprocess.run([*entry, *command.split()], check=True)
        yield entries


def prepare(folder):
    """The state is large enough for a save to be caught in the act."""
    step = ortclip.transform(mlp(features=600, hidden=1000), accumulate=2, optimizer="lamb")
    for rank in range(2):
        (folder / str(rank)).mkdir()
        step.save(folder / str(rank) / "step.onnx")
        np.savez(folder / str(rank) / "data.npz", **mlp_batch(100, features=600))
    return folder / "0"


@contextlib.contextmanager
def job(machines, folder):
    launcher = "-m torch.distributed.run --nnodes 2 --master-addr 10.0.0.1 --local-addr 10.0.0.{} --node-rank {}"
    training = f"-m ortclip train step.onnx {OPTIONS} -o tuned.onnx --log-file log.jsonl --threads 1"
    launchers = [
        subprocess.Popen(
            [*entry, sys.executable, *launcher.format(rank + 1, rank).split(), *training.split()],
            cwd=folder / str(rank),
            env=os.environ | {"GLOO_SOCKET_IFNAME": "cable"},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )
        for rank, entry in enumerate(machines)
    ]
    try:
        yield launchers
    finally:
        for process in launchers:
            process.terminate()
            process.communicate()


def finished(machines, folder):
    with job(machines, folder) as launchers:
        (result, progress), (_, other) = (process.communicate(timeout=240) for process in launchers)
        assert [process.returncode for process in launchers] == [0, 0], (progress + other).decode()
    assert json.loads(result)["steps"] == STEPS
    return progress.decode()


@pytest.fixture(scope="module")
def unbroken(machines, tmp_path_factory):
    first = prepare(tmp_path_factory.mktemp("unbroken"))
    finished(machines, first.parent)
    return first


@pytest.mark.parametrize(("victim", "in_a_save"), [(0, True), (1, True), (0, False)])
def test_only_the_steps_since_the_checkpoint_are_lost(machines, unbroken, tmp_path, victim, in_a_save):
    first = prepare(tmp_path)

    def is_saving():
        return any(path.name.startswith(".") and path.is_dir() for path in first.iterdir())

    with job(machines, tmp_path) as launchers:
        wait_until((first / "tuned.checkpoint.safetensors").exists)
        parent = launchers[victim].pid
        rank = int(Path(f"/proc/{parent}/task/{parent}/children").read_text())
        wait_until(lambda: not is_saving())
        wait_until(lambda: is_saving() == in_a_save)
        os.kill(rank, signal.SIGKILL)
        assert all(process.wait(30) != 0 for process in launchers)
    assert not (first / "tuned.onnx").exists()

    progress = finished(machines, tmp_path)
    resumed = int(progress.partition("in 2 processes, from step ")[2].split()[0].strip(".,"))
    assert resumed >= EVERY and resumed % EVERY == 0
    for name in ("tuned.onnx", "log.jsonl"):
        assert (first / name).read_bytes() == (unbroken / name).read_bytes()
    assert sorted(os.listdir(first)) == sorted(os.listdir(unbroken))
    assert sorted(os.listdir(tmp_path / "1")) == ["data.npz", "step.onnx", "step.safetensors"]
