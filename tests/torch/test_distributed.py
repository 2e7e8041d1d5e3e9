"""Several processes on loopback against one process on the joined batch."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from safetensors.numpy import load_file

import ortclip
from tests.support import ROOT, mlp, mlp_batch, normal, parse, relative_error, same_bits
from tests.torch.ranks_program import data_for

LOOPBACK = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


def run_ranks(commands, folder=ROOT, **variables):
    processes = [subprocess.Popen(command, cwd=folder, env=LOOPBACK | variables) for command in commands]
    try:
        assert [process.wait(300) for process in processes] == [0] * len(commands)
    finally:
        for process in processes:
            process.kill()


def steps():
    own_loss = parse(
        """g (float[batch, 6] x) => (float loss) {
            h = MatMul(x, w1)
            e = Cos(h)
            loss = ReduceMean<keepdims=0>(e)
        }""",
        w1=normal(6, 3),
    )
    normalizing = parse(
        """g (float[batch, 6] x) => (float[batch, 6] y) {
            h, new_mean, new_variance = BatchNormalization<training_mode=1, momentum=0.0>(x, g, b, mean, variance)
            y = MatMul(h, w1)
        }""",
        w1=normal(6, 6),
        **{name: np.ones(6, np.float32) for name in ("g", "b", "mean", "variance")},
    )
    dropout = parse(
        """g (float[n, 2000] x) => (float loss) <float rate = {0.5}, bool on = {1}> {
            h = Mul(x, w1)  d = Dropout(h, rate, on)  loss = ReduceSum<keepdims=0>(d)
        }""",
        w1=np.zeros(2000, np.float32),
    )
    bare = {"optimizer": ortclip.SGD(lr=1), "max_norm": None, "accumulate": 2}
    two_counts = ["cross_entropy", ortclip.Loss("mse", output="logits", labels="wanted")]
    return {
        "plain": ortclip.transform(mlp(), max_norm=0.3),
        "accumulating": ortclip.transform(mlp(), accumulate=3, optimizer=ortclip.SGD(lr=0.1, momentum=0.9)),
        "own_loss": ortclip.transform(own_loss, accumulate=2, optimizer="lamb"),
        "dropout": ortclip.transform(dropout, **bare),
        "dropout_from_the_state": ortclip.transform(dropout, **bare, target="cuda", shapes={"n": 1}),
        "normalizing": ortclip.transform(normalizing),
        "two_counts": ortclip.transform(mlp(), loss=two_counts),
        "two_counts_accumulating": ortclip.transform(mlp(), loss=two_counts, accumulate=3),
    }


class Job(NamedTuple):
    folder: Path
    # By rank.
    results: list

    def state(self, case):
        """The state that all ranks must agree on, bit for bit."""
        first, *others = (load_file(self.folder / f"{case}.{rank}.out") for rank in range(len(self.results)))
        assert all(same_bits(first, other) for other in others)
        return first


@pytest.fixture(scope="module", params=[2, pytest.param(4, marks=pytest.mark.slow)])
def job(request, tmp_path_factory):
    folder, size = tmp_path_factory.mktemp("ranks"), request.param
    for case, step in steps().items():
        step.save(folder / f"{case}.onnx")
    command = [sys.executable, "-m", "tests.torch.ranks_program", str(folder)]
    run_ranks([[*command, str(rank), str(size)] for rank in range(size)])
    return Job(folder, [json.loads((folder / f"{rank}.json").read_text()) for rank in range(size)])


@pytest.mark.parametrize("case", ["plain", "accumulating", "own_loss", "two_counts", "two_counts_accumulating"])
def test_ranks_equal_one_process(job, case, record_property):
    alone = ortclip.Trainer(job.folder / f"{case}.onnx", "cpu")
    run, state = ortclip.train(alone, **data_for(case)), job.state(case)
    worst = max(relative_error(state[key], expected) for key, expected in alone.state().items())
    record_property("worst", worst)
    assert worst < 1e-5
    for results in job.results:
        assert results[case]["loss"] == pytest.approx(run.loss, rel=1e-5)
        validation = ortclip.Evaluation(**results[case]["validation"])
        assert validation == replace(run.validation, loss=pytest.approx(run.validation.loss, rel=1e-5))


def test_running_statistics_are_averaged_by_rows(job):
    batches = [mlp_batch(4 + rank, seed=rank)["x"] for rank in range(len(job.results))]
    state = job.state("normalizing")
    np.testing.assert_allclose(state["mean"], np.concatenate(batches).mean(0), atol=1e-6)
    variance = np.average([x.var(0, ddof=1) for x in batches], axis=0, weights=[len(x) for x in batches])
    np.testing.assert_allclose(state["variance"], variance, rtol=1e-5)


@pytest.mark.parametrize("case", ["dropout", "dropout_from_the_state"])
def test_each_rank_and_each_step_has_masks_of_its_own(job, case):
    """A gradient is the mean of two masks from each rank, whose elements are 0 or 2."""
    job.state(case)
    has_dropout, *gradients = job.results[0][case]
    assert not has_dropout
    np.testing.assert_allclose(np.mean(gradients, 1), 1, atol=0.1)
    np.testing.assert_allclose(np.cov(gradients) * 2 * len(job.results), np.eye(3), atol=0.15)


def test_an_overflow_on_one_rank_skips_all(job):
    assert all(results["overflow"] == [True, True, 32768] for results in job.results)


def test_a_bad_batch_on_one_rank_is_refused_on_all(job):
    for rank, results in enumerate(job.results):
        assert ("lacks" if rank == 1 else "another rank") in results["refusal"]


def test_ranks_may_have_unequally_many_batches(job):
    assert {results["uneven"] for results in job.results} == {1 + len(job.results)}


def test_only_the_first_rank_writes_and_reads(job):
    assert [path.name for path in job.folder.glob("by*")] == ["by0.safetensors"]
    assert same_bits(job.state("loaded"), load_file(job.folder / "by0.safetensors"))
    assert all(results["loaded"] == {"note": "from the first"} for results in job.results)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="finds the ranks in /proc")
def test_a_killed_rank_ends_the_job_and_it_resumes(tmp_path, record_property):
    ortclip.transform(mlp(), accumulate=2).save(tmp_path / "step.onnx")
    np.savez(tmp_path / "data.npz", **data_for("plain")["data"])

    def torchrun(name):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        launcher = f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
        options = f"--data data.npz --steps 400 --batch-size 12 --checkpoint-every 25 --resume -o {name}.onnx"
        command = [
            sys.executable,
            *f"{launcher} -m ortclip train step.onnx {options} --log-file {name}.jsonl --json".split(),
        ]
        return subprocess.Popen(command, cwd=tmp_path, env=LOOPBACK, stdout=subprocess.PIPE, stderr=subprocess.PIPE)

    def finish(job):
        try:
            return job.communicate(timeout=240)
        finally:
            job.terminate()

    job = torchrun("broken")
    while not (tmp_path / "broken.checkpoint.safetensors").exists():
        assert job.poll() is None, job.stderr.read().decode()
        time.sleep(0.005)
    ranks = Path(f"/proc/{job.pid}/task/{job.pid}/children").read_text().split()
    os.kill(int(ranks[-1]), signal.SIGKILL)
    killed = time.monotonic()
    finish(job)
    record_property("seconds", time.monotonic() - killed)
    assert job.returncode != 0 and time.monotonic() - killed < 20 and not (tmp_path / "broken.onnx").exists()

    result, progress = finish(torchrun("broken"))
    assert json.loads(result)["steps"] == 400 and b"in 2 processes, from step" in progress
    finish(torchrun("unbroken"))
    for suffix in ("onnx", "jsonl"):
        assert (tmp_path / f"broken.{suffix}").read_bytes() == (tmp_path / f"unbroken.{suffix}").read_bytes()
