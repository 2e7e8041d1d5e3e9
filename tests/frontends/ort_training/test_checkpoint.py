"""The checkpoint reader, on the runtime's files, on files from the flatbuffers package's writer, and on damage."""

import struct

import flatbuffers
import numpy as np
import pytest

import ortclip
from ortclip.frontends.ort_training.checkpoint import read_checkpoint
from tests.frontends.ort_training.fixtures import MODELS, artifacts, recorded
from tests.support import same_bits

REAL = (artifacts() / "checkpoint_step5").read_bytes()
WEIGHTS = recorded("mlp", "init")


def written(path, parameters, *, moments=None, version=2, step=3, external=False, edit=lambda fields: fields):
    """`edit` may change each tensor's fields."""
    builder, outside = flatbuffers.Builder(), bytearray()

    def table(*fields):
        builder.StartObject(len(fields))
        for slot, field in enumerate(fields):
            if isinstance(field, np.generic):
                getattr(builder, f"Prepend{field.dtype.name.title()}Slot")(slot, field.item(), None)
            elif field is not None:
                builder.PrependUOffsetTRelativeSlot(slot, field, 0)
        return builder.EndObject()

    def vector(offsets):
        builder.StartVector(4, len(offsets), 4)
        for offset in reversed(offsets):
            builder.PrependUOffsetTRelative(offset)
        return builder.EndVector()

    def tensor(name, array):
        fields = edit({"name": name, "dims": array.shape, "type": 1, "data": array.tobytes(), "offset": len(outside)})
        outside.extend(fields["data"])
        name, dims = builder.CreateString(fields["name"]), builder.CreateNumpyVector(np.array(fields["dims"], np.int64))
        data = (None, None, np.int64(fields["offset"])) if external else (builder.CreateByteVector(fields["data"]),)
        return table(name, None, dims, np.int32(fields["type"]), *data)

    def tensors(named):
        return vector([tensor(*entry) for entry in named.items()])

    states = [table(builder.CreateString(name), tensors(pair)) for name, pair in (moments or {}).items()]
    groups = (
        [table(builder.CreateString("group0"), np.int64(step), np.float32(0.25), vector(states))] if moments else []
    )
    builder.Finish(table(np.int32(version), table(tensors(parameters), tensors({})), vector(groups)), b"ODTC")
    path.write_bytes(builder.Output())
    if external:
        path.with_name(f"{path.name}.data").write_bytes(outside)
    return path


def moments(value=1.0):
    return {name: {f"momentum{i}": np.full_like(w, value) for i in (0, 1)} for name, w in WEIGHTS.items()}


@pytest.mark.parametrize("model", MODELS)
def test_it_reads_what_the_runtime_saved(model):
    first, later = (read_checkpoint(artifacts(model) / name) for name in ("checkpoint", "checkpoint_step5"))
    assert same_bits(first.parameters, recorded(model, "init")) and first.progress is None
    assert same_bits(later.parameters, recorded(model, "step5"))
    assert (later.progress.updates, later.progress.lr) == (5, np.float32(1e-3))
    assert later.progress.moments.keys() == recorded(model, "grad").keys()
    assert later.properties == {"epoch": 3, "best": 0.5, "note": "hi"}


@pytest.mark.parametrize("external", [False, True])
def test_progress_becomes_the_steps_state(tmp_path, external):
    path = written(tmp_path / "saved", WEIGHTS, moments=moments(2.0), external=external)
    state = ortclip.transform(artifacts(), checkpoint=path).state
    assert same_bits({name: state[name] for name in WEIGHTS}, WEIGHTS)
    assert (state["ortclip/updates"], state["ortclip/lr"]) == (3, 0.25) and (state["ortclip/v/fc2.bias"] == 2).all()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": 3}, "version 3"),
        ({"moments": moments(), "step": -1}, "step count is -1"),
        ({"moments": moments(np.nan)}, "momentum0 of 'fc1.weight' is not valid"),
        ({"moments": moments(-1)}, "momentum1 of 'fc1.weight' is not valid"),
        ({"moments": moments() | {"fc2.bias": {}}}, "no momentum0 .* for 'fc2.bias'"),
        (
            {"parameters": {n: w for n, w in WEIGHTS.items() if n != "fc2.bias"}},
            "no value for the parameter 'fc2.bias'",
        ),
        ({"parameters": WEIGHTS | {"fc2.bias": np.ones(3, np.float32)}}, r"another model: 'fc2.bias' is float32\[3\]"),
        ({"parameters": WEIGHTS | {"fc2.bias": np.full(16, np.nan, np.float32)}}, "'fc2.bias' holds NaN"),
        ({"edit": lambda fields: fields | {"type": 6}}, "another model: 'fc1.bias' is int32"),
        ({"edit": lambda fields: fields | {"type": 8}}, "element type 8"),
        ({"edit": lambda fields: fields | {"name": "twin"}}, "'twin' is empty or occurs twice"),
        ({"edit": lambda fields: fields | {"name": b"\xff"}}, "not UTF-8"),
        ({"edit": lambda fields: fields | {"dims": [-32, -20]}}, "impossible shape"),
        ({"edit": lambda fields: fields | {"dims": [0, 2**62, 2**62], "data": b""}}, "impossible shape"),
        ({"edit": lambda fields: fields | {"dims": [2**40]}}, "'fc1.bias' has 128 bytes"),
        ({"edit": lambda fields: fields | {"offset": 2**62}, "external": True}, "'saved.data' beside it"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_faults_are_named_with_the_file(tmp_path, changes, message):
    path = written(tmp_path / "saved", **{"parameters": WEIGHTS} | changes)
    with pytest.raises(ortclip.Error, match=f"saved: .*{message}"):
        ortclip.transform(artifacts(), checkpoint=path)


def outcome(path, data):
    """The checkpoint, or None if it is refused by name. Any other exception fails the test."""
    path.write_bytes(data)
    try:
        return read_checkpoint(path)
    except ortclip.Error as error:
        assert str(path) in str(error)
        return None


def test_a_cut_off_file_is_always_refused(tmp_path):
    for length in (*range(64), *range(64, len(REAL) - 64, 61), *range(len(REAL) - 64, len(REAL.rstrip(b"\0")) + 1)):
        assert outcome(tmp_path / "cut", REAL[:length]) is None


def test_fuzzed_files_are_read_within_their_bounds_or_refused(tmp_path):
    # With tiny tensors, nearly every byte is structure. The runtime's own file adds properties and shared strings.
    tiny = {name: np.ones((1, 2), np.float32) for name in "abc"}
    dense = written(tmp_path / "dense", tiny, moments={"a": {"momentum0": tiny["a"]}}).read_bytes()
    random, refused, rounds = np.random.default_rng(0), 0, 2000
    for index in range(rounds):
        data = bytearray(dense if index % 3 else REAL)
        extremes = [0, 1, 3, 4, len(data) - 1, len(data), 2**15, 2**16 - 1, 2**31 - 1, 2**31, 2**32 - 4, 2**32 - 1]
        for _ in range(random.integers(1, 5)):
            place = int(random.integers(min(len(data), random.choice([400, len(data)])) - 4))
            match random.integers(4):
                case 0:
                    data[place] ^= 1 << random.integers(8)
                case 1:
                    struct.pack_into("<I", data, place & ~3, random.choice(extremes))
                case 2:
                    struct.pack_into("<H", data, place & ~1, random.integers(64))
                case 3:
                    del data[place : place + 4]
        if (checkpoint := outcome(tmp_path / "fuzzed", data)) is None:
            refused += 1
        else:
            assert all(array.tobytes() in data for array in checkpoint.parameters.values())
    assert rounds / 4 < refused < rounds


def test_a_small_file_cannot_demand_endless_work(tmp_path):
    builder = flatbuffers.Builder()
    name = builder.CreateString("x" * 50_000)
    builder.StartObject(1)
    builder.PrependUOffsetTRelativeSlot(0, name, 0)
    entry = builder.EndObject()
    builder.StartVector(4, 10_000, 4)
    for _ in range(10_000):
        builder.PrependUOffsetTRelative(entry)
    entries = builder.EndVector()
    builder.StartObject(1)
    builder.PrependUOffsetTRelativeSlot(0, entries, 0)
    properties = builder.EndObject()
    builder.StartObject(0)
    module = builder.EndObject()
    builder.StartObject(4)
    builder.PrependInt32Slot(0, 2, 0)
    builder.PrependUOffsetTRelativeSlot(1, module, 0)
    builder.PrependUOffsetTRelativeSlot(3, properties, 0)
    builder.Finish(builder.EndObject(), b"ODTC")
    (tmp_path / "bomb").write_bytes(builder.Output())
    with pytest.raises(ortclip.Error, match="overlap"):
        read_checkpoint(tmp_path / "bomb")
