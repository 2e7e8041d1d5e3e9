"""Under cuda_dry_run.py: prints the launches of a step with a Scan, without kernels and with them."""

import numpy as np
from cuda_dry_run import recorded

import ortclip
from tests.backends.cpu.test_loops import recurrent_step

batch = {name: np.ones((5, 10, 6) if name == "x" else (5, 6), np.float32) for name in ("x", "h", "labels")}
launches = []
for fused in (False, True):
    trainer = ortclip.Trainer(recurrent_step("Scan"), "cuda", fused=fused)
    trainer.step(batch)
    with recorded() as work:
        trainer.step(batch)
    launches.append(work.summary()["launches"])
print(launches)
