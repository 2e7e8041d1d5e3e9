import json
import sys

import pytest

from ortclip.inspection.doctor import installation as doctor
from ortclip.inspection.doctor import trials as doctor_trials


def test_a_sound_installation(run):
    code, out, _ = run("doctor", "--provider", "cpu", "--json")
    result = json.loads(out)
    assert code == 0 and result["ok"] and result["cpu_kernels"] and result["providers"]["cpu"]
    assert len(result["trials"]) == 9 and result["fresh_dropout"]


def test_a_provider_with_wrong_numbers_fails(run, monkeypatch):
    class Hasty(doctor_trials.Trainer):
        def step(self, batch):
            if self.fused:
                self.set(lr=2e-3)
            return super().step(batch)

    monkeypatch.setattr(doctor_trials, "Trainer", Hasty)
    monkeypatch.setattr(doctor_trials, "EXAMPLES", {"mlp": doctor_trials.EXAMPLES["mlp"]})
    code, out, _ = run("doctor", "--provider", "cpu")
    assert code == 1 and out.count("FAILED") == 3


def test_two_wheels_are_named_with_the_command_that_mends_them(run, tmp_path, monkeypatch):
    (folder := tmp_path / "site/onnxruntime_gpu-1.23.0.dist-info").mkdir(parents=True)
    (folder / "METADATA").write_text("Name: onnxruntime-gpu\nVersion: 1.23.0\n")
    (folder / "RECORD").write_text("onnxruntime/__init__.py,,\n")
    monkeypatch.syspath_prepend(folder.parent)
    code, out, _ = run("doctor")
    assert code == 1 and "overwritten each other" in out
    assert "uninstall -y onnxruntime onnxruntime-gpu && " in out and "install onnxruntime-gpu==1.23.0" in out


@pytest.mark.parametrize("missing", ["runtime", "kernels"])
def test_what_is_missing_comes_with_a_command(run, monkeypatch, missing):
    if missing == "runtime":
        monkeypatch.setitem(sys.modules, "onnxruntime", None)
    else:
        monkeypatch.setattr(doctor, "cpu_library", lambda: None)
    code, out, _ = run("doctor", "--json")
    (problem,) = json.loads(out)["problems"]
    assert code == 1 and missing in problem["what"].lower() and "-m pip install" in problem["command"]


def test_an_absent_provider_is_bad_usage(run):
    code, _, err = run("doctor", "--provider", "rocm")
    assert code == 2 and "extra [rocm]" in err


@pytest.mark.slow
def test_the_interpreter_is_named_as_such(run, monkeypatch):
    monkeypatch.setattr(doctor_trials, "EXAMPLES", {"mlp": doctor_trials.EXAMPLES["mlp"]})
    monkeypatch.setattr(doctor_trials, "TOLERANCES", {"fp32": doctor_trials.TOLERANCES["fp32"]})
    monkeypatch.setattr(doctor_trials, "_TIMED_STEPS", 1)
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    code, out, _ = run("doctor", "--provider", "cuda")
    assert code == 0 and "cuda is Triton's interpreter on the CPU. No GPU is used" in out
