"""Trains with the state in WebGPU's memory, and holds the run to the CPU's. Any difference is an exception."""

import sys
from pathlib import Path

import numpy as np

import ortclip
from ortclip.inspection.doctor.trials import TOLERANCES
from tests.support import mlp, mlp_batch, relative_error, same_bits


def check(precision, folder):
    step = ortclip.transform(mlp(), precision=precision, loss_scale=ortclip.DynamicLossScale(init=128))
    web, cpu = ortclip.Trainer(step, "web"), ortclip.Trainer(step, "cpu")
    assert {web._bound._buffer(key).owner.device_name() for key in step.state} == {"webgpu"}
    reports = [(web.step(mlp_batch(seed=seed)), cpu.step(mlp_batch(seed=seed))) for seed in range(4)]
    for actual, expected in reports:
        assert actual.updated and relative_error(actual.grad_norm, expected.grad_norm) < TOLERANCES[precision]
    before = web.state()
    for key, expected in cpu.state().items():
        assert relative_error(before[key], expected) < TOLERANCES[precision], key

    report = web.step(mlp_batch() | {"x": np.full((16, 6), np.nan, np.float32)})
    moved = {key for key, array in web.state().items() if array.tobytes() != before[key].tobytes()}
    assert report.skipped and moved == {"ortclip/loss_scale", "ortclip/loss_scale/clean_updates"}, moved

    web.save(folder / "run.safetensors")
    web.set(lr=0)
    web.step(mlp_batch())
    assert same_bits(web.weights(), {name: before[name] for name in step.parameters})
    web.load(folder / "run.safetensors")
    assert web.step(mlp_batch()).loss_scale == 64 and web.state()["ortclip/updates"] == 5
    assert web.predict({"x": mlp_batch()["x"]})["logits"].shape == (16, 3)


if __name__ == "__main__":
    for precision in TOLERANCES:
        check(precision, Path(sys.argv[1]))
        print(precision)
