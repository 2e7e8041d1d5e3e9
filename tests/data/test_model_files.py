"""What cannot train is refused with what to do instead."""

import json

import numpy as np
import onnxruntime
import pytest
import safetensors.numpy

import ortclip
from ortclip.data.model_files import find_model
from tests.support import mlp


def test_a_model_without_an_export_gets_the_command(tmp_path):
    (folder := tmp_path / "my t5").mkdir()
    (folder / "config.json").write_text(json.dumps({"architectures": ["T5ForConditionalGeneration"]}))
    with pytest.raises(ortclip.Error) as refusal:
        find_model(folder)
    command = f"optimum-cli export onnx --model '{folder}' --task text2text-generation-with-past './my t5-onnx'"
    assert str(refusal.value).endswith(command)


def test_other_formats_are_named_and_not_called_corrupt(tmp_path):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "model.ort")
    onnxruntime.InferenceSession(mlp().SerializeToString(), options)
    with pytest.raises(ortclip.Error, match=r"own format, \.ort, .* Give the \.onnx file that it was converted from"):
        ortclip.transform(find_model(tmp_path))
    safetensors.numpy.save_file({"w": np.ones(3)}, tmp_path / "model.safetensors")
    with pytest.raises(ortclip.Error, match="has weights and no graph"):
        ortclip.transform(tmp_path / "model.safetensors")
