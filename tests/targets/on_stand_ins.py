"""Drives Trainer on a real GPU provider whose libraries are stand-ins, and prints what it observes as JSON.

No kernel runs, but memory is copied, and the stand-ins count each time that the host waits for the device.
"""

import ctypes
import json
import shutil
import sys

import numpy as np

import ortclip
from tests.support import mlp, mlp_batch, same_bits


def counter(name):
    library = "libcudart.so.13" if sys.argv[1] == "cuda" else "libamdhip64.so.7"
    return ctypes.c_int.in_dll(ctypes.CDLL(library), name).value


def counted(name, work):
    before = counter(name)
    work()
    return counter(name) - before


def observe(provider):
    step, batch = ortclip.transform(mlp(), shapes={"batch": 16}), mlp_batch()
    trainer = ortclip.Trainer(step, provider, device_id=1)
    buffers = trainer._bound._buffers[0].values()
    yield "state_is_on_device", all(value.device_name() != "cpu" for value in buffers)
    yield (
        "device_id",
        trainer._bound.session.runtime.get_provider_options()[trainer._bound.session.provider.runtime_name][
            "device_id"
        ],
    )
    yield "state_reads_back", same_bits(trainer.state(), step.state)
    reports = [trainer.step(batch) for _ in range(10)]
    yield "fetched_unasked", 10 - trainer._bound._unfetched
    yield "waits_to_read_the_first", counted("host_waits", lambda: reports[0].loss)
    yield "waits_to_read_the_rest", counted("host_waits", lambda: [report.loss for report in reports])
    resident = {name: trainer._bound._allocate(x) for name, x in batch.items()}
    checked = trainer._bound.checked(resident, trainer._inputs)
    yield "device_batch_is_not_copied", all(checked[name] is resident[name] for name in batch)
    trainer.step(resident)
    try:
        trainer.step(resident | {"x": trainer._bound._allocate(np.zeros((16, 5), np.float32))})
    except ortclip.Error as error:
        yield "wrong_device_batch", str(error)
    if provider == "cuda":
        captured = ortclip.Trainer(step, provider, capture=True)
        yield "capture_leaves_the_state", same_bits(captured.state(), step.state)
        yield "graph_launches_in_5_steps", counted("graph_launches", lambda: [captured.step(batch) for _ in range(5)])
    if provider == "cuda" and shutil.which("nvcc"):
        session = ortclip.Trainer(step, provider, fused=True)._bound.session.runtime
        parts = session.get_provider_graph_assignment_info()
        yield (
            "fused",
            {n.op_type: part.ep_name for part in parts for n in part.get_nodes() if n.name.startswith("fused/")},
        )


if __name__ == "__main__":
    print(json.dumps(dict(observe(sys.argv[1]))))
