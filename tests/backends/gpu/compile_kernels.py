"""Compiles the kernels of saved steps for GPUs that need not be there, and prints one JSON object for each kernel."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

import ortclip
from ortclip.backends.gpu.codegen import launches_of
from ortclip.backends.gpu.compiler import Target, compiled
from ortclip.backends.gpu.fuse import planned
from ortclip.backends.gpu.schedule.loops import Shape

# With the shared memory that a block may have.
TARGETS = {
    "sm_80": (Target("cuda", 80), 163 << 10),
    "sm_90": (Target("cuda", 90), 227 << 10),
    "gfx942": (Target("hip", "gfx942"), 64 << 10),
}


def facts(ways, target, shared_bytes):
    for launch in ways:
        binary = compiled(launch.kernel, target)
        if not binary.spills and binary.shared_bytes <= shared_bytes:
            break
    loop = launch.work[0].loop
    return {
        "name": launch.kernel.name,
        "is_attention": loop.shape is Shape.TILES and any(x.op == "matmul" for x in loop.expressions()),
        "spills": binary.spills,
        "fits": binary.shared_bytes <= shared_bytes,
        "tensor_cores": any(name in binary.assembly for name in ("mma.sync", "wgmma.mma", "v_mfma")),
        "vector_loads": any(name in binary.assembly for name in ("ld.global.v4", "global_load_dwordx4")),
    }


if __name__ == "__main__":
    regions = [r for path in sys.argv[2:] for r in planned(ortclip.Step.load(path).model, carries_state=True)[1]]
    launches = [list(ways) for region in regions for ways in launches_of(region)]
    with ThreadPoolExecutor(2) as pool:
        distinct = {ways[0].kernel: ways for ways in launches}.values()
        for result in pool.map(lambda ways: facts(ways, *TARGETS[sys.argv[1]]), distinct):
            print(json.dumps(result))
