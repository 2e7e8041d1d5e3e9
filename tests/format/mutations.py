"""Uses damaged files: `python -m tests.format.mutations FOLDER KIND FIRST_SEED COUNT` prints how each use ended.

Each runs in a child process under a cap on memory and time, so that a crash or a hang is an outcome like any other.
"""

import json
import os
import random
import resource
import shutil
import signal
import sys
import traceback
import warnings
import zipfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime  # noqa: F401  # once, not in each child
import safetensors.numpy

import ortclip
from ortclip.tensor_files import read_tensors
from tests.support import mlp_batch, normal, parse

EXTRA_BYTES, SECONDS = 2**31, 60
NUMBERS = [0, 1, -1, 2, 3, 7, 16, -100, 255, 2**20, 2**31 - 1, -(2**31), 2**40, 2**63 - 1]
JSON_VALUES = [None, True, -1, 2**70, 1.5, "", "x", "w1", [], [[]], ["x"], [1], {}, {"x": None}, {"x": []}]
DATA = mlp_batch(12, features=16)


def model():
    return parse(
        """g (float[batch, 16] x) => (float[batch, 3] logits)
            <int64[4] shape = {-1, 1, 4, 4}, float ratio = {0.1}, bool on = {1}, int64[2] order = {1, 0}> {
            image = Reshape(x, shape)
            filtered = Conv<pads=[1, 1, 1, 1], strides=[1, 1], group=1>(image, kernel)
            normal, m, v = BatchNormalization<training_mode=1>(filtered, gain, bias, mean, variance)
            pooled = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(normal)
            swapped = Gather<axis=1>(pooled, order)
            turned = Transpose<perm=[0, 2, 3, 1]>(swapped)
            flat = Flatten<axis=1>(turned)
            kept = Dropout(flat, ratio, on)
            scaled = LayerNormalization<axis=-1>(kept, scale)
            logits = Gemm<transB=1>(scaled, w1)
        }""",
        kernel=normal(2, 1, 3, 3),
        scale=normal(8),
        w1=normal(3, 8),
        **{name: np.ones(2, np.float32) for name in ("gain", "bias", "mean", "variance")},
    )


def damaged_bytes(data, chance):
    """Half of the damage goes to the start, where headers are."""
    data = bytearray(data)
    for _ in range(chance.choice([1, 1, 2, 4])):
        at = chance.randrange(min(len(data), chance.choice([200, len(data)])) or 1)
        kind = chance.choice(["flip", "flip", "flip", "digit", "digit", "drop", "insert", "cut"])
        if kind == "cut":
            del data[at:]
        elif kind == "flip":
            data[at : at + 1] = [byte ^ 1 << chance.randrange(8) for byte in data[at : at + 1]]
        else:
            data[at : at + (kind != "insert")] = {"digit": b"%d" % chance.randrange(10), "drop": b""}.get(kind, b"\xff")
    return bytes(data)


def fields_of(message):
    for field, value in message.ListFields():
        if field.name not in ("metadata_props", "doc_string"):
            yield message, field, value
            if field.message_type is not None:
                for inner in [value] if hasattr(value, "ListFields") else value:
                    yield from fields_of(inner)


def damage_fields(proto, chance):
    """Leaves a file that still parses, which changed bytes rarely do."""
    fields = list(fields_of(proto))
    texts = sorted({value for _, _, value in fields if isinstance(value, str)} | {"", "Loop", "If", "loss"})
    message, field, value = chance.choice(fields)

    def other(old):
        if isinstance(old, bytes):
            return damaged_bytes(old, chance)
        if isinstance(old, str):
            return chance.choice(texts)
        return chance.choice([0.0, -1.0, 1e38, np.inf, np.nan] if isinstance(old, float) else NUMBERS)

    try:
        if hasattr(value, "ListFields") or chance.random() < 0.1:
            message.ClearField(field.name)
        elif isinstance(value, str | bytes | int | float):
            setattr(message, field.name, other(value))
        elif (kind := chance.random()) < 0.25:
            value.append(chance.choice(value))
        elif kind < 0.5 or field.message_type is not None:
            del value[chance.randrange(len(value))]
        else:
            value[chance.randrange(len(value))] = other(value[0])
    except (ValueError, TypeError):  # a number that the field cannot hold
        damage_fields(proto, chance)


def damaged_json(text, chance):
    root = node = json.loads(text)
    while True:
        key = chance.choice(list(node) if isinstance(node, dict) else range(len(node)))
        if not (isinstance(node[key], dict | list) and node[key] and chance.random() < 0.8):
            break
        node = node[key]
    if chance.random() < 0.2:
        del node[key]
    else:
        node[key] = chance.choice(JSON_VALUES)
    return json.dumps(root)


def damage_model(path, chance):
    proto = onnx.load(path)
    metadata = [entry for entry in proto.metadata_props if entry.key == "ortclip"]
    if (kind := chance.random()) < 0.2:
        return damage_file(path, chance)
    if metadata and kind < 0.6:
        metadata[0].value = damaged_json(metadata[0].value, chance)
    else:
        for _ in range(chance.choice([1, 1, 2])):
            damage_fields(proto, chance)
    return path.write_bytes(proto.SerializeToString())


def damage_file(path, chance):
    path.write_bytes(damaged_bytes(path.read_bytes(), chance))


def use(trainer, data="data.npz", **options):
    ortclip.train(trainer, data, batch_size=5, validation=0.25, **options)
    trainer.predict(DATA)
    trainer.save("out.safetensors")
    trainer.export("out.onnx")


def start(step="step.onnx"):
    return ortclip.Trainer(step, "cpu", threads=1)


def on_model(chance):
    damage_model(Path("model.onnx"), chance)
    return lambda: use(start(ortclip.transform("model.onnx")))


def on_step(chance):
    damage_model(Path("step.onnx"), chance)
    return lambda: use(start())


def on_state(chance):
    path = Path("run.safetensors")
    tensors, metadata = read_tensors(path)
    if (kind := chance.random()) < 0.3:
        damage_file(path, chance)
    elif kind < 0.7:
        safetensors.numpy.save_file(tensors, path, {"ortclip": damaged_json(metadata["ortclip"], chance)})
    else:  # senseless values, as another host might write them, with no checksum to give them away
        key, entries = chance.choice(sorted(tensors)), json.loads(metadata["ortclip"])
        values = [np.nan, np.inf, -1, 0, 1e38] if tensors[key].dtype.kind == "f" else NUMBERS
        tensors[key] = np.full_like(tensors[key], chance.choice(values))
        del entries["checksum"]
        safetensors.numpy.save_file(tensors, path, {"ortclip": json.dumps(entries)})
    return lambda: use(start(), epochs=2, checkpoint=path, resume=True, keep_best=True, log="log.jsonl")


def on_data(chance):
    name = chance.choice(["data.npz", "compressed.npz", "member.npz", "data.safetensors", "arrays/x.npy"])
    if name == "member.npz":  # a sound archive of a damaged array
        with zipfile.ZipFile(name, "w") as archive:
            archive.write("arrays/x.npy", "x.npy")
            archive.writestr("labels.npy", damaged_bytes(Path("arrays/labels.npy").read_bytes(), chance))
    else:
        damage_file(Path(name), chance)
    return lambda: use(start(), name.partition("/")[0])


KINDS = {"model": on_model, "step": on_step, "state": on_state, "data": on_data}


def write_clean_files():
    onnx.save(model(), "model.onnx")
    ortclip.transform("model.onnx", accumulate=2).save("step.onnx")
    np.savez("data.npz", **DATA)
    np.savez_compressed("compressed.npz", **DATA)
    safetensors.numpy.save_file(DATA, "data.safetensors")
    os.mkdir("arrays")
    for name, array in DATA.items():
        np.save(f"arrays/{name}.npy", array)
    use(start(), checkpoint="run.safetensors")


def outcome(action):
    """The word result, the word refused, or what went wrong."""
    if not (child := os.fork()):
        held = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (held + EXTRA_BYTES,) * 2)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        signal.alarm(SECONDS)
        try:
            action()
            text = "result"
        except ortclip.Error:
            text = "refused"
        except BaseException:
            text = traceback.format_exc(-4)
        Path("outcome").write_text(text, errors="replace")
        os._exit(0)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    return f"ended by {signal.Signals(-code).name if code < 0 else code}" if code else Path("outcome").read_text()


def main(folder, kind, first, count):
    warnings.simplefilter("ignore")
    (clean := folder / "clean").mkdir(parents=True)
    os.chdir(clean)
    write_clean_files()
    outcomes = {}
    for seed in range(first, first + count):
        os.chdir(shutil.copytree(clean, folder / str(seed)))
        outcomes[seed] = outcome(KINDS[kind](random.Random(seed)))
        if outcomes[seed] in ("result", "refused"):
            shutil.rmtree(folder / str(seed))
    print(json.dumps(outcomes))


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute(), sys.argv[2], int(sys.argv[3]), int(sys.argv[4]))
