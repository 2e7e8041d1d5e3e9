"""Time and memory of data parallelism on the CPU, beside PyTorch's: `python tools/benchmark/ranks.py --ranks 2`.

Each rank has one thread and the whole batch of the workload. Its peak runs from loading the model to exporting it.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import workloads
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict
from torch.distributed.fsdp import fully_shard
from turns import megabytes, settled

import ortclip
from ortclip.torch.distributed import DistributedTrainer

CONTENDERS = ("one", "sharded", "replicated", "transport", "DDP", "FSDP2")


def ortclip_run(name, folder, options):
    """Yields the step, and then saves and exports."""
    step = ortclip.transform(folder / "model.onnx", loss="cross_entropy", accumulate=options.accumulate)
    if name == "one":
        trainer = ortclip.Trainer(step, "cpu", threads=1)
    else:
        trainer = DistributedTrainer(step, "cpu", threads=1, shard=name != "replicated")
    del step
    batch = dict(np.load(folder / "batch.npz"))

    def transport():
        trainer._ranks.reduce(trainer._buckets)
        trainer._ranks.publish(trainer._bound._published)

    yield transport if name == "transport" else lambda: trainer.step(batch)
    trainer.save(folder / "state.safetensors")
    trainer.export(folder / "tuned.onnx")


def torch_run(name, folder, options):
    module, x, labels = workloads.build(options.workload)
    if name == "DDP":
        module = torch.nn.parallel.DistributedDataParallel(module, gradient_as_bucket_view=True)
    else:
        lists = [part for part in module.modules() if isinstance(part, torch.nn.ModuleList)]
        for part in (*(layer for layers in lists[:1] for layer in layers), module):
            fully_shard(part)
    optimizer, count = torch.optim.AdamW(module.parameters(), fused=True), 0

    def step():
        nonlocal count
        updates = (count := count + 1) % options.accumulate == 0
        if name == "DDP":  # as no_sync does
            module.require_backward_grad_sync = updates
        (workloads.loss_of(module, x, labels) / options.accumulate).backward()
        if updates:
            torch.nn.utils.clip_grad_norm_(module.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()

    yield step
    state = get_state_dict(module, optimizer, options=StateDictOptions(full_state_dict=False))
    torch.save(state, folder / f"state{dist.get_rank()}.pt")


def one_rank(options, name, folder, rank, size):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=(folder / "meeting").as_uri(), rank=rank, world_size=size)
    workloads.build(options.workload)  # for its imports
    ortclip.Trainer, ortclip.transform  # noqa: B018
    baseline, seconds = settled(), []
    Path("/proc/self/clear_refs").write_text("5")
    for step in (torch_run if name in ("DDP", "FSDP2") else ortclip_run)(name, folder, options):
        for _ in range(options.steps):
            start = time.perf_counter()
            for _ in range(options.accumulate):
                step()
            seconds.append((time.perf_counter() - start) / options.accumulate)
    print(json.dumps([statistics.median(seconds[2:]) * 1e3, megabytes("VmHWM") - baseline]))
    dist.destroy_process_group()


def measured(name, folder, size):
    """The slowest rank's ms for a batch, and the largest peak in MiB."""
    (folder / "meeting").unlink(missing_ok=True)
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    commands = [[sys.executable, *sys.argv, "--as", name, folder, str(rank), str(size)] for rank in range(size)]
    ranks = [subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) for command in commands]
    return np.max([json.loads(rank.communicate()[0]) for rank in ranks], axis=0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", nargs="?", default="llama-65m")
    parser.add_argument("--with", dest="names", nargs="+", default=CONTENDERS, choices=CONTENDERS)
    for flag, default in (("--ranks", 2), ("--accumulate", 1), ("--steps", 10), ("--rounds", 3)):
        parser.add_argument(flag, type=int, default=default)
    parser.add_argument("--as", dest="role", nargs=4, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.role:
        name, folder, rank, size = options.role
        one_rank(options, name, Path(folder), int(rank), int(size))
        return
    weights = sum(x.nbytes for x in workloads.build(options.workload)[0].parameters()) / 2**20
    with tempfile.TemporaryDirectory() as folder:
        workloads.export(options.workload, Path(folder))
        rounds = [
            [measured(name, Path(folder), 1 if name == "one" else options.ranks) for name in options.names]
            for _ in range(options.rounds)
        ]
    print(f"The weights are {weights:.0f} MiB.\n\n| | ms | Peak MiB | ÷ weights |\n| --- | --- | --- | --- |")
    for name, (ms, peak) in zip(options.names, np.median(rounds, axis=0), strict=True):
        print(f"| {name} | {ms:.0f} | {peak:.0f} | {peak / weights:.2f} |")


if __name__ == "__main__":
    main()
