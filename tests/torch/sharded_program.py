"""One rank with a sharded state: `python -m tests.torch.sharded_program FOLDER RANK SIZE PROVIDER CASE...`."""

import json
import sys
from pathlib import Path

import numpy as np
import safetensors.numpy
import torch.distributed as dist

import ortclip
import ortclip.torch.flat_buffer
from ortclip.torch.distributed import DistributedTrainer
from tests.support import ROOT, mlp_batch

RELEASED = ROOT / "graphs/format-1"
ROWS = 12


def batches(case):
    """Seven, so that a window stays open. In the third, the last row is too large for float16."""
    for seed in range(7):
        batch = dict(np.load(RELEASED / "batch.npz")) if case.startswith("released") else mlp_batch(ROWS, seed=seed)
        if case == "two_counts":
            batch["wanted"] = batch["x"][:, 3:]
        if case == "float16" and seed == 2:
            batch["x"][-1] = 1e6
        batch["labels"][:seed:2] = -100
        yield batch


def step_path(folder, case):
    return (
        RELEASED / f"{case.removeprefix('released_')}.onnx" if case.startswith("released") else folder / f"{case}.onnx"
    )


def history(trainer, batches, checkpoint):
    """Saves in mid-window, goes astray and comes back, and closes the last window."""
    reports = []
    for number, batch in enumerate(batches):
        reports.append(trainer.step(batch))
        if number == 3:
            trainer.save(checkpoint)
            trainer.step(batch)
            trainer.load(checkpoint)
    reports += filter(None, [trainer.flush()])
    return [{name: x for name, x in vars(report).items() if name != "extras"} | report.extras for report in reports]


def run_for(name):
    """Its first validation is its best."""
    data, validation = mlp_batch(41), mlp_batch(13, seed=1)
    validation["labels"] = (validation["labels"] + 1) % 3
    return {"data": data, "validation": validation, "epochs": 3, "batch_size": 12, "keep_best": True, "output": name}


def main(folder, rank, size, provider, cases):
    dist.init_process_group("gloo", init_method=(folder / "meeting").as_uri(), rank=rank, world_size=size)
    ortclip.torch.flat_buffer._BUCKET_ELEMENTS = 100  # several buckets, even for a tiny model
    results = {}

    def start(step, case=""):
        return DistributedTrainer(step, provider, threads=1, shard=True, fused=case != "portable")

    for case in cases:
        trainer = start(step_path(folder, case), case)
        own = [{name: x[rank::size] for name, x in batch.items()} for batch in batches(case)]
        results[case] = history(trainer, own, folder / f"{case}.saved")
        safetensors.numpy.save_file(trainer.state(), folder / f"{case}.{rank}.out")

    step = ortclip.Step.load(folder / "lamb.onnx")
    for key in ("w1", "ortclip/m/w1"):
        step.state[key] = step.state[key] + rank  # rank 0's must win
    trainer = start(step)
    results["validation"] = ortclip.train(trainer, **run_for(folder / "tuned.onnx")).validation.loss
    safetensors.numpy.save_file(trainer.state(), folder / f"run.{rank}.out")
    try:
        trainer.save(folder / "nowhere" / "state.safetensors")
    except ortclip.Error as error:
        results["refusal"] = str(error)
    trainer.set_weights({"w1": np.zeros_like(step.state["w1"]), "b1": np.zeros_like(step.state["b1"])})
    results["after_setting"] = trainer.step(mlp_batch()).loss
    (folder / f"{rank}.json").write_text(json.dumps(results))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]), sys.argv[4], sys.argv[5:])
