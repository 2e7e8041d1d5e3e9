import os

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import ortclip
from ortclip.graph import external, io
from tests.support import cli, infer, mlp, mlp_batch, normal, parse, relative_error, same_bits

BATCH = mlp_batch(features=32)


def wide():
    return mlp(features=32, hidden=128)


def save_external(model, path, **options):
    path.parent.mkdir(exist_ok=True)
    options = {"location": f"{path.name}.data", "size_threshold": 0} | options
    onnx.save(model, path, save_as_external_data=True, **options)
    return path


def relocate(path, **entries):
    model = onnx.load(path, load_external_data=False)
    for entry in (entry for tensor in model.graph.initializer for entry in tensor.external_data):
        entry.value = entries.get(entry.key, entry.value)
    path.write_bytes(model.SerializeToString())


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.fixture
def large(monkeypatch):
    """Small models take the path of those over 2 GB."""
    monkeypatch.setattr(io, "_MOST_INLINE_BYTES", 2000)
    monkeypatch.setattr(external, "_LEAST_MAPPED_BYTES", 1)


def test_a_streamed_model_has_the_bytes_that_protobuf_would_write(tmp_path, monkeypatch):
    monkeypatch.setattr(io, "_LEAST_STREAMED_BYTES", 0)
    proto = wide()
    proto.doc_string, proto.graph.doc_string = "model", "graph"
    onnx.helper.set_model_props(proto, {"key": "value"})
    io.write_model(model := io.load_model(proto), tmp_path / "m.onnx")
    assert (tmp_path / "m.onnx").read_bytes() == io.to_proto(model).SerializeToString(deterministic=True)


@pytest.mark.parametrize("options", [{}, {"all_tensors_to_one_file": False}])
def test_external_data_gives_the_same_step_from_any_folder(options, tmp_path, monkeypatch):
    save_external(wide(), tmp_path / "in" / "m.onnx", **options)
    monkeypatch.chdir(tmp_path)
    step = ortclip.transform("in/m.onnx", freeze="w1")
    monkeypatch.chdir(tmp_path / "in")
    step.save("../a.onnx")
    ortclip.transform(wide(), freeze="w1").save("../b.onnx")
    reports = [ortclip.Trainer(tmp_path / name, "cpu").step(BATCH) for name in ("a.onnx", "b.onnx")]
    assert (reports[0].loss, reports[0].grad_norm) == (reports[1].loss, reports[1].grad_norm)


def test_constants_and_packed_weights_may_be_external(tmp_path):
    model = parse("g (float[n,4] x) => (float[n,4] y) { d = DequantizeLinear(q, s) h = Mul(x, d) y = Add(h, c) }", 21)
    model.graph.node.insert(
        0, onnx.helper.make_node("Constant", [], ["c"], value=onnx.numpy_helper.from_array(normal(4)))
    )
    model.graph.initializer.append(onnx.helper.make_tensor("q", onnx.TensorProto.INT4, [4], b"\x21\xf3", raw=True))
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(2), "s"))
    loaded = io.load_model(save_external(model, tmp_path / "m.onnx", convert_attribute=True))
    assert loaded.graph.initializers["q"].const_value.numpy().tolist() == [1, 2, 3, -1]
    y = infer(io.to_proto(loaded), x=np.ones((1, 4), np.float32))["y"]
    assert relative_error(y[0], normal(4) + np.array([2, 4, 6, -2])) < 1e-6


@pytest.mark.usefixtures("large")
@pytest.mark.parametrize("options", [{"freeze": "w1"}, {"lora": "w1"}])
def test_a_large_step_saves_over_itself_trains_and_exports(options, tmp_path):
    source = save_external(wide(), tmp_path / "in" / "m.onnx")
    ortclip.transform(source, **options).save(tmp_path / "step.onnx")
    data = (tmp_path / "step.onnx.data").read_bytes()
    step = ortclip.Step.load(tmp_path / "step.onnx")
    step.save(tmp_path / "step.onnx")
    assert (tmp_path / "step.onnx.data").read_bytes() == data
    # What is loaded stays as it was, whatever takes its files' place.
    ortclip.transform(mlp(features=64, hidden=128), freeze="w1").save(tmp_path / "step.onnx")
    trainers = [ortclip.Trainer(x, "cpu") for x in (step, ortclip.transform(wide(), **options))]
    for index, trainer in enumerate(trainers):
        trainer.step(BATCH)
        trainer.export(tmp_path / f"{index}.onnx")
    assert (tmp_path / "0.onnx.data").exists()
    assert same_bits(*(infer(tmp_path / f"{index}.onnx", x=BATCH["x"]) for index in range(2)))


@pytest.mark.parametrize(("size", "message"), [(None, "was changed while in use"), (8, "was cut short while in use")])
def test_mapped_data_that_changes_leaves_the_steps_alone_and_stops_the_export(size, message, tmp_path, monkeypatch):
    monkeypatch.setattr(external, "_LEAST_MAPPED_BYTES", 1)
    graph = "g (int64[n] i) => (float[n, 3] y) { e = Gather(table, i)  h = Tanh(e)  y = MatMul(h, w) }"
    weights, batch = {"table": normal(4096, 64), "w": normal(64, 3)}, {"i": np.arange(3), "labels": np.arange(3)}
    sources = save_external(parse(graph, **weights), tmp_path / "m.onnx"), parse(graph, **weights)
    mapped, twin = (ortclip.Trainer(ortclip.transform(x, freeze="table"), "cpu") for x in sources)
    assert mapped.step(batch).loss == twin.step(batch).loss
    with (data := tmp_path / "m.onnx.data").open("r+b") as file:
        file.write(bytes(data.stat().st_size))
        file.truncate(size)
    os.utime(data, (1, 1))  # a coarse clock could give the old time
    assert mapped.step(batch).loss == twin.step(batch).loss
    with pytest.raises(ortclip.Error, match=message):
        mapped.export(tmp_path / "tuned.onnx")
    assert not (tmp_path / "tuned.onnx").exists()


@pytest.mark.usefixtures("large")
@pytest.mark.parametrize("as_model", [lambda path: path, ir.load])
def test_no_output_replaces_the_data_of_the_input(as_model, tmp_path):
    source = save_external(wide(), tmp_path / "m.onnx", location="out.onnx.data")
    step, before = ortclip.transform(as_model(source), freeze="w1"), contents(tmp_path)
    trainer = ortclip.Trainer(step, "cpu")
    writes = [(write, "out.onnx") for write in (step.save, step.export, trainer.export)]
    for write, name in (*writes, (step.save, "out.onnx.data"), (trainer.save, "out.onnx.data")):
        with pytest.raises(ortclip.Error, match=r"out\.onnx\.data: is also an input"):
            write(tmp_path / name)
    assert contents(tmp_path) == before


def test_the_command_line_keeps_the_data_of_the_input(tmp_path):
    save_external(wide(), tmp_path / "m.onnx")
    before = contents(tmp_path)
    result = cli("transform", "m.onnx", "-o", "m.onnx.data", cwd=tmp_path)
    assert (result.returncode, contents(tmp_path)) == (2, before)


@pytest.mark.parametrize("way", ["relative", "absolute", "link"])
def test_data_outside_the_folder_is_refused(way, tmp_path):
    source = save_external(wide(), tmp_path / "in" / "m.onnx")
    moved = source.with_suffix(".onnx.data").rename(tmp_path / "moved")
    if way == "link":
        source.with_suffix(".onnx.data").symlink_to(moved)
    else:
        relocate(source, location="../moved" if way == "relative" else str(moved))
    with pytest.raises(ortclip.Error, match="outside the model's folder"):
        ortclip.transform(source)


def test_a_download_cache_of_links_is_read(tmp_path):
    source = save_external(wide(), tmp_path / "snapshot" / "m.onnx")
    (tmp_path / "blobs").mkdir()
    for index, file in enumerate(list(source.parent.iterdir())):
        file.symlink_to(file.rename(tmp_path / "blobs" / str(index)))
    assert same_bits(ortclip.transform(source).state, ortclip.transform(wide()).state)


@pytest.mark.parametrize(
    ("entries", "message"),
    [({"location": "gone"}, "missing or cut short"), ({"offset": "99999"}, "cut short"), ({"length": "8"}, "not fit")],
)
def test_damaged_references_are_refused(entries, message, tmp_path):
    relocate(source := save_external(wide(), tmp_path / "m.onnx"), **entries)
    with pytest.raises(ortclip.Error, match=message):
        ortclip.transform(source)


def test_a_proto_without_its_data_asks_for_the_path(tmp_path):
    proto = onnx.load(save_external(wide(), tmp_path / "m.onnx"), load_external_data=False)
    with pytest.raises(ortclip.Error, match="Pass the model's path"):
        ortclip.transform(proto)
