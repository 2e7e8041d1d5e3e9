"""Data as people save it gives the clean file's result, or a message that names the array and the row."""

import zipfile

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch

import ortclip
from tests.support import mlp, mlp_batch, normal, parse, same_bits

# Quarters, so that every float type holds them exactly.
X = np.round(normal(21, 6) * 4) / 4
LABELS = mlp_batch(21)["labels"]


@pytest.fixture(scope="module")
def step():
    return ortclip.transform(mlp())


def trained(step, data, **options):
    trainer = ortclip.Trainer(step, "cpu", threads=1)
    ortclip.train(trainer, data, **{"epochs": 2, "batch_size": 8} | options)
    return trainer.state()


def npz(path, save=np.savez, **arrays):
    with path.open("wb") as file:
        save(file, **{"x": X, "labels": LABELS} | arrays)
    return path


def folder(path, **arrays):
    path.mkdir()
    for name, array in ({"x": X, "labels": LABELS} | arrays).items():
        np.save(path / name, array)
    return path


def tensors(path, dtype):
    safetensors.torch.save_file({"x": torch.tensor(X).to(dtype), "labels": torch.tensor(LABELS).byte()}, path)
    return path


RAGGED = np.array([[1], [1, 2]], object)
FORMS = {
    "float64 and int32": lambda path: npz(path, x=X.astype("f8"), labels=LABELS.astype("i4")),
    "labels as floats": lambda path: npz(path, labels=LABELS.astype("f8")),
    "big-endian": lambda path: npz(path, x=X.astype(">f4"), labels=LABELS.astype(">i8")),
    "compressed": lambda path: npz(path, np.savez_compressed),
    "a column": lambda path: npz(path, labels=LABELS[:, None]),
    "extra arrays": lambda path: npz(path, names=RAGGED, mean=np.float32("nan")),
    "a folder": lambda path: folder(path, x=np.asfortranarray(X.astype(">f8")), names=RAGGED),
    "safetensors": lambda path: tensors(path, torch.float32),
    "bfloat16": lambda path: tensors(path, torch.bfloat16),
    "lists and tensors": lambda _: {"x": torch.tensor(X), "labels": LABELS.tolist()},
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_clean_result(step, form, tmp_path):
    assert same_bits(trained(step, FORMS[form](tmp_path / "data")), trained(step, {"x": X, "labels": LABELS}))


def spoiled(array, row, value, dtype="f8"):
    array = array.astype(dtype)
    array[row] = value
    return array


@pytest.mark.parametrize("write", [npz, folder])
@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": spoiled(X, 17, np.nan)}, "'x' holds nan in row 17"),
        ({"x": spoiled(X, 9, -np.inf)}, "'x' holds -inf in row 9"),
        ({"x": spoiled(X, 20, 1e60)}, "'x' holds 1e.60 in row 20, which does not fit float32"),
        ({"labels": spoiled(LABELS, 13, 0.5)}, "'labels' holds 0.5 in row 13"),
        ({"labels": spoiled(LABELS, 11, 3, "i8")}, "'labels' holds 3 in row 11. Labels are 0 to 2"),
        ({"labels": LABELS[:-1]}, "'x' has 21, 'labels' has 20"),
        ({"labels": LABELS.astype(object)}, "'labels' holds pickled objects"),
        ({"labels": LABELS.astype(str)}, "'labels' must be int64"),
        ({"x": X[:, :5]}, "'x' has the shape"),
        ({"x": X[:0], "labels": LABELS[:0]}, "at least one"),
    ],
)
def test_bad_data_is_named(step, write, arrays, message, tmp_path, monkeypatch):
    monkeypatch.setattr("ortclip.data.epochs._SCANNED_BYTES", 100)
    with pytest.raises(ortclip.Error, match=f"data: .*{message}"):
        trained(step, write(tmp_path / "data", **arrays))


def test_files_that_are_no_data(step, tmp_path):
    np.save(tmp_path / "x.npy", X)
    (tmp_path / "table.bin").write_text("a,b\n1,2\n")
    (tmp_path / "cut.npz").write_bytes(npz(tmp_path / "whole.npz").read_bytes()[:-30])
    zipfile.ZipFile(tmp_path / "empty.npz", "w").close()
    for name, message in {
        "x.npy": "one array without a name",
        "table.bin": "not a whole",
        "cut.npz": "not a whole",
        "empty.npz": "no array 'x', 'labels'",
        "absent.npz": "no such file",
    }.items():
        with pytest.raises(ortclip.Error, match=f"{name}: .*{message}"):
            trained(step, tmp_path / name)


def test_bytes_after_an_array_are_refused(step, tmp_path):
    """Calling numpy.save twice on one open file does that, and NumPy would read only the first piece."""
    with (folder(tmp_path / "folder") / "x.npy").open("ab") as file:
        np.save(file, X)
    with zipfile.ZipFile(tmp_path / "data.npz", "w") as archive:
        for name in ("x.npy", "labels.npy"):
            archive.write(tmp_path / "folder" / name, name)
    for name in ("folder", "data.npz"):
        with pytest.raises(ortclip.Error, match=r"'x' cannot be read \(632 bytes follow the array"):
            trained(step, tmp_path / name)


def test_arrays_map_to_inputs_by_option(step):
    data = {"features": X, "y": LABELS}
    with pytest.raises(ortclip.Error, match="--array x=NAME"):
        trained(step, data)
    with pytest.raises(ortclip.Error, match="Did you mean 'labels'"):
        trained(step, data, arrays={"x": "features", "label": "y"})
    assert same_bits(
        trained(step, data, arrays={"x": "features", "labels": "y"}), trained(step, {"x": X, "labels": LABELS})
    )


def test_a_dataloader_and_a_generator(step):
    dataset = torch.utils.data.TensorDataset(torch.tensor(X).double(), torch.tensor(LABELS))
    expected = trained(step, {"x": X, "labels": LABELS}, shuffle=False)
    assert same_bits(trained(step, torch.utils.data.DataLoader(dataset, 8), batch_size=None), expected)
    endless = ({"x": X[i % 3 * 8 :][:8], "labels": LABELS[i % 3 * 8 :][:8], "index": i} for i in range(10**9))
    assert same_bits(trained(step, endless, batch_size=None, epochs=None, steps=6), expected)
    assert next(endless)["index"] == 6
    with pytest.raises(ortclip.Error, match="only one epoch"):
        trained(step, endless, batch_size=None)
    with pytest.raises(ortclip.Error, match="Batch 1: 'x' holds nan in row 2"):
        trained(step, [(X, LABELS), (spoiled(X, 2, np.nan), LABELS)], batch_size=None)


def test_a_model_with_a_fixed_batch_size():
    step = ortclip.transform(parse("g (float[4, 6] x) => (float[4, 3] y) { y = MatMul(x, w) }", w=normal(6, 3)))
    with pytest.warns(UserWarning, match="1 are left over"):
        assert trained(step, {"x": X, "labels": LABELS}, batch_size=None)["ortclip/updates"] == 10
    with pytest.raises(ortclip.Error, match="takes exactly 4"):
        trained(step, {"x": X, "labels": LABELS})


def test_rows_on_the_second_axis_and_a_scalar_input():
    model = parse(
        """g (float[6, batch] x, float gain) => (float[batch, 3] y) {
            product = Gemm<transA=1>(x, w)
            y = Mul(product, gain)
        }""",
        w=normal(6, 3),
    )
    step = ortclip.transform(model)
    by_hand = ortclip.Trainer(step, "cpu", threads=1)
    for start in range(0, 21, 8):
        by_hand.step({"x": X.T[:, start : start + 8], "gain": 2.0, "labels": LABELS[start : start + 8]})
    assert same_bits(trained(step, {"x": X.T, "gain": 2, "labels": LABELS}, epochs=1, shuffle=False), by_hand.state())
