"""One rank: `python -m tests.torch.ranks_program FOLDER RANK SIZE`. It trains each case, and saves what came of it."""

import json
import sys
from dataclasses import asdict
from pathlib import Path

import numpy as np
import safetensors.numpy
import torch.distributed as dist

import ortclip
import ortclip.torch.flat_buffer
from ortclip.torch.distributed import DistributedTrainer
from tests.support import mlp_batch, same_bits


def data_for(case):
    # In batches of 12, the last leaves some ranks short and some with nothing.
    data, validation = mlp_batch(41), mlp_batch(13, seed=1)
    data["labels"][::3] = validation["labels"][:5] = -100
    for rows in (data, validation) if "two_counts" in case else ():
        rows["wanted"] = rows["x"][:, 3:]
    return {"data": data, "epochs": 2, "batch_size": 12, "validation": validation}


def main(folder, rank, size):
    dist.init_process_group("gloo", init_method=(folder / "meeting").as_uri(), rank=rank, world_size=size)
    ortclip.torch.flat_buffer._BUCKET_ELEMENTS = 100  # several buckets, even for a tiny model
    results = {}

    def start(case):
        step = ortclip.Step.load(folder / f"{case}.onnx")
        step.state["w1"] = step.state["w1"] + rank  # rank 0's must win
        return DistributedTrainer(step, "cpu", threads=1)

    def keep(case, trainer):
        safetensors.numpy.save_file(trainer.state(), folder / f"{case}.{rank}.out")

    for case in ("plain", "accumulating", "own_loss", "two_counts", "two_counts_accumulating"):
        trainer = start(case)
        results[case] = asdict(ortclip.train(trainer, **data_for(case)))
        keep(case, trainer)

    trainer = start("normalizing")
    trainer.step(mlp_batch(4 + rank, seed=rank))
    keep("normalizing", trainer)

    for case in ("dropout", "dropout_from_the_state"):
        trainer = start(case)
        results[case] = [any(node.op_type == "Dropout" for node in trainer._passes.model.graph)]
        for _ in range(3):
            before = trainer.weights()["w1"]
            for _ in range(2):
                trainer.step({"x": np.ones((1, 2000), np.float32)})
            results[case].append((before - trainer.weights()["w1"]).tolist())
        keep(case, trainer)

    trainer = start("plain")
    batch, before = mlp_batch(seed=rank), trainer.weights()
    report = trainer.step(batch | {"x": batch["x"] * np.float32(np.nan if rank == 1 else 1)})
    results["overflow"] = [report.skipped, same_bits(before, trainer.weights()), trainer.step(batch).loss_scale]
    try:
        trainer.step({} if rank == 1 else batch)
    except ortclip.Error as error:
        results["refusal"] = str(error)
    trainer.save(folder / f"by{rank}.safetensors", {"note": "from the first"})
    results["uneven"] = ortclip.train(trainer, [batch] * (2 + rank)).steps
    results["loaded"] = trainer.load(folder / f"by{rank}.safetensors")
    keep("loaded", trainer)
    (folder / f"{rank}.json").write_text(json.dumps(results))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
