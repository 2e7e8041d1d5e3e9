"""Ranks that each own a share of the optimizer's state, against one process on the joined batch."""

import json
import sys
from dataclasses import dataclass

import numpy as np
import pytest
from safetensors.numpy import load_file

import ortclip
from ortclip.optim import stages
from tests.support import infer, mlp, mlp_batch, normal, parse, relative_error, same_bits
from tests.torch.sharded_program import batches, history, run_for, step_path
from tests.torch.test_distributed import Job, run_ranks


@dataclass(frozen=True)
class Centred(ortclip.Optimizer):
    """Its second sum needs its first, so it cannot be split."""

    def stages(self):
        def centre(op, p, gradient):
            centred = gradient - op.ReduceSum(gradient, keepdims=0) * 1e-3
            return centred / (op.ReduceL1(centred, keepdims=0) + 1)

        return [centre, stages.descend]


@dataclass(frozen=True)
class Normalised(ortclip.Optimizer):
    def stages(self):
        return [lambda op, p, x: p.store("sum", p.slot("sum") + x / (op.ReduceL1(x, keepdims=0) + 1)), stages.descend]


def with_statistics():
    """They are of each rank's own rows, so the loss does not read what they normalise."""
    graph = """g (float[batch, 6] x) => (float[batch, 3] y) <float none = {0}> {
        n, new_mean, new_variance = BatchNormalization<training_mode=1>(x, g, b, mean, variance)
        z = Mul(n, none)  s = Add(x, z)  h = MatMul(s, w1)  a = Mul(h, gain)  y = MatMul(a, w2)
    }"""
    ones = {name: np.ones(6, np.float32) for name in ("g", "b", "mean", "variance")}
    return parse(graph, w1=normal(6, 150), w2=normal(150, 3, scale=0.1), gain=np.float32([0.5]), **ones)


LAMB = {"optimizer": ortclip.Lamb(lr=0.01), "max_norm": 0.3}
CASES = {
    "adamw": {"max_norm": 0.3},
    "lamb": {**LAMB, "accumulate": 3, "report": ["grad_norm", "trust_ratio"]},
    "float16": {**LAMB, "precision": "fp16", "loss_scale": ortclip.DynamicLossScale(1024)},
    "portable": {**LAMB, "accumulate": 3},
    "p_norm": {"norm_type": 3, "max_norm": 0.1, "optimizer": ortclip.SGD(lr=0.1, momentum=0.9), "accumulate": 2},
    "muon": {"optimizer": "muon", "ema": 0.9},
    "groups": {"groups": [ortclip.Group("w1", optimizer="lamb")], "no_decay": True, "ema": 0.9, "clip_value": 0.01},
    "centred": {"optimizer": Centred(lr=0.5)},
    "normalised": {"optimizer": Normalised(lr=0.5)},
    "two_counts": {"loss": ["cross_entropy", ortclip.Loss("mse", output="logits", labels="wanted")], "accumulate": 3},
    "statistics": {"accumulate": 3, "train": ["w1", "w2", "gain"]},
}
ALL = [*CASES, *(f"released_{name}" for name in ("adamw", "lamb", "lora"))]
SLOW = [pytest.param(x, marks=pytest.mark.slow) for x in ((3, "cpu"), (4, "cpu"), (2, "cuda"))]


@pytest.fixture(scope="module", params=[(2, "cpu"), *SLOW], ids=str)
def job(request, tmp_path_factory):
    """Here cuda is the generated kernels in Triton's interpreter."""
    folder, (size, provider) = tmp_path_factory.mktemp("shards"), request.param
    for case, options in CASES.items():
        model = with_statistics() if case == "statistics" else mlp(hidden=150)
        ortclip.transform(model, **options).save(folder / f"{case}.onnx")
    command, cases = [sys.executable, "-m", "tests.torch.sharded_program", str(folder)], ALL
    cases = cases if provider == "cpu" else ["adamw", "lamb", "muon"]
    run_ranks([[*command, str(rank), str(size), provider, *cases] for rank in range(size)], TRITON_INTERPRET="1")
    return Job(folder, [json.loads((folder / f"{rank}.json").read_text()) for rank in range(size)])


def assert_near(state, expected):
    assert state.keys() == expected.keys()
    errors = {key: relative_error(state[key], x) for key, x in expected.items() if "variance" not in key}
    assert max(errors.values()) < 1e-5, errors


def results_of(job, case):
    if case not in job.results[0]:
        pytest.skip("the interpreter runs only a few")
    return [results[case] for results in job.results]


@pytest.mark.parametrize("case", [case for case in ALL if case not in ("float16", "released_lamb")])
def test_shares_equal_one_process(job, case, tmp_path):
    alone = ortclip.Trainer(step_path(job.folder, case), "cpu")
    expected = history(alone, batches(case), tmp_path / "saved")
    for reports in results_of(job, case):
        assert reports == [pytest.approx(report, rel=1e-5, nan_ok=True) for report in expected]
    assert_near(job.state(case), alone.state())
    assert_near(load_file(job.folder / f"{case}.saved"), load_file(tmp_path / "saved"))
    alone.load(job.folder / f"{case}.saved")
    assert same_bits(alone.state(), load_file(job.folder / f"{case}.saved"))


def test_an_overflow_in_float16_on_one_rank_skips_all(job):
    """One process rounds as the ranks do if it takes their rows as micro-batches."""
    size, expected = len(job.results), []
    alone = ortclip.Trainer(ortclip.transform(mlp(hidden=150), accumulate=size, **CASES["float16"]), "cpu")
    for batch in batches("float16"):
        parts = [{name: x[rank::size] for name, x in batch.items()} for rank in range(size)]
        reports, counts = [alone.step(part) for part in parts], [(part["labels"] >= 0).sum() for part in parts]
        loss = np.average([report.loss for report in reports], weights=counts)
        expected.append({"loss": loss, **{x: getattr(reports[-1], x) for x in ("grad_norm", "loss_scale", "skipped")}})
    assert [report["skipped"] for report in expected] == [False, False, True, False, False, False, False]
    for reports in results_of(job, "float16"):
        for report, wanted in zip(reports, expected, strict=True):
            assert {name: report[name] for name in wanted} == pytest.approx(wanted, rel=1e-5, nan_ok=True)


def test_a_released_step_in_float16_is_within_its_rounding(job, tmp_path):
    alone = ortclip.Trainer(step_path(job.folder, "released_lamb"), "cpu")
    expected = history(alone, batches("released_lamb"), tmp_path / "saved")
    for reports in results_of(job, "released_lamb"):
        assert reports == [pytest.approx(report, rel=2**-9, nan_ok=True) for report in expected]


def test_a_run_keeps_its_best_state_and_exports_it(job, tmp_path):
    alone = ortclip.Trainer(job.folder / "lamb.onnx", "cpu")
    run = ortclip.train(alone, **run_for(tmp_path / "tuned.onnx"))
    assert alone.state()["ortclip/updates"] == 1
    assert_near(job.state("run"), alone.state())
    tuned, expected = (infer(folder / "tuned.onnx", x=mlp_batch()["x"]) for folder in (job.folder, tmp_path))
    assert_near(tuned, expected)
    alone.set_weights({name: np.zeros_like(alone.weights()[name]) for name in ("w1", "b1")})
    loss = alone.step(mlp_batch()).loss
    for results in job.results:
        assert (results["validation"], results["after_setting"]) == pytest.approx((run.validation.loss, loss), rel=1e-5)


def test_a_save_that_fails_raises_on_all_ranks(job):
    assert all("does not exist" in results["refusal"] for results in job.results)
